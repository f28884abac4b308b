"""`fuse_projections`: finds the packed layers that read the same input, and joins them."""

import warnings
from collections import Counter, defaultdict
from typing import Any

from torch.nn import Module

from mxmm._convert.joins import SIBLINGS
from mxmm._convert.pack import Model
from mxmm._tensor.formats import PACKED
from mxmm.nn._joined import Joined, watch
from mxmm.nn._layer import PackedLayer
from mxmm.nn._variants import SmoothedLinear


def fuse_projections(model: Model) -> Model:
    """Makes packed q/k/v and gate/up projections one call each, in place.

    That applies in compiled code and in captured CUDA graphs, when gradients are off. Eager code,
    where it would cost the host more than it saves, calls the layers one by one as before.

    The layers keep their names, global scales and state dict, and their weights become views of
    one tensor. One warning names the packed projections that stay apart. Call this before
    capturing CUDA graphs, since it moves the weights.

    Args:
        model: The model, which is also returned.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    parents, apart = join_siblings(model)
    for parent in parents:
        watch(parent)
    if apart:
        warnings.warn(
            f"fuse_projections leaves these layers apart: {', '.join(apart)}. Fused layers have "
            "the same format, input features, activations, fast_accum and device, share their "
            "weights with no other layer, and in fp8_block have multiples of 128 rows.",
            stacklevel=2,
        )
    return model


def join_siblings(model: Module) -> tuple[list[Module], list[str]]:
    """Moves their weights side by side. Returns their parents, and the names of the others."""
    modules = dict(model.named_modules())
    holders = Counter(
        _memory(layer)
        for parent in modules.values()
        for layer in parent._modules.values()
        if isinstance(layer, PackedLayer)
    )
    parents, apart = [], []
    for path, parent in modules.items():
        for names in SIBLINGS:
            found = {name: _packed(parent._modules.get(name)) for name in names}
            layers = {name: layer for name, layer in found.items() if layer is not None}
            if len(layers) < 2:
                continue
            if any(layer._joined for layer in layers.values()):
                parents.append(parent)
                continue
            alike = defaultdict(list)
            for name, layer in layers.items():
                if holders[_memory(layer)] <= 1:  # joining would cut a tie
                    rounding = (layer.activations, layer.fast_accum)
                    alike[layer.format, layer.in_features, rounding].append(name)
            chosen = max(alike.values(), key=len, default=[])
            if _can_join([layers[name] for name in chosen]):
                has_query = len(names) == 3 and chosen[0] == names[0]
                _join([layers[name] for name in chosen], has_query)
                parents.append(parent)
            apart += [f"{path}.{name}".lstrip(".") for name in layers if not layers[name]._joined]
    return parents, apart


def _memory(layer: PackedLayer) -> object:
    """The same for layers that are tied."""
    codes = layer.weight_codes
    return id(codes) if codes.is_meta or not codes.numel() else (codes.device, codes.data_ptr())


def _packed(module: Any) -> PackedLayer | None:
    """The packed layer that `module` is, or that it wraps as peft's adapters do."""
    layer = getattr(module, "base_layer", module)
    is_plain = isinstance(layer, PackedLayer) and not isinstance(layer, SmoothedLinear)
    return layer if is_plain else None  # a smoothed one has an input of its own


def _can_join(layers: list[PackedLayer]) -> bool:
    return (
        len(layers) > 1
        and len({layer.weight_codes.device for layer in layers}) == 1
        and all(layer.out_features % PACKED[layer.format].block_rows == 0 for layer in layers[:-1])
    )


def _join(layers: list[PackedLayer], has_query: bool) -> None:
    group = Joined(layers, PACKED[layers[0].format].id, has_query)
    for index, layer in enumerate(layers):
        layer._joined = (group, index)
