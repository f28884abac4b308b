"""The methods `fp8` and `mxfp8`, of DeepSeek, Qwen and transformers."""

import re

from mxmm._checkpoints.dialects import modelopt
from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.scheme import Rules, Scheme, block_scaled

# Despite its name, weight_scale_inv multiplies.
_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")
_BLOCKS = {(128, 128): "fp8_block", (1, 128): "fp8_group", (1, 32): "mxfp8"}
_EXPERT = re.compile(r"(^|\.)experts\.\d+\.")


def rules(config: Entry, expert_dtype: Entry | None = None) -> Rules:
    """Reads `quantization_config`, and the entry beside it that DeepSeek-V4 has."""
    config["fmt"].expect(None, "e4m3", "float8_e4m3fn")
    block = config["weight_block_size"]
    if block or config["quant_method"].value == "mxfp8":
        format = block.choose({**_BLOCKS, None: "mxfp8"})
        schemes = [block_scaled(format, scales=name) for name in _SCALE_NAMES]
    else:
        schemes = [Scheme("fp8", global_scale=name) for name in _SCALE_NAMES]
        if "weight_block_size" not in config.value:  # transformers' default; null is per tensor
            schemes[0] = block_scaled("fp8_block", scales=_SCALE_NAMES[0])
    # NVIDIA's DeepSeek-V4 keeps DeepSeek's config, and lists the experts that it converted.
    result = modelopt.rules(config) if config["quantized_layers"] else Rules()
    if expert_dtype and expert_dtype.choose({"fp4": True, "fp8": False}):
        narrow = [block_scaled("mxfp4", scales=name) for name in _SCALE_NAMES]
        result.add(narrow, lambda name, classes: _EXPERT.search(name) is not None)
    result.add(schemes)
    return result
