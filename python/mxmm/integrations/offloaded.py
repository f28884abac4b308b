"""Where accelerate keeps the tensors of a module that it has offloaded."""

from typing import Any

from torch.nn import Module


def stores_of(module: Module) -> list[Any]:
    """The mappings from which the module's own hooks bring tensors back, by their names in it."""
    hook = getattr(module, "_hf_hook", None)
    hooks: list[Any] = getattr(hook, "hooks", [hook])
    return [each.weights_map for each in hooks if getattr(each, "offload", False)]
