"""Recognises the dense layers that `Linear` stands in for."""

import torch
from torch import Tensor
from torch.nn import Module

from mxmm._tensor.qtensor import QTensor


def linear_base(module: object) -> type | None:
    """`torch.nn.Linear` or transformers' `Conv1D`, if `module` is an instance of either."""
    if isinstance(getattr(type(module), "weight", None), property) and isinstance(
        module.weight, QTensor
    ):
        return None
    for base in type(module).__mro__:
        package = base.__module__.partition(".")[0]
        if base is torch.nn.Linear or (package, base.__name__) == ("transformers", "Conv1D"):
            return base
    return None


def dense_weight(linear: Module) -> Tensor:
    """A layer's weight as `[N, K]`. Conv1D stores the transpose."""
    base = linear_base(linear)
    if base is None or not isinstance(linear.weight, Tensor):
        raise TypeError(
            f"linear is a {type(linear).__module__}.{type(linear).__name__}; it must be a "
            "torch.nn.Linear or transformers' Conv1D, with a dense weight"
        )
    return linear.weight if base is torch.nn.Linear else linear.weight.T
