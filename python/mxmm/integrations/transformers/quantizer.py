"""The quantiser through which transformers builds a model around packed layers and places them.

Importing this module registers it under the name "mxmm", and changes nothing else.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxmm._checkpoints.dialects import native
from mxmm._checkpoints.scheme import Group
from mxmm._convert.dense_experts import standing_in
from mxmm._tensor.formats import dense_id
from mxmm._tensor.qtensor import QTensor
from mxmm.integrations.pretrained import SAVED
from mxmm.integrations.transformers.experts.reading import Reader
from mxmm.integrations.transformers.matching import match
from mxmm.integrations.transformers.names import Names, spellings
from mxmm.integrations.transformers.source import Checkpoint
from mxmm.nn import Experts, Linear


@dataclasses.dataclass
class Job:
    """One load. transformers is given `state` empty, as only the model shows how to fill it."""

    checkpoint: Checkpoint
    activations: str | None  # or SAVED
    key_mapping: dict[str, str] | None
    state: dict[str, Tensor] = dataclasses.field(default_factory=dict)
    shapes: dict[str, torch.Size] = dataclasses.field(default_factory=dict)  # that the model needs
    foreign: list[str] = dataclasses.field(default_factory=list)


@register_quantization_config(native.METHOD)
class PackedConfig(QuantizationConfigMixin):
    """Describes the loaded model's state dict. On the way in, it carries the `job`."""

    def __init__(self, job: Job | None = None, **members: Any) -> None:
        vars(self).update(members, quant_method=native.METHOD, job=job)


class _Loading(Linear):
    """A packed layer while it loads. Models initialise their children's `.weight` regardless."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return torch.empty(self.out_features, self.in_features, device="meta")


class _LoadingExperts(Experts):
    """Likewise."""

    gate_up_proj = down_proj = torch.empty(0, device="meta")


@register_quantizer(native.METHOD)
class PackedQuantizer(HfQuantizer):
    """Swaps the layers on the meta device, so that `device_map` sees their packed sizes."""

    def __init__(self, quantization_config: PackedConfig, **kwargs: Any) -> None:
        super().__init__(quantization_config, pre_quantized=True)
        # transformers copies and saves the config.
        self.job: Job | None = vars(quantization_config).pop("job", None)

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        if not isinstance(self.job, Job):
            raise ValueError("this checkpoint is in mxmm's dialect; use mxmm.from_pretrained")

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        dense_id(dtype, "dtype")
        return dtype

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        job = self.job
        assert job is not None
        self.names = Names.for_loading(model, job.key_mapping)
        schemes: dict[Any, list[str]] = {}
        with torch.device("cpu"):
            for name, experts in Reader(model, job.checkpoint, self.names).take_all().items():
                dense, (gate_up, down) = model.get_submodule(name), experts.weights.values()
                model.set_submodule(name, standing_in(dense, gate_up, down, _LoadingExperts))
                job.state.update({f"{name}.{key}": part for key, part in experts.state.items()})
                for projection, weight in experts.weights.items():
                    schemes.setdefault(native.scheme_of(weight), []).append(f"{name}.{projection}")
                _untie(model, {f"{name}.{key}" for key in dense.state_dict()})
            found = match(model, job.checkpoint, self.names)
        job.state.update(found.dense)
        job.foreign = found.foreign
        for name, weight in found.packed.items():
            bias = model.get_submodule(name)._parameters["bias"]
            activations = job.activations
            if activations == SAVED:
                activations = job.checkpoint.notes.activations(spellings(model, name))
            try:
                layer = _Loading(weight.to("meta"), bias, activations=activations)
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from None
            model.set_submodule(name, layer)
            job.state.update(_buffers(name, weight))
            schemes.setdefault(native.scheme_of(weight), []).append(name)
        _untie(model, {f"{name}.weight" for name in found.packed})
        job.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        vars(self.quantization_config).update(
            native.describe([Group(*each) for each in schemes.items()], [])
        )

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return self.names.converters  # the keys in the job's state have been renamed

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        for module in model.modules():
            if type(module) in (_Loading, _LoadingExperts):
                module.__class__ = type(module).__bases__[0]
        # Saving undoes these, so that the files keep the names that they came with.
        vars(model)["_weight_conversions"] = [t for t in self.names.transforms if t.was_used()]
        self.job = None
        del self.names  # the model keeps its quantiser, which must not keep the files

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _buffers(layer: str, weight: QTensor) -> dict[str, Tensor]:
    return {f"{layer}.weight_{name}": part for name, part in weight._parts().items()}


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
