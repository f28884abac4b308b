"""Loads a packed checkpoint: swaps a model's layers on the meta device, and finds their tensors."""

from fnmatch import fnmatchcase
from typing import Any

import torch
from transformers import PreTrainedModel

from mxmm._checkpoints.notes import SAVED
from mxmm._checkpoints.weights import INPUT_SCALES
from mxmm._convert.dense_experts import standing_in
from mxmm._convert.dense_linear import layer_in_place_of
from mxmm._convert.pack import place
from mxmm._tensor.state import saved_parts
from mxmm.integrations.transformers.adoption import ORIGIN
from mxmm.integrations.transformers.experts.reading import Reader
from mxmm.integrations.transformers.matching import match
from mxmm.integrations.transformers.names import Names, spellings
from mxmm.integrations.transformers.source import Checkpoint


class Job:
    """One load. transformers is given `state` empty, as only the model shows how to fill it."""

    def __init__(
        self, checkpoint: Checkpoint, activations: str | None, key_mapping: dict[str, str] | None
    ) -> None:
        self.checkpoint, self.activations, self.key_mapping = checkpoint, activations, key_mapping
        self.state: dict[str, Any] = {}

    def prepare(self, model: PreTrainedModel, dtype: torch.dtype, files: list[str]) -> None:
        """The swap comes first so that `device_map` sees the packed sizes."""
        self.names = Names.for_loading(model, self.key_mapping)
        self.packed: dict[str, dict[str, Any]] = {}  # each module's tensors, by the model's keys
        with torch.device("cpu"):
            for name, experts in Reader(model, self.checkpoint, self.names).take_all().items():
                dense = model.get_submodule(name)
                gate_up, down = experts.weights.values()
                packed = standing_in(dense, gate_up, down, self._activations(model, name))
                model.set_submodule(name, packed._begin_loading())
                self.packed[name] = {f"{name}.{key}": part for key, part in experts.state.items()}
                _untie(model, {f"{name}.{key}" for key in dense.state_dict()})
            self.found = match(model, self.checkpoint, self.names)
        for name, weight in self.found.packed.items():
            self._swap(model, name, weight.to("meta"), dtype)
            self.packed[name] = saved_parts(weight, f"{name}.weight")
            if name in self.found.input_scales:
                self.packed[name][f"{name}.{INPUT_SCALES}"] = self.found.input_scales[name]
        _untie(model, {f"{name}.weight" for name in self.found.packed})
        self.state.update(self.found.dense)
        for tensors in self.packed.values():
            self.state.update(tensors)
        self.expected = model.state_dict()

    def _activations(self, model: PreTrainedModel, name: str) -> str | None:
        if self.activations != SAVED:
            return self.activations
        return self.checkpoint.notes.activations(spellings(model, name))

    def _swap(self, model: PreTrainedModel, name: str, weight: Any, dtype: torch.dtype) -> None:
        dense, activations = model.get_submodule(name), self._activations(model, name)
        scales = self.found.input_scales.get(name)
        scales = None if scales is None else scales.to("meta")
        try:
            layer = layer_in_place_of(dense, weight, activations, scales)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
        if is_kept_wide(model, f"{name}.weight", dtype):
            layer._dtype, layer._casts_input = torch.float32, True
        place(model, name, layer._begin_loading())

    def conversions(self, usual: list[Any]) -> list[Any]:
        """Those for transformers to apply. The keys in `state` have been renamed."""
        return self.names.converters

    def finish(self, model: PreTrainedModel) -> None:
        """Checks what transformers made, and leaves the model what saving needs."""
        for key, tensor in model.state_dict().items():  # those that were joined from several
            if tensor.shape != self.expected[key].shape:
                shapes = f"{list(tensor.shape)}; the model needs {list(self.expected[key].shape)}"
                self.checkpoint.tensors.refuse(
                    key, f"is joined from tensors that give it the shape {shapes}"
                )
        # Saving undoes these, so that the files keep the names that they came with.
        vars(model)["_weight_conversions"] = [t for t in self.names.transforms if t.was_used()]
        vars(model)[ORIGIN] = self.checkpoint.origin


def is_kept_wide(model: PreTrainedModel, key: str, dtype: torch.dtype) -> bool:
    """Whether transformers loads this tensor in fp32, when the model is to be in 16 bits."""
    patterns = [*(model._keep_in_fp32_modules_strict or ())] if dtype.itemsize == 2 else []
    patterns += (model._keep_in_fp32_modules or ()) if dtype == torch.float16 else ()
    return any(fnmatchcase(key, f"*{pattern}*") for pattern in patterns)


def _untie(model: PreTrainedModel, keys: set[str]) -> None:
    """Ends the ties of weights that the checkpoint holds packed, as an output layer's may be."""
    ties = model.all_tied_weights_keys
    cut = {target for target, source in ties.items() if target in keys or source in keys}
    if not cut:
        return
    for name, module in model.named_modules():
        if isinstance(module, PreTrainedModel):
            own = {target.removeprefix(f"{name}.") for target in cut}
            for attribute in ("all_tied_weights_keys", "_tied_weights_keys"):
                held = getattr(module, attribute) or {}
                vars(module)[attribute] = {k: v for k, v in held.items() if k not in own}
    if not model.all_tied_weights_keys:
        for config in (model.config, model.config.get_text_config()):
            config.tie_word_embeddings = False
