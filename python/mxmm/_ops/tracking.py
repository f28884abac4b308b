"""Who is following a call: autograd, or a tracer that records ops."""

import torch
from torch import Tensor

from mxmm._tensor.torch_internals import (
    constant_in_traces,
    graph_break,
    in_forward_mode,
    is_transformed,
    script_trace,
)


def needs_gradient(*tensors: Tensor | None) -> bool:
    """Whether autograd, in either mode, may be following any of `tensors`."""
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor is not None and tensor.requires_grad:
                return True
    return in_forward_mode()


def is_followed(*tensors: Tensor | None) -> bool:
    """`needs_gradient`, also under torch.func, where a tensor doesn't speak for what it wraps."""
    if not is_transformed():
        return needs_gradient(*tensors)
    if torch.compiler.is_dynamo_compiling():
        if not torch.is_grad_enabled():
            return needs_gradient()
        # The tracer cannot look inside either, and would drop the gradient.
        graph_break("mxmm runs eagerly under torch.func unless gradients are off")
    layers = [tensor for tensor in tensors if tensor is not None]
    for layer in layers:  # the list grows meanwhile
        inner = torch.func.debug_unwrap(layer, recurse=False)
        if inner is not layer:
            layers.append(inner)
    return needs_gradient(*layers)


def untracked(*parts: Tensor | None) -> bool:
    """Whether autograd would refuse to save any of `parts`."""
    if not torch.compiler.is_compiling():
        for part in parts:
            if part is not None and part.is_inference():
                return True
    return False


@constant_in_traces  # traced, torch 2.11's is_exporting() is true under torch.compile too
def is_exporting() -> bool:
    """Whether torch.export or TorchScript is tracing, as opposed to torch.compile or nothing."""
    return torch.compiler.is_exporting() or script_trace() is not None
