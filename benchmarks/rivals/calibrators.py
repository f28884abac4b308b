"""llm-compressor's and ModelOpt's calibrations as rivals, for weights only.

Each is the library's own recipe. The result is a dense model with the rounded values.
"""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Calibrator(NamedTuple):
    formats: tuple[str, ...]
    # From a model, a format, the layer to skip and the inputs, to the weights by layer.
    run: Callable[[Any, str, str, list[Tensor]], dict[str, Tensor]]


def rounded_by(name: str, model: Any, format: str, head: str, inputs: list[Tensor]) -> Any:
    """Changes the model. The library gets a copy, since it leaves hooks and layers of its own."""
    from transformers.pytorch_utils import Conv1D

    for key, layer in list(model.named_modules()):
        if isinstance(layer, Conv1D):  # which llm-compressor passes over
            linear = torch.nn.Linear(layer.nx, layer.nf, device="meta")
            linear.weight, linear.bias = torch.nn.Parameter(layer.weight.T.contiguous()), layer.bias
            model.set_submodule(key, linear)
    weights = CALIBRATORS[name].run(copy.deepcopy(model), format, head, inputs)
    for key, layer in model.named_modules():
        if isinstance(layer, torch.nn.Linear) and key != head:
            layer.weight.copy_(weights[key])
    return model


def _llm_compressor(
    observer: str | None, model: Any, format: str, head: str, inputs: list[Tensor]
) -> dict[str, Tensor]:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    scheme = preset_name_to_scheme(f"{format}a16", ["Linear"])
    assert scheme.weights is not None
    scheme.weights.observer = observer or scheme.weights.observer
    batches: Any = [{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in inputs]
    oneshot(
        model=model,
        dataset=torch.utils.data.DataLoader(batches, batch_size=None),
        recipe=GPTQModifier(config_groups={"weights": scheme}, ignore=[head]),
    )
    return {
        key: each.weight for key, each in model.named_modules() if hasattr(each, "weight_scale")
    }


def _modelopt(
    algorithm: dict[str, Any], model: Any, format: str, head: str, inputs: list[Tensor]
) -> dict[str, Tensor]:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.quantization.utils.layerwise_calib import LayerActivationCollector

    # By itself it finds the blocks only under Llama's names.
    LayerActivationCollector.register_decoder_layer_support(bool, _blocks)
    if not inputs[0].is_cuda:
        _stand_in_for_triton()
    config = copy.deepcopy(mtq.NVFP4_W4A4_WEIGHT_LOCAL_HESSIAN_CFG) | {"algorithm": algorithm}
    for pattern in ("*input_quantizer", f"{head}.*"):
        config["quant_cfg"].append({"quantizer_name": pattern, "enable": False})
    options = {"use_cache": False, "logits_to_keep": 1}
    mtq.quantize(model, config, lambda each: [each(x, **options) for x in inputs])
    return {
        key: layer.weight_quantizer(layer.weight)
        for key, layer in model.named_modules()
        if hasattr(layer, "weight_quantizer") and layer.weight_quantizer.is_enabled
    }


def _blocks(model: Any) -> torch.nn.ModuleList:
    return next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList))


def _stand_in_for_triton() -> None:
    """ModelOpt's algorithms run on a CPU, but its cast to FP4 under given scales does not."""
    kernels: Any = importlib.import_module("modelopt.torch.kernels.quantization.gemm")
    own = importlib.import_module(f"{kernels.__name__}.fp4_kernel")
    cast = torch.compile(fp4_values, dynamic=True)

    def fake_quant(x: Tensor, amax: Tensor, *options: Any) -> Tensor:
        scales = own.compute_fp4_scales(amax, *options[:-1]).view(-1, 1)
        result: Tensor = cast(x.detach().reshape(len(scales), -1), scales)
        return result.view(x.shape)

    kernels.IS_AVAILABLE, kernels.static_blockwise_fp4_fake_quant = True, fake_quant


def fp4_values(x: Tensor, scales: Tensor) -> Tensor:
    """The nearest multiples of e2m1's values, with ties to even."""
    y = (x / scales).clamp(-6, 6)
    step = torch.where(y.abs() < 2, 0.5, torch.where(y.abs() < 4, 1.0, 2.0))
    return torch.where(scales == 0, 0, (y / step).round() * step * scales)


_LAYERWISE = {"layerwise": {"enable": True}}  # as ModelOpt advises for both
CALIBRATORS = {
    "llm-compressor-gptq": Calibrator(("nvfp4", "mxfp4"), partial(_llm_compressor, None)),
    "llm-compressor-gptq-imatrix": Calibrator(
        ("nvfp4",), partial(_llm_compressor, "nvfp4_expanded_imatrix")
    ),
    "modelopt-local-hessian": Calibrator(
        ("nvfp4",), partial(_modelopt, {"method": "local_hessian", **_LAYERWISE})
    ),
    "modelopt-gptq": Calibrator(("nvfp4",), partial(_modelopt, {"method": "gptq", **_LAYERWISE})),
}
