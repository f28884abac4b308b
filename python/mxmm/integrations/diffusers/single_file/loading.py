"""The ways in: `mxmm.from_pretrained`, and after `register` diffusers' `from_single_file`."""

import functools
import os
import re
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import diffusers
import torch
from diffusers.loaders import single_file_model, single_file_utils
from huggingface_hub import hf_hub_download
from safetensors import safe_open

from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.tensors import CONFIG, Tensors
from mxmm._tensor.formats import dense_id
from mxmm.integrations.diffusers.pretrained import model_class
from mxmm.integrations.diffusers.quantizer import Placed
from mxmm.integrations.diffusers.single_file.layouts import LAYOUTS, Wish
from mxmm.integrations.diffusers.single_file.placing import Placer
from mxmm.integrations.diffusers.single_file.reading import PREFIX, is_quantised, read
from mxmm.integrations.pretrained import SINGLE_FILE_SUFFIXES

_Mixin: Any = single_file_model.FromOriginalModelMixin
_DIFFUSERS_OWN = vars(_Mixin)["from_single_file"].__func__
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "token")
_SPREADS = ("auto", "balanced", "balanced_low_0", "sequential")
# ComfyUI saves FLUX's norms under this name, and diffusers knows only the original one.
_NORM = re.compile(r"(?<=\.norm\.)(query|key)_norm\.weight$")


@dataclass
class _File:
    tensors: Tensors
    header: dict[str, str]

    @classmethod
    def open(cls, name: str, options: dict[str, Any]) -> "_File":
        """A path, or a link to the hub."""
        if single_file_utils.is_valid_url(name):
            place = single_file_utils._extract_repo_id_and_weights_name(name)
            name = hf_hub_download(*place, **{k: options[k] for k in _HUB_OPTIONS if k in options})
        tensors = Tensors(Path(name), mapped=not options.get("disable_mmap"))
        tensors.add(Path(name))
        with safe_open(name, "pt") as reader:
            return cls(tensors, reader.metadata() or {})

    def denoiser(self) -> Tensors:
        """Less the text encoders and the VAE, if the file holds a whole pipeline."""
        inside = {k: t for k, t in self.tensors.values.items() if k.startswith(PREFIX)}
        return replace(self.tensors, values=inside or self.tensors.values)


def load(name: str, activations: str | None, options: dict[str, Any]) -> Any:
    """For `mxmm.from_pretrained`."""
    file = _File.open(name, options)
    is_unet = any("input_blocks." in key for key in file.tensors.values)
    usual = "unet" if is_unet else "transformer"
    config = os.fspath(options.get("config") or _usual_config(file))
    subfolder = options.get("subfolder")
    hub = {key: options.get(key) for key in ("local_files_only", "token")}
    find = functools.partial(
        diffusers.AutoModel.load_config, config, revision=options.get("config_revision"), **hub
    )
    try:
        members = find(subfolder=subfolder)
    except OSError:
        if subfolder:
            raise
        members = find(subfolder=(subfolder := usual))  # `config` is a whole pipeline's
    kind = model_class(Entry(members, str(Path(config, subfolder or "", CONFIG))))
    if _conversion(kind) is None:
        raise ValueError(
            f"{file.tensors.listing}: diffusers loads no single file as {kind.__name__}"
        )
    return _load(kind, file, activations, options | {"config": config, "subfolder": subfolder})


def claim_single_files() -> None:
    """`register`. diffusers shows a quantiser neither the file nor its header, and has no hook."""
    _Mixin.from_single_file = classmethod(_from_single_file)


@functools.wraps(_DIFFUSERS_OWN)
def _from_single_file(
    kind: Any, /, pretrained_model_link_or_path_or_dict: Any = None, **options: Any
) -> Any:
    source, file = pretrained_model_link_or_path_or_dict, None
    described = options.get("quantization_config")
    is_ours = described is None or isinstance(described, diffusers.BFLQuantizationConfig)
    if is_ours and _conversion(kind) is not None and "Autoencoder" not in kind.__name__:
        if isinstance(source, dict):
            file = _File(Tensors(Path("the state dict"), False, values=source), {})
        elif str(source).endswith(SINGLE_FILE_SUFFIXES):
            file = _File.open(os.fspath(source), options)
    if file is None or not is_quantised(file.denoiser().values):
        return _DIFFUSERS_OWN(kind, source, **options)
    if options.get("config") is None and options.get("original_config") is None:
        # diffusers would go by the stand-ins' shapes.
        usual = _conversion(kind).get("default_subfolder", options.get("subfolder"))
        options |= {"config": _usual_config(file), "subfolder": usual}
    return _load(kind, file, None, options)


def _conversion(kind: type) -> Any:
    """diffusers' entry for a model class, if it can load single files."""
    name = single_file_model._get_single_file_loadable_mapping_class(kind)
    return single_file_model.SINGLE_FILE_LOADABLE_CLASSES.get(name)


def _original(key: str) -> str:
    return _NORM.sub(r"\1_norm.scale", key)


def _usual_config(file: _File) -> str:
    """The repository of the model that diffusers takes this for."""
    shapes = {_original(key): tensor for key, tensor in file.tensors.values.items()}
    for key, codes in shapes.items():
        if codes.ndim == 2 and f"{key}_scale_2" in shapes:
            shapes[key] = torch.empty(len(codes), 2 * codes.shape[1], device="meta")
    name = single_file_utils.infer_diffusers_model_type(shapes)
    if name == "v1" and single_file_utils.CHECKPOINT_KEY_NAMES[name] not in shapes:  # its default
        raise ValueError(
            f"{file.tensors.listing}: diffusers knows no model with the key "
            f"{min(shapes, default='(there is none)')}; pass the folder or hub name of its "
            f"{CONFIG} as `config`. For a transformers model, pass its folder instead of a file"
        )
    return str(single_file_utils.fetch_diffusers_config(shapes)["pretrained_model_name_or_path"])


def _load(kind: Any, file: _File, activations: str | None, options: dict[str, Any]) -> Any:
    """It consumes `options`."""
    layout, described = options.pop("layout", None), options.pop("quantization_config", None)
    if layout not in (None, *LAYOUTS):
        raise ValueError(f"layout is {layout!r}; it must be None or one of {list(LAYOUTS)}")
    is_bfl = isinstance(described, diffusers.BFLQuantizationConfig)
    dtypes = [options.pop(key, None) for key in ("dtype", "torch_dtype")]
    dtype = dtypes[0] or dtypes[1] or (described.compute_dtype if is_bfl else torch.bfloat16)
    dense_id(dtype, "dtype")
    places = options.pop("device_map", None)
    is_spread = isinstance(places, dict) or places in _SPREADS
    device = options.pop("device", None) if is_spread or places is None else places
    device = torch.device("cpu" if device is None else device)

    tensors = file.denoiser()
    wish = Wish(layout or ("modelopt" if is_bfl else None), is_final=layout is not None)
    packed, dense = read(tensors, file.header, wish)
    placer = Placer(tensors, [*packed.values()], dtype, device, activations)
    if described is None or is_bfl:
        described = Placed({}, placer.place)
        if not packed:
            warnings.warn(
                f"{tensors.listing} has no packed weight; pass a QuantConfig", stacklevel=4
            )
    elif packed:
        tensors.refuse(min(packed), "is quantised already; load it without a quantization_config")
    # A UNet's converter needs the prefix, and some of the others fail on it.
    prefix = PREFIX if _conversion(kind).get("default_subfolder") == "transformer" else ""
    state = {_original(k.removeprefix(prefix)): t for k, t in (dense | placer.stand_ins()).items()}
    try:
        model = _DIFFUSERS_OWN(
            kind, state, quantization_config=described, dtype=dtype, device=device, **options
        )
    except (LookupError, RuntimeError, single_file_utils.SingleFileComponentError) as error:
        if placer.has_begun or not isinstance(described, Placed):
            raise
        is_key = isinstance(error, KeyError)
        problem = f"{error} is missing or unknown" if is_key else str(error)
        raise ValueError(
            f"{tensors.listing}: diffusers cannot convert it to {kind.__name__}: {problem}"
        ) from error
    return _spread(model, places, options) if is_spread else model


def _spread(model: Any, places: Any, options: dict[str, Any]) -> Any:
    """`from_single_file` takes a `device_map`, but doesn't follow it."""
    import accelerate  # `register` doesn't need it

    if isinstance(places, str):
        limits = options.get("max_memory")
        whole = {"no_split_module_classes": model._no_split_modules}
        if places != "sequential":
            limits = accelerate.utils.get_balanced_memory(
                model, limits, low_zero=places == "balanced_low_0", **whole
            )
        places = accelerate.infer_auto_device_map(model, limits, **whole)
    return accelerate.dispatch_model(model, places, offload_dir=options.get("offload_folder"))
