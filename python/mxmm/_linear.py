"""`linear`. Every eager call runs this Python, so its usual path is kept to a few look-ups."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mxmm._autograd import forward_only, needs_gradient
from mxmm._formats import DENSE_IDS, FORMATS, PACKED_IDS, dense_id
from mxmm._qtensor import QTensor
from mxmm._quantize import check_devices

# What the op takes for each side: codes or dense values, scales, global scale and format id.
Operand = tuple[Tensor, Tensor | None, Tensor | None, int]
Operands = tuple[
    Tensor, Tensor | None, Tensor | None, int, Tensor, Tensor | None, Tensor | None, int
]

_op = torch.ops.mxmm._linear.default
_BF16 = DENSE_IDS[torch.bfloat16]
_DENSE = tuple(format.dense for format in FORMATS)


def linear(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes `x @ w.T + bias` from the packed bytes, summing in fp32 and rounding once.

    Args:
        x: `[..., K]`, a QTensor or a bf16, fp16 or fp32 tensor.
        w: `[N, K]`, likewise. Two dense operands share a dtype.
        bias: `[N]`, in bf16, fp16 or fp32.
        out_dtype: bf16, fp16 or fp32. Defaults to that of the dense operand, else bf16.

    Returns:
        A tensor of shape `[..., N]`. Under `torch.autocast`, dense operands are first cast to the
        autocast dtype, which is also the default `out_dtype`.
    """
    return multiply(x, _weight(w), bias, out_dtype, None)


def linear_with_plan(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    plan: list[int] | None,
) -> Tensor:
    """`linear` on the kernel that `plan` describes, for tests and benchmarks."""
    return multiply(x, _weight(w), bias, out_dtype, plan)


def operands(x: Tensor | QTensor, w: Tensor | QTensor) -> Operands:
    """The first eight arguments that `linear(x, w)` passes to the op."""
    return _arguments(x, _weight(w))[0]


def multiply(
    x: Tensor | QTensor,
    w: Operand,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    plan: list[int] | None,
) -> Tensor:
    """`linear` on a weight that is already taken apart."""
    args, out_format = _arguments(x, w)
    if out_dtype is not None:
        out_format = dense_id(out_dtype, "out_dtype")
    if bias is not None and not isinstance(bias, Tensor):
        raise TypeError(f"bias is a {type(bias).__name__}; it must be a dense tensor or None")
    out: Tensor
    if needs_gradient(args[0], args[1], args[2], args[4], args[5], args[6], bias):
        out = forward_only("mxmm.linear", _op, *args, bias, out_format, plan)
    else:
        out = _op(*args, bias, out_format, plan)
    if isinstance(x, QTensor) and x.codes.ndim > 2:
        out = out.unflatten(0, x.codes.shape[:-1])
    return out


def _operand(value: Tensor | QTensor, name: str) -> Operand:
    if isinstance(value, QTensor):
        if value.transposed:
            raise ValueError(
                f"{name} is a transposed QTensor, but linear sums along the blocks; pass {name}.mT "
                "(linear itself transposes w)"
            )
        return value.codes, value.scales, value.global_scale, PACKED_IDS[value.format]
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a Tensor or a QTensor")
    format = DENSE_IDS.get(value.dtype)
    if format is None:
        raise TypeError(
            f"{name} is {value.dtype}; it must be torch.bfloat16, torch.float16 or torch.float32, "
            "or packed codes wrapped in a QTensor"
        )
    return value, None, None, format


def _weight(w: Tensor | QTensor) -> Operand:
    operand = _operand(w, "w")
    if operand[0].ndim != 2:
        raise ValueError(f"w has shape {list(w.shape)}; linear needs a matrix, [N, K]")
    return operand


def _arguments(x: Tensor | QTensor, w: Operand) -> tuple[Operands, int]:
    """Both operands as the op takes them, and the default output format."""
    left = _operand(x, "x")
    out_format = _BF16
    if torch._C._is_any_autocast_enabled() and not left[0].is_meta:
        device_type = left[0].device.type
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
            out_format = dense_id(dtype, "the autocast dtype")
            left, w = _cast(left, dtype), _cast(w, dtype)
    if _DENSE[left[3]]:
        if _DENSE[w[3]] and w[3] != left[3]:
            raise TypeError(
                f"x is {left[0].dtype} but w is {w[0].dtype}; two dense operands must share a dtype"
            )
        return left + w, left[3]
    if isinstance(x, QTensor) and x.codes.ndim > 2:
        left = _as_matrix(x)
    return left + w, w[3] if _DENSE[w[3]] else out_format


def _cast(operand: Operand, dtype: torch.dtype) -> Operand:
    return (operand[0].to(dtype), None, None, DENSE_IDS[dtype]) if _DENSE[operand[3]] else operand


def _as_matrix(x: QTensor) -> Operand:
    """Joins the leading dimensions of a packed `x` into rows."""
    # With a dimension between them, rows share no block, as rows of different matrices must not.
    codes, scales, global_scale, format = _operand(x[..., None, :], "x")
    if global_scale is not None and global_scale.ndim > 1:
        global_scale = global_scale.expand(*codes.shape[:-1], 1).flatten(0, -2)
    scales = None if scales is None else scales.flatten(0, -2)
    return codes.flatten(0, -2), scales, global_scale, format


@torch.library.register_fake("mxmm::_linear")
def _(
    x: Tensor,
    x_scales: Tensor | None,
    x_global_scale: Tensor | None,
    x_format: int,
    w: Tensor,
    w_scales: Tensor | None,
    w_global_scale: Tensor | None,
    w_format: int,
    bias: Tensor | None,
    out_format: int,
    plan: Sequence[int] | None,
) -> Tensor:
    check_devices(x, "x", w=w, w_scales=w_scales, w_global_scale=w_global_scale, bias=bias)
    x_columns = FORMATS[x_format].columns(x.shape[-1])
    w_columns = FORMATS[w_format].columns(w.shape[-1])
    # Symbolic sizes are left to the real op. Equating them would make x's K a multiple of a size
    # that backward never sees, on which Inductor's cache lookup fails.
    if isinstance(x_columns, int) and isinstance(w_columns, int) and x_columns != w_columns:
        raise RuntimeError(f"x has K = {x_columns} but w has K = {w_columns}")
    return x.new_empty((*x.shape[:-1], w.shape[-2]), dtype=FORMATS[out_format].code_dtype)
