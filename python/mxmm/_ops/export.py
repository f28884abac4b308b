"""The ops that an exported program holds for a product, with their backward.

torch.export records ops, not the autograd functions around them. These take a pass through Python
on each call, so eager and compiled code use `_linear_forward` and `_matmul_forward` instead.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mxmm._ops.autograd import below_autograd, needs_gradient
from mxmm._ops.call import NO_PACKED_GRADIENT, backward, launch, remember
from mxmm._ops.invariance import invariance_in
from mxmm._ops.quantize import quantized_parts
from mxmm._tensor.formats import FORMATS

_linear = torch.ops.mxmm._linear.default.op
_matmul = torch.ops.mxmm._matmul.default.op
_ROUNDED = "mxmm::_linear_activations"
_PACKED = "mxmm::_pack_result"


class _Recorded(torch.autograd.Function):
    """Takes the arguments of `_Product` up to `invariance` or further, then the op's call."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> Tensor:
        remember(ctx, args)
        out: Tensor = args[-1]()
        return out

    backward = staticmethod(backward)


def _tracked(
    op: Callable[..., Tensor],
    args: tuple[Any, ...],
    transposed: bool,
    activations: str | None,
    invariance: int,
) -> Tensor:
    if not needs_gradient(args[0], args[1], args[2], args[4], args[5], args[6], args[8]):
        return below_autograd(op, *args)
    apply: Callable[..., Tensor] = _Recorded.apply
    return apply(*args[:9], transposed, activations, invariance, partial(below_autograd, op, *args))


@torch.library.impl("mxmm::_linear", "Autograd")
def _(*args: Any) -> Tensor:
    # The dispatcher leaves out trailing arguments that have their defaults.
    transposed, fp8_activations = (*args[11:], False, False)[:2]
    activations = "fp8" if fp8_activations else None
    return _tracked(_linear, args, transposed, activations, invariance_in(args, 13))


@torch.library.impl("mxmm::_matmul", "Autograd")
def _(*args: Any) -> tuple[Tensor, Tensor]:
    terms, (out_format, _, transposed, plan) = args[9:12], args[12:16]
    invariance = invariance_in(args, 16)
    call: Callable[[], Any] = partial(below_autograd, _matmul, *args)
    if not needs_gradient(*(arg for arg in args if isinstance(arg, Tensor))):
        codes, scales = call()
        return codes, scales
    if not FORMATS[out_format].dense:
        raise RuntimeError(NO_PACKED_GRADIENT)
    apply: Callable[..., Tensor] = _Recorded.apply
    out = apply(
        *args[:9], transposed, None, invariance, out_format, plan, *terms, lambda: call()[0]
    )
    return out, out.new_empty(0, dtype=torch.uint8)


# Quantising x in ops of its own would cut it off from its gradient.
torch.library.define(
    _ROUNDED,
    "(Tensor x, Tensor? x_scales, Tensor? x_global_scale, int x_format, Tensor w, "
    "Tensor? w_scales, Tensor? w_global_scale, int w_format, Tensor? bias, bool transposed, "
    "str activations, int out_format, int invariance=0) -> Tensor",
)


@torch.library.impl(_ROUNDED, "default")
def _(*args: Any) -> Tensor:
    (bias, transposed, activations, out_format), invariance = args[8:12], invariance_in(args, 12)
    return launch(args[:4], args[4:8], bias, transposed, activations, invariance, out_format, None)


@torch.library.impl(_ROUNDED, "Autograd")
def _(*args: Any) -> Tensor:
    return _tracked(
        torch.ops.mxmm._linear_activations.default, args, args[9], args[10], invariance_in(args, 12)
    )


# quantize would detach the product, and so drop a gradient that matmul refuses.
torch.library.define(
    _PACKED,
    "(Tensor y, str format, Tensor? global_scale, bool per_row) -> (Tensor, Tensor, Tensor)",
)


@torch.library.impl(_PACKED, "default")
def _(y: Tensor, format: str, global_scale: Tensor | None, per_row: bool) -> tuple[Tensor, ...]:
    computed = "row" if per_row else "tensor"
    parts = quantized_parts(y, format, None, computed if global_scale is None else global_scale)
    return tuple(y.new_empty(0) if part is None else part for part in parts)


@torch.library.impl(_PACKED, "Autograd")
def _(y: Tensor, format: str, global_scale: Tensor | None, per_row: bool) -> Any:
    if needs_gradient(y, global_scale):
        raise RuntimeError(NO_PACKED_GRADIENT)
    return below_autograd(torch.ops.mxmm._pack_result.default, y, format, global_scale, per_row)
