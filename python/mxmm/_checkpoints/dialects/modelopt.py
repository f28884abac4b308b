"""NVIDIA's Model Optimizer."""

from dataclasses import replace

from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.scheme import Matcher, Rules, Scheme, block_scaled

METHOD = "modelopt"
CONFIG = "hf_quant_config.json"

_NVFP4 = Scheme("nvfp4", scales="weight_scale", global_scale="weight_scale_2")
# The scheme and group size of each algorithm. AWQ's weights are plain NVFP4.
_ALGORITHMS = {
    "NVFP4": (_NVFP4, 16),
    "W4A16_NVFP4": (_NVFP4, 16),
    "NVFP4_AWQ": (_NVFP4, 16),
    "W4A8_NVFP4_FP8": (_NVFP4, 16),
    "FP8": (Scheme("fp8", global_scale="weight_scale"), None),
    "FP8_PER_CHANNEL_PER_TOKEN": (Scheme("fp8", global_scale="weight_scale", per="row"), None),
    "FP8_PB_WO": (block_scaled("fp8_block"), 128),
    "fp8_pb_wo": (block_scaled("fp8_block"), 128),
    "MXFP8": (block_scaled("mxfp8"), 32),
    "MXFP4": (block_scaled("mxfp4"), 32),
    "W4A16_MXFP4": (block_scaled("mxfp4"), 32),
    "W4A8_MXFP4_FP8": (block_scaled("mxfp4"), 32),
}


def rules(config: Entry) -> Rules:
    """Reads `quantization` in ModelOpt's own file, or `quantization_config` in config.json."""
    result = Rules()
    if config["quant_algo"].value == "MIXED_PRECISION":
        layers = config["quantized_layers"]
        if not layers:
            layers.refuse("MIXED_PRECISION needs each layer's algorithm")
        for name, layer in sorted(layers.items(), key=lambda item: -len(item[0])):
            result.add([_scheme(layer)], _under(name))
    elif config["quant_algo"] or not config["kv_cache_quant_algo"]:
        result.add([_scheme(config)])
    return result


def _scheme(config: Entry) -> Scheme:
    scheme, group_size = config["quant_algo"].choose(_ALGORITHMS, ", and no integer format")
    if config["quant_algo"].value == "W4A8_NVFP4_FP8":  # whose recipe has blocks of 32
        wide = replace(scheme, repeats=2)
        return config["group_size"].choose({16: scheme, 32: wide, None: wide})
    if group_size:
        config["group_size"].expect(None, group_size, note=f" for {scheme.format}")
    return scheme


def _under(module: str) -> Matcher:
    return lambda name, classes: f"{name}.".startswith(f"{module}.")
