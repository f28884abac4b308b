"""`save_pretrained`: has transformers write a layout, describes it, and checks that it loads."""

import copy
import json
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.nn import Module
from transformers import PreTrainedModel

from mxmm._checkpoints import guards, notes
from mxmm._checkpoints.commit import replacing
from mxmm._checkpoints.dialects import compressed_tensors, modelopt
from mxmm._checkpoints.origin import Origin
from mxmm._checkpoints.tensors import CONFIG, is_dense
from mxmm._convert.survey import comes_from
from mxmm._tensor.qtensor import PARTS
from mxmm.integrations.hub import take_upload
from mxmm.integrations.offloaded import stores_of
from mxmm.integrations.transformers.adoption import CONVERSIONS, ORIGIN
from mxmm.integrations.transformers.layout import Contents, Layout, anew, as_loaded
from mxmm.integrations.transformers.load import check_loads
from mxmm.integrations.transformers.readers import engines_misread, transformers_misreads
from mxmm.integrations.transformers.source import forget_files
from mxmm.nn import Experts, Linear
from mxmm.nn._module import PackedModule

_OTHER_LAYOUTS = ("variant", "distributed_checkpoint")


def save(
    model: Module,
    folder: str,
    keep_unused: bool,
    options: dict[str, Any],
    write: Callable[[dict[str, Tensor], Path], None] | None = None,
) -> None:
    """`save_pretrained`. It consumes `options`. If given, `write` makes the weights' files."""
    model = getattr(model, "_orig_mod", model)  # what torch.compile wrapped
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a transformers PreTrainedModel (for "
            "other modules, save the state dict)"
        )
    inherited, twin = type(model).save_pretrained, _twin(model)
    adapted = twin if getattr(model, "_hf_peft_config_loaded", False) else None
    if adapted is not None:
        if not getattr(vars(model).get(ORIGIN), "has_adapter", False):  # it has a base elsewhere
            inherited(adapted, folder, **options)
            return
        twin, adapter_state = _without_adapters(twin), options.pop("state_dict", None)
        vars(twin)["_hf_peft_config_loaded"] = False
    if CONVERSIONS in vars(model):
        vars(twin)["_weight_conversions"] = vars(model)[CONVERSIONS]
    for option in filter(options.get, _OTHER_LAYOUTS):
        raise TypeError(
            f"a quantization_config describes only a folder's main weights, no {option}"
        )
    contents = Contents(twin, _state(twin, options.pop("state_dict", None)))
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    if rank or not options.pop("is_main_process", True):
        return

    origin = vars(model).get(ORIGIN) if keep_unused else None
    layout = _lay_out(contents, origin, options.pop("save_original_format", True))
    upload = take_upload(options, folder)
    with replacing(Path(folder)) as staging:
        tensors = _unshared(layout.tensors)
        state = {} if write else tensors
        inherited(twin, staging, state_dict=state, save_original_format=False, **options)
        if write:
            write(tensors, staging)
        _describe(staging, layout, contents, origin)
        try:
            check_loads(staging, twin)
        except ValueError as error:
            reason = str(error).replace(f"{staging}/", "")
            raise ValueError(f"nothing was saved, as it would not load: {reason}") from None
        if adapted is not None:
            inherited(adapted, staging, state_dict=adapter_state)
        files = [file.name for file in staging.iterdir()]
    if upload:
        upload(files)


def _twin(model: PreTrainedModel) -> PreTrainedModel:
    """The same layers under a config of their own, so that saving changes nothing in `model`."""
    twin = copy.copy(model)
    vars(twin).update(config=forget_files(copy.deepcopy(model.config)), hf_quantizer=None)
    vars(twin).pop("hf_device_map", None)  # the state that it is given is whole
    return twin


def _without_adapters(module: Any) -> Any:
    """Copies of the modules down to the packed ones, with the tensors of the originals."""
    while comes_from(module, "peft"):
        module = module._modules.get("base_layer") or module.original_module
    if isinstance(module, PackedModule):
        return module
    twin = copy.copy(module)
    twin._modules = {
        name: None if child is None else _without_adapters(child)
        for name, child in module._modules.items()
    }
    return twin


def _state(model: Module, given: dict[str, Tensor] | None) -> dict[str, Tensor]:
    for name, layer in model.named_modules():
        if isinstance(layer, PackedModule) and not isinstance(layer, Linear | Experts):
            raise ValueError(f"{name} is sharded; load it whole")
    state = dict(model.state_dict() if given is None else given)
    for key, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.is_meta:
            state[key] = _offloaded(model, key).cpu()
            # A weight's fp32 scales are buffers, which offloading leaves on the GPU.
            for scale in (key.removesuffix("codes") + part for part in PARTS[1:]):
                if scale in state and not state[scale].is_meta:
                    state[scale] = state[scale].cpu()
        elif isinstance(tensor, DTensor):
            raise ValueError(f"{key} is sharded; pass a full state dict as state_dict")
    return state


def _offloaded(model: Module, key: str) -> Tensor:
    """The tensor that accelerate keeps for `key`, on the CPU or in a map of its file."""
    parts = key.split(".")
    for depth in reversed(range(len(parts))):
        if stores := stores_of(model.get_submodule(".".join(parts[:depth]))):
            tensor: Tensor = stores[0][".".join(parts[depth:])]
            return tensor
    raise ValueError(f"{key} is on the meta device")


def _lay_out(contents: Contents, origin: Origin | None, original: bool) -> Layout:
    """Another producer's checkpoint keeps its dialect, since only there its extras have meaning."""
    if origin is None:
        return anew(contents, original, [])
    layout = as_loaded(contents, origin) if original and not origin.is_ours else None
    if layout is not None and layout.method != compressed_tensors.METHOD:
        can_convert = not origin.unused and not origin.kv_cache
        # Only in compressed-tensors can engines be stopped, and it is one that transformers reads.
        if engines_misread(layout, contents) or (
            can_convert and transformers_misreads(layout, contents)
        ):
            layout = None
    unused = _still_true(origin, contents)
    if layout is None:
        weights = [key for key, t in unused.items() if key.endswith(".weight") and is_dense(t)]
        layout = anew(contents, original, [key.removesuffix(".weight") for key in weights])
    layout.tensors = unused | layout.tensors
    return layout


def _still_true(origin: Origin, contents: Contents) -> dict[str, Tensor]:
    """The unused tensors, less those that describe the packing of a layer that has another now."""
    formats = {name: weight.format for name, weight in contents.linears.items()}
    changed = set()
    for name, stored in origin.weights.items():
        whole = name.rpartition(".")[0]  # a joined layer, an expert, or all of a layer's
        format = formats.get(whole if whole in origin.joined else name)
        is_expert = whole.rpartition(".")[0] in contents.experts.layers
        if format != stored.scheme.format and not is_expert:
            changed.add(stored.layer)

    def is_false(key: str) -> bool:
        layer, _, suffix = key.rpartition(".")
        return layer in changed and suffix.startswith(("weight_", "input_"))

    return {key: tensor for key, tensor in origin.unused.items() if not is_false(key)}


def _unshared(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Layers may share a weight, and safetensors stores no aliases."""
    owners: dict[tuple[torch.device, int], str] = {}
    return {
        key: t if owners.setdefault((t.device, t.data_ptr()), key) == key else t.clone()
        for key, t in tensors.items()
    }


def _describe(folder: Path, layout: Layout, contents: Contents, origin: Origin | None) -> None:
    """Adds to the config that transformers wrote, and stops the readers that would go wrong."""
    config = json.loads((folder / CONFIG).read_bytes())
    for path, described in layout.entries.items():
        part, _, key = path.rpartition(".")
        config.get(part, config)[key] = described
        if layout.method != compressed_tensors.METHOD:
            continue
        if origin is not None and not layout.is_kept:
            described["kv_cache_scheme"] = origin.kv_cache_scheme
        if reason := engines_misread(layout, contents):
            guards.stop_engines(described, reason)
            warnings.warn(f"vLLM and SGLang will refuse this checkpoint: {reason}", stacklevel=4)
    if reason := transformers_misreads(layout, contents):
        guards.stop_transformers(config, reason)
    if layout.method or origin is not None:
        config |= notes.describe(
            contents.activations,
            {name: weight for name, (scheme, weight) in layout.weights.items() if scheme.divides},
            kept=layout.is_kept,
            source=None if origin is None or layout.is_kept else origin.description,
            repeated_scales=layout.repeated,
        )
    for name, content in ((CONFIG, config), (modelopt.CONFIG, layout.own)):
        if content:
            (folder / name).write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
