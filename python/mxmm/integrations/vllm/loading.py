"""Pairs vLLM's layers with the files' weights, and translates the tensors on their way to them."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.tensors import PER_EXPERT, is_dense
from mxmm._checkpoints.weights import CALIBRATION, INPUT_SCALES
from mxmm.integrations.vllm import NAME, quirks
from mxmm.integrations.vllm.completeness import Completeness
from mxmm.integrations.vllm.experts import BIAS, MxmmExpertsMethod
from mxmm.integrations.vllm.files import CACHE_SCALE, Files, Stored, is_codes
from mxmm.integrations.vllm.linear import INPUT_SCALE, MxmmLinearMethod, obstacle
from mxmm.integrations.vllm.parameters import OTHER_LAYOUT, Settings

Stream = Iterable[tuple[str, Tensor]]

_logger = init_logger("vllm.mxmm")  # vLLM shows only the loggers under its name


class Loader:
    """One worker's. It is made while the model is, and also serves every later reload."""

    def __init__(self, files: Files) -> None:
        config = get_current_vllm_config()
        self.files, self.rules = files, files.rules()
        self.dtype, self.device = config.model_config.dtype, config.device_config.device
        self.settings = Settings(
            _activations(config.additional_config),
            is_invariant=bool(envs.VLLM_BATCH_INVARIANT),
            fuses=config.lora_config is None,  # an adapter needs each layer's own input and output
        )
        # All these are by the files' names.
        self.linear: dict[str, MxmmLinearMethod] = {}
        self.experts: dict[str, tuple[Any, MxmmExpertsMethod]] = {}
        self.obstacles: dict[str, str] = {}
        self.expanded: list[str] = []
        self.pending: dict[tuple[str, Stored], dict[str, Tensor]] = defaultdict(dict)
        self.has_translated = False
        self.completeness = Completeness(files.name)

    def method_for(self, layer: Any, prefix: str, config: Any) -> Any:
        """What `get_quant_method` returns."""
        if isinstance(layer, (Attention, MLAAttention)):
            takes_scales = self.files.has_cache_scales and layer.kv_cache_dtype != "fp8_e5m2"
            return BaseKVCacheMethod(config) if takes_scales else None
        if not isinstance(layer, (LinearBase, ParallelLMHead, RoutedExperts)):
            return None
        self.completeness.layers.add(layer)
        if not hasattr(layer, "process_weights_after_loading"):
            layer.process_weights_after_loading = self.finish  # vLLM calls it after each load
        if isinstance(layer, RoutedExperts):
            return self._experts_method(layer, prefix)
        method = self._linear_method(layer, prefix, quirks.JOINED | config.packed_modules_mapping)
        return method or (UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None)

    def _linear_method(
        self, layer: Any, prefix: str, joined: dict[str, list[str]]
    ) -> MxmmLinearMethod | None:
        files, (parent, dot, child) = self.files, prefix.rpartition(".")
        if files.experts and PER_EXPERT.fullmatch(f"{prefix}.weight"):
            files.refuse(
                prefix, "is an expert that vLLM runs on its own, which mxmm does not serve"
            )
        names = (
            [prefix] if prefix in files.names else [parent + dot + n for n in joined.get(child, ())]
        )
        parts = [files.weights.get(files.names.get(name, "")) for name in names]
        packed = {files.names[name]: part for name, part in zip(names, parts, strict=True) if part}
        if not packed:
            return None
        for name, part in packed.items():
            if part.shape[1] != layer.input_size:
                files.refuse(
                    name, f"has {part.shape[1]} columns; the model needs {layer.input_size}"
                )
        if reason := obstacle(layer, parts):
            self.obstacles |= dict.fromkeys(packed, reason)
            return None
        exact = replace(self.settings, activations=None)
        settings = exact if quirks.is_read_back(prefix) else self.settings
        method = MxmmLinearMethod(layer, list(packed.values()), settings)
        self.linear |= dict.fromkeys(packed, method)
        return method

    def _experts_method(self, layer: Any, prefix: str) -> MxmmExpertsMethod | None:
        names = {name: own for name, own in self.files.names.items() if own in self.files.experts}
        # Some models rename the experts' module in code of their own, but none its decoder layer.
        block = _block_of(prefix)
        near = {own for name, own in names.items() if block and name.startswith(block)}
        module = names.get(prefix) or (near.pop() if len(near) == 1 else None)
        if module is None:
            return None
        method = MxmmExpertsMethod(layer, self.files, self.rules, module, self.settings)
        self.experts[module] = layer, method
        return method

    def translate(self, stream: Stream) -> Iterator[tuple[str, Tensor]]:
        """Takes the files' packed tensors out of `stream`, and puts in those of our parameters.

        A model's parts call this again on what it has given, which then passes through. A trainer
        may send one weight's tensors in separate streams.
        """
        self.has_translated = True
        for key, tensor in stream:
            yield from self._translated(quirks.stored_key(self.files, key), tensor)
        self.files.check_scales()

    def _translated(self, key: str, tensor: Tensor) -> Stream:
        files, (name, _, suffix) = self.files, key.rpartition(".")
        one = PER_EXPERT.fullmatch(key)
        own = files.names.get(one["module"] if one else name, "")
        stored = files.weights.get(own)
        if CACHE_SCALE.search(key):  # vLLM takes one for all heads, and the largest clips none
            return [(key, tensor.float().max() if tensor.numel() > 1 else tensor)]
        if CALIBRATION.search(key) and (own or suffix == "_amax"):
            return []  # activations are rounded, if at all, under scales of their own
        if own in self.experts:
            return self._take_experts(own, key, tensor)
        if own in files.experts and is_codes(suffix, tensor):
            # Another rank's, or a speculative head's. Should vLLM copy it after all, that raises.
            return [(key, tensor.to("meta"))]
        if not own and is_codes(suffix, tensor) and not tensor.is_meta:  # it would pass for values
            problem = "is packed, but the files have no such weight, or vLLM has renamed it"
            files.refuse(key, f"{problem}. {OTHER_LAYOUT}")
        is_values = suffix == "weight" and is_dense(tensor)
        if is_values and own in self.linear:
            files.refuse(key, f"is {tensor.dtype}, but its layer is packed; quantise it")
        if not stored or suffix not in stored.suffixes or is_values or quirks.is_early(files, name):
            return [(key, tensor)]
        parts = self._gather(own, stored, suffix, tensor)
        found = self._linear_parts(own, stored, parts) if parts else {}
        return [(f"{name}.{each}", part) for each, part in found.items()]

    def _gather(
        self, name: str, stored: Stored, suffix: str, tensor: Tensor
    ) -> dict[str, Tensor] | None:
        """A weight's tensors, once this is the last. They may lie in different files."""
        parts = self.pending[name, stored]
        parts[suffix] = tensor
        return self.pending.pop((name, stored)) if len(parts) == len(stored.suffixes) else None

    def _linear_parts(
        self, name: str, stored: Stored, parts: dict[str, Tensor]
    ) -> dict[str, Tensor]:
        weight, scale = self.files.read(name, stored, parts), parts.get(INPUT_SCALES)
        if name in self.linear:
            found = self.linear[name].packing.parts(weight)
            return found if scale is None else found | {INPUT_SCALE: scale.to(self.dtype)}
        self.expanded.append(name)
        values = weight.to(self.device).dequantize()
        values = (values if scale is None else values * scale.to(values)).to(self.dtype)
        return {"weight": quirks.as_dense_files_hold(self.files, name, values)}

    def _take_experts(self, module: str, key: str, tensor: Tensor) -> Stream:
        """Gives back what is not the experts' own."""
        (layer, method), one = self.experts[module], PER_EXPERT.fullmatch(key)
        name, _, suffix = key.rpartition(".")
        piece = method.pieces.get(one["projection"] if one else suffix)
        if piece is None or suffix not in piece.stored.suffixes:
            if one or "weight" in suffix or suffix.endswith("_proj"):
                self.files.refuse(key, "has no place among the packed experts")
            return [(key, tensor)]
        experts = [int(name.split(".")[-2])] if one else range(layer.global_num_experts)
        places = {each: layer.expert_map_manager.map_global_to_local(each) for each in experts}
        places = {each: place for each, place in places.items() if place >= 0}
        name = module + name.removeprefix(one["module"]) if one else module
        if places and (parts := self._gather(name, piece.stored, suffix, tensor)):
            weight = self.files.read(name, piece.stored, parts)
            found = method.packings[piece.target].parts(weight)
            if method.moe.has_bias:
                found[BIAS] = parts[piece.stored.extras[0]]
            for expert, place in places.items():
                share = found if one else {each: part[expert] for each, part in found.items()}
                method.load(layer, piece, place, share)
        return []

    def finish(self) -> None:
        """Raises if a load has left something undone, and says what it had to expand."""
        self.completeness.end()
        pending, self.pending = self.pending, defaultdict(dict)
        self.files.check_scales()  # in case a model left its stream unfinished
        for (name, stored), parts in pending.items():
            missing = next(suffix for suffix in stored.suffixes if suffix not in parts)
            self.files.refuse(f"{name}.{missing}", "did not come with its weight's other tensors")
        if not (self.linear or self.experts or self.has_translated):
            raise ValueError(
                f"vLLM's code for {self.files.name} names and loads its layers in a way of its "
                "own, which mxmm does not support"
            )
        reasons = defaultdict(list)
        blocks = {_block_of(name) for name in (*self.linear, *self.experts, *self.obstacles)}
        for name in self.expanded:
            if _block_of(name) in {*blocks, None}:  # else vLLM drops it, as another stage's
                reasons[self.obstacles.get(name, "vLLM builds its layer dense")].append(name)
        self.expanded = []
        for reason, names in reasons.items():
            message = "mxmm expanded %d packed weights to %s, such as %s: %s"
            _logger.warning_once(message, len(names), self.dtype, names[0], reason)


def _block_of(name: str) -> str | None:
    """The beginning that the names in one decoder layer share."""
    found = re.match(r".*\.\d+\.", name)
    return found[0] if found else None


def _activations(additional: Any) -> str | None:
    """From `--additional-config`, which is a part of the key of vLLM's cache of compiled code."""
    options = Entry(additional if isinstance(additional, dict) else None, "--additional-config")[
        NAME
    ]
    for key, option in options.items():
        if key != "activations":
            option.refuse('mxmm has only the option "activations"')
    return options["activations"].choose({None: None, "auto": "auto", "fp8": "fp8"})
