"""The quantiser through which transformers builds a model around packed layers, and places them.

Importing this module registers it under the name "mxmm", and changes nothing else.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.quantizers.auto import (
    AUTO_QUANTIZATION_CONFIG_MAPPING,
    register_quantization_config,
    register_quantizer,
)
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from mxmm._checkpoints import guards
from mxmm._checkpoints.dialects import METHODS, native, read_rules
from mxmm._checkpoints.entry import Entry
from mxmm._tensor.formats import dense_id
from mxmm._tensor.settings import Settings
from mxmm.integrations.adoption import describe
from mxmm.integrations.transformers.adoption import CONVERSIONS, adopt
from mxmm.integrations.transformers.feeding import FedJob
from mxmm.integrations.transformers.interface import LOADING, require_members
from mxmm.integrations.transformers.job import Job
from mxmm.integrations.transformers.packing import PackingJob
from mxmm.nn._module import PackedModule

require_members(LOADING)  # before anything is registered


@register_quantization_config(native.METHOD)
class PackedConfig(QuantizationConfigMixin):
    """Describes the loaded model's state dict. On the way in, it may carry the `job`."""

    def __init__(self, job: Job | PackingJob | None = None, **members: Any) -> None:
        vars(self).update(members, quant_method=native.METHOD)
        if isinstance(job, Job | PackingJob):
            self.job = job

    def get(self, key: str, default: Any = None) -> Any:
        """transformers takes the quantization_config of a config that it is passed for a dict."""
        return vars(self).get(key, default)

    def to_dict(self) -> dict[str, Any]:
        """For a config that is saved on its own, and so cannot know which files it will lie beside.

        transformers raises if there is no method. It would pass over one that it doesn't know, and
        load random weights.
        """
        return {key: value for key, value in super().to_dict().items() if key != "quant_method"}


class _Claim:
    """Stands in for a dialect's config class, and leaves to that what mxmm cannot read."""

    def __init__(self, displaced: Any) -> None:
        self.displaced = displaced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.displaced(*args, **kwargs)

    def __instancecheck__(self, config: object) -> bool:
        """diffusers' pipelines accept a config only if it is one of a listed class."""
        return self.displaced is not None and isinstance(config, self.displaced)

    def from_dict(self, members: dict[str, Any], **kwargs: Any) -> Any:
        try:
            config = Entry({"quantization_config": members}, "config.json")
            if read_rules(config, Entry(None, "")).schemes:
                return PackedConfig()
            reason = ValueError("the checkpoint's config describes no quantised weight")
        except ValueError as error:
            reason = error
        if self.displaced is None:
            raise reason
        return self.displaced.from_dict(members, **kwargs)


def claim_dialects() -> None:
    """`register`. The quantisers of transformers stay, for what its own classes still describe."""
    configs: dict[str, Any] = AUTO_QUANTIZATION_CONFIG_MAPPING
    for method in METHODS:
        if method != native.METHOD and not isinstance(configs.get(method), _Claim):
            configs[method] = _Claim(configs.get(method))


def config_of(model: PreTrainedModel) -> PackedConfig:
    """For the model's present layers."""
    return PackedConfig(**describe(model))


def of_packed_model() -> HfQuantizer:
    """For a model that was packed after it was loaded."""
    quantizer = PackedQuantizer(PackedConfig())
    quantizer.job = None
    return quantizer


@register_quantizer(native.METHOD)
class PackedQuantizer(HfQuantizer):
    """Hands each step of loading to a job. The model keeps its quantiser, but not the job."""

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        self.job: Any  # a Job or a PackingJob, and None once the model is loaded
        if isinstance(quantization_config, Settings):
            self.job = PackingJob(quantization_config)
        else:  # transformers copies and saves the config
            self.job = vars(quantization_config).pop("job", None) or FedJob()
        super().__init__(quantization_config, pre_quantized=isinstance(self.job, Job))

    def update_dtype(self, dtype: torch.dtype) -> torch.dtype:
        dense_id(dtype, "dtype")
        return dtype

    def update_attn_implementation(self, config: PreTrainedConfig) -> PreTrainedConfig:
        """The hook that sees the config before the files are looked for. It lifts our guard."""
        weights = guards.named_weights(Entry(vars(config), "config.json"))
        vars(config).pop(guards.WEIGHTS_KEY, None)
        if weights:
            vars(config)[guards.WEIGHTS_KEY] = weights
        return config

    update_tp_plan = update_attn_implementation  # that hook, before transformers 5.27

    def preprocess_model(self, model: PreTrainedModel, dtype: Any = None, **kwargs: Any) -> None:
        if getattr(model.config, "distributed_config", None) is not None:
            raise TypeError(
                "load the model whole, then shard its layers with mxmm.parallel or FSDP"
            )
        super().preprocess_model(model, dtype, **kwargs)
        self.job.prepare(model, dtype, kwargs.get("checkpoint_files") or [])

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return self.job.conversions(weight_conversions) if self.job else weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return isinstance(self.job, PackingJob) and param_name in self.job.arrivals.keys

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if isinstance(self.job, PackingJob) and param_name in self.job.arrivals.keys:
            return self.job.settings.traits.bits / 8
        return param.element_size()

    def get_quantize_ops(self) -> Any:
        return self.job

    def _process_model_after_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        for module in model.modules():
            if isinstance(module, PackedModule):
                module._end_loading()
        self.job.finish(model)
        vars(model)[CONVERSIONS] = model._weight_conversions
        self.job, self.pre_quantized = None, True  # an adapter is loaded through this object too
        vars(model)["quantization_method"] = native.METHOD
        self.quantization_config = model.config.quantization_config = config_of(model)
        adopt(model)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
