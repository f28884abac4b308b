"""Makes diffusers' own methods work on a model with packed layers."""

import os
import weakref
from collections import OrderedDict
from typing import Any

from diffusers import ModelMixin
from torch.nn import Module

from mxmm._checkpoints.dialects import native
from mxmm.integrations.adoption import HOOK_KEY, bind, holds_packed, models_around, unbind
from mxmm.integrations.diffusers.fusing import attentions_of, check_fused, fuse, fuse_model
from mxmm.integrations.libraries import integration
from mxmm.integrations.peft.checks import AdapterCheck


def converted(root: Module) -> None:
    """To be called when `root`, which may be only a part of a model, has other layers now."""
    inside = [each for each in root.modules() if isinstance(each, ModelMixin)]
    for model in dict.fromkeys([*inside, *models_around(root, ModelMixin)]):
        adopt(model)


def adopt(model: Any) -> None:
    """Changes this one model, and not its class."""
    attentions = attentions_of(model)
    if holds_packed(model):
        bind(model, save_pretrained=_save, state_dict=_state_dict)
        model._forward_pre_hooks[HOOK_KEY] = AdapterCheck(model)
        if hasattr(type(model), "fuse_qkv_projections"):
            bind(model, fuse_qkv_projections=fuse_model)
        for attention in attentions:
            bind(attention, fuse_projections=fuse)
            attention._forward_pre_hooks[HOOK_KEY] = check_fused
        return
    for module in (model, *attentions):
        unbind(module)
        module._forward_pre_hooks.pop(HOOK_KEY, None)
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
