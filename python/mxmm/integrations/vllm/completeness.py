"""Refuses files that lack a dense tensor. vLLM checks that only for models that aren't quantised.

Its own check cannot be turned on from here, and would not know of the experts that we place.
"""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakSet

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.model_executor.layers.linear import StackedColumnParallelLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod

from mxmm.integrations.vllm.experts import MxmmExpertsMethod
from mxmm.integrations.vllm.files import CACHE_SCALE
from mxmm.integrations.vllm.parameters import CODES

_NAMED = 5  # how many tensors an error lists


class Completeness:
    """Watches the model that is being built, until its start-up is over.

    vLLM shows a method only single layers. The model is the module that loads weights, takes
    children, and is not taken as one.
    """

    def __init__(self, name: str) -> None:
        self.name, self.is_starting = name, True
        self.layers = WeakSet[Module]()  # a start that fails leaves the hook to see other models
        self._watched, self._children = WeakSet[Module](), WeakSet[Module]()
        self._hook = register_module_module_registration_hook(self._note)

    def end(self) -> None:
        self.is_starting = False
        self._hook.remove()

    def _note(self, parent: Module, _: str, child: Module | None) -> None:
        if child is not None:
            self._children.add(child)
            if child in self._watched:
                self._watched.remove(child)
                vars(child).pop("load_weights", None)
        is_new = parent not in self._children and parent not in self._watched
        if is_new and hasattr(type(parent), "load_weights"):
            self._watch(parent)

    def _watch(self, model: Any) -> None:
        self._watched.add(model)
        load_weights = model.load_weights

        @functools.wraps(load_weights)
        def checked(*args: Any, **kwargs: Any) -> Any:
            self._hook.remove()
            loaded = load_weights(*args, **kwargs)
            is_ours = not self.layers.isdisjoint(model.modules())
            # A later update may come in several streams, and a few models report nothing.
            if self.is_starting and is_ours and loaded is not None:
                self._check(model, loaded)
            return loaded

        vars(model)["load_weights"] = checked

    def _check(self, model: Module, loaded: Iterable[str]) -> None:
        if missing := list(dict.fromkeys(_missing(model, set(loaded)))):
            more = f" and {len(missing) - _NAMED} more" if len(missing) > _NAMED else ""
            raise ValueError(
                f"{self.name} has no tensor for vLLM's {', '.join(missing[:_NAMED])}{more}; fetch "
                "the files again"
            )


def _missing(model: Module, loaded: set[str]) -> Iterator[str]:
    """The dense parameters, parts of joined ones, and buffers that were not filled."""
    by_name = dict(model.named_parameters(remove_duplicate=False))
    seen = {id(by_name[name]) for name in loaded if name in by_name}  # tied ones have two names
    for prefix, module in model.named_modules():
        # Packed weights count their own rows, and a cache's scales are optional.
        method = getattr(module, "quant_method", None)
        if isinstance(method, (MxmmExpertsMethod, BaseKVCacheMethod)):
            continue
        for name, parameter in module.named_parameters(prefix, recurse=False):
            if id(parameter) not in seen and parameter.numel() and f".{CODES}" not in name:
                seen.add(id(parameter))
                yield name
        if isinstance(module, StackedColumnParallelLinear):
            for shard in module.pop_missing_shards():
                name, _, part = shard.rpartition(".")
                if not name.startswith(CODES):
                    yield f"{prefix}.{name} (part {part})"
    yield from _missing_buffers(model, loaded)


def _missing_buffers(model: Module, loaded: set[str]) -> Iterator[str]:
    """The model computes most itself. One is due if the files fill it in another layer."""
    buffers = dict(model.named_buffers(remove_duplicate=False))
    filled = [name for name in buffers if name in loaded and not CACHE_SCALE.search(name)]
    kinds, seen = set(map(_in_any_layer, filled)), {id(buffers[name]) for name in filled}
    for name, buffer in buffers.items():
        if id(buffer) not in seen and _in_any_layer(name) in kinds:
            yield name


def _in_any_layer(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name)
