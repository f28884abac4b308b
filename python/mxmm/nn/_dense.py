"""Recognises the dense layers that `Linear` stands in for."""

import copy

import torch
from torch import Tensor
from torch.nn import Module

from mxmm.nn._module import PackedModule


def linear_base(module: object) -> type | None:
    """`torch.nn.Linear` or transformers' `Conv1D`, if `module` is a dense one of either."""
    if isinstance(module, PackedModule):
        return None
    for base in type(module).__mro__:
        package = base.__module__.partition(".")[0]
        if base is torch.nn.Linear or (package, base.__name__) == ("transformers", "Conv1D"):
            return base
    return None


def shell_of(dense: Module) -> Module | None:
    """What it takes to make `dense` again, given its parameters. A plain Linear takes nothing."""
    if type(dense) is torch.nn.Linear:
        return None
    shell = copy.copy(dense)
    shell._parameters = dict.fromkeys(dense._parameters)
    return shell


def dense_weight(linear: Module) -> Tensor:
    """A layer's weight as `[N, K]`. Conv1D stores the transpose."""
    base = linear_base(linear)
    if base is None or not isinstance(linear.weight, Tensor):
        raise TypeError(
            f"linear is a {type(linear).__module__}.{type(linear).__name__}; it must be a "
            "torch.nn.Linear or transformers' Conv1D, with a dense weight"
        )
    return linear.weight if base is torch.nn.Linear else linear.weight.T
