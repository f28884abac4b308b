"""Modules that hold packed weights."""

from __future__ import annotations

import sys
from typing import Literal

import torch
from torch import Tensor

from mxmm._ops.quantize import quantize
from mxmm.nn._dense import dense_weight
from mxmm.nn._experts import Experts
from mxmm.nn._layer import PackedLayer

__all__ = ["Experts", "Linear"]


class Linear(PackedLayer):
    """`torch.nn.Linear` with a packed, frozen weight.

    The weight lives in the buffers `weight_codes`, `weight_scales` and `weight_global_scale`, which
    follow the module between devices but keep their dtypes.

    Args:
        weight: `[out_features, in_features]`. Its tensors are held, not copied, unless it shares
            scales with other rows, which loading this layer would then change.
        bias: `[out_features]`. A plain tensor becomes a parameter that needs no gradient.
        activations: As in `mxmm.linear`. It is a setting, and no part of the state dict.
    """

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Module,
        format: str,
        *,
        recipe: str | None = None,
        global_scale: Literal["tensor", "row"] | Tensor = "tensor",
        activations: str | None = None,
    ) -> Linear:
        """A quantised copy of a `torch.nn.Linear`, or of transformers' `Conv1D`.

        `format`, `recipe` and `global_scale` mean what they do in `mxmm.quantize`, and
        `activations` what it does in `mxmm.linear`.
        """
        if isinstance(global_scale, Tensor):  # the weight is frozen
            global_scale = global_scale.detach()
        weight = quantize(dense_weight(linear), format, recipe=recipe, global_scale=global_scale)
        bias = None
        if isinstance(linear.bias, Tensor):
            bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return cls(weight, bias, activations=activations).train(linear.training)

    # A workaround, and no part of the interface. peft adapts only what isinstance takes for a
    # torch.nn.Linear, and registers other layers only on each LoraConfig. Deriving from that class
    # would break the programs that use isinstance to find the layers that are still dense.
    @property
    def __class__(self) -> type:
        caller = sys._getframe().f_back
        in_peft = caller is not None and caller.f_globals.get("__name__", "").startswith("peft.")
        return torch.nn.Linear if in_peft else type(self)

    @__class__.setter
    def __class__(self, value: type) -> None:
        vars(object)["__class__"].__set__(self, value)
