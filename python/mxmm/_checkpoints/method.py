"""Points a transformers model's `save_pretrained` at ours.

The inherited method would write packed tensors under a config that calls them dense.
"""

import copy
import os
import weakref
from typing import Any

from torch.nn import Module

from mxmm._checkpoints import has_transformers


def redirect_saving(model: Module) -> None:
    """Changes this one model, if it is a transformers model, and not its class."""
    classes = {(base.__module__.partition(".")[0], base.__name__) for base in type(model).__mro__}
    if ("transformers", "PreTrainedModel") in classes and has_transformers():
        vars(model).pop("save_pretrained", None)
        vars(model)["save_pretrained"] = SaveMethod(model)


class SaveMethod:
    """`mxmm.save_pretrained`, bound to a model. Pickled models refer to this class by name.

    A bound method would make a cycle, and `del model` would no longer free the weights. A weak
    reference alone would be dead in `quantize_model(load(), format).save_pretrained(folder)`, so
    a shallow copy, which shares the layers and the config, stands in for a model that is gone.
    """

    def __init__(self, model: Module) -> None:
        self.__setstate__((model, copy.copy(model)))

    def __call__(
        self, save_directory: str | os.PathLike[str], is_main_process: bool = True, **kwargs: Any
    ) -> None:
        from mxmm._checkpoints.save import save

        options = {"is_main_process": is_main_process, **kwargs}
        save(self.__getstate__()[0], os.fspath(save_directory), options, strict=False)

    def __getstate__(self) -> tuple[Module, Module]:
        model = self.model()
        return self.stand_in if model is None else model, self.stand_in

    def __setstate__(self, state: tuple[Module, Module]) -> None:
        self.model, self.stand_in = weakref.ref(state[0]), state[1]
