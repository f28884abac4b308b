"""Checks of what `linear`, `mlp` and `moe` take beside their operands."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mxmm._tensor.activation import Activation
from mxmm._tensor.checks import check_is_tensor, check_number, is_dense, kind_of
from mxmm._tensor.formats import dense_id
from mxmm._tensor.qtensor import QTensor


def check_norm(x: Tensor | QTensor, weight: Tensor, eps: float) -> None:
    """Raises unless `x` can be normalised with these."""
    if not is_dense(x):
        raise TypeError(f"x is {kind_of(x)}; norm_weight needs a dense tensor")
    dense_id(x.dtype, "x")
    if x.ndim == 0:
        raise ValueError("x is a scalar; it needs at least one dimension")
    check_term(weight, "norm_weight", x.shape[-1:], "one value for each column of x")
    check_number(eps, "norm_eps")
    if eps < 0:
        raise ValueError(f"norm_eps is {eps}; it must not be negative")


def check_term(tensor: Tensor, name: str, shape: tuple[int, ...], meaning: str) -> None:
    """Raises unless `tensor` is dense, of a dtype that kernels read, and of this shape."""
    check_is_tensor(tensor, name)
    dense_id(tensor.dtype, name)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} has shape {list(tensor.shape)}; it must be {list(shape)}, {meaning}"
        )


def check_layer(
    hidden: int,
    gate_up: torch.Size,
    down: torch.Size,
    biases: Sequence[Tensor | None],
    activation: Activation,
    has_experts: bool,
) -> None:
    """Raises unless the weights' shapes, and their biases, make a layer on rows of `hidden`."""
    e, inputs = "E, " if has_experts else "", activation.inputs
    if len(gate_up) != 2 + has_experts or gate_up[-2] % inputs or gate_up[-1] != hidden:
        rows = "I" if inputs == 1 else "2I"
        raise ValueError(
            f"gate_up has shape {list(gate_up)}; it must be [{e}{rows}, H], with x's H = {hidden}"
        )
    needed = (*gate_up[:-2], hidden, gate_up[-2] // inputs)
    if down != needed:
        raise ValueError(
            f"down has shape {list(down)}; with gate_up of shape {list(gate_up)} it must be "
            f"[{e}H, I] = {list(needed)}"
            + (", since the activation has no gate" if inputs == 1 else "")
        )
    meaning = "a row for each expert" if has_experts else "one value for each row of its weight"
    for name, bias, weight in ("gate_up_bias", biases[0], gate_up), ("down_bias", biases[1], down):
        if bias is not None:
            check_term(bias, name, weight[:-1], meaning)
