"""`moe`: a routed expert layer, as two grouped products and the three steps round them."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from mxmm._functional.linear import rounding_of
from mxmm._functional.operands import autocast, operand, stored
from mxmm._functional.terms import check_layer
from mxmm._ops.arguments import Operand, Product, with_leeway
from mxmm._ops.define import needs_no_gradient
from mxmm._ops.factors import by_factor
from mxmm._ops.invariance import current_invariance
from mxmm._ops.layers import ROUNDINGS, fused_moe, settings
from mxmm._ops.pointwise import activate
from mxmm._ops.product import product
from mxmm._ops.routes import sort_routes, sum_routes
from mxmm._tensor.activation import AnyActivation, fields_of, shaped_like
from mxmm._tensor.checks import check_devices, check_is_tensor
from mxmm._tensor.formats import DENSE_IDS, FORMATS, check_columns, dense_id
from mxmm._tensor.qtensor import QTensor


class LowRank(NamedTuple):
    """Stands for `second @ first`, to be added to a weight `[E, N, K]`. Both get gradients."""

    first: Tensor  # [E, rank, K]
    second: Tensor  # [E, N, rank]


def moe(
    x: Tensor,
    gate_up: Tensor | QTensor,
    down: Tensor | QTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: AnyActivation = "swiglu",
    activations: str | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Runs each token through the experts chosen for it, and adds up their weighted outputs.

    It never waits for the device, and the same inputs give the same bits. `x`, `expert_weights` and
    the biases get gradients.

    Args:
        x: `[T, H]` in bf16, fp16 or fp32.
        gate_up: `[E, 2I, H]`, a QTensor or a tensor of `x`'s dtype.
        down: `[E, H, I]`, likewise.
        expert_ids: `[T, top_k]`, int32 or int64. An id outside `range(E)` adds zero, whatever its
            weight. A token may name an expert more than once.
        expert_weights: `[T, top_k]` in bf16, fp16 or fp32. They are used as given, not normalised.
        gate_up_bias: `[E, 2I]` in bf16, fp16 or fp32, in the order of `gate_up`'s rows.
        down_bias: `[E, H]`, likewise. It is added before the weighting.
        activation: As in `mlp`, or a function from rows of the first product to rows of `I`
            values. Without a gate, `gate_up` is `[E, I, H]`.
        activations: As in `linear`, for the inputs of both products.
        fast_accum: Likewise.

    Returns:
        `[T, H]` in `x`'s dtype. Under `torch.autocast`, `x` and dense experts are first cast to the
        autocast dtype.
    """
    options = (gate_up_bias, down_bias, activation, activations, fast_accum)
    return run_moe(x, gate_up, down, expert_ids, expert_weights, *options)


def run_moe(
    x: Tensor,
    gate_up: Tensor | QTensor,
    down: Tensor | QTensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: AnyActivation = "swiglu",
    activations: str | None = None,
    fast_accum: bool = False,
    plans: tuple[list[int] | None, ...] = (),
    updates: Mapping[str, LowRank] | None = None,
) -> Tensor:
    """`moe`, which may be given a plan for each product, and updates to "gate_up" and "down"."""
    _check_routes(x, expert_ids, expert_weights)
    x, first, first_transposed = _experts(x, gate_up, "gate_up")
    x, second, second_transposed = _experts(x, down, "down")
    kind = shaped_like(activation, gate_up.shape, down.shape)
    check_layer(x.shape[1], gate_up.shape, down.shape, (gate_up_bias, down_bias), kind, True)
    check_devices(
        x,
        "x",
        gate_up=first[0],
        down=second[0],
        expert_ids=expert_ids,
        expert_weights=expert_weights,
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
    )
    quantized = rounding_of(x, activations, fast_accum)
    check_columns(activations, down.shape[2], "down")

    weights = (*first, gate_up_bias, *second, down_bias)
    if (
        activations in ROUNDINGS
        and not callable(activation)
        and not updates
        and not (first_transposed or second_transposed)
        and needs_no_gradient(x, *weights, expert_weights)
    ):
        rest = settings(activations, fast_accum, plans)
        return fused_moe(x, *weights, *fields_of(activation), expert_ids, expert_weights, *rest)

    def by_expert(
        x: Tensor, w: Operand, transposed: bool, bias: Tensor | None, place: int
    ) -> Tensor:
        format, invariance = DENSE_IDS[x.dtype], current_invariance()
        args = (x, None, None, format, *w, bias, format, transposed, quantized, invariance, offsets)
        whole = with_leeway(args, activations, fast_accum)
        y = product(*(Product(*whole)._replace(plan=plans[place]) if plans else whole))[0]
        update = updates.get(("gate_up", "down")[place]) if updates else None
        if update is None:
            return y
        for factor in update:
            x = by_factor(x, factor.to(x.dtype), offsets, invariance)
        return y + x

    y, offsets, rows = sort_routes(x, expert_ids, first[0].shape[0])
    y = by_expert(y, first, first_transposed, gate_up_bias, 0)
    y = activated(y, activation, down.shape[2])
    y = by_expert(y, second, second_transposed, down_bias, 1)
    return sum_routes(y, rows, expert_weights)


def activated(y: Tensor, activation: AnyActivation, width: int) -> Tensor:
    """The second product's input, of `width` columns, from the first one's result."""
    if not callable(activation):
        return activate(y, *fields_of(activation))
    result = activation(y)
    check_is_tensor(result, "the activation's result")
    if result.shape != (y.shape[0], width):
        raise ValueError(
            f"activation turned {list(y.shape)} into {list(result.shape)}; down needs "
            f"{[y.shape[0], width]}"
        )
    return result.to(y.dtype)


def _check_routes(x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> None:
    check_is_tensor(x, "x")
    check_is_tensor(expert_ids, "expert_ids")
    check_is_tensor(expert_weights, "expert_weights")
    dense_id(x.dtype, "x")
    dense_id(expert_weights.dtype, "expert_weights")
    if expert_ids.dtype not in (torch.int64, torch.int32):
        raise TypeError(f"expert_ids is {expert_ids.dtype}; it must be torch.int32 or torch.int64")
    if x.ndim != 2:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [T, H], a row for each token")
    shape = expert_ids.shape
    if len(shape) != 2 or shape[0] != x.shape[0]:
        raise ValueError(
            f"expert_ids has shape {list(shape)}; it must be [T, top_k], with x's T = {x.shape[0]}"
        )
    if expert_weights.shape != shape:
        raise ValueError(
            f"expert_weights has shape {list(expert_weights.shape)}; it must have that of "
            f"expert_ids, {list(shape)}"
        )


def _experts(x: Tensor, w: Tensor | QTensor, name: str) -> tuple[Tensor, Operand, bool]:
    """x and w as the op takes them, and whether w is transposed."""
    parts, transposed = stored(w, name)
    if transposed and isinstance(w, QTensor):
        raise ValueError(
            f"{name} is a transposed QTensor, but moe sums along the blocks; quantise each expert "
            "as [outputs, inputs], and pass that"
        )
    left, parts, _ = autocast(operand(x, "x"), parts)
    if FORMATS[parts[3]].dense and parts[3] != left[3]:
        raise TypeError(
            f"x is {x.dtype} but {name} is {parts[0].dtype}; dense experts must have x's dtype"
        )
    return left[0], parts, transposed
