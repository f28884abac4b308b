"""`grouped_linear`, with its op's fake kernel and gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mxmm._functional.linear import operands
from mxmm._ops.autograd import (
    UNTRACKED,
    below_autograd,
    is_followed,
    needs_gradient,
    refused_gradient,
    untracked,
)
from mxmm._ops.call import is_exporting
from mxmm._ops.invariance import NONE, current_invariance, invariance_in
from mxmm._ops.operands import Operand, has_row_scales, stored
from mxmm._tensor.checks import check_devices, check_is_tensor
from mxmm._tensor.formats import DENSE_IDS, FORMATS, dense_id
from mxmm._tensor.qtensor import QTensor

_op = torch.ops.mxmm._grouped_linear_forward.default
_recorded_op = torch.ops.mxmm._grouped_linear.default
# By their place among the op's arguments.
_FROZEN = {1: "w", 2: "w.scales", 3: "w.global_scale"}
_NO_GRADIENT = (
    "mxmm.grouped_linear and mxmm.moe have no gradient for the experts' weights, but {} requires "
    "one; detach it"
)


def grouped_linear(
    x: Tensor, w: Tensor | QTensor, offsets: Tensor, bias: Tensor | None = None
) -> Tensor:
    """Multiplies each group of rows by its own expert: `x[a:b] @ w[e].T + bias[e]`.

    It is one launch for all the experts, and never waits for the device. `x` and the bias get
    gradients. Backward reads the same packed bytes.

    Args:
        x: `[T, K]` in bf16, fp16 or fp32, with its rows sorted by expert.
        w: `[E, N, K]`, a QTensor or a tensor of `x`'s dtype.
        offsets: `[E]` int32 on `x`'s device, the end of each expert's rows, as in `F.grouped_mm`.
            Each counts as at least 0 and the one before it, and at most T.
        bias: `[E, N]`, in bf16, fp16 or fp32.

    Returns:
        `[T, N]` in `x`'s dtype. Rows past the last offset are zero, without the bias. Under
        `torch.autocast`, dense operands are first cast to the autocast dtype.
    """
    check_blocks_along_sum(w)
    return grouped_linear_with_plan(x, w, offsets, bias, plan=None)


def grouped_linear_with_plan(
    x: Tensor,
    w: Tensor | QTensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    plan: list[int] | None,
) -> Tensor:
    """`grouped_linear` on the kernel that `plan` describes. `w` may be transposed."""
    x, parts, transposed, out_format = grouped_operands(x, w, offsets, bias)
    if out_dtype is not None:
        out_format = dense_id(out_dtype, "out_dtype")
    return grouped_product(x, parts, offsets, bias, out_format, transposed, plan)


def check_blocks_along_sum(w: Tensor | QTensor) -> None:
    """Raises for a transposed QTensor, which only backward multiplies by."""
    if isinstance(w, QTensor) and w.transposed:
        raise ValueError(
            "w is a transposed QTensor, but grouped_linear sums along the blocks; pass w.mT, which "
            "is [E, N, K] (grouped_linear itself transposes each expert)"
        )


def grouped_operands(
    x: Tensor, w: Tensor | QTensor, offsets: Tensor, bias: Tensor | None
) -> tuple[Tensor, Operand, bool, int]:
    """x and w as `grouped_product` takes them, whether w is transposed, and the output's format."""
    check_is_tensor(x, "x")
    check_is_tensor(offsets, "offsets")
    if bias is not None:
        check_is_tensor(bias, "bias")
    parts, transposed = stored(w, "w")
    if x.ndim != 2:
        raise ValueError(
            f"x has shape {list(x.shape)}; it must be [T, K], with its rows sorted by expert"
        )
    if parts[0].ndim != 3:
        raise ValueError(
            f"w has shape {list(w.shape)}; it must be [E, N, K], a matrix for each expert"
        )
    left, parts, out_format = operands(x, parts, transposed, None)
    return left[0], parts, transposed, out_format


def grouped_product(
    x: Tensor,
    w: Operand,
    offsets: Tensor,
    bias: Tensor | None,
    out_format: int,
    transposed: bool = False,
    plan: list[int] | None = None,
    invariance: int | None = None,
) -> Tensor:
    """The op, with its gradients, on a weight that is already taken apart.

    `invariance` defaults to the thread's.
    """
    if invariance is None:
        invariance = current_invariance()
    if transposed:
        x, w = with_row_scales_in_x(x, w, offsets)
    args = (x, *w, offsets, bias, out_format, transposed, plan, invariance)
    out: Tensor
    if is_exporting():
        out = _recorded_op(*args)
    elif is_followed(x, w[0], w[1], w[2], bias):
        apply: Callable[..., Tensor] = _GroupedProduct.apply
        out = apply(*args)
    else:
        out = _op(*args)
    return out


def experts_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """The expert of each row, which is E past the last offset."""
    index = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.cummax(0).values, index, right=True)


def with_row_scales_in_x(x: Tensor, w: Operand, offsets: Tensor) -> tuple[Tensor, Operand]:
    """The operands of a transposed product, along whose sum the op takes no global scale."""
    codes, scales, global_scale, format = w
    if global_scale is None or not has_row_scales(w):
        return x, w
    table = global_scale[..., 0].expand(codes.shape[:2])
    table = torch.nn.functional.pad(table, (0, 0, 0, 1))
    scaled = x * table[experts_of_rows(offsets, x.shape[0])]
    # Tensor cores need 16 bits, and small scales would underflow in fp16.
    if x.is_cuda and x.dtype != torch.float32:
        scaled = scaled.bfloat16()
    return scaled, (codes, scales, None, format)


class _GroupedProduct(torch.autograd.Function):
    """Takes the op's arguments."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Tensor:
        out: Tensor = _op(*args)
        return out

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        x, w, (offsets, bias, _, ctx.transposed, _) = inputs[0], inputs[1:5], inputs[5:10]
        ctx.invariance = invariance_in(inputs, 10)
        ctx.formats = DENSE_IDS[x.dtype], w[3]
        ctx.bias_dtype = None if bias is None else bias.dtype
        reasons = {at: _NO_GRADIENT.format(name) for at, name in _FROZEN.items()}
        # Saving these would raise, and forward is to work.
        if untracked(w[:3]):
            reasons[0], w = UNTRACKED.format("the weight"), (None, None, None)
        if untracked([offsets]):
            offsets = offsets.clone()
        ctx.refusals = {
            at: (inputs[at].shape, inputs[at].dtype, reason)
            for at, reason in reasons.items()
            if inputs[at] is not None and ctx.needs_input_grad[at]
        }
        ctx.save_for_backward(offsets, *w[:3])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """This is the op again, on the same bytes, so it can be differentiated in turn."""
        offsets, codes, scales, global_scale = ctx.saved_tensors
        x_format, w_format = ctx.formats
        grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
        for at, refusal in ctx.refusals.items():
            grads[at] = refused_gradient(grad, *refusal)
        if ctx.needs_input_grad[0] and codes is not None:
            w = codes, scales, global_scale, w_format
            grads[0] = grouped_product(
                grad, w, offsets, None, x_format, not ctx.transposed, None, ctx.invariance
            )
        if ctx.bias_dtype is not None and ctx.needs_input_grad[6]:
            sums = grad.new_zeros((offsets.shape[0] + 1, grad.shape[1]), dtype=torch.float32)
            sums = sums.index_add(0, experts_of_rows(offsets, grad.shape[0]), grad.float())
            grads[6] = sums[:-1].to(ctx.bias_dtype)
        return tuple(grads)


class _RecordedProduct(_GroupedProduct):
    """The backward of the op that an exported program holds; see _product/export.py."""

    @staticmethod
    def forward(*args: Any) -> Tensor:
        return below_autograd(_recorded_op, *args)


@torch.library.impl("mxmm::_grouped_linear", "Autograd")
def _(*args: Any) -> Tensor:
    if not needs_gradient(*args[:4], args[6]):
        return below_autograd(_recorded_op, *args)
    apply: Callable[..., Tensor] = _RecordedProduct.apply
    return apply(*args)


def _fake(
    x: Tensor,
    w: Tensor,
    w_scales: Tensor | None,
    w_global_scale: Tensor | None,
    w_format: int,
    offsets: Tensor,
    bias: Tensor | None,
    out_format: int,
    transposed: bool,
    plan: Sequence[int] | None,
    invariance: int = NONE,
) -> Tensor:
    check_devices(
        x, "x", w=w, w_scales=w_scales, w_global_scale=w_global_scale, offsets=offsets, bias=bias
    )
    n = FORMATS[w_format].columns(w.shape[2]) if transposed else w.shape[1]
    return x.new_empty((x.shape[0], n), dtype=FORMATS[out_format].code_dtype)


torch.library.register_fake("mxmm::_grouped_linear", _fake)
torch.library.register_fake("mxmm::_grouped_linear_forward", _fake)
