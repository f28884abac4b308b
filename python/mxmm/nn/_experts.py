"""`nn.Experts`: the packed weights of a mixture-of-experts layer, and their state dict."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxmm._functional.moe import check_activation, moe
from mxmm._tensor.qtensor import PARTS, QTensor, assembled, writable
from mxmm._tensor.sharing import neighbours
from mxmm.nn._layer import (
    SAVED_CODE_DTYPES,
    PackedModule,
    as_parameter,
    check_bias,
    held_weight,
    keeping_dtypes,
    saved_weight,
)

PROJECTIONS = ("gate_up", "down")


class Experts(PackedModule):
    """The routed experts of one layer, packed and frozen. It stands in for transformers' experts.

    The weights live in the buffers `gate_up_codes`, `gate_up_scales`, `gate_up_global_scale` and
    the same for `down`, which follow the module between devices but keep their dtypes.

    Args:
        gate_up: `[E, 2 * I, H]`. Its tensors are held as in `Linear`.
        down: `[E, H, I]`, likewise.
        gate_up_bias: `[E, 2 * I]`. A plain tensor becomes a parameter that needs no gradient.
        down_bias: `[E, H]`, likewise.
        activation: As in `mxmm.moe`. It is a setting, and no part of the state dict.
    """

    num_experts: int
    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None
    _shell: torch.nn.Module | None = None  # what quantize_model replaced, with empty weights

    def __init__(
        self,
        gate_up: QTensor,
        down: QTensor,
        *,
        gate_up_bias: Tensor | None = None,
        down_bias: Tensor | None = None,
        activation: str = "swiglu",
    ) -> None:
        super().__init__()
        _check_weights(gate_up, down)
        check_activation(activation)
        self.activation, self.num_experts = activation, down.shape[0]
        self._formats = {"gate_up": gate_up.format, "down": down.format}
        for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
            self._hold(name, weight)
            if bias is not None:
                check_bias(bias, *weight.shape[:2], name=f"{name}_bias")
            self.register_parameter(f"{name}_bias", as_parameter(bias))

    @property
    def gate_up(self) -> QTensor:
        """The weight, sharing this module's buffers: `gate_up.copy_(...)` refreshes it in place."""
        return self._weight("gate_up")

    @property
    def down(self) -> QTensor:
        """The weight, sharing this module's buffers: `down.copy_(...)` refreshes it in place."""
        return self._weight("down")

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """`mxmm.moe` on `[T, H]` states, with expert ids and weights of `[T, top_k]`."""
        return moe(
            hidden_states,
            self.gate_up,
            self.down,
            top_k_index,
            top_k_weights,
            gate_up_bias=self.gate_up_bias,
            down_bias=self.down_bias,
            activation=self.activation,
        )

    def extra_repr(self) -> str:
        """The sizes and formats, for `print(model)`."""
        _, hidden, intermediate = self.down.shape
        formats = "/".join(dict.fromkeys(self._formats.values()))
        return (
            f"num_experts={self.num_experts}, hidden={hidden}, intermediate={intermediate}, "
            f"activation={self.activation}, format={formats}"
        )

    def _weight(self, name: str) -> QTensor:
        codes, scales, global_scale = (getattr(self, f"{name}_{part}") for part in PARTS)
        self._announce()  # offloading replaces buffers unseen
        return assembled(self._formats[name], codes, scales, global_scale)

    def _weights(self) -> list[QTensor]:
        formats = vars(self).get("_formats", {})
        return [each for name in formats for each in held_weight(self, name, formats[name])]

    def _hold(self, name: str, weight: QTensor) -> None:
        weight = writable(weight, self)
        for part in PARTS:
            self.register_buffer(f"{name}_{part}", getattr(weight, part))
        self._announce()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Experts:
        super()._apply(keeping_dtypes(fn, self._buffers.values()), recurse)
        if self._shell is not None:
            self._shell._apply(fn)
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name, format in self._formats.items():
            key = f"{prefix}{name}_codes"
            destination[key] = destination[key].view(SAVED_CODE_DTYPES.get(format, torch.uint8))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *reports: Any
    ) -> None:
        # As in nn.Linear, the weights load whole or not at all, even with strict=False.
        strict, missing_keys, unexpected_keys, error_msgs = reports
        rest = dict(state_dict)
        taken = [prefix + name for name in self._buffers if prefix + name in rest]
        try:
            known = {prefix + name for name in (*self._buffers, *self._parameters)}
            for key in rest.keys() - known:
                if key.startswith(prefix) and key.count(".") > prefix.count("."):
                    raise ValueError(
                        f"{key} belongs to an adapter or to one expert, and packed experts take "
                        "neither; quantise with skip='experts'"
                    )
            if taken:
                self._load(self._take_weights(rest, prefix), rest, prefix, metadata)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load {prefix}* into Experts({self.extra_repr()}): {error}")
            return
        missing: list[str] = []
        super()._load_from_state_dict(
            rest, prefix, metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys.extend(key for key in missing if key not in taken)

    def _take_weights(self, state: dict[str, Any], prefix: str) -> dict[str, QTensor]:
        """Removes both weights from `state`. They have this module's formats and shapes."""
        weights = {}
        for name in PROJECTIONS:
            held = self._weight(name)
            saved = {f"{prefix}{name}_{p}": state.pop(f"{prefix}{name}_{p}", None) for p in PARTS}
            needed = [getattr(held, part) is not None for part in PARTS]
            weights[name] = saved_weight(saved, needed, held.format, held.shape)
        return weights

    def _load(
        self, weights: dict[str, QTensor], rest: dict[str, Any], prefix: str, metadata: Any
    ) -> None:
        _check_weights(**weights)
        for name, weight in weights.items():
            if (key := f"{prefix}{name}_bias") in rest:
                check_bias(rest[key], *weight.shape[:2], name=key)
        if metadata.get("assign_to_params_buffers"):
            for name, weight in weights.items():
                self._hold(name, weight)
            return
        if self.down.codes.is_meta != weights["down"].codes.is_meta:
            raise ValueError("only one of the two is on the meta device; load with assign=True")
        down = self.down
        down._copy_pairs(weights["down"], neighbours(down))  # raises now if the second copy would
        for name, weight in weights.items():
            self._weight(name).copy_(weight)


def _check_weights(gate_up: QTensor, down: QTensor) -> None:
    for name, weight in (("gate_up", gate_up), ("down", down)):
        if not isinstance(weight, QTensor):
            raise TypeError(f"{name} is a {type(weight).__name__}; it must be a QTensor")
        if len(weight.shape) != 3 or weight.transposed:
            raise ValueError(f"{name} is {weight}; it must be [E, N, K], and not transposed")
    experts, hidden, intermediate = down.shape
    needed = [experts, 2 * intermediate, hidden]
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
