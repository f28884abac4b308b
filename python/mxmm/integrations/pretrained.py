"""`from_pretrained` and `save_pretrained`. A library is imported when a call needs it."""

import os
from pathlib import Path
from typing import Any

from torch.nn import Module

from mxmm._checkpoints.notes import SAVED
from mxmm._convert.fuse import fuse_projections
from mxmm._tensor.formats import activation_format
from mxmm.integrations.libraries import integration
from mxmm.nn import Experts, Linear

SINGLE_FILE_SUFFIXES = (".safetensors", ".sft")


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    activations: str | None = SAVED,
    fuse: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads a quantised transformers or diffusers model, with its weights still packed.

    It reads what ModelOpt, compressed-tensors, Quark and `save_pretrained` write, block FP8, and
    gpt-oss's MXFP4; and ComfyUI's and Black Forest Labs' single files.

    Args:
        name_or_path: A folder, or the name of a model on the Hugging Face hub; or the path of a
            diffusion model's single file, or a link to one on the hub.
        activations: As in `mxmm.linear`, for all packed layers and experts. By default each has
            the setting that mxmm saved it with; None turns that off. Other producers' calibration
            of activations is not applied.
        fuse: Whether to call `fuse_projections` on the model.
        **kwargs: As in transformers' `from_pretrained`: `dtype`, `device_map`, `revision`, ...
            With a `QuantConfig` as `quantization_config`, a dense checkpoint is packed as it loads.
            For a single file they are those of diffusers' `from_single_file`, such as `config`, and
            `layout` for a file that doesn't show its own.

    Returns:
        The model that the config's `architectures` names, with an `mxmm.nn.Linear` for each
        quantised linear layer and an `mxmm.nn.Experts` for each layer's quantised experts.
    """
    if activations not in (None, SAVED):
        activation_format(activations)
    name, wants_report = os.fspath(name_or_path), kwargs.pop("output_loading_info", False)
    if _is_single_file(name, kwargs):
        if wants_report:
            raise TypeError("diffusers has no output_loading_info for a single file")
        rounding = None if activations == SAVED else activations
        model = integration("diffusers", "single_file.loading").load(name, rounding, kwargs)
        return fuse_projections(model) if fuse else model
    files = integration("transformers", "source")
    source = files.Source(
        name, {key: kwargs.pop(key) for key in files.HUB_OPTIONS if key in kwargs}
    )
    if source.config["_class_name"] and not source.config["architectures"]:
        options = {**source.options, **kwargs, "output_loading_info": True}
        model, report = integration("diffusers", "pretrained").load(name, source.config, options)
    else:
        model, report = integration("transformers", "load").load(source, activations, fuse, kwargs)
    if activations != SAVED:
        for layer in model.modules():
            if isinstance(layer, Linear):
                layer.activations = activations
            elif isinstance(layer, Experts):
                layer._follow(activations)
    if fuse:
        fuse_projections(model)
    return (model, report) if wants_report else model


def _is_single_file(name: str, options: dict[str, Any]) -> bool:
    """Whether this path or link is a whole model, and no folder or a file of one."""
    path = Path(name)
    if path.suffix not in SINGLE_FILE_SUFFIXES or path.is_dir():
        return False
    is_part = path.name.startswith(("model", "diffusion_pytorch_model"))
    return "config" in options or not (is_part and path.with_name("config.json").exists())


def save_pretrained(
    model: Module,
    save_directory: str | os.PathLike[str],
    *,
    keep_unused: bool = True,
    **kwargs: Any,
) -> None:
    """Saves a transformers or diffusers model with packed layers. It loads back bit for bit.

    transformers, vLLM and SGLang get the same values from the folder, or raise. A checkpoint that
    is already in it stays whole until the new one is written and has been seen to load.

    Args:
        model: The model. After `quantize_model` or `from_pretrained`, its own `save_pretrained`
            does the same.
        save_directory: The folder, which is made if need be.
        keep_unused: Whether to give back what a loaded checkpoint held and mxmm doesn't use, such
            as calibration, in that checkpoint's dialect. Without it the dialect is
            compressed-tensors wherever that has the formats.
        **kwargs: As in transformers' `save_pretrained`: `max_shard_size`, `state_dict`, ...
    """
    folder, classes = os.fspath(save_directory), type(getattr(model, "_orig_mod", model)).__mro__
    if any(base.__module__ == "diffusers.models.modeling_utils" for base in classes):
        integration("diffusers", "pretrained").save(
            getattr(model, "_orig_mod", model), folder, kwargs
        )
    else:
        integration("transformers", "save").save(model, folder, keep_unused, kwargs)
