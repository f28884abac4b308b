"""compressed-tensors, which llm-compressor writes and vLLM, SGLang and transformers read."""

import re
from typing import Any

from torch import Tensor

from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.scheme import Matcher, Rules, Scheme, block_scaled, scheme_among
from mxmm._qtensor import QTensor

_FLOAT = "float-quantized"
_E8M0 = {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}
# The name of each scheme's storage format, and the arguments of its weights.
_SCHEMES: dict[Scheme, tuple[str, dict[str, Any]]] = {
    Scheme("nvfp4", "weight_packed", "weight_scale", "weight_global_scale", divides=True): (
        "nvfp4-pack-quantized",
        {
            "num_bits": 4,
            "strategy": "tensor_group",
            "group_size": 16,
            "scale_dtype": "torch.float8_e4m3fn",
        },
    ),
    block_scaled("mxfp4", "weight_packed"): ("mxfp4-pack-quantized", {"num_bits": 4, **_E8M0}),
    block_scaled("mxfp6_e2m3", "weight_packed"): ("mxfp6-pack-quantized", {"num_bits": 6, **_E8M0}),
    block_scaled("mxfp8"): ("mxfp8-quantized", {"num_bits": 8, **_E8M0}),
    Scheme("fp8", global_scale="weight_scale"): (_FLOAT, {"num_bits": 8, "strategy": "tensor"}),
    Scheme("fp8", global_scale="weight_scale", per="row"): (
        _FLOAT,
        {"num_bits": 8, "strategy": "channel"},
    ),
    block_scaled("fp8_block"): (
        _FLOAT,
        {"num_bits": 8, "strategy": "block", "block_structure": [128, 128]},
    ),
    block_scaled("fp8_group"): (_FLOAT, {"num_bits": 8, "strategy": "group", "group_size": 128}),
}
_FORMATS = [*dict.fromkeys(format for format, _ in _SCHEMES.values()), "naive-quantized"]


def rules(config: Entry) -> Rules:
    """Reads `quantization_config`."""
    config["sparsity_config"]["format"].expect(None, "dense", note=", and no sparse storage")
    for group in config["transform_config"]["config_groups"].values():
        for transform in group["apply"].elements():
            transform["location"].expect(
                "weight_input", "weight_output", note=", which are folded into the weights"
            )
    targets: list[tuple[Entry, Scheme]] = []
    for group in config["config_groups"].values():
        if group["weights"]:
            scheme = _scheme(group["weights"])
            (group["format"] or config["format"]).expect(None, "mixed-precision", *_FORMATS)
            targets += [(target, scheme) for target in group["targets"].elements()]
    result = Rules()
    # A name outranks a pattern, and a pattern a class.
    targets.sort(key=lambda pair: (pair[0].of(str).startswith("re:"), pair[0].value))
    for matcher in (_by_name, _by_class):
        for target, scheme in targets:
            result.add([scheme], matcher(target))
    return result


def _scheme(weights: Entry) -> Scheme:
    weights["type"].expect("float", note=" weights, and no integer format")
    weights["symmetric"].expect(None, True)
    schemes = list(_SCHEMES)
    for key in ("num_bits", "strategy", "group_size", "block_structure"):
        options: dict[Any, list[Scheme]] = {}
        for scheme in schemes:
            value = _SCHEMES[scheme][1].get(key)
            options.setdefault(tuple(value) if isinstance(value, list) else value, []).append(
                scheme
            )
        if None not in options:  # otherwise the key means nothing to this strategy
            schemes = weights[key].choose(options, " here")
    return schemes[0]


def _by_name(target: Entry) -> Matcher:
    text = target.of(str)
    try:
        pattern = re.compile(text[3:] if text.startswith("re:") else re.escape(text) + "$")
    except re.error as error:
        target.refuse(f"it is no regular expression ({error})")
    return lambda name, classes: pattern.match(name) is not None


def _by_class(target: Entry) -> Matcher:
    return lambda name, classes: target.value in classes


def scheme_of(weight: QTensor) -> Scheme | None:
    """The scheme that holds `weight` exactly, if this dialect has one."""
    return scheme_among(_SCHEMES, weight)


def write(scheme: Scheme, weight: QTensor) -> dict[str, Tensor]:
    """A weight's tensors by suffix."""
    return scheme.write(weight, one_scale=[1], row_scales=[-1, 1])


def describe(packed: dict[Scheme, list[str]], dense: list[str], uniform: bool) -> dict[str, Any]:
    """The config for linear layers of these names. If `uniform`, all others have one scheme."""
    groups: dict[str, Any] = {}
    for scheme, names in packed.items():
        format, arguments = _SCHEMES[scheme]
        groups[f"group_{len(groups)}"] = {
            "format": format,
            "targets": ["Linear"] if uniform else names,
            "weights": {"type": "float", "symmetric": True, "dynamic": False, **arguments},
            "input_activations": None,
            "output_activations": None,
        }
    formats = {_SCHEMES[scheme][0] for scheme in packed}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": dense,
        "kv_cache_scheme": None,
    }
