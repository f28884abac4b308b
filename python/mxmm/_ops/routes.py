"""The ops round the two products of an expert layer, with their fake kernels and gradients.

A route is one of a token's `top_k` choices. `rows`, `[T, top_k]`, gives each route's row among the
sorted ones. A dead route, whose id is no expert's, has its row complemented, and so negative.
"""

from typing import Any

import torch
from torch import Tensor

from mxmm._ops.define import Gradient, define
from mxmm._tensor.checks import check_devices

# gpt-oss's activation, as in csrc/formats/routes.h.
_LIMIT, _SLOPE = 7.0, 1.702


def _fake_sort(x: Tensor, expert_ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    check_devices(x, "x", expert_ids=expert_ids)
    return (
        x.new_empty((x.shape[0] * expert_ids.shape[1], x.shape[1])),
        x.new_empty(experts, dtype=torch.int32),
        x.new_empty(expert_ids.shape, dtype=torch.int32),
    )


def _remember_sort(ctx: Any, result: tuple[Tensor, ...], *_: Any) -> None:
    ctx.save_for_backward(result[2])


def _sort_backward(ctx: Any, grad: Tensor, *_: Tensor) -> dict[str, Tensor]:
    (rows,) = ctx.saved_tensors
    return {"x": sum_routes(grad, rows, grad.new_ones(rows.shape))}


def _fake_gate(gate_up: Tensor, gpt_oss: bool) -> Tensor:
    return gate_up.new_empty((gate_up.shape[0], gate_up.shape[1] // 2))


def _remember_gate(ctx: Any, _: Tensor, gate_up: Tensor, gpt_oss: bool) -> None:
    ctx.gpt_oss = gpt_oss
    ctx.save_for_backward(gate_up)


def _gate_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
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
    return {"gate_up": result.to(gate_up.dtype)}


def _swish_product_gradients(
    grad: Tensor, gates: Tensor, ups: Tensor, slope: float
) -> tuple[Tensor, Tensor]:
    """Of `gates * sigmoid(slope * gates) * ups`."""
    sigmoid = torch.sigmoid(slope * gates)
    scaled = grad * sigmoid
    return scaled * ups * (1 + slope * gates * (1 - sigmoid)), scaled * gates


def _fake_rounded(x: Tensor, expert_ids: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    y, _offsets, rows = _fake_sort(x, expert_ids, 0)
    return y, rows


def _fake_sum(y: Tensor, rows: Tensor, expert_weights: Tensor) -> Tensor:
    check_devices(y, "y", rows=rows, expert_weights=expert_weights)
    return y.new_empty((rows.shape[0], y.shape[1]))


def _remember_sum(ctx: Any, _: Tensor, y: Tensor, rows: Tensor, expert_weights: Tensor) -> None:
    ctx.needs_y, _, needs_weights = ctx.needs_input_grad
    ctx.save_for_backward(y if needs_weights else None, rows, expert_weights)


def _sum_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    y, rows, weights = ctx.saved_tensors
    dead = rows < 0
    order = torch.where(dead, ~rows, rows).long()  # a permutation of y's rows
    wide = grad.float()[:, None]
    grads = {}
    if ctx.needs_y:
        by_route = (weights.masked_fill(dead, 0)[..., None] * wide).to(grad.dtype).flatten(0, 1)
        grads["y"] = torch.empty_like(by_route).index_copy(0, order.flatten(), by_route)
    if y is not None:
        grads["expert_weights"] = (y[order] * wide).sum(2).masked_fill(dead, 0).to(weights.dtype)
    return grads


# A row of x for each route, sorted by expert; the experts' offsets; and `rows`.
sort_routes = define("_sort_routes", _fake_sort, Gradient(_remember_sort, _sort_backward))
# The activation of [R, 2I], as [R, I].
gate = define("_gate", _fake_gate, Gradient(_remember_gate, _gate_backward))
# The sort, both products with FP8 activations and the gate, in fewer launches: y and `rows`.
rounded_experts = define("_rounded_experts", _fake_rounded)
# Each token's weighted sum of the rows of y that its live routes have.
sum_routes = define("_sum_routes", _fake_sum, Gradient(_remember_sum, _sum_backward))
