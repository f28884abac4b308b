"""`linear`. Every eager call runs this Python, so its usual path is kept to a few look-ups."""

from typing import cast

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Parameter

from mxmm._functional.batches import batches_of
from mxmm._functional.operands import autocast, operand, stored
from mxmm._functional.terms import check_norm, check_term
from mxmm._ops.arguments import Arguments, Operand, Product, with_leeway
from mxmm._ops.define import needs_no_gradient
from mxmm._ops.invariance import NONE, ROWS, current_invariance, thread
from mxmm._ops.layers import ROUNDINGS, fused_linear, settings
from mxmm._ops.pointwise import rms_norm
from mxmm._ops.product import bare_product, product
from mxmm._ops.tracking import needs_gradient
from mxmm._tensor.checks import check_is_flag, check_is_tensor, is_dense
from mxmm._tensor.formats import DENSE_IDS, IS_DENSE, PACKED_IDS, activation_format, dense_id
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.torch_internals import is_autocasting, is_transformed, script_trace

_FP8, _FP32 = PACKED_IDS["fp8"], DENSE_IDS[torch.float32]


def linear(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str | None = None,
    fast_accum: bool = False,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> Tensor:
    """Computes `residual + x @ w.T + bias` from the packed bytes, in fp32 and rounded once.

    Every dense tensor gets a gradient. Backward reads the same packed bytes.

    Args:
        x: `[..., K]`, a QTensor or a bf16, fp16 or fp32 tensor.
        w: `[N, K]`, likewise. Two dense operands share a dtype.
        bias: `[N]`, in bf16, fp16 or fp32.
        out_dtype: bf16, fp16 or fp32. Defaults to that of the dense operand, else bf16.
        activations: A format to quantise a dense `x` to on the way, each row on its own. This is
            lossy, and the gradient passes straight through it. "fp8" is the fast one, and "auto"
            is "fp8" in the calls that it makes faster.
        fast_accum: Whether FP8 tensor cores may keep a sum to its end. That is faster, and far less
            accurate for long sums of one sign.
        residual: `[..., N]`, in bf16, fp16 or fp32. If its dtype is not the default `out_dtype`,
            that becomes fp32, as in an addition.
        norm_weight: `[K]`, likewise. With it, a dense `x` is first replaced by
            `x * rsqrt(mean(x * x) + norm_eps) * norm_weight`, in fp32 and rounded once.
        norm_eps: Not negative.

    Returns:
        A tensor of shape `[..., N]`. Under `torch.autocast`, dense operands are first cast to the
        autocast dtype, which is also the default `out_dtype`.
    """
    parts, transposed = weight(w)
    if residual is None and norm_weight is None:
        return multiply(x, parts, transposed, bias, out_dtype, activations, fast_accum)
    terms = (residual, norm_weight, norm_eps)
    return multiply_with(x, parts, transposed, bias, out_dtype, activations, fast_accum, *terms)


def multiply_with(
    x: Tensor | QTensor,
    w: Operand,
    transposed: bool,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    activations: str | None,
    fast_accum: bool,
    residual: Tensor | None,
    norm_weight: Tensor | None,
    norm_eps: float,
    plan: list[int] | None = None,
) -> Tensor:
    """`multiply` with a residual or a norm: as one op, or for a gradient as an op for each step."""
    if norm_weight is not None:
        check_norm(x, norm_weight, norm_eps)
    if residual is not None:
        operand(x, "x")
        check_term(residual, "residual", (*x.shape[:-1], w[0].shape[transposed]), "as the output")
    if (
        is_dense(x)
        and x.ndim > 0
        and (format := DENSE_IDS.get(x.dtype)) is not None
        and (w[3] == format or not IS_DENSE[w[3]])
        and not transposed
        and fuses(activations, x, *w, bias, residual, norm_weight)
    ):
        check_is_tensor(bias, "bias", optional=True)
        check_is_flag(fast_accum, "fast_accum")
        terms = (residual, norm_weight, 0 if norm_weight is None else norm_eps)
        rest = settings(activations, fast_accum, (plan,) if plan else ())
        return fused_linear(x, *w, bias, *terms, out_format_of(format, out_dtype, residual), *rest)

    if norm_weight is not None:
        x = rms_norm(cast(Tensor, x), norm_weight, norm_eps)
    p = Product(*linear_arguments(x, w, transposed, bias, out_dtype, activations, fast_accum))
    out_format = out_format_of(p.out_format, out_dtype, residual)
    if residual is not None and residual.ndim > p.x.ndim:
        residual = residual.flatten(0, -2)
    elif residual is not None and residual is p.x:
        residual = residual.view_as(residual)  # torch.compile refuses a tensor that comes twice
    return linear_result(x, p._replace(c=residual, out_format=out_format, plan=plan))


def fuses(activations: str | None, *args: object) -> bool:
    """Whether a call with these tensors among its arguments may be one of the layer ops."""
    return activations in ROUNDINGS and not is_autocasting() and needs_no_gradient(*args)


def out_format_of(usual: int, out_dtype: torch.dtype | None, residual: Tensor | None) -> int:
    """A residual of another dtype than the usual one widens the result, as in an addition."""
    if out_dtype is not None:
        return dense_id(out_dtype, "out_dtype")
    return usual if residual is None or DENSE_IDS[residual.dtype] == usual else _FP32


def multiply(
    x: Tensor | QTensor,
    w: Operand,
    transposed: bool,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    activations: str | None,
    fast_accum: bool = False,
) -> Tensor:
    """`linear` on a weight that is already taken apart."""
    if not (  # the usual call, in which linear_arguments would change nothing
        type(x) is Tensor
        and not is_compiling()
        and (format := DENSE_IDS.get(x.dtype)) is not None
        and not IS_DENSE[w[3]]
        and (bias is None or type(bias) is Parameter or type(bias) is Tensor)
        and out_dtype is None
        and (activations is None or activations in ("fp8", "auto"))
        and type(fast_accum) is bool
        and not is_autocasting()
        and not is_transformed()
        and script_trace() is None
    ):
        return linear_result(
            x, linear_arguments(x, w, transposed, bias, out_dtype, activations, fast_accum)
        )
    codes, scales, scale, w_format = w
    args: Arguments = (x, None, None, format, codes, scales, scale, w_format, bias, format)
    if transposed or activations or thread.invariant or fast_accum:
        args += (transposed, activations and _FP8, ROWS if thread.invariant else NONE)
        args = with_leeway(args, activations, fast_accum)
    if needs_gradient(x, codes, scales, scale, bias):
        return product(*args)[0]
    out: Tensor = bare_product(*args)[0]
    return out


def linear_arguments(
    x: Tensor | QTensor,
    w: Operand,
    transposed: bool,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    activations: str | None,
    fast_accum: bool = False,
) -> Arguments:
    """Checks the arguments of `multiply`, and turns them into those of the op."""
    left, w, out_format = operands(x, w, activations)
    quantized = rounding_of(left[0], activations, fast_accum)
    if out_dtype is not None:
        out_format = dense_id(out_dtype, "out_dtype")
    check_is_tensor(bias, "bias", optional=True)
    args = (*left, *w, bias, out_format, transposed, quantized, current_invariance())
    return with_leeway(args, activations, fast_accum)


def rounding_of(x: Tensor, activations: str | None, fast_accum: bool) -> int | None:
    """Checks both settings, and returns the op's `activations`."""
    check_is_flag(fast_accum, "fast_accum")
    if activations is None:
        return None
    format = activation_format(activations)
    if format.k_multiple > 1:
        format.check_fits(x)
    return format.id


def linear_result(x: Tensor | QTensor, args: Arguments) -> Tensor:
    """Runs the `linear_arguments` of `x`."""
    out = product(*args)[0]
    if args[0] is not x and out.ndim < len(x.shape):
        out = out.unflatten(0, x.shape[:-1])
    return out


def weight(w: Tensor | QTensor, name: str = "w") -> tuple[Operand, bool]:
    """`stored`, for a `w` that `linear` takes."""
    if type(w) is QTensor:  # the usual case, without two calls
        parts, transposed = (w.codes, w.scales, w.global_scale, PACKED_IDS[w.format]), w.transposed
    else:
        parts, transposed = stored(w, name)
    if transposed and isinstance(w, QTensor):
        raise ValueError(
            f"{name} is a transposed QTensor, but linear sums along the blocks; pass {name}.mT "
            f"(linear itself transposes {name}), or use mxmm.matmul to sum across them"
        )
    if parts[0].ndim != 2:
        raise ValueError(f"{name} has shape {list(w.shape)}; linear needs a matrix, [N, K]")
    return parts, transposed


def operands(
    x: Tensor | QTensor, w: Operand, activations: str | None
) -> tuple[Operand, Operand, int]:
    """Both operands as the op takes them, and the default output format."""
    left, w, out_format = autocast(operand(x, "x"), w)
    if not IS_DENSE[left[3]] and isinstance(x, QTensor):
        return _packed_input(x, left, w, activations), w, out_format
    if IS_DENSE[w[3]] and w[3] != left[3]:
        raise TypeError(
            f"x is {left[0].dtype} but w is {w[0].dtype}; two dense operands must share a dtype"
        )
    return left, w, out_format


def _packed_input(x: QTensor, parts: Operand, w: Operand, activations: str | None) -> Operand:
    """Checks a packed `x`, and joins its leading dimensions into rows if `w` has none."""
    if x.transposed:
        raise ValueError("x is a transposed QTensor, but linear sums along its blocks; pass x.mT")
    if activations is not None:
        raise ValueError(
            f"activations is {activations!r}, but x is already {x.format}; pass a dense x, or "
            "activations=None"
        )
    if x.codes.ndim <= w[0].ndim:
        return parts
    return batches_of(x.codes.shape[:-2], ()).left(parts)
