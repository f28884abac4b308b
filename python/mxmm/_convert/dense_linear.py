"""Recognises dense linear layers, and what keeps one from being swapped for a packed one."""

import dis
import functools
import inspect
import itertools

import torch
from torch import Tensor
from torch.nn import Module

from mxmm._tensor.formats import DENSE_IDS, Format
from mxmm.nn._dense import dense_weight, linear_base

# What a subclass may redefine and still compute the same thing.
_HARMLESS_METHODS = {"__init__", "__repr__", "extra_repr", "reset_parameters"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_hooks(layer: Module) -> bool:
    """Whether a call of `layer` runs more than its class's forward."""
    return "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in _HOOKS)


def obstacle(linear: Module, format: Format | None = None) -> str | None:
    """Why a packed layer could not stand in for `linear`, or None if it could."""
    classes = type(linear).__mro__
    for subclass in classes[: classes.index(linear_base(linear) or object)]:
        for name, member in vars(subclass).items():
            if name not in _HARMLESS_METHODS and (
                inspect.isroutine(member) or isinstance(member, property)
            ):
                return f"its class {subclass.__name__} defines {name}"
    if has_hooks(linear):
        return "it has hooks, which would be lost"
    if linear._buffers or linear._modules or set(linear._parameters) != {"weight", "bias"}:
        return "it holds more than a weight and a bias"
    k = dense_weight(linear).shape[-1] if isinstance(linear.weight, Tensor) else 0
    return parameter_obstacle(linear, "weight", k, format)


def parameter_obstacle(module: Module, name: str, k: int, format: Format | None) -> str | None:
    """Why the parameter `name`, which has `k` input features, could not be packed."""
    kind = type(getattr(module, name))
    if kind is not torch.nn.Parameter:
        return f"its {name} is a {kind.__name__}, not a plain parameter"
    for tensor in module.parameters():
        if tensor.dtype not in DENSE_IDS:
            return f"it is {tensor.dtype}, not bf16, fp16 or fp32"
    return None if format is None else format.misfit(k)


@functools.cache
def children_read_directly(parent: type) -> set[str]:
    """Each `child` for which a forward method of `parent` mentions `child.weight`.

    Such code, as in `torch.nn.MultiheadAttention`, expects a dense tensor there. Finding out by
    running the model would be too late, with the dense weight gone.
    """
    children = set()
    for name, method in inspect.getmembers(parent, inspect.isfunction):
        if "forward" in name:
            for first, second in itertools.pairwise(dis.get_instructions(inspect.unwrap(method))):
                if first.opname == second.opname == "LOAD_ATTR" and second.argval == "weight":
                    children.add(first.argval)
    return children
