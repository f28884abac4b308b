"""The product op's fake kernel and backward.

`product` takes the fields of a Product. It returns the dense values or the codes, and then the
block scales, which mean nothing if the output is dense.
"""

from typing import Any

import torch
from torch import Tensor

from mxmm._ops.arguments import Operand, Product, has_row_scales, is_column_major
from mxmm._ops.define import Gradient, Twin, define
from mxmm._ops.groups import group_sums, with_row_scales_in_x
from mxmm._ops.invariance import NONE
from mxmm._ops.quantize import quantized_by_row
from mxmm._ops.refusals import NO_PACKED_GRADIENT, refusal, refused_gradients
from mxmm._ops.tracking import untracked
from mxmm._tensor.checks import check_devices
from mxmm._tensor.formats import DENSE_IDS, FORMATS, IS_DENSE
from mxmm._tensor.torch_internals import straight_to_dispatcher

_FROZEN = (
    "mxmm.linear and mxmm.matmul have no gradient for a QTensor's {}, which requires one; detach "
    "it, or multiply by it outside the call"
)
_FROZEN_EXPERTS = (
    "mxmm.grouped_linear and mxmm.moe have no gradient for the experts' weights, but {} requires "
    "one; detach it"
)
_UNTRACKED = (
    "backward needs {}, but it was made under torch.inference_mode(), where changes to it are not "
    "tracked; make it under torch.no_grad(), or clone it"
)
_NOTHING = (None, None, None)


def _fake_forward(*args: Any) -> tuple[Tensor, Tensor | None]:
    p = Product(*args)
    tensors = {name: arg for name, arg in p._asdict().items() if isinstance(arg, Tensor)}
    check_devices(p.x, "x", **tensors)
    if p.x.ndim == 0:
        raise RuntimeError("x is a scalar; it needs at least one dimension")
    x_k = FORMATS[p.x_format].columns(p.x.shape[-1])
    n, w_k = p.w.shape[-2], FORMATS[p.w_format].columns(p.w.shape[-1])
    if p.transposed:
        n, w_k = w_k, n
    # Symbolic sizes are left to the real op. Equating them would make x's K a multiple of a size
    # that backward may never see, on which Inductor's cache lookup fails.
    if isinstance(x_k, int) and isinstance(w_k, int) and x_k != w_k:
        raise RuntimeError(f"x has K = {x_k} but w has K = {w_k}")
    format, shape = FORMATS[p.out_format], (*p.x.shape[:-1], n)
    if format.dense:
        return p.x.new_empty(shape, dtype=format.code_dtype), None
    codes = p.x.new_empty(format.codes_shape(shape), dtype=torch.uint8)
    return codes, codes.new_empty(format.scales_shape(shape))


def _fake(*args: Any) -> tuple[Tensor, Any]:
    out, scales = _fake_forward(*args)
    return out, out.new_empty(0, dtype=torch.uint8) if scales is None else scales


def _remember(ctx: Any, _: Any, *args: Any) -> None:
    p, needs = Product(*args), Product(*ctx.needs_input_grad)
    if not IS_DENSE[p.out_format]:
        raise RuntimeError(NO_PACKED_GRADIENT)
    # Backward may run on another thread, and after batch_invariant() has been left.
    ctx.settings = (p.x_format, p.w_format, p.transposed, p.invariance, p.alpha)
    ctx.beta, ctx.batched = p.beta, p.w.ndim > 2
    # Only a dense w's gradient asks, and rounding never makes a product with one faster.
    ctx.activations = None if p.only_if_faster and p.invariance == NONE else p.activations
    ctx.bias_dtype = p.bias.dtype if needs.bias and p.bias is not None else None
    ctx.c_dtype = p.c.dtype if needs.c and p.c is not None else None
    reasons = _frozen(p, needs)

    # Each operand serves only the other's gradient. Saving an untracked one would raise, and
    # forward is to work.
    x: Any = _NOTHING
    w: Any = _NOTHING
    if needs.w and "w" not in reasons:
        x = (p.x, p.x_scales, p.x_global_scale)
        if untracked(*x):
            x, reasons["w"] = _NOTHING, _UNTRACKED.format("the input")
    if needs.x and "x" not in reasons:
        w = (p.w, p.w_scales, p.w_global_scale)
        if untracked(*w):
            w, reasons["x"] = _NOTHING, _UNTRACKED.format("the weight")
    offsets = p.offsets.clone() if p.offsets is not None and untracked(p.offsets) else p.offsets
    ctx.refusals = {name: refusal(getattr(p, name), reason) for name, reason in reasons.items()}
    ctx.save_for_backward(offsets, *x, *w)


def _frozen(p: Product, needs: Product) -> dict[str, str]:
    """The arguments that require a gradient and have none, each with its error."""
    reasons = {}
    for name, part, is_refused in (
        ("x", "codes", needs.x and not IS_DENSE[p.x_format]),
        ("x_scales", "scales", needs.x_scales),
        ("x_global_scale", "global_scale", needs.x_global_scale),
        ("w", "codes", needs.w and (p.offsets is not None or not IS_DENSE[p.w_format])),
        ("w_scales", "scales", needs.w_scales),
        ("w_global_scale", "global_scale", needs.w_global_scale),
    ):
        if is_refused and p.offsets is None:
            reasons[name] = _FROZEN.format(part)
        elif is_refused:
            reasons[name] = _FROZEN_EXPERTS.format("w" if part == "codes" else f"w.{part}")
    return reasons


def _backward(ctx: Any, grad: Tensor, *_: Tensor) -> dict[str, Tensor]:
    """This is the op again, on the same bytes, so it can be differentiated in turn."""
    offsets, x, x_scales, x_global_scale, w, w_scales, w_global_scale = ctx.saved_tensors
    x_format, w_format, transposed, invariance, alpha = ctx.settings
    grads = refused_gradients(ctx, grad)
    if w is not None:
        right = (w, w_scales, w_global_scale, w_format)
        grads["x"] = _times(grad, right, not transposed, x_format, alpha, invariance, offsets)
    if x is not None:
        rows, left = _summed_over_rows(ctx, grad, (x, x_scales, x_global_scale, x_format))
        gradient = _times(rows.mT, left, True, w_format, alpha, NONE, None)
        grads["w"] = gradient.mT if transposed else gradient
    if ctx.bias_dtype is not None and offsets is not None:
        grads["bias"] = group_sums(grad, offsets).to(ctx.bias_dtype)
    elif ctx.bias_dtype is not None:
        grads["bias"] = _rows(grad).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    if ctx.c_dtype is not None:
        wide = grad if grad.dtype == ctx.c_dtype else grad.float()  # so that it is rounded once
        grads["c"] = (wide * ctx.beta).to(ctx.c_dtype)
    return grads


def _times(
    grad: Tensor,
    other: Operand,
    transposed: bool,
    out_format: int,
    alpha: float,
    invariance: int,
    offsets: Tensor | None,
) -> Tensor:
    if IS_DENSE[other[3]]:
        if other[0].dtype != grad.dtype:  # out_dtype was another
            grad, other = grad.float(), (other[0].float(), None, other[2], DENSE_IDS[torch.float32])
        if is_column_major(other[0]) and not has_row_scales(other):
            other, transposed = (other[0].mT, None, other[2], other[3]), not transposed
    left: Operand = (grad, None, None, DENSE_IDS[grad.dtype])
    if offsets is not None and transposed:
        left, other = with_row_scales_in_x(left, other, offsets)
    args = (*left, *other, None, out_format, transposed, None, invariance, offsets)
    return product(*(args if alpha == 1 else Product(*args, alpha=alpha)))[0]


def _summed_over_rows(ctx: Any, grad: Tensor, x: Operand) -> tuple[Tensor, Operand]:
    """The two factors of w's gradient, with x as forward multiplied by it."""
    if not ctx.batched:
        grad, x = _rows(grad), (_rows(x[0]), None if x[1] is None else _rows(x[1]), x[2], x[3])
    if ctx.activations is None:
        return grad, x
    if torch.is_grad_enabled() and x[0].requires_grad:
        raise RuntimeError(
            "with activations=, the gradient of a dense w cannot be differentiated again; "
            "pass create_graph=False, or detach x or w"
        )
    return grad, quantized_by_row(x[0], ctx.activations)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


product = define(
    "_product", _fake, Gradient(_remember, _backward), twin=Twin("_product_forward", _fake_forward)
)
# The op with its backward, whoever calls it.
recorded_product = torch.ops.mxmm._product.default
# For a caller that has seen to it that no gradient is wanted and nothing is being traced.
bare_product = straight_to_dispatcher(torch.ops.mxmm._product_forward.default)
# Takes the same arguments and checks them. It returns the fields of _C.Problem and of _C.Device.
planner_fields = torch.ops.mxmm._planner_input.default
