"""`from_pretrained` and `save_pretrained` for diffusers models."""

import copy
from pathlib import Path
from typing import Any

import diffusers
from torch import Tensor

from mxmm._checkpoints import notes
from mxmm._checkpoints.commit import replacing
from mxmm._checkpoints.entry import Entry
from mxmm.integrations.adoption import describe
from mxmm.integrations.config import Described
from mxmm.integrations.diffusers.adoption import set_quantization_config
from mxmm.integrations.hub import take_upload
from mxmm.nn import Linear
from mxmm.nn._layer import PackedLayer

_WEIGHTS = "diffusion_pytorch_model"


def model_class(config: Entry) -> Any:
    """The class that a config.json names."""
    entry = config["_class_name"]
    found: Any = getattr(diffusers, entry.of(str), None)
    if not (isinstance(found, type) and issubclass(found, diffusers.ModelMixin)):
        entry.refuse(f"diffusers {diffusers.__version__} has no such model")
    return found


def load(name: str, config: Entry, options: dict[str, Any]) -> Any:
    """The model whose config.json this is."""
    found = model_class(config)
    if config["quantization_config"]:
        config["quantization_config"]["quant_method"].expect("mxmm", note=" for diffusers models")
    elif options.get("quantization_config") is None:  # the keys may still be those of packed layers
        options["quantization_config"] = Described({})
    return found.from_pretrained(name, **{"use_safetensors": True, **options})


def save(model: Any, folder: str, options: dict[str, Any]) -> None:
    """It consumes `options`."""
    if (
        options.get("variant")
        or options.get("use_flashpack")
        or not options.get("safe_serialization", True)
    ):
        raise TypeError("packed weights are saved only as a folder's main safetensors files")
    layers = {n: m for n, m in model.named_modules() if isinstance(m, PackedLayer)}
    for name, layer in layers.items():
        if not isinstance(layer, Linear) or type(layer.weight.codes) is not Tensor:
            raise ValueError(f"{name} is sharded; load it whole")
    for key, tensor in model.state_dict().items():
        if tensor.is_meta:
            raise ValueError(f"{key} is offloaded or on the meta device; load it whole")
    if not options.get("is_main_process", True):
        return
    twin = copy.copy(model)
    vars(twin).pop("hf_quantizer", None)
    activations = {name: layer.activations for name, layer in layers.items()}
    described = describe(model) | notes.describe(activations, {})
    set_quantization_config(twin, described if layers else None)
    upload = take_upload(options, folder)
    with replacing(Path(folder), _WEIGHTS) as staging:
        type(model).save_pretrained(twin, staging, **options)
        try:
            type(model).from_pretrained(staging, device_map="meta", torch_dtype=model.dtype)
        except ValueError as error:
            reason = str(error).replace(f"{staging}/", "")
            raise ValueError(f"nothing was saved, as it would not load: {reason}") from None
        files = [file.name for file in staging.iterdir()]
    if upload:
        upload(files)
