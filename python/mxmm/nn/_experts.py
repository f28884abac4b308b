"""`nn.Experts`: the packed weights of a mixture-of-experts layer, and their state dict."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from mxmm._functional.moe import LowRank, run_moe
from mxmm._tensor.activation import AnyActivation, shaped_like
from mxmm._tensor.checks import check_is_flag
from mxmm._tensor.formats import activation_format, check_columns
from mxmm._tensor.qtensor import QTensor
from mxmm.nn._module import PackedModule, describe_rounding

PROJECTIONS = ("gate_up", "down")
_DENSE_KEYS = ("gate_up_proj", "up_proj", "down_proj")


class Experts(PackedModule):
    """The routed experts of one layer, packed and frozen. It stands in for transformers' experts.

    The weights live in `gate_up_codes`, `gate_up_scales`, `gate_up_global_scale` and
    the same for `down`, which follow the module between devices but keep their dtypes.

    Args:
        gate_up: `[E, 2 * I, H]`, or `[E, I, H]` without a gate.
            Its tensors are held as in `Linear`.
        down: `[E, H, I]`, likewise.
        gate_up_bias: `[E, 2 * I]`. A plain tensor becomes a parameter that needs no gradient.
        down_bias: `[E, H]`, likewise.
        activation: As in `mxmm.moe`. It is a setting, and no part of the state dict.
        activations: Likewise.
        fast_accum: Likewise.
    """

    num_experts: int
    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None
    _biases: ClassVar[dict[str, str]] = {name: f"{name}_bias" for name in PROJECTIONS}

    def __init__(
        self,
        gate_up: QTensor,
        down: QTensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: AnyActivation = "swiglu",
        activations: str | None = None,
        fast_accum: bool = False,
    ) -> None:
        _check_weights(gate_up, down, activation)
        check_columns(activations, gate_up.shape[2], "gate_up")
        check_columns(activations, down.shape[2], "down")
        check_is_flag(fast_accum, "fast_accum")
        self._init_packed(down_bias.dtype if isinstance(down_bias, Tensor) else None)
        self.activation, self.num_experts = activation, down.shape[0]
        self.activations, self.fast_accum = activations, fast_accum
        self._hold_bias("gate_up_bias", gate_up_bias, gate_up.shape[:2])
        self._hold_bias("down_bias", down_bias, down.shape[:2])
        self._hold("gate_up", gate_up)
        self._hold("down", down)

    @property
    def gate_up(self) -> QTensor:
        """The weight, over this module's memory: `gate_up.copy_(...)` refreshes it in place."""
        return self._weight("gate_up")

    @property
    def down(self) -> QTensor:
        """The weight, over this module's memory: `down.copy_(...)` refreshes it in place."""
        return self._weight("down")

    def forward(
        self,
        hidden_states: Tensor,
        top_k_index: Tensor,
        top_k_weights: Tensor,
        *,
        updates: Mapping[str, LowRank] | None = None,
    ) -> Tensor:
        """`mxmm.moe` on `[T, H]` states, with expert ids and weights of `[T, top_k]`.

        `updates` is for the adapters that peft wraps round this module.
        """
        return run_moe(
            hidden_states,
            self.gate_up,
            self.down,
            top_k_index,
            top_k_weights,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            activation=self.activation,
            activations=self.activations,
            fast_accum=self.fast_accum,
            updates=updates,
        )

    def extra_repr(self) -> str:
        """The sizes and formats, for `print(model)`."""
        _, hidden, intermediate = self.down.shape
        formats = "/".join(dict.fromkeys(self._formats.values()))
        return (
            f"num_experts={self.num_experts}, hidden={hidden}, intermediate={intermediate}, "
            f"activation={self.activation}, format={formats}"
        ) + describe_rounding(self.activations, self.fast_accum)

    def _follow(self, activations: str | None) -> None:
        """Takes a whole model's setting, unless its blocks don't fit these experts."""
        multiple = activation_format(activations).k_multiple if activations else 1
        fits = all(k % multiple == 0 for k in self.down.shape[1:])
        self.activations = activations if fits else None

    def __getattr__(self, name: str) -> Any:
        if name in _DENSE_KEYS and self._is_loading:
            return torch.empty(0, device="meta")
        return super().__getattr__(name)

    def _describe_keys(self, prefix: str) -> str:
        return f"{prefix}* into Experts({self.extra_repr()})"

    def _respell(self, state: dict[str, Any], prefix: str, assigns: bool) -> None:
        name = prefix.removesuffix(".").rpartition(".")[2] or "experts"
        remedy = f"keep them dense with quantize_model(..., skip={name!r})"
        for key in state:
            if key in (prefix + each for each in _DENSE_KEYS):
                raise ValueError(f"{key} is dense; to load such experts, {remedy}")
            if key.startswith(prefix) and "." in key.removeprefix(prefix):
                raise ValueError(
                    f"{key} belongs to one expert, or to an adapter that these experts have not "
                    f"been given; add the adapter first, or {remedy}"
                )


def _check_weights(gate_up: QTensor, down: QTensor, activation: AnyActivation) -> None:
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, QTensor):
            raise TypeError(f"{name} is a {type(weight).__name__}; it must be a QTensor")
        if len(weight.shape) != 3 or weight.transposed:
            raise ValueError(f"{name} is {weight}; it must be [E, N, K], and not transposed")
    experts, hidden, intermediate = down.shape
    inputs = shaped_like(activation, gate_up.shape, down.shape).inputs
    needed = [experts, inputs * intermediate, hidden]
    if list(gate_up.shape) != needed or gate_up.device != down.device:
        raise ValueError(f"gate_up is {gate_up}; down is {down}, so it must be {needed} there too")


def with_row_scales(gate_up: QTensor) -> QTensor:
    """`gate_up` with a global scale for each row, if it has any.

    Gate and up may each have their own. This way the state dict's shapes don't depend on whether
    they do, and either kind can overwrite the other in place.
    """
    if gate_up.global_scale is None:
        return gate_up
    scale = gate_up.global_scale.expand(*gate_up.shape[:2], 1).contiguous()
    return QTensor(gate_up.format, gate_up.codes, gate_up.scales, scale)
