"""Whether autograd follows a call, and what stands in for gradients that the ops don't have.

There forward works, and backward raises. Left to itself, autograd would only warn and leave the
gradient as None.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

UNTRACKED = (
    "backward needs {}, but it was made under torch.inference_mode(), where changes to it are not "
    "tracked; make it under torch.no_grad(), or clone it"
)


# torch.compile traces backward along with forward, so the error has to wait inside an op.
@torch.library.custom_op("mxmm::_refuse_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor, dtype: torch.dtype, reason: str) -> Tensor:
    raise RuntimeError(reason)


@_refuse_gradient.register_fake
def _(grad: Tensor, dtype: torch.dtype, reason: str) -> Tensor:
    return grad.new_empty((), dtype=dtype)


def refused_gradient(grad: Tensor, shape: Sequence[int], dtype: torch.dtype, reason: str) -> Tensor:
    """What a backward returns for an input without a gradient. Computing it raises `reason`."""
    # The op takes no sizes, since Inductor cannot always pass it symbolic ones.
    stand_in: Tensor = _refuse_gradient(grad, dtype, reason)
    return stand_in.expand(shape)


class _ForwardOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, name: str, op: Callable[..., Tensor], *args: Any) -> Tensor:
        ctx.op_name = name
        ctx.inputs = [
            (arg.shape, arg.dtype) if isinstance(arg, Tensor) and arg.is_floating_point() else None
            for arg in args
        ]
        return op(*args)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        reason = (
            f"{ctx.op_name} has no backward, but one of its inputs requires a gradient; detach "
            "that input"
        )
        grads = [like and refused_gradient(grad, like[0], like[1], reason) for like in ctx.inputs]
        return (None, None, *grads)


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd, in either mode, may be following any of `tensors`."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return forward_ad._current_level >= 0


def wrapped_needs_gradient(*tensors: Tensor | None) -> bool:
    """`needs_gradient` under torch.func, where a tensor doesn't speak for the one that it wraps."""
    if torch.compiler.is_dynamo_compiling():
        if not torch.is_grad_enabled():
            return needs_gradient()
        # The tracer cannot look inside either, and would drop the gradient.
        torch._dynamo.graph_break(msg="mxmm runs eagerly under torch.func unless gradients are off")
    layers = [tensor for tensor in tensors if tensor is not None]
    for layer in layers:  # the list grows meanwhile
        inner = torch.func.debug_unwrap(layer, recurse=False)
        if inner is not layer:
            layers.append(inner)
    return needs_gradient(*layers)


def is_followed(*tensors: Tensor | None) -> bool:
    """`needs_gradient`, inside torch.func or outside."""
    if torch._C._are_functorch_transforms_active():
        return wrapped_needs_gradient(*tensors)
    return needs_gradient(*tensors)


def untracked(parts: Sequence[Tensor | None]) -> bool:
    """Whether autograd would refuse to save any of `parts`."""
    if torch.compiler.is_compiling():
        return False
    return any(part is not None and part.is_inference() for part in parts)


def below_autograd(op: Callable[..., Tensor], *args: Any) -> Tensor:
    """`op(*args)`, from inside that op's own autograd kernel."""
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args)


def forward_only(name: str, op: Callable[..., Tensor], *args: Any) -> Tensor:
    """`op(*args)`, with a backward that raises an error naming the public function `name`."""
    apply: Callable[..., Tensor] = _ForwardOnly.apply  # only newer releases of torch annotate it
    return apply(name, op, *args)
