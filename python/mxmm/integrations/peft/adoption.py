"""Has peft's tuners find the weights of packed experts, which are no parameters.

peft has no hook before it searches a model. But a tuner takes the model as its child first, which
torch announces, and then that one tuner gets methods of ours.
"""

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator
from typing import Any

from torch.nn import Module, Parameter
from torch.nn.modules.module import register_module_module_registration_hook

from mxmm.integrations.adoption import bind, models_around
from mxmm.integrations.peft.weights import dense_keys, placeholder
from mxmm.nn import Experts

_WRAPPER = "mxmm.integrations.peft.wrapper"


@functools.cache
def watch_tuners() -> None:
    """From now on. It changes nothing for a model without packed experts, and imports nothing."""
    register_module_module_registration_hook(_notice)


def follow(root: Module) -> None:
    """To be called when `root`, which may be only a part of a model, has new layers."""
    kind = _tuner_class()
    if kind is not None:
        importlib.import_module(_WRAPPER).rewrap(root)
    if _experts_in(root):
        watch_tuners()
        for module in (*root.modules(), *models_around(root, kind)) if kind else ():
            _notice(module, "model", module._modules.get("model"))


def _tuner_class() -> Any:
    """The base of peft's tuners, if a release that gives its adapters' factors is in use."""
    wrapper = getattr(sys.modules.get("peft.tuners.lora.layer"), "ParamWrapper", None)
    if not hasattr(wrapper, "get_delta_factors"):
        return None
    return sys.modules["peft.tuners.tuners_utils"].BaseTuner


def _experts_in(model: Module) -> list[Experts]:
    return [each for each in model.modules() if isinstance(each, Experts)]


def _notice(parent: Module, name: str, child: Module | None) -> None:
    is_tuner = name == "model" and isinstance(parent, _tuner_class() or ())
    if is_tuner and child is not None and _experts_in(child):
        bind(parent, inject_adapter=_inject, merge_adapter=_merge, merge_and_unload=_merge_unload)


def _inject(tuner: Any, model: Module, *args: Any, **kwargs: Any) -> None:
    with _looking_dense(model):
        type(tuner).inject_adapter(tuner, model, *args, **kwargs)


class _Placeholder(Parameter):
    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        return self  # a parameter's copy would have memory for every element


@contextlib.contextmanager
def _looking_dense(model: Module) -> Iterator[None]:
    """Only meanwhile, since offloading and sharding would take the placeholders for weights."""
    for experts in _experts_in(model):
        vars(experts)["is_transposed"] = getattr(experts._shell, "is_transposed", False)
        for key in dense_keys(experts):
            experts._parameters[key] = _Placeholder(placeholder(experts, key), False)
    try:
        yield
    finally:
        for experts in _experts_in(model):  # and the copies that peft has made
            del vars(experts)["is_transposed"]
            for key in dense_keys(experts):
                del experts._parameters[key]
        importlib.import_module(_WRAPPER).rewrap(model)


def _merge(tuner: Any, adapter_names: list[str] | None = None, safe_merge: bool = False) -> None:
    _check_merge(tuner, adapter_names)
    type(tuner).merge_adapter(tuner, adapter_names, safe_merge)


def _merge_unload(
    tuner: Any,
    progressbar: bool = False,
    safe_merge: bool = False,
    adapter_names: list[str] | None = None,
) -> Any:
    _check_merge(tuner, adapter_names)
    return type(tuner).merge_and_unload(tuner, progressbar, safe_merge, adapter_names)


def _check_merge(tuner: Module, adapter_names: list[str] | None) -> None:
    """peft would merge the dense layers that come before the first experts, and then raise."""
    kind = importlib.import_module(_WRAPPER).ParamWrapper
    for module in tuner.modules():
        if isinstance(module, kind):
            module.merge(adapter_names=adapter_names)  # which raises, or has nothing to do
