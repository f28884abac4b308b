"""The ops round the two products of an expert layer, with their fake kernels and gradients.

A route is one of a token's `top_k` choices. `rows`, `[T, top_k]`, gives each route's row among the
sorted ones. A dead route, whose id is no expert's, has its row complemented, and so negative.
"""

from typing import Any

import torch
from torch import Tensor

from mxmm._ops.define import Gradient, define
from mxmm._tensor.checks import check_devices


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
# Each token's weighted sum of the rows of y that its live routes have.
sum_routes = define("_sum_routes", _fake_sum, Gradient(_remember_sum, _sum_backward))
