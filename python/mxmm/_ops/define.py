"""The one way to define an op, with its fake kernel and its backward."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from mxmm import _C  # noqa: F401  (declares the ops of csrc/ops)
from mxmm._ops.tracking import is_exporting, is_followed
from mxmm._tensor.torch_internals import (
    arguments_of,
    in_forward_mode,
    is_transformed,
    script_trace,
    skipping_autograd,
    straight_to_dispatcher,
)

Fake = TypeVar("Fake", bound=Callable[..., Any])


class Gradient(NamedTuple):
    """An op's backward, in the two halves of an autograd function."""

    remember: Callable[..., None]  # takes ctx, the op's result and then all of its arguments
    backward: Callable[..., dict[str, Tensor]]  # takes ctx and gradients; answers by argument name


class Twin(NamedTuple):
    """A second name for an op of two results, which spares eager and compiled calls host time.

    It has no backward of its own, and so takes no pass through Python. Where the op's second result
    is empty, as it must be in any call that has a gradient, the twin's is None.
    """

    name: str
    fake: Callable[..., Any]


def define(
    name: str,
    fake: Fake,
    gradient: Gradient | None = None,
    *,
    schema: str | None = None,
    kernel: Callable[..., Any] | None = None,
    twin: Twin | None = None,
) -> Fake:
    """Completes the op `mxmm::name`, and returns a function that calls it.

    Arguments go by place. Trailing ones may be left to their defaults, and are then also left out
    of the calls of `fake`, `kernel` and `gradient.remember`.

    Args:
        name: As C++ has declared it, or a new one.
        fake: Gives tracers and the meta device results of the right shapes.
        gradient: Eager, compiled and exported code all get it. Without one, pass detached tensors.
        schema: For an op that is written in Python.
        kernel: Likewise.
        twin: What to call instead, unless a program is being exported.
    """
    if schema is not None and kernel is not None:
        torch.library.define(f"mxmm::{name}", schema)
        torch.library.impl(f"mxmm::{name}", "default", kernel)
    op, bare = _with_fake(name, fake), None if twin is None else _with_fake(*twin)
    return cast(Fake, op if gradient is None else _differentiable(op, bare, gradient))


def define_forward(name: str, fake: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`define`, for an op that is called only where `needs_no_gradient`. A tensor comes first."""
    op = _with_fake(name, fake)
    bare = straight_to_dispatcher(op)

    def call(*args: Any) -> Tensor:
        out: Tensor = op(*args) if is_compiling() or type(args[0]) is not Tensor else bare(*args)
        return out

    return call


def define_in_terms_of_others(name: str, schema: str, kernel: Callable[..., Any]) -> None:
    """Defines an op with the shapes and gradients of those that `kernel`, given keywords, calls."""
    torch.library.define(f"mxmm::{name}", schema)
    arguments = arguments_of(getattr(torch.ops.mxmm, name).default)
    defaults = {argument.name: argument.default_value for argument in arguments}

    def by_name(*args: Any) -> Any:
        return kernel(**defaults | dict(zip(defaults, args, strict=False)))

    torch.library.impl(f"mxmm::{name}", "CompositeImplicitAutograd", by_name)


def needs_no_gradient(*args: Any) -> bool:
    """Whether an op without a backward may take these, now and in any program that is saved."""
    if is_exporting() or is_transformed() or in_forward_mode() or script_trace() is not None:
        return False
    return not (
        torch.is_grad_enabled()
        and any(isinstance(arg, Tensor) and arg.requires_grad for arg in args)
    )


def _with_fake(name: str, fake: Callable[..., Any]) -> Any:
    torch.library.register_fake(f"mxmm::{name}", fake)
    return getattr(torch.ops.mxmm, name).default


def _differentiable(op: Any, twin: Any, gradient: Gradient) -> Callable[..., Any]:
    arguments = arguments_of(op)
    names = tuple(argument.name for argument in arguments)
    places = [at for at, argument in enumerate(arguments) if "Tensor" in str(argument.type)]
    # Where the tensors are, by the number of arguments in a call.
    tensors = [tuple(at for at in places if at < count) for count in range(len(names) + 1)]
    unwrapped = op.op  # only the compiler needs the Python round it

    def below_autograd(*args: Any) -> Any:
        with skipping_autograd():
            return unwrapped(*args)

    def wants_gradient(args: tuple[Any, ...]) -> bool:
        if torch.is_grad_enabled():
            for at in tensors[len(args)]:
                if args[at] is not None and args[at].requires_grad:
                    return True
        return in_forward_mode()

    recorded, _ = _functions(below_autograd, names, gradient, False)
    plain, transformed = _functions(twin or below_autograd, names, gradient, twin is not None)
    quickest = below_autograd if twin is None else twin.op

    # Exported programs hold ops and no autograd functions, and may be asked for a gradient later.
    def autograd_kernel(*args: Any) -> Any:
        return recorded(*args) if wants_gradient(args) else below_autograd(*args)

    torch.library.impl(op.name(), "Autograd", autograd_kernel)

    def call(*args: Any) -> Any:
        if not (is_compiling() or is_transformed() or script_trace() is not None):
            return plain(*args) if wants_gradient(args) else quickest(*args)
        if is_transformed() and is_followed(*[args[at] for at in tensors[len(args)]]):
            return transformed(*args)
        if twin is None or is_exporting():
            return op(*args)
        return plain(*args) if wants_gradient(args) else twin(*args)

    return call


def _functions(
    run: Callable[..., Any], names: tuple[str, ...], gradient: Gradient, ends_in_none: bool
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`run` under an autograd function, and under the slower kind that torch.func needs."""
    remember, by_name = gradient

    def run_for_tensors(*args: Any) -> Any:
        """torch.compile traces no autograd function that returns None."""
        return run(*args)[0] if ends_in_none else run(*args)

    def by_place(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        found = by_name(ctx, *grads)
        return tuple([found.get(name) for name in names[: len(ctx.needs_input_grad)]])

    class Mxmm(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *args: Any) -> Any:
            result = run_for_tensors(*args)
            remember(ctx, result, *args)
            return result

        backward = staticmethod(by_place)

    class TransformedMxmm(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(run_for_tensors)

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
            remember(ctx, output, *inputs)

        backward = staticmethod(by_place)

    def applying(function: Any) -> Callable[..., Any]:
        return lambda *args: (
            (function.apply(*args), None) if ends_in_none else function.apply(*args)
        )

    return applying(Mxmm), applying(TransformedMxmm)
