"""The names that torch keeps private or calls experimental, and that have no public equivalent.

torch.compile traces through these, so each is either torch's own object or a plain function.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import Module
from torch.utils import _python_dispatch, _pytree

Function = TypeVar("Function", bound=Callable[..., Any])

pytree = _pytree
is_autocasting = torch._C._is_any_autocast_enabled
is_transformed = torch._C._are_functorch_transforms_active  # by torch.func
script_trace = torch._C._get_tracing_state  # None unless TorchScript is tracing
skipping_autograd = torch._C._AutoDispatchBelowAutograd  # a context
flash_attention = torch.ops.aten._flash_attention_forward.default  # takes lengths on the device
cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu  # gives its log sums
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention  # changes no global setting
as_plain_tensors = torch._C.DisableTorchFunctionSubclass  # a context


def in_forward_mode() -> bool:
    """Whether forward-mode autograd has a level open."""
    return forward_ad._current_level >= 0


def version_of(tensor: Tensor) -> int:
    """How often it has been written to."""
    return tensor._version


def arguments_of(op: Any) -> list[Any]:
    """Those of an op's schema, each with a `name`, a `type` and a `default_value`."""
    return list(op._schema.arguments)


def straight_to_dispatcher(op: Any) -> Callable[..., Any]:
    """Calls `op` with no search of its arguments for `__torch_function__`, which takes 1.6 µs."""
    return partial(torch._C._dispatch_call_boxed, op._handle)


def constant_in_traces(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def graph_break(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def current_trace() -> tuple[int | None, int | None] | None:
    """Which function torch.compile is tracing, and how often it has done so before."""
    trace = torch._guards.CompileContext.current_compile_id()
    return None if trace is None else (trace.frame_id, trace.frame_compile_id)


def is_recorded(tensor: Tensor) -> bool:
    """Whether `make_fx` or a non-strict export is tracing, and has a node for this tensor."""
    if torch.compiler.is_dynamo_compiling() or not _python_dispatch.is_in_torch_dispatch_mode():
        return False
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

    mode = get_proxy_mode()
    return mode is not None and has_proxy_slot(tensor, mode.tracer)


def is_known(condition: bool) -> bool:
    """Whether `condition` holds for all the sizes that a traced graph serves. It adds no guard."""
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # slow to import

    return statically_known_true(condition)


def constant(number: float) -> float:
    """A number that a traced graph is to be specialised for."""
    if not torch.compiler.is_compiling():
        return float(number)
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return float(guard_scalar(number))


def tensors_held(module: Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The very dicts in which a module keeps its parameters and its buffers."""
    return module._parameters, module._buffers


def forward_hooks(module: Module) -> tuple[Callable[..., Any], ...]:
    """Those that run before and after its forward."""
    return (*module._forward_pre_hooks.values(), *module._forward_hooks.values())


def has_global_hooks() -> bool:
    """Whether any hook runs round the forward of every module."""
    hooks = torch.nn.modules.module
    return bool(hooks._global_forward_pre_hooks or hooks._global_forward_hooks)


def set_hooks(
    module: Module, key: int, before: Callable[..., Any], after: Callable[..., Any]
) -> None:
    """A forward pre-hook that takes keywords and a hook that always runs, under a chosen key."""
    module._forward_pre_hooks[key] = before
    module._forward_pre_hooks_with_kwargs[key] = True
    module._forward_hooks[key] = after
    module._forward_hooks_always_called[key] = True


def remove_hooks(module: Module, key: int) -> None:
    """Undoes `set_hooks`, if that was called."""
    for hooks in (
        module._forward_pre_hooks,
        module._forward_pre_hooks_with_kwargs,
        module._forward_hooks,
        module._forward_hooks_always_called,
    ):
        hooks.pop(key, None)
