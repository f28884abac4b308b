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

from mxmm._checkpoints import guards, notes
from mxmm._checkpoints.dialects import CONFIG_KEYS, read_rules
from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.origin import Origin
from mxmm._checkpoints.tensors import Tensors
from mxmm._convert.dense_linear import children_read_directly
from mxmm._convert.fuse import fuse_projections
from mxmm._tensor.formats import DENSE_IDS
from mxmm.integrations.pretrained import SAVED
from mxmm.integrations.transformers.experts.reading import refuse_before_download
from mxmm.integrations.transformers.methods import ORIGIN, adopt
from mxmm.integrations.transformers.quantizer import Job, PackedConfig
from mxmm.integrations.transformers.source import HUB_OPTIONS, Checkpoint, Source
from mxmm.nn import Experts, Linear

_SHARDED = "load the model whole, then shard its layers"
_REFUSED_OPTIONS = {
    "quantization_config": "the checkpoint's own is used, and quantize_model packs a dense model",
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
# What a config says about its files, which is untrue of the loaded model.
_FILE_KEYS = (*CONFIG_KEYS, *notes.CONFIG_KEYS, guards.WEIGHTS_KEY)
# Far more than any model has. Building one takes time for each, before any tensor can be compared.
_COUNTS = {
    re.compile(r"(num|n|encoder|decoder)(_\w+)?_layers?|depth"): 1024,
    re.compile(r"(num|n)(_\w+)?_experts"): 2**20,
}


def load(name: str, activations: str | None, fuse: bool, options: dict[str, Any]) -> Any:
    """`from_pretrained`. It consumes `options`."""
    for option, reason in _REFUSED_OPTIONS.items():
        if options.pop(option, None) not in (None, False):
            raise TypeError(f"mxmm.from_pretrained does not take {option}; {reason}")
    wants_report = options.pop("output_loading_info", False)
    if fuse and str(options.get("device_map") or torch.get_default_device()) == "cpu":
        # Fusing copies the weights, and a mapped file's pages would stay beside the copies.
        options.setdefault("disable_mmap", True)
    source = Source(name, {key: options.pop(key) for key in HUB_OPTIONS if key in options})
    model, report, job = _load(source, None, activations, options)
    for key in sorted(report["missing_keys"]):
        job.checkpoint.tensors.refuse(key, f"is missing; {type(model).__name__} needs it")
    for message in _caveats(model, source, job.foreign):
        warnings.warn(message, stacklevel=3)
    model.name_or_path = model.config.name_or_path = name
    report["unexpected_keys"] = set(job.foreign)
    vars(model)[ORIGIN] = job.checkpoint.origin
    adopt(model)
    if adapter := source.find("adapter_config.json"):  # transformers applies it too
        for file in ("adapter_model.safetensors", "adapter_model.bin"):
            source.find(file)  # downloads it
        model.load_adapter(str(adapter.parent))
    if fuse:
        fuse_projections(model)
    return (model, report) if wants_report else model


def check_loads(folder: Path, saved: PreTrainedModel) -> None:
    """Raises unless `folder` loads as a model like `saved`. It reads none of the weights."""
    options = {"device_map": "meta", "use_kernels": False}
    _, report, job = _load(Source(str(folder), {}), type(saved), SAVED, options)
    # A model that was built without some part, such as its pooler, is loaded the same way.
    for key in sorted(saved.state_dict().keys() & report["missing_keys"]):
        job.checkpoint.tensors.refuse(key, f"is missing; {type(saved).__name__} needs it")


def _load(
    source: Source,
    trial: type[PreTrainedModel] | None,
    activations: str | None,
    options: dict[str, Any],
) -> tuple[PreTrainedModel, dict[str, Any], Job]:
    """The model, transformers' report and the finished job. A `trial` brings its own class."""
    own, noted = source.beside_weights(), notes.Notes(source.config)
    rules = read_rules(source.config, own)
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

    checkpoint = Checkpoint(tensors, rules, noted, Origin.of(source.config, own, noted))
    job = Job(checkpoint, activations, options.pop("key_mapping", None))
    options.setdefault("offload_buffers", True)  # packed weights are buffers
    result: Any = model_class.from_pretrained(
        None,
        config=config,
        state_dict=job.state,
        local_files_only=True,  # there is no name to look up
        quantization_config=PackedConfig(job),
        dtype=dtype,
        output_loading_info=True,
        **options,
    )
    model, report = result
    for key, tensor in model.state_dict().items():  # those that transformers joined from several
        if tensor.shape != job.shapes[key]:
            shapes = f"{list(tensor.shape)}; the model needs {list(job.shapes[key])}"
            tensors.refuse(key, f"is joined from tensors that give it the shape {shapes}")
    return model, report, job


def _check_counts(config: Entry) -> None:
    for key, member in config.items():
        if isinstance(member.value, dict):
            _check_counts(member)
        for pattern, limit in _COUNTS.items():
            if isinstance(member.value, int) and member.value > limit and pattern.fullmatch(key):
                member.refuse(f"no model has more than {limit}")


def forget_files(config: PreTrainedConfig) -> PreTrainedConfig:
    """Removes what `config` says about its files, at any depth, and returns it."""
    for key in _FILE_KEYS:
        vars(config).pop(key, None)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            forget_files(part)
    return config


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
        found = getattr(transformers, name, None)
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


def _caveats(model: PreTrainedModel, source: Source, foreign: list[str]) -> list[str]:
    """What is not wrong, but may not be what the caller expects."""
    messages = []
    packed = [name for name, module in model.named_modules() if isinstance(module, Linear)]
    if not packed and not any(isinstance(module, Experts) for module in model.modules()):
        messages.append(f"{source.name} has no packed weights; mxmm.quantize_model packs a model")
    if foreign:
        messages.append(
            f"{type(model).__name__} lacks the parts that {len(foreign)} tensors of {source.name} "
            f"belong to, such as {foreign[0]}, so they are only kept for saving"
        )
    for name in packed:
        parent, _, child = name.rpartition(".")
        parent_class: type = type(model.get_submodule(parent))
        if child in children_read_directly(parent_class):
            messages.append(
                f"{parent_class.__name__} reads {child}.weight directly, which will raise if it "
                "needs a dense tensor there"
            )
    return list(dict.fromkeys(messages))
