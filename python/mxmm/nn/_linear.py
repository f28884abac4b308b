"""`nn.Linear`."""

from __future__ import annotations

from typing import Literal

import torch
from torch import Tensor

from mxmm._functional.quantize import quantize
from mxmm._tensor.qtensor import QTensor
from mxmm.nn._dense import dense_weight, shell_of
from mxmm.nn._layer import PackedLayer


class Linear(PackedLayer, torch.nn.Linear):  # type: ignore[override]
    """A `torch.nn.Linear` with a packed, frozen weight.

    The weight lives in `weight_codes`, `weight_scales` and `weight_global_scale`, which follow the
    module between devices but keep their dtypes. `weight` is a view of those.

    Args:
        weight: `[out_features, in_features]`. Its tensors are held, not copied, unless it shares
            scales with other rows, which loading this layer would then change.
        bias: `[out_features]`. A plain tensor becomes a parameter that needs no gradient.
        activations: As in `mxmm.linear`. It is a setting, and no part of the state dict.
        fast_accum: Likewise.
        dtype: What `weight.dtype` is to say. The default is the bias's, or else the weight's.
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
        fast_accum: bool = False,
    ) -> Linear:
        """A quantised copy of a `torch.nn.Linear`, or of transformers' `Conv1D`.

        `format`, `recipe` and `global_scale` mean what they do in `mxmm.quantize`, and
        `activations` and `fast_accum` what they do in `mxmm.linear`.
        """
        if isinstance(global_scale, Tensor):  # the weight is frozen
            global_scale = global_scale.detach()
        weight = quantize(dense_weight(linear), format, recipe=recipe, global_scale=global_scale)
        bias = None
        if isinstance(linear.bias, Tensor):
            bias = torch.nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
        return cls._in_place_of(linear, weight, bias, activations, fast_accum)

    @classmethod
    def _in_place_of(
        cls,
        dense: torch.nn.Module,
        weight: QTensor,
        bias: Tensor | None,
        activations: str | None,
        fast_accum: bool = False,
    ) -> Linear:
        layer = cls(
            weight,
            bias,
            activations=activations,
            fast_accum=fast_accum,
            dtype=dense_weight(dense).dtype,
        )
        vars(layer)["_shell"] = shell_of(dense)  # no child, as it is no part of the model
        return layer.train(dense.training)
