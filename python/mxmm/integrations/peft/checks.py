"""What peft would leave out of an adapter in silence."""

from collections.abc import Iterator
from typing import Any

from torch.nn import Module

from mxmm.integrations.adoption import holds_packed
from mxmm.integrations.peft.weights import dense_keys, wrappers_of
from mxmm.nn import Experts
from mxmm.nn._module import PackedModule


def check_adapters(model: Any) -> None:
    """Raises if an adapter has no values, or is meant to cover packed weights and does not."""
    for path in _lost_to_offloading(model):
        raise ValueError(
            f"the adapter on {path} has no values: peft keeps none for a layer that is offloaded. "
            "Load the model whole, add the adapter, and then call accelerate.dispatch_model"
        )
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


def _lost_to_offloading(model: Module) -> Iterator[str]:
    """peft moves an adapter to its layer's meta device, and torch multiplies by it regardless."""
    for path, layer in model.named_modules():
        if hasattr(layer._modules.get("base_layer"), "_hf_hook"):
            for part in layer.modules():
                is_empty = any(each.is_meta for each in part.parameters(recurse=False))
                if is_empty and not hasattr(part, "_hf_hook"):  # which would bring it back
                    yield path


def _unwrapped_parameters(model: Module) -> Iterator[tuple[str, str]]:
    """Those that packed modules stand in for, as the dense model names the module and its key."""
    for name, module in model.named_modules():
        if isinstance(module, PackedModule):
            path, keys = name.replace(".base_layer", ""), ["weight"]
            if isinstance(module, Experts):
                keys = [key + end for key in dense_keys(module) for end in ("", "_bias")]
            wrapped = [each.parameter_name for each in wrappers_of(model.get_submodule(path))[0]]
            yield from ((path, key) for key in keys if key not in wrapped)
