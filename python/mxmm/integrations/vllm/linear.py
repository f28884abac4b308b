"""Packed linear layers and output layers. vLLM's own loaders join and shard their rows."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from vllm.model_executor.layers.linear import LinearMethodBase, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead
from vllm.model_executor.parameter import BlockQuantScaleParameter

from mxmm._checkpoints.weights import INPUT_SCALES
from mxmm._functional.linear import linear
from mxmm._functional.mlp import mlp
from mxmm._tensor.formats import PACKED
from mxmm.integrations.vllm.files import Stored
from mxmm.integrations.vllm.gating import Gate, Parent, find_gate
from mxmm.integrations.vllm.parameters import (
    ARRIVED,
    CODES,
    GLOBAL_SCALE,
    SCALES,
    Packing,
    Settings,
    add_parameter,
    common_format,
)

INPUT_SCALE = "qweight_input_scale"


def obstacle(layer: Any, parts: Sequence[Stored | None]) -> str | None:
    """Why `layer` cannot hold these weights of the files packed. None stands for a dense one."""
    packed = [part for part in parts if part]
    if len(packed) < len(parts) or not common_format({p.scheme.format for p in packed}, False):
        return "vLLM joins it with a weight of another format"
    if len(packed) > 1 and any(INPUT_SCALES in part.extras for part in packed):
        return f"vLLM joins it with other weights, and they have their own {INPUT_SCALES}"
    if getattr(layer, "padding_size", 0) and not isinstance(layer, ParallelLMHead):
        return "vLLM pads it"
    columns = getattr(layer, "input_size_per_partition", layer.input_size)
    block = PACKED[packed[0].scheme.format].block
    if block and columns != layer.input_size and columns % block:
        return f"each rank gets {columns} of its columns, which cuts its blocks of {block}"
    return None


class MxmmLinearMethod(LinearMethodBase):
    """For one layer, which the files' `parts` make up."""

    supports_pre_processed_weights = True

    def __init__(self, layer: Any, parts: Sequence[Stored], settings: Settings) -> None:
        self.settings = settings
        self.scales_input = INPUT_SCALES in parts[0].extras
        sizes = layer.output_partition_sizes
        is_whole = len(sizes) == 1 and sizes[0] == layer.output_size
        keeps_blocks = not isinstance(layer, ParallelLMHead) and (
            is_whole or all(size % PACKED["fp8_block"].block_rows == 0 for size in sizes)
        )
        format = common_format({part.scheme.format for part in parts}, keeps_blocks)
        assert format is not None
        self.packing = Packing(format, any(part.scheme.global_scale for part in parts))
        self.parent: Parent | None = None  # until the weights are first loaded
        self.gate: Gate | None = None  # whose product and activation this layer runs too
        self.is_gate = False

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        loader, columns = attributes["weight_loader"], input_size_per_partition
        self.packing.create(layer, (sum(output_partition_sizes), columns), loader)
        for name in (CODES, SCALES, GLOBAL_SCALE, ARRIVED):
            if (parameter := getattr(layer, name)) is not None:
                parameter.output_dim = 0
                if name in (CODES, SCALES):
                    parameter.input_dim = 1
        if (format := PACKED[self.packing.format]).block_rows > 1:
            layer.weight_block_size = [format.block_rows, format.block]
            blocks = BlockQuantScaleParameter(
                data=getattr(layer, SCALES).data, output_dim=0, input_dim=1, weight_loader=loader
            )
            layer.register_parameter(SCALES, blocks)
        if self.scales_input:
            add_parameter(layer, INPUT_SCALE, [columns], params_dtype, loader, input_dim=0)
        if isinstance(layer, RowParallelLinear) and self.settings.fuses:
            self.parent = Parent(layer)

    def tie_weights(self, layer: Module, embed_tokens: Module) -> Module:
        """An output layer that the files hold packed is a weight of its own."""
        return layer

    def process_weights_after_loading(self, layer: Any) -> None:
        rows = getattr(layer, "num_org_embeddings_per_partition", sum(layer.output_partition_sizes))
        self.packing.check_arrived(layer, layer.prefix, rows)
        if self.parent is not None:
            gate, self.parent = find_gate(self.parent.found(), layer), None
            if gate and _is_plain(gate.layer.quant_method) and _is_plain(self):
                gate.remove_activation()
                self.gate, gate.layer.quant_method.is_gate = gate, True

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.is_gate:
            return x
        if self.scales_input:
            x = x * getattr(layer, INPUT_SCALE)
        weight, activations = self.packing.weight(layer), self.settings.activations
        with self.settings.mode():
            if self.gate is None:
                return linear(x, weight, bias, activations=activations)
            first = self.gate.layer
            return mlp(
                x,
                first.quant_method.packing.weight(first),
                weight,
                gate_up_bias=first.bias,
                down_bias=bias,
                activation=self.gate.activation,
                activations=activations,
            )


def _is_plain(method: Any) -> bool:
    return isinstance(method, MxmmLinearMethod) and not method.scales_input
