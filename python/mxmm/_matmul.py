"""`matmul`: torch.matmul's shapes, on the op behind `linear`."""

import torch
from torch import Tensor

from mxmm._linear import multiply, operand, stored
from mxmm._product import Operand
from mxmm._qtensor import QTensor
from mxmm._quantize import check_devices


def matmul(
    a: Tensor | QTensor,
    b: Tensor | QTensor,
    *,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Computes `a @ b + bias` from the packed bytes, summing in fp32 and rounding once.

    `matmul(x, w.mT)` is `linear(x, w)`. `matmul(dy, w)` sums across the blocks of `w`, as backward
    does, and makes no transposed or expanded copy of it.

    Args:
        a: `[..., K]`, a bf16, fp16 or fp32 tensor, or a QTensor that is not transposed.
        b: `[K, N]` or `[K]`, or `[B, K, N]` for an `a` of `[B, M, K]`. A dense tensor or any
            QTensor. Two dense operands share a dtype.
        bias: `[N]`, in bf16, fp16 or fp32. N is 1 if `b` is a vector.
        out_dtype: As in `linear`.

    Returns:
        A tensor of the shape that `torch.matmul` gives. Autocast and gradients are as in `linear`.
    """
    out = multiply(a, *right_operand(a, b), bias, out_dtype, None)
    rank = b.codes.ndim if isinstance(b, QTensor) else b.ndim  # a QTensor's shape takes longer
    return out.squeeze(-1) if rank == 1 else out


def right_operand(a: Tensor | QTensor, b: Tensor | QTensor) -> tuple[Operand, bool]:
    """Checks `a @ b`. Returns `b` as the op's w, and whether the op is to read it transposed."""
    left, right = operand(a, "a"), operand(b, "b")
    _check_shapes(a.shape, b.shape)
    check_devices(left[0], "a", b=right[0])
    if isinstance(a, QTensor) and a.transposed:
        raise ValueError(
            "a is a transposed QTensor, which matmul does not take on the left; compute "
            "matmul(b.mT, a.mT).mT, or pass a.dequantize()"
        )
    dense = isinstance(a, Tensor) and isinstance(b, Tensor)
    if dense and left[3] != right[3] and not _autocasts(left[0]):
        raise TypeError(
            f"a is {left[0].dtype} but b is {right[0].dtype}; two dense operands must share a dtype"
        )
    if right[0].ndim == 1:
        return operand(b[None], "b"), False
    return (right, not b.transposed) if isinstance(b, QTensor) else stored(b.mT, "b")


def _autocasts(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _check_shapes(a: torch.Size, b: torch.Size) -> None:
    if not a or not b:
        remedy = "each needs at least one dimension"
    elif len(b) > 2 and not (len(a) == len(b) == 3 and a[0] == b[0]):
        remedy = "b must be [K] or [K, N], or [B, K, N] with a [B, M, K]; batches do not broadcast"
    # A traced call leaves K to the op, for the reason that its fake kernel gives.
    elif not torch.compiler.is_compiling() and a[-1] != b[-2 if len(b) > 1 else 0]:
        remedy = "the last dimension of a must match the rows of b"
    else:
        return
    raise ValueError(f"a has shape {list(a)} and b has shape {list(b)}; {remedy}")
