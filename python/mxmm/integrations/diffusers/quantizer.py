"""The quantiser through which diffusers loads packed layers, or packs dense ones as they come.

Importing this module registers it under the name "mxmm", and changes nothing else.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor
from torch.nn import Module

from mxmm._checkpoints.dialects import native
from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.notes import Notes
from mxmm._checkpoints.scheme import STATE_DICT_CODES
from mxmm._checkpoints.tensors import CONFIG, Tensors, is_dense
from mxmm._checkpoints.weights import read_weight
from mxmm._convert.dense_linear import layer_in_place_of, obstacle
from mxmm._convert.dequantize import unpack_model
from mxmm._convert.pack import pack_model, place
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.settings import Settings
from mxmm.integrations.arrivals import Arrivals
from mxmm.integrations.config import Described, QuantConfig
from mxmm.integrations.diffusers.adoption import adopt
from mxmm.nn import Linear
from mxmm.nn._dense import dense_weight, linear_base
from mxmm.nn._module import PackedModule


@dataclass
class Placed(Described):
    """For a single file. `place` gets the model, the converted state, and what stays in fp32."""

    place: Callable[[Module, dict[str, Tensor], Collection[str]], None]


class PackedQuantizer(DiffusersQuantizer):
    """With a QuantConfig it packs the weights; with any other config they come packed."""

    quantization_config: Any
    use_keep_in_fp32_modules = True
    supports_parallel_loading = False  # layers that share a scale wait for each other
    is_serializable = is_trainable = is_compileable = True

    def __init__(self, quantization_config: Any, **kwargs: Any) -> None:
        packs = isinstance(quantization_config, Settings)
        super().__init__(quantization_config, pre_quantized=not packs)
        self.files: list[str] = []
        self.arrivals: Arrivals | None = None
        self.packed: set[str] = set()  # the keys of packed layers' tensors

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        if (
            not self.pre_quantized
            and isinstance(device_map, dict)
            and "disk" in device_map.values()
        ):
            raise ValueError(
                "diffusers shows a quantiser nothing that it offloads to a disk; quantise without "
                "offloading, save the model, and load that with this device_map"
            )

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: Any) -> list[str]:
        self.files, self.in_files = list(map(str, checkpoint_files)), set(loaded_keys)
        return loaded_keys

    def _process_model_before_weight_loading(
        self, model: Module, keep_in_fp32_modules: Any = (), **kwargs: Any
    ) -> None:
        if not self.pre_quantized:
            self.arrivals = Arrivals(model, self.quantization_config, self.files, ())
            return
        if isinstance(self.quantization_config, Placed):
            place_all, self.quantization_config = self.quantization_config.place, Described({})
            place_all(model, kwargs["state_dict"], keep_in_fp32_modules)
            return
        tensors = Tensors(Path(self.files[0]), mapped=True)
        for file in self.files:
            tensors.add(Path(file))
        config = Entry(self.quantization_config.to_dict(), CONFIG, "quantization_config")
        rules, notes = native.rules(config), Notes(config)
        usage = Counter(key.rpartition(".")[2] for key in tensors.values)
        modules = dict(model.named_modules(remove_duplicate=False))
        for key in filter(lambda key: key.endswith(f".{STATE_DICT_CODES}"), tensors.values):
            name = key.rpartition(".")[0]
            dense = modules.get(name, model)
            if reason := obstacle(dense) if linear_base(dense) else "it is no linear layer":
                tensors.refuse(key, f"has no place in {type(model).__name__}: {reason}")
            schemes = rules.candidates([name], [])
            _, weight = read_weight(tensors, key, dense_weight(dense).shape, schemes, usage)
            is_smoothed = f"{name}.pre_quant_scale" in tensors.values
            layer = _unloaded(dense, weight, notes.activations([name]), is_smoothed)
            if set(keep_in_fp32_modules or ()) & set(name.split(".")):
                layer._dtype = torch.float32
            place(model, name, layer)
            self.packed.update(layer.state_dict(prefix=f"{name}."))
        # diffusers would leave these empty, and warn.
        for key in sorted(model.state_dict().keys() - self.in_files):
            tensors.refuse(key, f"is missing; {type(model).__name__} needs it")

    def get_special_dtypes_update(self, model: Module, torch_dtype: Any) -> dict[str, torch.dtype]:
        """Sizes for `device_map`. A byte for each weight is the nearest that it can count."""
        return dict.fromkeys(self.arrivals.keys if self.arrivals else (), torch.uint8)

    def maybe_update_state_dict(self, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
        """Less the fp32 scales, which diffusers would cast. The layers have them already."""
        for key, tensor in state_dict.items():  # only now is a single file's content to be seen
            if not self.pre_quantized and key.endswith(".weight") and not is_dense(tensor):
                raise ValueError(f"{key} is quantised already; load it without a QuantConfig")
        scales = (".weight_scales", ".weight_global_scale")
        return {
            key: tensor
            for key, tensor in state_dict.items()
            if not (key in self.packed and key.endswith(scales) and tensor.itemsize > 1)
        }

    def check_if_quantized_param(
        self, model: Module, param_value: Tensor, param_name: str, state_dict: Any, **kwargs: Any
    ) -> bool:
        if self.arrivals is not None:
            return param_name in self.arrivals.keys
        return param_name in self.packed and param_name.endswith(STATE_DICT_CODES)

    def create_quantized_param(  # type: ignore[override]
        self, model: Module, value: Tensor, key: str, device: Any, state: Any, *_: Any, **__: Any
    ) -> None:
        if self.arrivals is not None:
            self.arrivals.receive(key, value.to(device))
        else:  # `value` has been cast if the codes have a floating-point dtype
            layer = model.get_submodule(key.rpartition(".")[0])
            layer._parameters[STATE_DICT_CODES] = torch.nn.Parameter(state[key].to(device), False)

    def _process_model_after_weight_loading(self, model: Module, **kwargs: Any) -> Module:
        for module in model.modules():
            if isinstance(module, PackedModule):
                module._end_loading()
        if not self.pre_quantized:
            pack_model(model, self.quantization_config, progress=False)  # names those left dense
        self.arrivals = None
        # diffusers refuses to cast such a model, but packed layers keep their dtypes.
        vars(model)["is_quantized"] = False
        adopt(model)
        return model

    def dequantize(self, model: Module) -> Module:
        unpack_model(model, None)
        adopt(model)
        return model


def _unloaded(dense: Module, weight: QTensor, activations: str | None, is_smoothed: bool) -> Linear:
    """A layer that has the fp32 scales of `weight`, and its bytes on the meta device."""
    input_scales = dense_weight(dense)[0].detach().to("meta") if is_smoothed else None
    layer = layer_in_place_of(dense, weight.to("meta"), activations, input_scales)
    for part, tensor in weight._parts().items():
        if tensor.itemsize > 1:
            layer._buffers[f"weight_{part}"] = tensor.clone()
    return layer


AUTO_QUANTIZER_MAPPING[native.METHOD] = PackedQuantizer
AUTO_QUANTIZATION_CONFIG_MAPPING[native.METHOD] = QuantConfig
