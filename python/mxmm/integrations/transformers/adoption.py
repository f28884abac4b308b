"""Makes a transformers model with packed layers behave as a quantised one, and undoes that."""

import os
from pathlib import Path
from typing import Any

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from mxmm._checkpoints.dialects import native
from mxmm._checkpoints.tensors import CONFIG
from mxmm._convert.dequantize import unpack_model
from mxmm._convert.fuse import join_siblings
from mxmm.integrations.adoption import HOOK_KEY, Bound, bind, holds_packed, models_around, unbind
from mxmm.integrations.libraries import integration
from mxmm.integrations.peft.adoption import follow
from mxmm.integrations.peft.checks import AdapterCheck

ORIGIN = "_mxmm_origin"
CONVERSIONS = "_mxmm_conversions"  # of the checkpoint. Loading an adapter replaces the model's own.


def converted(root: Module) -> None:
    """To be called when `root`, which may be only a part of a model, has other layers now."""
    adopt(root)
    for model in models_around(root, PreTrainedModel):
        if holds_packed(model):
            _guard_saving(model)
        else:
            _release(model)
        if isinstance(vars(model).get("generate"), Bound):  # it was optimised with other layers
            join_siblings(root)


def adopt(root: Module) -> None:
    """Changes each transformers model in `root`, and not its class."""
    follow(root)
    models = [each for each in root.modules() if isinstance(each, PreTrainedModel)]
    inner = {part for model in models for part in model.modules() if part is not model}
    for model in models:
        if not holds_packed(model):
            _release(model)
            continue
        bind(model, save_pretrained=_save)
        if model not in inner:
            _guard_saving(model)
            _declare_quantised(model)


def _guard_saving(model: PreTrainedModel) -> None:
    """The inherited methods would put packed tensors under a config that calls them dense."""
    bind(model, save_pretrained=_save)
    model.config.quantization_config = integration("transformers", "quantizer").config_of(model)


def _declare_quantised(model: PreTrainedModel) -> None:
    """Trainer then refuses to train it without an adapter, which would leave most of it frozen."""
    if getattr(model, "hf_quantizer", None) is None:
        quantizer = integration("transformers", "quantizer").of_packed_model()
        vars(model).update(hf_quantizer=quantizer, quantization_method=native.METHOD)
    vars(model)["is_quantized"] = True
    # transformers refuses to cast such a model, but packed layers keep their dtypes.
    bind(model, half=Module.half, float=Module.float, dequantize=_dequantize)
    # peft calls the outer model's forward directly, past its hooks.
    model.base_model._forward_pre_hooks[HOOK_KEY] = AdapterCheck(model)


def _release(model: PreTrainedModel) -> None:
    """For a model that has no packed layer, or none any more."""
    was_ours = ORIGIN in vars(model) or isinstance(vars(model).get("save_pretrained"), Bound)
    unbind(model, "save_pretrained", "half", "float", "dequantize")
    model.base_model._forward_pre_hooks.pop(HOOK_KEY, None)
    if vars(model).get("quantization_method") == native.METHOD:
        for name in ("hf_quantizer", "quantization_method", "is_quantized"):
            vars(model).pop(name, None)
    if was_ours:
        vars(model.config).pop("quantization_config", None)
        bind(model, save_pretrained=_save_dense)


def _save(
    model: Module,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    keep_unused: bool = True,
    **kwargs: Any,
) -> None:
    options = {"is_main_process": is_main_process, **kwargs}
    integration("transformers", "save").save(model, os.fspath(save_directory), keep_unused, options)


def _save_dense(
    model: PreTrainedModel, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any
) -> None:
    """transformers would drop unused tensors, and leave packed files beside shards of its own."""
    origin = vars(model).get(ORIGIN)
    is_needed = (origin is not None and origin.unused) or Path(save_directory, CONFIG).exists()
    if is_needed and not kwargs.get("variant"):
        _save(model, save_directory, *args, **kwargs)
    else:
        kwargs.pop("keep_unused", None)
        type(model).save_pretrained(model, save_directory, *args, **kwargs)


def _dequantize(model: Module, dtype: torch.dtype | None = None) -> Module:
    """The inherited method would take the config's dtype, which no cast of the model updates."""
    unpack_model(model, dtype)
    converted(model)
    return model
