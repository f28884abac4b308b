"""`matmul`: torch.matmul's shapes and torch.addmm's terms, with a dense or a packed result."""

from typing import overload

import torch
from torch import Tensor

from mxmm._functional.linear import multiply
from mxmm._functional.lowering import Call, checked_shapes, lower
from mxmm._functional.operands import operand, stored
from mxmm._ops.product import product
from mxmm._ops.quantize import packed_result
from mxmm._ops.refusals import NO_PACKED_GRADIENT
from mxmm._ops.tracking import is_followed
from mxmm._tensor.qtensor import QTensor, assembled, under_given_scale


# The factors default to integers, since torch.compile(dynamic=True) traces twice for a float.
@overload
def matmul(
    a: Tensor | QTensor,
    b: Tensor | QTensor,
    *,
    bias: Tensor | None = None,
    alpha: float = 1,
    c: Tensor | QTensor | None = None,
    beta: float = 1,
    out_dtype: torch.dtype | None = None,
    out_format: None = None,
    out_global_scale: None = None,
) -> Tensor: ...
@overload
def matmul(
    a: Tensor | QTensor,
    b: Tensor | QTensor,
    *,
    bias: Tensor | None = None,
    alpha: float = 1,
    c: Tensor | QTensor | None = None,
    beta: float = 1,
    out_dtype: None = None,
    out_format: str,
    out_global_scale: Tensor | None = None,
) -> QTensor: ...
def matmul(
    a: Tensor | QTensor,
    b: Tensor | QTensor,
    *,
    bias: Tensor | None = None,
    alpha: float = 1,
    c: Tensor | QTensor | None = None,
    beta: float = 1,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    out_global_scale: Tensor | None = None,
) -> Tensor | QTensor:
    """Computes `alpha * a @ b + beta * c + bias` from the packed bytes, in fp32, and rounds once.

    `matmul(x, w.mT)` is `linear(x, w)`. `matmul(dy, w)` sums across the blocks of `w`, as backward
    does, and makes no transposed or expanded copy of it. Autocast and gradients are as in `linear`.

    Args:
        a: `[..., M, K]` or `[K]`: a bf16, fp16 or fp32 tensor, or any QTensor.
        b: `[..., K, N]` or `[K]`, likewise. Batch dimensions broadcast as in `torch.matmul`. Two
            dense operands share a dtype.
        bias: `[N]`, in bf16, fp16 or fp32. If `b` is a vector, `[M]` or `[1]`.
        alpha: The product's factor.
        c: A dense tensor or a QTensor that broadcasts to the result.
        beta: The factor of `c`. If it is 0, `c` is ignored, NaN and Inf included.
        out_dtype: As in `linear`.
        out_format: A format to quantise the result to, instead of `out_dtype`. The bytes are those
            that `quantize` gives the fp32 result. No input may need a gradient.
        out_global_scale: The packed result's global scale, which it holds and never writes. With
            None it is computed as in `quantize`: for each matrix, or under `batch_invariant()` for
            each row. In nvfp4 only a given one lets the product's own kernel pack the result.

    Returns:
        A contiguous tensor of the shape that `torch.matmul` gives, or with `out_format` a QTensor.
    """
    if (  # the call that `linear` could make, which is kept to a few look-ups
        c is None
        and out_format is None
        and out_global_scale is None
        and not isinstance(a, QTensor)
        and isinstance(alpha, (int, float))
        and isinstance(beta, (int, float))
        and alpha == 1
        and len(checked_shapes(a, b)[1]) == 2
    ):
        w = (operand(b, "b"), not b.transposed) if isinstance(b, QTensor) else stored(b.mT, "b")
        return multiply(a, *w, bias, out_dtype, None)
    if out_format is not None and is_followed(*_tensors(a, b, bias, c, out_global_scale)):
        raise RuntimeError(NO_PACKED_GRADIENT)
    return matmul_result(lower(a, b, bias, alpha, c, beta, out_dtype, out_format, out_global_scale))


def matmul_result(call: Call) -> Tensor | QTensor:
    """Runs a lowered `matmul`."""
    out, scales = product(*call.product)
    format, given, computed = call.packed, call.given_scale, None
    if format is not None and format.id == call.product.out_format:
        codes, scales = _packed_part(call, out), _packed_part(call, scales)
    else:
        out = call.batches.split(out, call.rows)
        if out.ndim != len(call.shape):  # a vector's dimension is dropped
            out = out.reshape(call.shape)
        elif call.swapped:
            out = out.mT
        if format is None:
            return out.contiguous()
        codes, scales, computed = packed_result(out, format, given, call.computed_scale == "row")
    if given is None:
        return assembled(format.name, codes, scales, computed)
    return under_given_scale(format.name, codes, scales, given, copy=False)  # a copy is a launch


def _packed_part(call: Call, part: Tensor) -> Tensor:
    if call.batches.shape:
        part = call.batches.split(part, call.rows).contiguous()
    return part if part.ndim == len(call.shape) else part.squeeze(-2)


def _tensors(*values: object) -> list[Tensor | None]:
    """All in `values` that could require a gradient."""
    tensors: list[Tensor | None] = []
    for value in values:
        if isinstance(value, QTensor):
            tensors += [value.scales, value.global_scale]
        elif isinstance(value, Tensor):
            tensors.append(value)
    return tensors
