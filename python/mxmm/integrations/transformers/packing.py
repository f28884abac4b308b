"""Quantises a dense checkpoint while transformers loads it."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, MergeModulelist, dot_natural_key

from mxmm._checkpoints.dialects import native
from mxmm._checkpoints.origin import Origin
from mxmm._checkpoints.tensors import Tensors
from mxmm._convert.pack import pack_model
from mxmm._tensor.settings import Settings
from mxmm.integrations.arrivals import Arrivals, release_pages
from mxmm.integrations.transformers.adoption import ORIGIN
from mxmm.integrations.transformers.matching import Spare
from mxmm.integrations.transformers.names import Names


class _Stack(MergeModulelist):
    """Stacks experts, and lets go of their pages before gate and up are joined in a third copy."""

    def __init__(self, dim: int, files: set[str]) -> None:
        super().__init__(dim)
        self.files = files

    def convert(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override, unused-ignore]
        release_pages(self.files)  # the last tensor was still held when it was packed
        stacked = super().convert(*args, **kwargs)
        release_pages(self.files)
        return stacked


class PackingJob(ConversionOps):
    """One load. It is also the operation that transformers applies to each tensor to be packed."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings

    def __deepcopy__(self, memo: dict[int, Any]) -> "PackingJob":
        return self

    def prepare(self, model: PreTrainedModel, dtype: torch.dtype, files: list[str]) -> None:
        """Only the files show whether weights are really tied, so those wait for `finish`."""
        ties = model.all_tied_weights_keys
        names = {key.rpartition(".")[0] for key in (*ties, *ties.values())}
        self.arrivals = Arrivals(model, self.settings, files, set(map(model.get_submodule, names)))
        self.model, self.files = model, files

    def conversions(self, usual: list[Any]) -> list[Any]:
        """Those for transformers to apply."""
        self.origin = _origin(self.model, self.files, Names(copy.deepcopy(usual)))
        for conversion in usual:
            for index, step in enumerate(getattr(conversion, "operations", ())):
                if type(step) is MergeModulelist:
                    conversion.operations[index] = _Stack(step.dim, self.arrivals.files)
        return usual

    def convert(  # type: ignore[override, unused-ignore]
        self, input_dict: dict[str, Any], missing_keys: set[str], **kwargs: Any
    ) -> dict[str, Tensor]:
        """The tensors for transformers to place, which it may also do on a disk."""
        results = {}
        for key in list(input_dict):
            value = input_dict.pop(key)
            if key not in self.arrivals.keys:
                results[key] = value
                continue
            missing_keys.discard(key)
            packed = self.arrivals.receive(key, value.pop() if isinstance(value, list) else value)
            for name, module in packed.items():
                # Its buffers stay, and a layer's bias comes as any dense tensor does.
                for held, parameter in module._begin_loading().named_parameters():
                    if held != "bias":
                        results[f"{name}.{held}"] = parameter.detach()
                        module._parameters[held] = type(parameter)(parameter.to("meta"), False)
        return results

    def finish(self, model: PreTrainedModel) -> None:
        """Packs what was tied or is not in the files, and names the layers that stay dense."""
        self.arrivals.finish()
        pack_model(model, self.settings, progress=False)
        if self.origin is not None:
            vars(model)[ORIGIN] = self.origin


def _origin(model: PreTrainedModel, files: list[str], names: Names) -> Origin | None:
    """With the tensors that transformers will pass over. `model` is still dense."""
    if not files or not all(str(file).endswith(".safetensors") for file in files):
        return None
    tensors, state = Tensors(Path(files[0]), mapped=True), model.state_dict()
    for file in files:
        tensors.add(Path(file))
    spare, unused = Spare(model, state), []
    for key in sorted(tensors.values, key=dot_natural_key):
        final = names.in_model(key, model.base_model_prefix, state).final
        if final not in state and (spare.is_unwanted(key, final) or spare.is_foreign(final)):
            unused.append(key)
    origin = Origin(native.METHOD, {}, None, is_ours=True, earlier=None)
    origin.unused |= tensors.set_aside(unused)
    return origin
