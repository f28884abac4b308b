"""Makes a transformers model with packed layers behave as a quantised one, without a new class."""

import gc
import os
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module
from transformers import PreTrainedModel

from mxmm._checkpoints.dialects import native
from mxmm.integrations.peft import refuse_adapted_experts
from mxmm.integrations.pretrained import save_pretrained
from mxmm.integrations.transformers.quantizer import PackedConfig, PackedQuantizer
from mxmm.nn import Experts
from mxmm.nn._layer import PackedLayer

ORIGIN = "_mxmm_origin"
_HOOK_KEY = -2  # one for all models, so that adopting one again replaces its hook


def adopt(root: Module) -> None:
    """Changes each transformers model in `root` that holds packed layers, and not its class."""
    models = [each for each in root.modules() if isinstance(each, PreTrainedModel)]
    models = [model for model in models if any(map(_is_packed, model.modules()))]
    inner = {part for model in models for part in model.modules() if part is not model}
    for model in models:
        if model not in inner:
            _declare_quantised(model)
        # The inherited method would write packed tensors under a config that calls them dense.
        vars(model)["save_pretrained"] = Method(_save, model)


def _is_packed(module: Module) -> bool:
    return isinstance(module, PackedLayer | Experts)


def adopt_parents(part: Module) -> None:
    """Has the transformers models that hold `part` save it packed.

    A module doesn't know its parents, and has no say when one is saved, so this searches for them.
    """
    if not any(map(_is_packed, part.modules())):
        return
    kinds: list[type] = [PreTrainedModel]
    for kind in kinds:  # the list grows meanwhile
        kinds += kind.__subclasses__()
    wanted = set(kinds)
    for model in [each for each in gc.get_objects() if type(each) in wanted]:
        if "_modules" in vars(model) and part in model.modules():
            vars(model)["save_pretrained"] = Method(_save, model)


def _declare_quantised(model: PreTrainedModel) -> None:
    """Trainer then refuses to train it without an adapter, which would leave most of it frozen."""
    if getattr(model, "hf_quantizer", None) is None:
        quantizer = PackedQuantizer(PackedConfig())
        vars(model).update(hf_quantizer=quantizer, quantization_method=native.METHOD)
    vars(model)["is_quantized"] = True
    # transformers refuses to cast such a model, but packed layers keep their dtypes.
    vars(model).update(half=Method(Module.half, model), float=Method(Module.float, model))
    # peft calls the outer model's forward directly, past its hooks.
    if any(isinstance(module, Experts) for module in model.modules()):
        model.base_model._forward_pre_hooks[_HOOK_KEY] = _AdapterCheck(model)


def _save(
    model: Module,
    save_directory: str | os.PathLike[str],
    is_main_process: bool = True,
    **kwargs: Any,
) -> None:
    save_pretrained(model, save_directory, is_main_process=is_main_process, **kwargs)


class Method:
    """A function that is bound to one model, and stored in it.

    A bound method would make a cycle, and `del model` would no longer free the weights. A weak
    reference alone would be dead in `load().half()`. So this holds the model's attributes, from
    which it can make the model again, and leaves them when the model goes.
    """

    def __init__(self, function: Callable[..., Any], model: Module) -> None:
        self.__setstate__((function, model))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(self._model(), *args, **kwargs)

    def __getstate__(self) -> tuple[Callable[..., Any], Module]:
        return self.function, self._model()

    def __setstate__(self, state: tuple[Callable[..., Any], Module]) -> None:
        self.function, model = state
        self.kind, self.attributes = type(model), vars(model)
        self.model = weakref.ref(model, partial(_remove_methods, self.attributes))

    def _model(self) -> Module:
        model = self.model()
        if model is None:
            model = object.__new__(self.kind)
            model.__dict__ = dict(self.attributes)
            for hook in model._load_state_dict_pre_hooks.values():
                vars(hook)["module"] = weakref.ref(model)
            adopt(model)
        return model


def _remove_methods(attributes: dict[str, Any], _: object) -> None:
    for name in [name for name, value in attributes.items() if isinstance(value, Method)]:
        del attributes[name]


class _AdapterCheck:
    """A forward hook. peft passes over parameters that it cannot find, and has no earlier hook."""

    def __init__(self, model: Module) -> None:
        self.__setstate__((model,))

    def __getstate__(self) -> tuple[Module]:
        model = self.model()
        return (Module() if model is None else model,)

    def __setstate__(self, state: tuple[Module]) -> None:
        self.model = weakref.ref(state[0])

    def __call__(self, *_: Any) -> None:
        model = self.model()
        if model is not None and hasattr(model, "peft_config"):
            refuse_adapted_experts(model)
