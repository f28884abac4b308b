"""The grouped product by a thin factor for each expert, which unlike their weights is trained."""

from typing import Any

import torch
from torch import Tensor

from mxmm._ops.define import Gradient, define
from mxmm._ops.product import product
from mxmm._tensor.checks import check_devices
from mxmm._tensor.formats import DENSE_IDS

# Rows in one matrix product of a factor's gradient. Each group is padded to a multiple of it.
_TILE = 64


def _multiply(x: Tensor, factor: Tensor, offsets: Tensor, invariance: int) -> Tensor:
    format = DENSE_IDS[x.dtype]
    operands = (x, None, None, format, factor.contiguous(), None, None, format)
    return product(*operands, None, format, False, None, invariance, offsets)[0]


def _fake(x: Tensor, factor: Tensor, *_: Any) -> Tensor:
    check_devices(x, "x", adapter=factor)
    return x.new_empty((x.shape[0], factor.shape[1]))


def _remember(
    ctx: Any, _: Tensor, x: Tensor, factor: Tensor, offsets: Tensor, invariance: int
) -> None:
    needs_x, needs_factor, *_ = ctx.needs_input_grad
    ctx.invariance = invariance
    ctx.save_for_backward(x if needs_factor else None, factor if needs_x else None, offsets)


def _backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    x, factor, offsets = ctx.saved_tensors
    grads = {}
    if factor is not None:
        grads["x"] = by_factor(grad, factor.mT, offsets, ctx.invariance)
    if x is not None and x.shape[1] < grad.shape[1]:
        grads["factor"] = _outer_sums(x, grad, offsets).mT
    elif x is not None:
        grads["factor"] = _outer_sums(grad, x, offsets)
    return grads


def _outer_sums(thin: Tensor, wide: Tensor, offsets: Tensor) -> Tensor:
    """`thin[a:b].T @ wide[a:b]` for each group, with no wait for the device.

    The groups are cut into tiles, of which there is room for as many as any offsets could give.
    """
    experts = offsets.shape[0]
    sums = thin.new_zeros((experts + 1, thin.shape[1], wide.shape[1]), dtype=torch.float32)
    if thin.shape[0] == 0:
        return sums[:-1].to(thin.dtype)
    sizes = offsets.diff(prepend=offsets.new_zeros(1))
    padded = (sizes + (_TILE - 1)) // _TILE * _TILE
    padded_ends = padded.cumsum(0)
    tiles = thin.shape[0] // _TILE + experts
    places = torch.arange(tiles * _TILE, device=offsets.device).view(tiles, _TILE)
    owners = torch.searchsorted(padded_ends, places[:, 0].contiguous(), right=True)  # E if spare
    own = owners.clamp(max=experts - 1)[:, None]
    rows, last = places + (offsets - sizes + padded - padded_ends)[own], offsets[own] - 1
    # Padding repeats its group's last row, so that zero never meets another group's NaN.
    is_padding, rows = rows > last, rows.minimum(last).clamp(min=0).flatten()
    thin, wide = (each.index_select(0, rows).unflatten(0, (tiles, _TILE)) for each in (thin, wide))
    parts = thin.masked_fill(is_padding[..., None], 0).mT @ wide
    return sums.index_add(0, owners, parts.float())[:-1].to(thin.dtype)


# `x[a:b] @ factor[e].T`, for a factor `[E, N, K]` of x's dtype and the offsets of `sort_routes`.
by_factor = define(
    "_by_factor",
    _fake,
    Gradient(_remember, _backward),
    schema="(Tensor x, Tensor factor, Tensor offsets, int invariance) -> Tensor",
    kernel=_multiply,
)
