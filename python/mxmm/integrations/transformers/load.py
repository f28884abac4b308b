"""`from_pretrained`: checks the checkpoint, has transformers load it, and checks the model."""

import copy
import re
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.notes import SAVED
from mxmm._checkpoints.origin import Origin
from mxmm._checkpoints.tensors import Tensors
from mxmm._tensor.formats import DENSE_IDS
from mxmm._tensor.settings import Settings
from mxmm.integrations.adoption import holds_packed
from mxmm.integrations.peft.checks import check_adapters
from mxmm.integrations.transformers.adoption import ORIGIN
from mxmm.integrations.transformers.experts.reading import refuse_before_download
from mxmm.integrations.transformers.job import Job
from mxmm.integrations.transformers.quantizer import PackedConfig
from mxmm.integrations.transformers.source import Source, forget_files

_TRIAL = {"device_map": "meta", "use_kernels": False}
_SHARDED = "load the model whole, then shard its layers"
_REFUSED_OPTIONS = {
    "quantization_config": "the checkpoint's own is used, and only a QuantConfig packs a dense one",
    "state_dict": "the weights come from the checkpoint",
    "gguf_file": "it reads only safetensors files",
    "variant": "it reads only a checkpoint's main weights",
    "adapter_kwargs": "load the model, then its adapter",
    "ignore_mismatched_sizes": "every tensor must fit the model",
    "distributed_config": _SHARDED,
    "device_mesh": _SHARDED,
    "tp_plan": _SHARDED,
    "tp_size": _SHARDED,
}
# Far more than any model has. Building one takes time for each, before any tensor can be compared.
_COUNTS = {
    re.compile(r"(num|n|encoder|decoder)(_\w+)?_layers?|depth"): 1024,
    re.compile(r"(num|n)(_\w+)?_experts"): 2**20,
}


def load(source: Source, activations: str | None, fuse: bool, options: dict[str, Any]) -> Any:
    """`from_pretrained`. It consumes `options`, and returns transformers' report too."""
    if isinstance(options.get("quantization_config"), Settings):
        return load_dense(source, options)
    for option, reason in _REFUSED_OPTIONS.items():
        if options.pop(option, None) not in (None, False):
            raise TypeError(f"mxmm.from_pretrained does not take {option}; {reason}")
    if fuse and str(options.get("device_map") or torch.get_default_device()) == "cpu":
        # Fusing copies the weights, and a mapped file's pages would stay beside the copies.
        options.setdefault("disable_mmap", True)
    model, report, job = _load(source, None, activations, options)
    _refuse_missing(report["missing_keys"], model, job)
    for message in _remarks(model, source, job.found.foreign):
        warnings.warn(message, stacklevel=3)
    model.name_or_path = model.config.name_or_path = source.name
    report["unexpected_keys"] = set(job.found.foreign)
    if adapter := _adapter_of(source):  # transformers applies it too
        model.load_adapter(str(adapter))
        check_adapters(model)
        vars(model)[ORIGIN].has_adapter = True
    return model, report


def load_dense(source: Source, options: dict[str, Any]) -> Any:
    """Packs a dense checkpoint as its option `quantization_config` says. Returns the report too."""
    _check_counts(source.config)
    model_class = _model_class(source, bool(options.get("trust_remote_code")))
    options = {**source.options, **options, "output_loading_info": True, "use_safetensors": True}
    result = _loader(model_class).from_pretrained(source.name, **options)
    model = result[0]
    _add_voices(model, source)
    vars(model)[ORIGIN].has_adapter = bool(getattr(model, "peft_config", None))
    if vars(model)[ORIGIN].has_adapter:
        check_adapters(model)
    # Beside a quantiser, transformers 5.17 leaves an adapter in its file's dtype, unlike a reload.
    for layer in model.modules():
        for name in getattr(layer, "adapter_layer_names", ()):
            getattr(layer, name).to(model.dtype)
    return result


def check_loads(folder: Path, saved: PreTrainedModel) -> None:
    """Raises unless `folder` loads as a model like `saved`. It reads none of the weights."""
    _, report, job = _load(Source(str(folder), {}), type(saved), SAVED, dict(_TRIAL))
    # A model that was built without some part, such as its pooler, is loaded the same way.
    _refuse_missing(saved.state_dict().keys() & report["missing_keys"], saved, job)


def try_loading(source: Source, trust_remote_code: bool) -> tuple[PreTrainedModel, Origin]:
    """The model on the meta device, or the error of a real load. It reads none of the weights."""
    model_class = _model_class(source, trust_remote_code)
    model, report, job = _load(source, model_class, SAVED, dict(_TRIAL))
    _refuse_missing(report["missing_keys"], model, job)
    _adapter_of(source)
    return model, job.checkpoint.origin


def _adapter_of(source: Source) -> Path | None:
    """The folder of the adapter that lies beside the weights, once it is seen to be whole."""
    if (config := source.find("adapter_config.json")) is None:
        return None
    if file := source.find("adapter_model.safetensors"):
        Tensors(file, mapped=True).add(file)
    elif not source.find("adapter_model.bin"):
        raise FileNotFoundError(
            f"{source.name} has {config.name}, but no adapter_model.safetensors"
        )
    return config.parent


def _refuse_missing(keys: set[str], model: PreTrainedModel, job: Job) -> None:
    for key in sorted(keys):
        job.checkpoint.tensors.refuse(key, f"is missing; {type(model).__name__} needs it")


def _load(
    source: Source,
    trial: type[PreTrainedModel] | None,
    activations: str | None,
    options: dict[str, Any],
) -> tuple[PreTrainedModel, dict[str, Any], Job]:
    """The model, transformers' report and the finished job. A `trial` brings its own class."""
    source.open(Tensors(Path(source.name), mapped=False))  # refuses a config before any download
    _check_counts(source.config)
    model_class = trial or _model_class(source, bool(options.pop("trust_remote_code", False)))
    dtype = options.pop("dtype", None) or options.pop("torch_dtype", None) or "auto"
    config, options = _config(source, model_class, options)

    listing, shards = source.listing()
    refuse_before_download(model_class, config, shards, listing)
    tensors = source.tensors(listing, shards, mapped=not options.pop("disable_mmap", False))
    tensors.is_trial = trial is not None
    if dtype == "auto":
        dtype = config.dtype or config.get_text_config().dtype or _commonest_dtype(tensors)
    if model_class.can_generate() and options.get("generation_config") is None:
        options["generation_config"] = _generation_config(source)

    job = Job(source.open(tensors), activations, options.pop("key_mapping", None))
    result = _loader(model_class).from_pretrained(
        None,
        config=config,
        state_dict=job.state,
        local_files_only=True,  # there is no name to look up
        quantization_config=PackedConfig(job),
        dtype=dtype,
        output_loading_info=True,
        **options,
    )
    if not trial:
        _add_voices(result[0], source)
    return result[0], result[1], job


def _loader(model_class: type[PreTrainedModel]) -> Any:
    """Qwen2.5-Omni's own method, which adds its voices, needs a name and cannot give a report."""
    return super(model_class, model_class) if hasattr(model_class, "load_speakers") else model_class


def _add_voices(model: Any, source: Source) -> None:
    if hasattr(model, "load_speakers") and (voices := source.find("spk_dict.pt")):
        model.load_speakers(voices)


def _check_counts(config: Entry) -> None:
    for key, member in config.items():
        if isinstance(member.value, dict):
            _check_counts(member)
        for pattern, limit in _COUNTS.items():
            if isinstance(member.value, int) and member.value > limit and pattern.fullmatch(key):
                member.refuse(f"no model has more than {limit}")


def _model_class(source: Source, trust_remote_code: bool) -> type[PreTrainedModel]:
    architectures = source.config["architectures"]
    if not architectures:
        architectures.refuse('it must name the model\'s class, as in ["LlamaForCausalLM"]')
    entry = architectures.elements()[0]
    name = entry.of(str)
    remote = [
        reference.value
        for reference in source.config["auto_map"].values()
        if str(reference.value).endswith(f".{name}")
    ]
    found: Any
    if remote and trust_remote_code:
        found = get_class_from_dynamic_module(remote[0], source.name, **source.options)
    else:
        # Kimi's own KimiK25ForConditionalGeneration is Kimi_K25ForConditionalGeneration there.
        names = vars(transformers)["__all__"]  # its `dir` takes 0.3 s
        alike = (each for each in names if each.replace("_", "") == name)
        found = getattr(transformers, name, None) or getattr(transformers, next(alike, name), None)
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        remedy = "pass trust_remote_code=True to run the checkpoint's own code"
        entry.refuse(
            f"transformers {transformers.__version__} has no such model, so "
            + (remedy if remote else "try a later release")
        )
    return found


def _config(
    source: Source, model_class: type[PreTrainedModel], options: dict[str, Any]
) -> tuple[PreTrainedConfig, dict[str, Any]]:
    """The model's config without its quantisation, and the options that are not overrides of it."""
    config = copy.deepcopy(options.pop("config", None))
    if config is None:
        config_class: Any = model_class.config_class
        members = copy.deepcopy(source.config.value)
        members = members.get(config_class.base_config_key) or members
        try:
            config, options = config_class.from_dict(members, return_unused_kwargs=True, **options)
        except StrictDataclassError as error:
            raise ValueError(f"{source.config.file}: {error}") from None
    elif not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config is a {type(config).__name__}; it must be a PreTrainedConfig")
    return forget_files(config), options


def _generation_config(source: Source) -> GenerationConfig:
    if own := source.json("generation_config.json"):
        return GenerationConfig.from_dict(own.value)
    return GenerationConfig.from_model_config(copy.deepcopy(source.config.value))


def _commonest_dtype(tensors: Tensors) -> torch.dtype:
    """Of the dense weights. The first float in the files, which transformers takes, is a scale."""
    sizes: Counter[torch.dtype] = Counter({torch.bfloat16: 0})
    for key, tensor in tensors.values.items():
        if tensor.dtype in DENSE_IDS and "scale" not in key.rpartition(".")[2]:
            sizes[tensor.dtype] += tensor.numel()
    return sizes.most_common(1)[0][0]


def _remarks(model: PreTrainedModel, source: Source, foreign: list[str]) -> list[str]:
    """What is not wrong, but may not be what the caller expects."""
    messages = []
    if not holds_packed(model):
        messages.append(f"{source.name} has no packed weights; pass a QuantConfig to pack them")
    if foreign:
        messages.append(
            f"{type(model).__name__} lacks the parts that {len(foreign)} tensors of {source.name} "
            f"belong to, such as {foreign[0]}, so they are only kept for saving"
        )
    return messages
