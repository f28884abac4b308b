"""What vLLM knows of mxmm. Every user of vLLM imports this, so it leaves all it can for later."""

from __future__ import annotations

from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
import vllm
from packaging.version import Version
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from mxmm.integrations.vllm import NAME, RELEASE

if TYPE_CHECKING:
    from mxmm.integrations.vllm.loading import Loader


def check_release() -> None:
    if Version(vllm.__version__).release[:2] != Version(RELEASE).release:
        raise ValueError(
            f"--quantization {NAME} works with vLLM {RELEASE}, but this is {vllm.__version__}; "
            f"pip install 'vllm=={RELEASE}.*', or leave the option out"
        )


class MxmmConfig(QuantizationConfig):
    """vLLM makes it before any worker, and sends each a copy, which then gets its `loader`."""

    def __init__(self) -> None:
        check_release()
        super().__init__()

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, *_: Any, **__: Any
    ) -> str | None:
        """vLLM asks this before its own methods, for every quantised checkpoint."""
        if user_quant != NAME:
            return None
        check_release()
        return NAME

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> MxmmConfig:
        """vLLM has edited `config` to suit its own methods, so the files are read instead."""
        return cls()

    def maybe_update_config(
        self, model_name: str, hf_config: Any = None, revision: str | None = None
    ) -> None:
        from vllm.platforms import current_platform
        from vllm.transformers_utils.config import get_safetensors_params_metadata
        from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

        from mxmm.integrations.vllm import quirks
        from mxmm.integrations.vllm.files import Files

        if not (current_platform.is_cuda() or current_platform.is_cpu()):
            raise ValueError(
                f"mxmm runs on NVIDIA GPUs and CPUs, not {current_platform.device_name}"
            )
        if self.online_quantization_config is not None:
            raise ValueError("mxmm serves weights as they are stored; drop --quantization-config")
        self.files = Files(
            model_name,
            lambda name: get_hf_file_to_dict(name, model_name, revision),
            lambda: get_safetensors_params_metadata(model_name, revision=revision),
        )
        quirks.check(self.files)
        quirks.add_names(self.files)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        # The transformers back end has made its renamings before the loader sees a tensor.
        renamings = type(hf_to_vllm_mapper)(
            orig_to_new_renaming=hf_to_vllm_mapper.orig_to_new_renaming
        )
        self.files.add_names(hf_to_vllm_mapper.map_name, renamings.map_name)

    @cached_property
    def loader(self) -> Loader:
        from mxmm.integrations.vllm.loading import Loader

        return Loader(self.files)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        return self.loader.method_for(layer, prefix, self)

    def get_checkpoint_weight_mapper(self) -> Any:
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper(weights_transforms=[self.loader.translate])

    @staticmethod
    def get_cache_scale_mapper() -> Any:
        """That of vLLM's FP8 method also knows Quark's names."""
        from vllm.model_executor.layers.quantization.fp8 import Fp8Config

        return Fp8Config.get_cache_scale_mapper()
