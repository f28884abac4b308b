"""What stands in for gradients that the ops don't have.

There forward works, and backward raises. Left to itself, autograd would only warn and leave the
gradient as None.
"""

from typing import Any

import torch
from torch import Tensor

from mxmm._ops.define import define

Refusal = tuple[torch.Size, torch.dtype, str]  # of an input's gradient: its type, and the reason
NO_BACKWARD = "{} has no backward, but one of its inputs requires a gradient; detach that input"
NO_PACKED_GRADIENT = (
    "out_format gives codes, which have no gradient, but an input requires one; call matmul under "
    "torch.no_grad(), or ask for a dense result"
)


def _raise(grad: Tensor, dtype: torch.dtype, reason: str) -> Tensor:
    raise RuntimeError(reason)


def _fake(grad: Tensor, dtype: torch.dtype, reason: str) -> Tensor:
    return grad.new_empty((), dtype=dtype)


# torch.compile traces backward along with forward, so the error has to wait inside an op. It takes
# no sizes, since Inductor cannot always pass it symbolic ones.
_refuse_gradient = define(
    "_refuse_gradient",
    _fake,
    schema="(Tensor grad, ScalarType dtype, str reason) -> Tensor",
    kernel=_raise,
)


def refusal(input: Tensor, reason: str) -> Refusal:
    """What a forward is to keep in `ctx.refusals`, under the input's name."""
    return input.shape, input.dtype, reason


def refused_gradients(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    """What a backward returns for `ctx.refusals`. Computing one raises its reason."""
    return {
        name: _refuse_gradient(grad, dtype, reason).expand(shape)
        for name, (shape, dtype, reason) in ctx.refusals.items()
    }


class _WithoutBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, out: Tensor, *inputs: Tensor) -> Tensor:
        reason = NO_BACKWARD.format(name)
        ctx.count = 2 + len(inputs)
        ctx.refusals = {
            str(at): refusal(input, reason)
            for at, input in enumerate((out, *inputs), 1)
            if input.is_floating_point()
        }
        return out.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        found = refused_gradients(ctx, grad)
        return tuple(found.get(str(at)) for at in range(ctx.count))


def without_backward(name: str, out: Tensor, *inputs: Tensor) -> Tensor:
    """A copy of `out` that depends on `inputs`, with a backward that blames the function `name`."""
    apply: Any = _WithoutBackward.apply  # only newer releases of torch annotate it
    copy: Tensor = apply(name, out, *inputs)
    return copy
