"""Packed modules that some models call, or some checkpoints scale, in a way of their own."""

from typing import Any

import torch
from torch import Tensor

from mxmm._functional.grouped import grouped_linear
from mxmm._tensor.qtensor import QTensor
from mxmm.nn._experts import Experts
from mxmm.nn._linear import Linear
from mxmm.nn._weight import view_of


class UnroutedExperts(Experts):
    """Llama 4's. Each expert is given every token, times a weight that is zero unless it is routed.

    Without biases, a row of zeros gives zeros, and a gate makes its gradient zero too. So those
    rows go to no expert, and only the routed experts' weights are read.
    """

    def forward(self, hidden_states: Tensor, **options: Any) -> Tensor:  # type: ignore[override]
        """`[E * T, H]`, expert by expert, to the same shape."""
        is_routed = (hidden_states != 0).any(-1).view(self.num_experts, -1)
        experts = torch.arange(self.num_experts, device=hidden_states.device)
        ids = torch.where(is_routed, experts[:, None], -1).view(-1, 1)
        return super().forward(hidden_states, ids, hidden_states.new_ones(ids.shape), **options)


class SmoothedLinear(Linear):
    """AWQ's. `weight` is for an input that has been multiplied by the buffer `pre_quant_scale`."""

    pre_quant_scale: Tensor

    @property
    def weight(self) -> Any:  # type: ignore[override]
        """As in `Linear`, but torch's products by it raise, as they would leave out the scale."""
        if self._is_loading:
            return super().weight
        return view_of(self._weight("weight"), self._dtype, needs_scaled_input=True)

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        """As in `Linear`. The scaled input is rounded to its own dtype."""
        return super().forward((input * self.pre_quant_scale).to(input.dtype))


class BlockDiagonalLinear(Linear):
    """DeepSeek-V4's. Each of `n_groups` equal runs of the weight's rows has an input of its own."""

    n_groups: int

    def forward(self, input: Tensor) -> Tensor:  # type: ignore[override]
        """`[..., n_groups, in_features]` to `[..., n_groups, out_features / n_groups]`."""
        groups, weight = self.n_groups, self._weight("weight")
        codes, scales, scale = weight.codes, weight.scales, weight.global_scale
        if scale is not None and scale.numel() > 1:
            scale = scale.reshape(groups, -1, 1)
        scales = None if scales is None else scales.unflatten(0, (groups, -1))
        stacked = QTensor(weight.format, codes.unflatten(0, (groups, -1)), scales, scale)
        rows = input.movedim(-2, 0).reshape(-1, self.in_features)
        ends = torch.arange(1, groups + 1, dtype=torch.int32, device=input.device)
        out = grouped_linear(
            rows,
            stacked,
            ends * (rows.shape[0] // groups),
            activations=self.activations,
            fast_accum=self.fast_accum,
        )
        shape = (groups, *input.shape[:-2], self.out_features // groups)
        return out.view(shape).movedim(0, -2)
