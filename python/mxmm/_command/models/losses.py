"""How much each packed layer changes its output, on the inputs that the dense model gives it."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from mxmm._tensor.torch_internals import pytree
from mxmm.nn._module import PackedModule


@contextlib.contextmanager
def measuring(dense: Module, packed: Module) -> Iterator[dict[str, float]]:
    """Watches the calls of `dense`. The dict then has each layer's error, in the model's order.

    That is the norm of the difference over that of the dense output. No layer is blamed for the
    errors of those before it.
    """
    originals = dict(dense.named_modules())
    layers = {
        name: layer
        for name, layer in packed.named_modules()
        if isinstance(layer, PackedModule) and name in originals
    }
    squares: dict[str, Tensor] = {}

    def observe(name: str, _: Module, args: Any, kwargs: Any, right: Tensor) -> None:
        layer = layers[name]
        if not (held := next(layer.parameters())).is_meta:  # accelerate moves an offloaded one's
            args, kwargs = pytree.tree_map_only(Tensor, lambda t: t.to(held.device), (args, kwargs))
        error = layer(*args, **kwargs).to(right.device).float() - right
        norms = torch.stack([error.norm(), right.norm(dtype=torch.float32)])
        squares[name] = squares.get(name, 0) + norms.double().square()

    errors: dict[str, float] = {}
    with contextlib.ExitStack() as hooks:
        for name in layers:
            hook = partial(observe, name)
            hooks.enter_context(originals[name].register_forward_hook(hook, with_kwargs=True))
        yield errors
    for name in filter(squares.__contains__, layers):
        error, size = squares[name].sqrt().tolist()
        if size:
            errors[name] = error / size
