"""The ops round the two products of an expert layer, with their fake kernels and gradients.

A route is one of a token's `top_k` choices. `rows`, `[T, top_k]`, gives each route's row among the
sorted ones. A dead route, whose id is no expert's, has its row complemented, and so negative.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxmm._ops.autograd import below_autograd, is_followed, needs_gradient
from mxmm._tensor.checks import check_devices

_sort_op = torch.ops.mxmm._sort_routes.default
_gate_op = torch.ops.mxmm._gate.default
_sum_op = torch.ops.mxmm._sum_routes.default
# gpt-oss's activation, as in csrc/formats/routes.h.
_LIMIT, _SLOPE = 7.0, 1.702


def sort_routes(x: Tensor, expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A row of `x` for each route, sorted by expert; the experts' offsets; and `rows`."""
    sorted_x, offsets, rows = _call(_Sort, _sort_op, (x,), x, expert_ids, experts)
    return sorted_x, offsets, rows


def gate(gate_up: Tensor, gpt_oss: bool) -> Tensor:
    """The activation of `[R, 2I]`, as `[R, I]`."""
    out: Tensor = _call(_Gate, _gate_op, (gate_up,), gate_up, gpt_oss)
    return out


def sum_routes(y: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of the rows of `y` that its live routes have."""
    out: Tensor = _call(_Sum, _sum_op, (y, weights), y, rows, weights)
    return out


def _call(function: Any, op: Callable[..., Any], floats: tuple[Tensor, ...], *args: Any) -> Any:
    """Eager calls skip the op's autograd kernel, which is slow and which torch.func cannot use."""
    if torch.compiler.is_compiling():
        return op(*args)
    if is_followed(*floats):
        return function.apply(*args)
    return below_autograd(op, *args)


class _Sort(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Any:
        return below_autograd(_sort_op, *args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(output[2])

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        (rows,) = ctx.saved_tensors
        return sum_routes(grad, rows, grad.new_ones(rows.shape)), None, None


class _Gate(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Tensor:
        return below_autograd(_gate_op, *args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        gate_up, ctx.gpt_oss = inputs
        ctx.save_for_backward(gate_up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (gate_up,) = ctx.saved_tensors
        values = gate_up.float()
        if ctx.gpt_oss:
            gates, ups = values[:, 0::2], values[:, 1::2]
            clamped = gates.clamp(max=_LIMIT), ups.clamp(-_LIMIT, _LIMIT) + 1
            for_gates, for_ups = _swish_product_gradients(grad, *clamped, _SLOPE)
            parts = (
                for_gates.masked_fill(gates > _LIMIT, 0),
                for_ups.masked_fill(ups.abs() > _LIMIT, 0),
            )
            result = torch.stack(parts, 2).flatten(1)
        else:
            half = grad.shape[1]
            parts = _swish_product_gradients(grad, values[:, :half], values[:, half:], 1.0)
            result = torch.cat(parts, 1)
        return result.to(gate_up.dtype), None


def _swish_product_gradients(
    grad: Tensor, gates: Tensor, ups: Tensor, slope: float
) -> tuple[Tensor, Tensor]:
    """Of `gates * sigmoid(slope * gates) * ups`."""
    sigmoid = torch.sigmoid(slope * gates)
    scaled = grad * sigmoid
    return scaled * ups * (1 + slope * gates * (1 - sigmoid)), scaled * gates


class _Sum(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> Tensor:
        return below_autograd(_sum_op, *args)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        y, rows, weights = inputs
        ctx.save_for_backward(y if ctx.needs_input_grad[2] else None, rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        y, rows, weights = ctx.saved_tensors
        dead = rows < 0
        order = torch.where(dead, ~rows, rows).long()  # a permutation of y's rows
        wide = grad.float()[:, None]
        for_y = for_weights = None
        if ctx.needs_input_grad[0]:
            by_route = (weights.masked_fill(dead, 0)[..., None] * wide).to(grad.dtype).flatten(0, 1)
            for_y = torch.empty_like(by_route).index_copy(0, order.flatten(), by_route)
        if y is not None:
            for_weights = (y[order] * wide).sum(2).masked_fill(dead, 0).to(weights.dtype)
        return for_y, None, for_weights


def _register_gradient(op: Any, function: Any) -> None:
    """For compiled and exported programs, which hold the op itself."""

    @torch.library.impl(op.name(), "Autograd")
    def _(*args: Any) -> Any:
        if needs_gradient(*(arg for arg in args if isinstance(arg, Tensor))):
            return function.apply(*args)
        return below_autograd(op, *args)


_register_gradient(_sort_op, _Sort)
_register_gradient(_gate_op, _Gate)
_register_gradient(_sum_op, _Sum)


@torch.library.register_fake("mxmm::_sort_routes")
def _(x: Tensor, expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    check_devices(x, "x", expert_ids=expert_ids)
    return (
        x.new_empty((x.shape[0] * expert_ids.shape[1], x.shape[1])),
        x.new_empty(experts, dtype=torch.int32),
        x.new_empty(expert_ids.shape, dtype=torch.int32),
    )


@torch.library.register_fake("mxmm::_gate")
def _(gate_up: Tensor, gpt_oss: bool) -> Tensor:
    return gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))


@torch.library.register_fake("mxmm::_sum_routes")
def _(y: Tensor, rows: Tensor, expert_weights: Tensor) -> Tensor:
    check_devices(y, "y", rows=rows, expert_weights=expert_weights)
    return y.new_empty((rows.shape[0], y.shape[1]))
