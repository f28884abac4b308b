"""Makes diffusers' own methods work on a model with packed layers."""

import os
import weakref
from collections import OrderedDict
from typing import Any

from diffusers import ModelMixin
from torch.nn import Module

from mxmm._checkpoints.dialects import native
from mxmm._tensor.rows import join_rows
from mxmm.integrations.adoption import bind, holds_packed, models_around, unbind
from mxmm.integrations.libraries import integration
from mxmm.nn import Linear
from mxmm.nn._dense import linear_base
from mxmm.nn._variants import SmoothedLinear

# The layers that `fuse_projections` adds to an attention, and those whose rows each has.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def converted(root: Module) -> None:
    """To be called when `root`, which may be only a part of a model, has other layers now."""
    inside = [each for each in root.modules() if isinstance(each, ModelMixin)]
    for model in dict.fromkeys([*inside, *models_around(root, ModelMixin)]):
        adopt(model)


def adopt(model: Any) -> None:
    """Changes this one model, and not its class."""
    attentions = [each for each in model.modules() if hasattr(type(each), "fuse_projections")]
    if holds_packed(model):
        bind(model, save_pretrained=_save, state_dict=_state_dict)
        for attention in attentions:
            bind(attention, fuse_projections=_fuse)
        return
    for module in (model, *attentions):
        unbind(module)
    if vars(model).get("quantization_method") == native.METHOD:
        for name in ("hf_quantizer", "quantization_method"):
            vars(model).pop(name, None)
        set_quantization_config(model, None)


def set_quantization_config(model: Any, described: dict[str, Any] | None) -> None:
    """A model's config is frozen, and has no way to lose a key."""
    members = {key: value for key, value in model.config.items() if key != "quantization_config"}
    members |= {} if described is None else {"quantization_config": described}
    vars(model)["_internal_dict"] = type(model.config)(members)


def _save(
    model: Module,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    **kwargs: Any,
) -> None:
    options = {"is_main_process": is_main_process, **kwargs}
    integration("diffusers", "pretrained").save(model, os.fspath(save_directory), options)


def _fuse(attention: Any, *args: Any, **kwargs: Any) -> None:
    """diffusers copies the joined rows into a dense layer, which is then swapped too."""
    if any(isinstance(each, SmoothedLinear) for each in attention.children()):
        return  # such a layer has an input of its own
    type(attention).fuse_projections(attention, *args, **kwargs)
    for name, sources in _FUSED.items():
        dense = attention._modules.get(name)
        layers = [attention._modules.get(source) for source in sources]
        if linear_base(dense) and all(isinstance(each, Linear) for each in layers):
            weight = join_rows([each._weight("weight") for each in layers])
            rounding = (layers[0].activations, layers[0].fast_accum)
            packed = Linear._in_place_of(dense, weight, dense.bias, *rounding)
            setattr(attention, name, packed)


def _state_dict(model: Module, *args: Any, **kwargs: Any) -> Any:
    if not args and kwargs.get("destination") is None:
        kwargs["destination"] = _State(model)
    return type(model).state_dict(model, *args, **kwargs)


class _State(OrderedDict[str, Any]):
    """Also answers for a packed layer's `weight`, whose shape FLUX's LoRA loader looks up here."""

    def __init__(self, model: Module | None = None) -> None:
        super().__init__()
        self._metadata: dict[str, Any] = OrderedDict()
        self.model = None if model is None else weakref.ref(model)

    def __missing__(self, key: str) -> Any:
        name, _, attribute = key.rpartition(".")
        model = None if self.model is None else self.model()
        is_packed = f"{key}_codes" in self or f"{name}.base_layer.weight_codes" in self
        if model is None or attribute != "weight" or not is_packed:
            raise KeyError(key)
        return model.get_submodule(name).weight

    def copy(self) -> Any:
        return OrderedDict(self)

    def __reduce__(self) -> Any:
        return OrderedDict, (), {"_metadata": self._metadata}, None, iter(self.items())
