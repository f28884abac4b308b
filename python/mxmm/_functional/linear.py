"""`linear`. Every eager call runs this Python, so its usual path is kept to a few look-ups."""

import torch
from torch import Tensor

from mxmm._functional.batches import batches_of
from mxmm._ops.autograd import needs_gradient
from mxmm._ops.call import op_quantizes, product
from mxmm._ops.invariance import ROWS, thread
from mxmm._ops.operands import IS_DENSE, Operand, autocast, operand, stored
from mxmm._tensor.checks import check_is_tensor
from mxmm._tensor.formats import DENSE_IDS, PACKED_IDS, dense_id, packed_format
from mxmm._tensor.qtensor import QTensor

# The op without its Python wrapper, which only the compiler needs.
_bare_op = torch.ops.mxmm._linear_forward.default.op
_is_autocasting = torch._C._is_any_autocast_enabled
_is_transformed = torch._C._are_functorch_transforms_active
_trace = torch._C._get_tracing_state


def linear(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str | None = None,
) -> Tensor:
    """Computes `x @ w.T + bias` from the packed bytes, summing in fp32 and rounding once.

    Dense operands and the bias get gradients. Backward reads the same packed bytes.

    Args:
        x: `[..., K]`, a QTensor or a bf16, fp16 or fp32 tensor.
        w: `[N, K]`, likewise. Two dense operands share a dtype.
        bias: `[N]`, in bf16, fp16 or fp32.
        out_dtype: bf16, fp16 or fp32. Defaults to that of the dense operand, else bf16.
        activations: A format to quantise a dense `x` to on the way, each row on its own. This is
            lossy, and the gradient passes straight through it. "fp8" is the fast one.

    Returns:
        A tensor of shape `[..., N]`. Under `torch.autocast`, dense operands are first cast to the
        autocast dtype, which is also the default `out_dtype`.
    """
    parts, transposed = weight(w)
    return multiply(x, parts, transposed, bias, out_dtype, activations)


def linear_with_plan(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str | None = None,
    plan: list[int] | None,
) -> Tensor:
    """`linear` on the kernel that `plan` describes, for tests and benchmarks.

    `w` may be transposed, and a batch `[B, N, K]`.
    """
    return multiply(x, *stored(w, "w"), bias, out_dtype, activations, plan)


def multiply(
    x: Tensor | QTensor,
    w: Operand,
    transposed: bool,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    activations: str | None,
    plan: list[int] | None = None,
) -> Tensor:
    """`linear` on a weight that is already taken apart."""
    if (  # the usual call of inference, in which nothing below would change anything
        type(x) is Tensor
        and not torch.compiler.is_compiling()
        and (format := DENSE_IDS.get(x.dtype)) is not None
        and not IS_DENSE[w[3]]
        and (bias is None or isinstance(bias, Tensor))
        and out_dtype is None
        and (activations is None or op_quantizes(activations, transposed))
        and not _is_autocasting()
        and not _is_transformed()
        and _trace() is None
        and not needs_gradient(x, w[1], w[2], bias)
    ):
        flags: tuple[int, ...] = ()
        if thread.invariant:
            flags = (transposed, activations is not None, ROWS)
        elif transposed or activations:
            flags = (transposed, activations is not None)
        out: Tensor = _bare_op(x, None, None, format, *w, bias, format, plan, *flags)
        return out
    left, w, out_format = operands(x, w, transposed, activations)
    if out_dtype is not None:
        out_format = dense_id(out_dtype, "out_dtype")
    check_is_tensor(bias, "bias", optional=True)
    out = product(left, w, bias, transposed, activations, out_format, plan)
    if left[0] is not x and out.ndim < len(x.shape):
        out = out.unflatten(0, x.shape[:-1])
    return out


def weight(w: Tensor | QTensor) -> tuple[Operand, bool]:
    """`stored`, for a `w` that `linear` takes."""
    if not isinstance(w, QTensor):
        parts, transposed = stored(w, "w")
    elif not w.transposed:
        parts, transposed = (w.codes, w.scales, w.global_scale, PACKED_IDS[w.format]), False
    else:
        raise ValueError(
            "w is a transposed QTensor, but linear sums along the blocks; pass w.mT (linear itself "
            "transposes w), or use mxmm.matmul to sum across them"
        )
    if parts[0].ndim != 2:
        raise ValueError(f"w has shape {list(w.shape)}; linear needs a matrix, [N, K]")
    return parts, transposed


def operands(
    x: Tensor | QTensor, w: Operand, transposed: bool, activations: str | None
) -> tuple[Operand, Operand, int]:
    """Both operands as `product` takes them, and the default output format."""
    left, w, out_format = autocast(operand(x, "x"), w)
    if not IS_DENSE[left[3]] and isinstance(x, QTensor):
        return _packed_input(x, left, w, activations), w, out_format
    if IS_DENSE[w[3]] and w[3] != left[3]:
        raise TypeError(
            f"x is {left[0].dtype} but w is {w[0].dtype}; two dense operands must share a dtype"
        )
    if activations is not None and not op_quantizes(activations, transposed):
        packed_format(activations, "activations")
        if left[0].ndim > w[0].ndim:
            left = (left[0].flatten(0, -2), None, None, left[3])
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
