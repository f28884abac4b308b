"""Swaps a model's dense linear layers and experts for packed ones."""

import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter, TransformerEncoder, TransformerEncoderLayer
from tqdm.auto import tqdm

from mxmm._convert.dense_experts import dense_projection, form_of, is_dense_experts, standing_in
from mxmm._convert.dense_linear import layer_in_place_of
from mxmm._convert.joins import joined_layers
from mxmm._convert.survey import survey
from mxmm._functional.quantize import quantize
from mxmm._ops.quantize import needs_global_scale
from mxmm._tensor.formats import Format
from mxmm._tensor.qtensor import PARTS, QTensor
from mxmm._tensor.settings import Settings
from mxmm.nn import Linear
from mxmm.nn._dense import dense_weight, linear_base
from mxmm.nn._experts import PROJECTIONS, with_row_scales

Model = TypeVar("Model", bound=Module)
# What is packed at one go: one module's experts, or the weights that share a global scale. Each
# is given by all the names that it has.
Batch = list[list[str]]

# The least that a typical weight may be, in units of a shared global scale. Below this, e4m3 codes
# and block scales are subnormal, and lose bits.
_LEAST_TYPICAL = 2.0**-4


def pack_model(
    model: Module,
    settings: Settings,
    progress: bool,
    calibrate: Callable[["Packer"], None] | None = None,
) -> None:
    """`quantize_model`, for a model of no library in particular.

    `calibrate` may round weights ahead, while the model is still unchanged.
    """
    if not isinstance(model, Module) or isinstance(model, torch.nn.Linear) or linear_base(model):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a torch.nn.Module that contains the "
            "layers (mxmm.nn.Linear.from_linear converts a single one)"
        )
    packer = Packer(model, settings)
    first = (model.get_submodule(batch[0][0]) for batch in packer.batches)
    for device in {next(module.parameters()).device for module in first}:
        packer.try_on(device)
    if packer.survey.refused:
        warnings.warn(packer.survey.warning(), stacklevel=3)
    if calibrate is not None:
        calibrate(packer)
    for name in packer.survey.reserved:
        hook = partial(_expand_saved_weight, settings.format)
        model.get_submodule(name).register_load_state_dict_pre_hook(hook)
    for batch in tqdm(packer.batches, f"Quantising to {settings.format}", disable=not progress):
        packer.pack(batch)


class Packer:
    """Plans from a model's shapes alone, so the weights may arrive later, a batch at a time."""

    def __init__(self, model: Module, settings: Settings, skipped: Collection[Module] = ()) -> None:
        self.model, self.settings, self.survey = model, settings, survey(model, settings, skipped)
        self.quantize = partial(
            quantize,
            format=settings.format,
            recipe=settings.plain_recipe,
            global_scale=settings.global_scale,
        )
        self.is_narrow = any(p.itemsize == 2 for p in model.parameters())
        ties = {names[0]: names for names in self.survey.linears}
        features = {name: dense_weight(model.get_submodule(name)).shape[1] for name in ties}
        shares = settings.global_scale == "tensor" and needs_global_scale(settings.traits)
        groups = joined_layers(features) if shares else []
        self.batches: list[Batch] = [[ties.pop(name) for name in group] for group in groups]
        self.batches += [[names] for names in (*ties.values(), *self.survey.experts)]
        self.ahead: dict[tuple[Module, str], QTensor] = {}

    def try_on(self, device: torch.device | str | int) -> torch.device:
        """Raises if this build cannot serve the device, and else gives it with its index."""
        row = torch.ones(1, self.settings.traits.k_multiple, dtype=torch.float32, device=device)
        return self.quantize(row).device

    def shared_scale(self, batch: Batch) -> Tensor | None:
        """The global scale of these linear layers, if they have one in common."""
        weights = [dense_weight(self.model.get_submodule(names[0])) for names in batch]
        return _shared_scale(weights, self.settings.traits) if len(batch) > 1 else None

    def quantize_under(self, dense: Tensor, scale: Tensor | None) -> QTensor:
        """With what `shared_scale` gave."""
        given: Any = {} if scale is None else {"global_scale": scale.to(dense.device)}
        return self.quantize(dense, **given)

    def pack_ahead(self, experts: Module, projection: str) -> None:
        """Quantises and releases one weight of these experts, which are to be packed later."""
        self.ahead[experts, projection] = self.quantize(dense_projection(experts, projection))
        key = form_of(experts).key(projection)
        experts._parameters[key] = Parameter(getattr(experts, key).to("meta"))

    def pack(self, batch: Batch, after_each: Callable[[], None] = lambda: None) -> None:
        """Swaps the modules. Each dense weight is released as soon as its own is swapped."""
        if is_dense_experts(self.model.get_submodule(batch[0][0])):
            self._pack_experts(batch[0])
            after_each()
            return
        scale = self.shared_scale(batch)
        for names in batch:
            self._pack_linears(names, scale)
            after_each()

    def _take(
        self, module: Module, name: str, dense: Tensor, scale: Tensor | None = None
    ) -> QTensor:
        """What `dense` was rounded to ahead, or else is now."""
        weight = self.ahead.pop((module, name), None)
        if weight is None:
            return self.quantize_under(dense, scale)
        return weight if dense.is_meta else weight.to(dense.device)

    def _pack_linears(self, names: list[str], scale: Tensor | None) -> None:
        layers = {name: self.model.get_submodule(name) for name in names}
        dense = dense_weight(layers[names[0]])
        weight, packed = self._take(layers[names[0]], "weight", dense, scale), {}
        for layer in layers.values():
            packed[layer] = layer_in_place_of(layer, weight, self.settings.activations)
            if self.is_narrow and dense.dtype == torch.float32:
                packed[layer]._casts_input = True
        for name, layer in layers.items():
            place(self.model, name, packed[layer])

    def _pack_experts(self, names: list[str]) -> None:
        dense = self.model.get_submodule(names[0])
        gate_up, down = (
            self._take(dense, name, dense_projection(dense, name)) for name in PROJECTIONS
        )
        gate_up = with_row_scales(gate_up)
        packed = standing_in(dense, gate_up, down, self.settings.activations)
        for name in names:
            self.model.set_submodule(name, packed)


def place(model: Module, name: str, layer: Linear) -> None:
    """Also takes the modules above it off torch's fused encoder, which needs dense weights."""
    model.set_submodule(name, layer)
    parts = name.split(".")
    for depth in range(len(parts)):
        ancestor = model.get_submodule(".".join(parts[:depth]))
        if isinstance(ancestor, TransformerEncoderLayer):
            ancestor.activation_relu_or_gelu = 0
        elif isinstance(ancestor, TransformerEncoder):
            ancestor.use_nested_tensor = False


def _shared_scale(weights: list[Tensor], format: Format) -> Tensor | None:
    """One global scale for all these weights, unless the largest would drown another."""
    if any(weight.is_meta for weight in weights):
        return None
    weights = [weight.detach() for weight in weights]
    own = [torch.ops.mxmm._global_scale(weight, format.id, False).cpu() for weight in weights]
    scale = torch.stack(own).max()
    for weight, alone in zip(weights, own, strict=True):
        if scale > 2 * alone:
            sample = weight[:: max(len(weight) // 256, 1)].double()  # the whole would be a copy
            if 0 < sample.square().mean().sqrt().cpu() < _LEAST_TYPICAL * scale:
                return None
    return scale


def _expand_saved_weight(
    format: str, layer: Module, state: dict[str, Any], prefix: str, *_: Any
) -> None:
    """Version 1 of state dicts has the layers packed that `quantize_model` now reserves."""
    if f"{prefix}weight_codes" in state:
        parts: Any = [state.pop(f"{prefix}weight_{part}", None) for part in PARTS]
        state[f"{prefix}weight"] = QTensor(format, *parts).dequantize()
