"""What peft would leave out of an adapter in silence."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn import Module

from mxmm.integrations.adoption import holds_packed
from mxmm.integrations.peft.adoption import watch_tuners
from mxmm.integrations.peft.offloading import Part, check_part, parts_of
from mxmm.integrations.peft.weights import dense_keys, wrappers_of
from mxmm.nn import Experts
from mxmm.nn._module import PackedModule


def check_adapters(model: Any) -> None:
    """Raises if an adapter has no values, or is meant to cover packed weights and does not."""
    for part in parts_of(model):
        check_part(part)
    for adapter, config in model.peft_config.items():
        targets = tuple(f".{each}" for each in getattr(config, "target_parameters", None) or ())
        for path, key in _unwrapped_parameters(model) if targets else ():
            if f".{path}.{key}".endswith(targets):
                raise ValueError(
                    f"the adapter {adapter!r} targets {path}.{key}, which peft has passed over. Of "
                    "packed modules' parameters it finds only the experts' weights, from peft 0.22 "
                    f"on; name linear layers in target_modules, or quantise with skip={path!r}"
                )
        for name, module in model.named_modules():
            path, is_copy, _ = name.partition(f".modules_to_save.{adapter}")
            if is_copy and holds_packed(module):
                raise ValueError(
                    f"the adapter {adapter!r} is to train {path} whole, but packed weights are "
                    f"frozen; quantise with skip={path!r}"
                )


def _unwrapped_parameters(model: Module) -> Iterator[tuple[str, str]]:
    """Those that packed modules stand in for, as the dense model names the module and its key."""
    for name, module in model.named_modules():
        if isinstance(module, PackedModule):
            path, keys = name.replace(".base_layer", ""), ["weight"]
            if isinstance(module, Experts):
                keys = [key + end for key in dense_keys(module) for end in ("", "_bias")]
            wrapped = [each.parameter_name for each in wrappers_of(model.get_submodule(path))[0]]
            yield from ((path, key) for key in keys if key not in wrapped)


class AdapterCheck:
    """A forward hook. peft passes over what it cannot adapt, and has no earlier hook."""

    def __init__(self, model: Module) -> None:
        self.__setstate__((model,))

    def __getstate__(self) -> tuple[Module]:
        model = self.model()
        return (Module() if model is None else model,)

    def __setstate__(self, state: tuple[Module]) -> None:
        self.model = weakref.ref(state[0])
        self.checked: dict[str, int] = {}
        self.uncalled: list[Part] = []  # the model may be offloaded after its first call
        watch_tuners()  # this may be another process than the one that packed the model

    def __call__(self, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return
        model: Any = self.model()
        ids = {name: id(config) for name, config in getattr(model, "peft_config", {}).items()}
        if ids != self.checked:
            if ids:
                check_adapters(model)
            self.checked = ids
            self.uncalled = [part for part in parts_of(model) if not part.is_called]
        for part in self.uncalled:
            check_part(part)
