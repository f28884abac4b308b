"""Calls the product ops on operands that are taken apart, forward and backward."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxmm._ops.autograd import (
    UNTRACKED,
    needs_gradient,
    refused_gradient,
    untracked,
    wrapped_needs_gradient,
)
from mxmm._ops.invariance import NONE, current_invariance
from mxmm._ops.operands import Operand, has_row_scales, is_column_major
from mxmm._ops.quantize import needs_global_scale, quantized_parts
from mxmm._tensor.formats import DENSE_IDS, FORMATS, PACKED, PACKED_IDS

_op = torch.ops.mxmm._linear_forward.default
_matmul_op = torch.ops.mxmm._matmul_forward.default
_FROZEN = (
    "mxmm.linear and mxmm.matmul have no gradient for {}, which requires one; detach it, or "
    "multiply by it outside the call"
)
NO_PACKED_GRADIENT = (
    "out_format gives codes, which have no gradient, but an input requires one; call matmul under "
    "torch.no_grad(), or ask for a dense result"
)


class Terms(NamedTuple):
    """Makes a product `alpha * product + beta * c`. `c` is dense and has the output's shape."""

    c: Tensor | None
    alpha: float
    beta: float


def product(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    transposed: bool,
    activations: str | None,
    out_format: int,
    plan: list[int] | None = None,
    terms: Terms | None = None,
    invariance: int | None = None,
) -> Tensor:
    """`x @ w.T + bias`, or `x @ w + bias` if `transposed`. A packed x has w's rank or less.

    `invariance` defaults to the thread's.
    """
    if invariance is None:
        invariance = current_invariance()
    function: Any = None
    c, extra = (None, ()) if terms is None else (terms.c, tuple(terms))
    if torch._C._are_functorch_transforms_active():
        if wrapped_needs_gradient(*x[:3], *w[:3], bias, c):
            function = _TransformedProduct
    elif needs_gradient(x[0], x[1], x[2], w[0], w[1], w[2], bias, c):
        function = _Product
    out: Tensor
    if is_exporting() and function is not _TransformedProduct:
        out = _exported(x, w, bias, transposed, activations, invariance, out_format, terms)
    elif function is not None:
        out = function.apply(
            *x, *w, bias, transposed, activations, invariance, out_format, plan, *extra
        )
    else:
        out = launch(x, w, bias, transposed, activations, invariance, out_format, plan, *extra)
    return out


def packed_product(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    transposed: bool,
    out_format: int,
    out_global_scale: Tensor | None,
    plan: list[int] | None,
    terms: Terms | None,
    invariance: int,
) -> tuple[Tensor, Tensor]:
    """The codes and scales of `product`, in a format that the op writes. They have no gradient."""
    op = torch.ops.mxmm._matmul.default if is_exporting() else _matmul_op
    extra = (None, 1.0, 0.0) if terms is None else tuple(terms)
    codes, scales = op(
        *x, *w, bias, *extra, out_format, out_global_scale, transposed, plan, invariance
    )
    return codes, scales


def packed_result(
    y: Tensor, format: str, global_scale: Tensor | None, per_row: bool
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """`quantized_parts` of an fp32 product that the op did not pack."""
    if not is_exporting():
        computed = "row" if per_row else "tensor"
        return quantized_parts(y, format, None, computed if global_scale is None else global_scale)
    codes, scales, scale = torch.ops.mxmm._pack_result.default(y, format, global_scale, per_row)
    has_scale = global_scale is None and needs_global_scale(PACKED[format])
    return codes, scales if PACKED[format].scale_bits else None, scale if has_scale else None


def is_exporting() -> bool:
    """Whether torch.export or TorchScript is tracing, as opposed to torch.compile or nothing."""
    return torch.compiler.is_exporting() or torch._C._get_tracing_state() is not None


# Traced, torch 2.11's is_exporting() is true under torch.compile too. This mark has it called
# instead, as torch.compiler.assume_constant_result would, but without importing the compiler.
is_exporting._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _exported(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    transposed: bool,
    activations: str | None,
    invariance: int,
    out_format: int,
    terms: Terms | None,
) -> Tensor:
    """The product as one of the ops in export.py, since a gradient may be asked for later."""
    if terms is not None:
        op = torch.ops.mxmm._matmul.default
        out: Tensor = op(*x, *w, bias, *terms, out_format, None, transposed, None, invariance)[0]
    elif activations is None or op_quantizes(activations, transposed):
        flags = (transposed, activations is not None, invariance)
        out = torch.ops.mxmm._linear.default(*x, *w, bias, out_format, None, *flags)
    else:
        out = torch.ops.mxmm._linear_activations.default(
            *x, *w, bias, transposed, activations, out_format, invariance
        )
    return out


def launch(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    transposed: bool,
    activations: str | None,
    invariance: int,
    out_format: int,
    plan: list[int] | None,
    *terms: Any,
) -> Tensor:
    """`product`, unseen by autograd. `terms` are the fields of a Terms, without `activations`."""
    fp8_activations = False
    if activations is not None:
        x, fp8_activations = quantized_before_op(x, activations, transposed)
    if terms:
        out: Tensor = _matmul_op(
            *x, *w, bias, *terms, out_format, None, transposed, plan, invariance
        )[0]
    else:
        out = _op(*x, *w, bias, out_format, plan, transposed, fp8_activations, invariance)
    return out


def op_quantizes(activations: str, transposed: bool) -> bool:
    """Whether the op can do this quantising itself."""
    return activations == "fp8" and not transposed


def quantized_before_op(
    x: Operand, activations: str | None, transposed: bool
) -> tuple[Operand, bool]:
    """The x to give the op, and whether the op is to quantise it."""
    if activations is None or op_quantizes(activations, transposed):
        return x, activations is not None
    return _quantized(x[0], activations), False


def _quantized(x: Tensor, format: str) -> Operand:
    """Each row on its own. A block of fp8_block that holds one row is a block of fp8_group."""
    format = "fp8_group" if format == "fp8_block" else format
    return *quantized_parts(x, format, None, "row"), PACKED_IDS[format]


def _dense(tensor: Tensor) -> Operand:
    return tensor, None, None, DENSE_IDS[tensor.dtype]


def _rows(tensor: Tensor) -> Tensor:
    return tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]


def _gradient(
    grad: Tensor,
    other: Operand,
    transposed: bool,
    out_format: int,
    alpha: float | None,
    invariance: int,
) -> Tensor:
    if FORMATS[other[3]].dense and other[0].dtype != grad.dtype:  # out_dtype was another
        grad, other = grad.float(), (other[0].float(), None, other[2], DENSE_IDS[torch.float32])
    if FORMATS[other[3]].dense and is_column_major(other[0]) and not has_row_scales(other):
        other, transposed = (other[0].mT, None, other[2], other[3]), not transposed
    terms = None if alpha is None or alpha == 1 else Terms(None, alpha, 0.0)
    return product(_dense(grad), other, None, transposed, None, out_format, None, terms, invariance)


def remember(ctx: Any, args: tuple[Any, ...]) -> None:
    """Saves what `backward` needs of `product`'s arguments, with the tuples spread out."""
    x, w = args[:4], args[4:8]
    # Backward may run on another thread, and after the mode has been left.
    bias, ctx.transposed, ctx.activations, ctx.invariance = args[8:12]
    ctx.formats, ctx.batched = (x[3], w[3]), w[0].ndim > 2
    ctx.bias_dtype = None if bias is None else bias.dtype
    c, ctx.alpha, ctx.beta = args[14:17] if len(args) > 16 else (None, None, None)
    ctx.c_dtype = None if c is None else c.dtype

    ctx.refusals = []
    for at, name in ((1, "scales"), (2, "global_scale"), (5, "scales"), (6, "global_scale")):
        if args[at] is not None and ctx.needs_input_grad[at]:
            reason = _FROZEN.format(f"a QTensor's {name}")
            ctx.refusals.append((at, args[at].shape, args[at].dtype, reason))
    # Each operand serves only the other's gradient.
    saved: list[Tensor | None] = []
    for kept, at, other, name in ((x, 4, w, "the input"), (w, 0, x, "the weight")):
        needed = ctx.needs_input_grad[at]
        if needed and untracked(kept[:3]):  # saving it would raise, and forward is to work
            ctx.refusals.append((at, other[0].shape, other[0].dtype, UNTRACKED.format(name)))
            needed = False
        saved += kept[:3] if needed else (None, None, None)
    ctx.save_for_backward(*saved)


def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """This is `product` again, on the same bytes, so it can be differentiated in turn."""
    saved, (x_format, w_format) = ctx.saved_tensors, ctx.formats
    grads: list[Tensor | None] = [None] * len(ctx.needs_input_grad)
    for at, shape, dtype, reason in ctx.refusals:
        grads[at] = refused_gradient(grad, shape, dtype, reason)
    if saved[3] is not None:
        w = (*saved[3:], w_format)
        grads[0] = _gradient(grad, w, not ctx.transposed, x_format, ctx.alpha, ctx.invariance)
    if saved[0] is not None:
        grads[4] = _weight_gradient(ctx, grad, (*saved[:3], x_format), w_format)
    if ctx.bias_dtype is not None and ctx.needs_input_grad[8]:
        grads[8] = _rows(grad).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    if ctx.c_dtype is not None and ctx.needs_input_grad[14]:
        wide = grad if grad.dtype == ctx.c_dtype else grad.float()  # so that it is rounded once
        grads[14] = (wide * ctx.beta).to(ctx.c_dtype)
    return tuple(grads)


class _Product(torch.autograd.Function):
    """Takes the arguments of `product`, with the tuples spread out."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        remember(ctx, args)
        return launch(args[:4], args[4:8], *args[8:])

    backward = staticmethod(backward)


class _TransformedProduct(torch.autograd.Function):
    """The same in the form that torch.func needs, which costs more host time."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Tensor:
        return launch(args[:4], args[4:8], *args[8:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        remember(ctx, inputs)

    backward = staticmethod(backward)


def _weight_gradient(ctx: Any, grad: Tensor, x: Operand, w_format: int) -> Tensor:
    if not ctx.batched:
        grad, x = _rows(grad), (_rows(x[0]), None if x[1] is None else _rows(x[1]), x[2], x[3])
    if ctx.activations is not None:
        if torch.is_grad_enabled() and x[0].requires_grad:
            raise RuntimeError(
                "with activations=, the gradient of a dense w cannot be differentiated again; "
                "pass create_graph=False, or detach x or w"
            )
        x = _quantized(x[0], ctx.activations)
    gradient = _gradient(grad.mT, x, True, w_format, ctx.alpha, NONE)  # it sums over the rows
    return gradient.mT if ctx.transposed else gradient
