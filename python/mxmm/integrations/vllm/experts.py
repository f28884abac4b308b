"""Packed experts. They are cut and placed here: each model's loader knows only some layouts."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import FusedMoEMethodBase

from mxmm._checkpoints.scheme import Rules
from mxmm._functional.moe import moe
from mxmm._tensor.activation import NAMED, Activation
from mxmm._tensor.formats import PACKED
from mxmm.integrations.vllm.files import Files, Stored
from mxmm.integrations.vllm.parameters import (
    ARRIVED,
    CODES,
    SCALES,
    Packing,
    Settings,
    add_parameter,
    common_format,
)

GATE_UP, DOWN, BIAS = "w13_", "w2_", "bias"
_SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
_UNGATED = (("up_proj", "down_proj"), ("w1", "w2"))
_ALIGNMENT = 32  # of a rank's columns, so that rows of codes begin on 16 bytes


@dataclass(frozen=True)
class Piece:
    """A weight in the files: one projection, of one expert or of all."""

    stored: Stored
    target: str  # GATE_UP or DOWN
    halves: tuple[int, ...] = (0,)  # which of the target's runs of rows it holds


class MxmmExpertsMethod(FusedMoEMethodBase):
    """For the layer whose experts the files hold under the name `module`."""

    supports_pre_processed_weights = True

    def __init__(
        self, layer: Any, files: Files, rules: Rules, module: str, settings: Settings
    ) -> None:
        super().__init__(layer.moe_config)
        self.settings, self.activation = settings, _activation_of(layer)
        if reason := _obstacle(layer):
            raise ValueError(f"mxmm cannot serve the experts of {layer.layer_name}: {reason}")
        # Interleaved gates and ups are cut as one run of twice the rows.
        self.runs, self.step = (
            (1, 2) if self.activation.gates == "even" else (self.activation.inputs, 1)
        )
        is_stacked = not any(name.startswith(f"{module}.0.") for name in files.layers)
        self.pieces = (self._stacked if is_stacked else self._apart)(layer, files, rules, module)

        inner, ranks = self.moe.intermediate_size, self.moe.tp_size
        formats = {piece.stored.scheme.format for piece in self.pieces.values()}
        unit = max(_ALIGNMENT, *(PACKED[format].block for format in formats))
        # Ranks get whole blocks, so the last ones may get fewer, and keep zeros for the rest.
        self.inner = inner if ranks == 1 else -(-inner // (unit * ranks)) * unit
        self.start = min(self.moe.tp_rank * self.inner, inner)
        self.stop = min(self.start + self.inner, inner)
        self.packings = {}
        for target in (GATE_UP, DOWN):
            schemes = [p.stored.scheme for p in self.pieces.values() if p.target == target]
            keeps_blocks = target == DOWN or inner % PACKED["fp8_block"].block_rows == 0
            format = common_format({scheme.format for scheme in schemes}, keeps_blocks)
            if format is None:
                files.refuse(module, "has gate and up projections of different formats")
            self.packings[target] = Packing(format, any(s.global_scale for s in schemes), target)

    def _shape(self, target: str, inner: int, inputs: int) -> tuple[int, int]:
        hidden = self.moe.hidden_dim
        return (hidden, inner) if target == DOWN else (inputs * inner, hidden)

    def _apart(self, layer: Any, files: Files, rules: Rules, module: str) -> dict[str, Piece]:
        """By the name of an expert's matrix."""
        for roles in _SPELLINGS if self.activation.gates else _UNGATED:
            if all(f"{module}.0.{role}" in files.layers for role in roles):
                break
        else:
            files.refuse(f"{module}.0", f"lacks some of the matrices {', '.join(_SPELLINGS[0])}")
        if self.moe.has_bias or self.step > 1:
            files.refuse(module, "has biases or interleaved gates, so it must hold stacked experts")
        pieces = {}
        for place, role in enumerate(roles):
            name, target = f"{module}.0.{role}", DOWN if role == roles[-1] else GATE_UP
            stored, shape = (
                files.matrix(name, rules),
                self._shape(target, self.moe.intermediate_size, 1),
            )
            if stored.shape != shape:
                files.refuse(name, f"has shape {list(stored.shape)}; the model needs {list(shape)}")
            pieces[role] = Piece(stored, target, (0 if target == DOWN else place,))
        return pieces

    def _stacked(self, layer: Any, files: Files, rules: Rules, module: str) -> dict[str, Piece]:
        """By the suffix of each tensor. Only the shapes show if the files hold `[E, K, N]`."""
        held = files.layers[module]

        def piece(target: str, projection: str, is_turned: bool) -> Piece:
            parameter = (
                f"{projection}_proj" if self.activation.gates or target == DOWN else "up_proj"
            )
            schemes = rules.candidates([f"{module}.{projection}", module], [])
            if parameter in held:
                schemes = [scheme.beside_parameter(parameter, is_turned) for scheme in schemes]
            else:
                schemes = [scheme.of_experts(projection) for scheme in schemes if scheme.stacks]
            shape = self._shape(target, self.moe.intermediate_size, self.activation.inputs)
            stored = files.stored(module, schemes, (self.moe.num_experts, *shape))
            if self.moe.has_bias:
                bias = f"{projection}_bias" if f"{projection}_bias" in held else f"{parameter}_bias"
                stored = replace(stored, extras=(bias,))
            return Piece(stored, target, (0,) if target == DOWN else tuple(range(self.runs)))

        def both(is_turned: bool) -> dict[str, Piece]:
            pieces = piece(GATE_UP, "gate_up", is_turned), piece(DOWN, "down", is_turned)
            return {suffix: each for each in pieces for suffix in each.stored.suffixes}

        try:
            return both(layer.is_fused_checkpoint_transposed)
        except ValueError:
            return both(not layer.is_fused_checkpoint_transposed)

    def maybe_roundup_sizes(self, hidden_size: int, *_: Any) -> tuple[int, int]:
        return hidden_size, self.inner

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def create_weights(
        self, layer: Any, num_experts: int, params_dtype: torch.dtype, **_: Any
    ) -> None:
        for target, packing in self.packings.items():
            shape = (num_experts, *self._shape(target, self.inner, self.activation.inputs))
            packing.create(layer, shape, _place)
            layer.register_parameter(target + BIAS, None)
            if self.moe.has_bias:
                add_parameter(layer, target + BIAS, shape[:-1], params_dtype, _place)

    def load(self, layer: Any, piece: Piece, place: int, parts: dict[str, Tensor]) -> None:
        """Puts this rank's share of one expert's `parts` at that place among its experts."""
        format = PACKED[self.packings[piece.target].format]
        for name, part in parts.items():
            parameter = getattr(layer, piece.target + name)
            if piece.target == DOWN:
                if name in (CODES, SCALES):
                    shape_of = format.codes_shape if name == CODES else format.scales_shape
                    start, stop = (shape_of([k])[0] for k in (self.start, self.stop))
                    part = part[:, start:stop] if self.start < self.stop else part[:, :0]  # noqa: PLW2901
                elif name == BIAS and self.moe.tp_rank > 0:  # the ranks' results are added up
                    part = torch.zeros_like(part)  # noqa: PLW2901
                parameter.weight_loader(parameter, part, place, 0)
                continue
            per_entry = format.block_rows if name == SCALES else 1
            start, stop, run = (
                -(-rows * self.step // per_entry) for rows in (self.start, self.stop, self.inner)
            )
            for half, rows in zip(piece.halves, part.chunk(len(piece.halves)), strict=True):
                parameter.weight_loader(parameter, rows[start:stop], place, half * run)

    def process_weights_after_loading(self, layer: Any) -> None:
        for target, packing in self.packings.items():
            rows, _ = self._shape(target, self.stop - self.start, self.activation.inputs)
            experts = len(getattr(layer, target + ARRIVED))
            packing.check_arrived(layer, layer.layer_name, experts * rows)

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *_: Any, **__: Any
    ) -> Tensor:
        """vLLM runs any shared experts itself, and adds up the ranks' results."""
        if layer.expert_map is not None:  # other ranks' experts become -1, which adds nothing
            topk_ids = layer.expert_map[topk_ids].masked_fill(topk_ids < 0, -1)
        if layer.apply_router_weight_on_input:
            x, topk_weights = x * topk_weights.to(x.dtype), torch.ones_like(topk_weights)
        with self.settings.mode():
            return moe(
                x,
                self.packings[GATE_UP].weight(layer),
                self.packings[DOWN].weight(layer),
                topk_ids,
                topk_weights,
                gate_up_bias=getattr(layer, GATE_UP + BIAS),
                down_bias=getattr(layer, DOWN + BIAS),
                activation=self.activation,
                activations=self.settings.activations,
            )


def _place(param: Tensor, loaded_weight: Tensor, expert: int, row: int) -> None:
    """The parameters' `weight_loader`. vLLM's reloading needs the first two names."""
    rows = param.data[expert, row : row + len(loaded_weight)]
    rows[tuple(map(slice, loaded_weight.shape))].copy_(loaded_weight)


def _obstacle(layer: Any) -> str | None:
    if layer.moe_config.is_lora_enabled:
        return (
            "adapters cannot cover packed experts; name the other layers, as in "
            "--lora-target-modules qkv_proj o_proj"
        )
    if layer.moe_config.moe_parallel_config.enable_eplb:
        return "it does not move experts between ranks; drop --enable-eplb"
    if layer.expert_map_manager.num_fused_shared_experts:
        return "shared experts are stacked with them"
    if layer.apply_router_weight_on_input and layer.top_k > 1:
        return "several routing weights multiply each input"
    return None


def _activation_of(layer: Any) -> Activation:
    """As vLLM's `apply_moe_activation` reads the name and its constants."""
    name, limit = layer.activation.value, layer.swiglu_limit
    if name == "silu":
        return Activation(limit=limit or None)
    if name == "swiglustep":
        return Activation(limit=limit or 7, limit_after=True)
    if name == "swigluoai":
        return NAMED["gpt_oss"]
    if name == "swigluoai_uninterleave":
        slope, offset = layer.swiglu_alpha or 1, layer.swiglu_beta or 0
        return Activation(slope=slope, limit=limit, up_offset=offset)
    if name in ("gelu", "gelu_tanh"):
        return Activation(name)
    if name.endswith("_no_mul"):
        return NAMED[name.removesuffix("_no_mul")]
    raise ValueError(
        f"the experts of {layer.layer_name} use the activation {name}, which mxmm lacks"
    )
