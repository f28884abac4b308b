"""Adapters that offloading has left without values, which torch multiplies by regardless."""

from collections.abc import Iterator
from typing import NamedTuple

from torch.nn import Module, ParameterDict

from mxmm.integrations.offloaded import stores_of

_BASES = ("base_layer", "original_module")  # under which peft's layers hold what they adapt


class Part(NamedTuple):
    """A module that holds parameters of an adapter, in one of peft's layers."""

    path: str  # of the layer
    layer: Module
    name: str  # within the layer
    module: Module

    @property
    def is_called(self) -> bool:
        """accelerate brings parameters back only for a call of their module."""
        return not (isinstance(self.module, ParameterDict) or hasattr(self.layer, "parameter_name"))


def parts_of(model: Module) -> Iterator[Part]:
    for path, layer in model.named_modules():
        if hasattr(layer, "adapter_layer_names"):
            for name, module in layer.named_modules():
                if name and module._parameters and not any(base in name for base in _BASES):
                    yield Part(path, layer, name, module)


def check_part(part: Part) -> None:
    is_empty = any(each is not None and each.is_meta for each in part.module._parameters.values())
    # A layer that is preloaded brings back all that it holds, and those modules have no hooks.
    inside = (each for child in part.layer.children() for each in child.modules())
    if not is_empty or not any(hasattr(each, "_hf_hook") for each in inside):
        return
    if not _is_stored(part):
        raise ValueError(
            f"the adapter on {part.path} has no values: peft keeps none for a layer that is "
            "offloaded. Load the model whole, add the adapter, and then call "
            "accelerate.dispatch_model"
        )
    if not part.is_called:
        raise ValueError(
            f"the adapter on {part.path} is offloaded, and accelerate never brings this kind back. "
            "Keep the layer where it runs, or name its block in preload_module_classes"
        )


def _is_stored(part: Part) -> bool:
    """Under its own name. peft's copy of an offloaded module has the original's hook."""
    own = f".{part.name}."
    return any(getattr(each, "prefix", own).endswith(own) for each in stores_of(part.module))
