"""Gives one model methods of ours, with no new class and no change to its library."""

import gc
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module

from mxmm._checkpoints.dialects import native
from mxmm._checkpoints.scheme import Group, Scheme
from mxmm.nn._module import PackedModule

HOOK_KEY = -2  # one for all modules, so that adopting a model again replaces its hooks


class Bound:
    """A function that stands in for one of a model's methods, and is stored in the model.

    A bound method would make a cycle, and `del model` would no longer free the weights. A weak
    reference alone would be dead in `load().half()`. So this holds the model's attributes, from
    which it can make the model again, and leaves them when the model goes.
    """

    def __init__(self, name: str, function: Callable[..., Any], model: Module) -> None:
        self.__setstate__((name, function, model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self._model(), *args, **kwargs)

    @property
    def __signature__(self) -> inspect.Signature:
        """The inherited method's. Pipelines pass a component only the options that it names."""
        return inspect.signature(partial(getattr(self.kind, self.name), None))

    def __getstate__(self) -> tuple[str, Callable[..., Any], Module]:
        return self.name, self.function, self._model()

    def __setstate__(self, state: tuple[str, Callable[..., Any], Module]) -> None:
        self.name, self.function, model = state
        self.kind, self.attributes = type(model), vars(model)
        self.__name__, self.__doc__ = (
            self.name,
            getattr(self.kind, self.name, self.function).__doc__,
        )
        self.model = weakref.ref(model, partial(_leave, self.attributes))

    def _model(self) -> Module:
        model = self.model()
        if model is None:
            model = object.__new__(self.kind)
            vars(model).update(self.attributes)
            for hook in model._load_state_dict_pre_hooks.values():
                vars(hook)["module"] = weakref.ref(model)
            bind(model, **vars(model).pop(_LEFT))
        return model


_LEFT = "_mxmm_methods"


def _leave(attributes: dict[str, Any], _: object) -> None:
    left = {name: value.function for name, value in attributes.items() if isinstance(value, Bound)}
    for name in left:
        del attributes[name]
    attributes.setdefault(_LEFT, left)


def bind(model: Module, **functions: Callable[..., Any]) -> None:
    """Makes each function the method of that name, for this model alone."""
    vars(model).update({name: Bound(name, function, model) for name, function in functions.items()})


def unbind(model: Module, *names: str) -> None:
    """Gives a model its class's methods back: those named, or else all."""
    for name in names or list(vars(model)):
        if isinstance(vars(model).get(name), Bound):
            del vars(model)[name]


def holds_packed(module: Module) -> bool:
    """Whether it is a packed module, or has one inside."""
    return any(isinstance(each, PackedModule) for each in module.modules())


def models_around(part: Module, kind: type) -> list[Any]:
    """The live instances of `kind` that hold `part`, or are it.

    A module doesn't know its parents, and has no say when one is saved, so this searches for them.
    """
    kinds = [kind]
    for each in kinds:  # the list grows meanwhile
        kinds += each.__subclasses__()
    wanted = set(kinds)
    models = [each for each in gc.get_objects() if type(each) in wanted]
    return [model for model in models if "_modules" in vars(model) and part in model.modules()]


def describe(model: Module) -> dict[str, Any]:
    """The quantization_config of the model's state dict."""
    layers: dict[Scheme, list[str]] = {}
    for name, module in model.named_modules():
        for weight in module._formats if isinstance(module, PackedModule) else ():
            scheme = native.scheme_of(module._weight(weight))
            layers.setdefault(scheme, []).append(name if weight == "weight" else f"{name}.{weight}")
    return native.describe([Group(*each) for each in layers.items()], [])
