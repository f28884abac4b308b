"""The one way to define an op, with its fake kernel and its backward."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from mxmm import _C  # noqa: F401  (declares the ops of csrc/ops)
from mxmm._ops.tracking import is_exporting, is_followed
from mxmm._tensor.torch_internals import (
    arguments_of,
    in_forward_mode,
    is_transformed,
    script_trace,
    skipping_autograd,
)

Fake = TypeVar("Fake", bound=Callable[..., Any])


class Gradient(NamedTuple):
    """An op's backward, in the two halves of an autograd function."""

    remember: Callable[..., None]  # takes ctx, the op's result and then all of its arguments
    backward: Callable[..., dict[str, Tensor]]  # takes ctx and gradients; answers by argument name


def define(
    name: str,
    fake: Fake,
    gradient: Gradient | None = None,
    *,
    schema: str | None = None,
    kernel: Callable[..., Any] | None = None,
    twin: str | None = None,
) -> Fake:
    """Completes the op `mxmm::name`, and returns a function that calls it with all its arguments.

    Args:
        name: As C++ has declared it, or a new one.
        fake: Gives tracers and the meta device results of the right shapes.
        gradient: Eager, compiled and exported code all get it. Without one, pass detached tensors.
        schema: For an op that is written in Python.
        kernel: Likewise.
        twin: A second name of the op's kernel, which gets no backward. Compiled code then calls
            that, and is spared a pass through Python.
    """
    if schema is not None and kernel is not None:
        torch.library.define(f"mxmm::{name}", schema)
        torch.library.impl(f"mxmm::{name}", "default", kernel)
    for each in filter(None, (name, twin)):
        torch.library.register_fake(f"mxmm::{each}", fake)
    op, bare = (each and getattr(torch.ops.mxmm, each).default for each in (name, twin))
    return cast(Fake, op if gradient is None else _differentiable(op, bare, gradient))


def define_in_terms_of_others(name: str, schema: str, kernel: Callable[..., Any]) -> None:
    """Defines an op with the shapes and gradients of those that `kernel`, given keywords, calls."""
    torch.library.define(f"mxmm::{name}", schema)
    arguments = arguments_of(getattr(torch.ops.mxmm, name).default)
    defaults = {argument.name: argument.default_value for argument in arguments}

    def by_name(*args: Any) -> Any:
        return kernel(**defaults | dict(zip(defaults, args, strict=False)))

    torch.library.impl(f"mxmm::{name}", "CompositeImplicitAutograd", by_name)


def _differentiable(op: Any, twin: Any, gradient: Gradient) -> Callable[..., Any]:
    arguments = arguments_of(op)
    names = tuple(argument.name for argument in arguments)
    defaults = tuple(argument.default_value for argument in arguments)
    tensors = tuple(at for at, argument in enumerate(arguments) if "Tensor" in str(argument.type))
    unwrapped = op.op  # only the compiler needs the Python round it

    def below_autograd(*args: Any) -> Any:
        with skipping_autograd():
            return unwrapped(*args)

    def wants_gradient(args: tuple[Any, ...]) -> bool:
        if torch.is_grad_enabled():
            for at in tensors:
                if args[at] is not None and args[at].requires_grad:
                    return True
        return in_forward_mode()

    recorded, _ = _functions(below_autograd, names, gradient)
    plain, transformed = _functions(twin or below_autograd, names, gradient)
    quickest = below_autograd if twin is None else twin.op

    # Exported programs hold ops and no autograd functions, and may be asked for a gradient later.
    def autograd_kernel(*args: Any) -> Any:
        args += defaults[len(args) :]  # the dispatcher leaves those out
        return recorded.apply(*args) if wants_gradient(args) else below_autograd(*args)

    torch.library.impl(op.name(), "Autograd", autograd_kernel)

    def call(*args: Any) -> Any:
        if not (torch.compiler.is_compiling() or is_transformed() or script_trace() is not None):
            return plain.apply(*args) if wants_gradient(args) else quickest(*args)
        if is_transformed() and is_followed(*[args[at] for at in tensors]):
            return transformed.apply(*args)
        if twin is None or is_exporting():
            return op(*args)
        return plain.apply(*args) if wants_gradient(args) else twin(*args)

    return call


def _functions(
    run: Callable[..., Any], names: tuple[str, ...], gradient: Gradient
) -> tuple[Any, Any]:
    """`run` as an autograd function, and in the form that torch.func needs, which is slower."""
    remember, by_name = gradient

    def by_place(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found = by_name(ctx, *grads)
        return tuple([found.get(name) for name in names])

    class Mxmm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            result = run(*args)
            remember(ctx, result, *args)
            return result

        backward = staticmethod(by_place)

    class TransformedMxmm(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(*args: Any) -> Any:
            return run(*args)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            remember(ctx, output, *inputs)

        backward = staticmethod(by_place)

    return Mxmm, TransformedMxmm
