"""AMD's Quark."""

from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor

from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.scheme import Group, Matcher, Rules, Scheme, block_scaled, scheme_among
from mxmm._tensor.qtensor import QTensor

METHOD = "quark"

# The scheme of each `qscheme` and `dtype`.
_SCHEMES = {
    "per_group": {
        "fp4": block_scaled("mxfp4"),
        "fp6_e2m3": block_scaled("mxfp6_e2m3"),
        "fp6_e3m2": block_scaled("mxfp6_e3m2"),
        "fp8_e4m3": block_scaled("mxfp8"),
        "fp8_e5m2": block_scaled("mxfp8_e5m2"),
    },
    "per_tensor": {
        "fp8_e4m3": Scheme("fp8", global_scale="weight_scale"),
        "fp8_e5m2": Scheme("fp8_e5m2", global_scale="weight_scale"),
    },
    "per_block": {"fp8_e4m3": block_scaled("fp8_block")},
    "per_channel": {
        "fp8_e4m3": Scheme("fp8", global_scale="weight_scale", per="row"),
        "fp8_e5m2": Scheme("fp8_e5m2", global_scale="weight_scale", per="row"),
    },
}
_NVFP4 = Scheme("nvfp4", scales="weight_scale", global_scale="weight_scale_2")
# Those that we write. Quark's own reader has no groups of FP8.
_NAMES = {
    scheme: {"qscheme": qscheme, "dtype": dtype}
    for qscheme, schemes in _SCHEMES.items()
    for dtype, scheme in schemes.items()
    if not scheme.format.startswith(("mxfp8", "fp8_block"))
}
# What else Quark's own reader wants to know about each `qscheme`.
_DETAILS: dict[str, dict[str, Any]] = {
    "per_group": {
        "ch_axis": -1,
        "group_size": 32,
        "scale_format": "e8m0",
        "scale_calculation_mode": "even",
        "observer_cls": "PerBlockMXObserver",
    },
    "per_tensor": {"symmetric": True, "observer_cls": "PerTensorMinMaxObserver"},
    "per_channel": {"ch_axis": 0, "symmetric": True, "observer_cls": "PerChannelMinMaxObserver"},
}


def rules(config: Entry) -> Rules:
    """Reads `quantization_config`."""
    config["export"]["weight_format"].expect(None, "real_quantized")
    for algorithm in config["algo_config"].elements():
        for rotation in (algorithm["online_r1_rotation"], algorithm["r4"]):
            if rotation:
                rotation.refuse("mxmm does not rotate activations at run time")
    layers = [(layer, _by_name(name)) for name, layer in config["layer_quant_config"].items()]
    layers += [
        (layer, _by_class(name)) for name, layer in config["layer_type_quant_config"].items()
    ]
    layers.append((config["global_quant_config"], _by_name("*")))
    result = Rules()
    for layer, matcher in layers:
        if layer["bias"]:
            layer["bias"].refuse("mxmm reads no quantised bias")
        if scheme := _scheme(layer["weight"]):
            result.add([scheme], matcher)
    return result


def _scheme(weight: Entry) -> Scheme | None:
    if isinstance(weight.value, list):
        return _two_stages(weight)
    if not weight or weight["dtype"].value in ("bfloat16", "float16"):
        return None
    weight["dtype"].expect(*_SCHEMES["per_group"], note=", and no integer format")
    scheme = weight["dtype"].choose(weight["qscheme"].choose(_SCHEMES), " with this qscheme")
    if scheme.format == "fp8_block":
        weight["block_size"].expect((128, 128))
    elif scheme.scales:
        weight["group_size"].expect(32)
        weight["scale_format"].expect("e8m0")
        weight["ch_axis"].expect(None, -1, 1)
    elif scheme.per == "row":
        weight["ch_axis"].expect(0, -2)
    return scheme


def _two_stages(weight: Entry) -> Scheme:
    """NVFP4 is FP4, whose scales the second stage rounds to FP8."""
    stages = weight.elements()
    if len(stages) != 2 or stages[0]["dtype"].value != "fp4":
        weight.refuse("of weights that Quark quantised in two stages, mxmm reads only NVFP4")
    codes, scales = stages
    codes["qscheme"].expect("per_group")
    codes["group_size"].expect(16)
    codes["ch_axis"].expect(None, -1, 1)
    scales["dtype"].expect("fp8_e4m3")
    scales["qscheme"].expect("per_tensor")
    scales["is_scale_quant"].expect(None, True)
    return _NVFP4


def _by_name(pattern: str) -> Matcher:
    return lambda name, classes: fnmatchcase(name, pattern)


def _by_class(kind: str) -> Matcher:
    return lambda name, classes: kind in classes


def scheme_of(weight: QTensor) -> Scheme | None:
    """The scheme that holds `weight` exactly, if this dialect has one."""
    return scheme_among(_NAMES, weight)


def write(scheme: Scheme, weight: QTensor) -> dict[str, Tensor]:
    """A weight's tensors by suffix."""
    return scheme.write(weight, one_scale=[], row_scales=[-1])


def describe(groups: list[Group], dense: list[str]) -> dict[str, Any]:
    """The config for these packed layers, and for others that are `dense`."""
    named = {name: _layer(group.scheme) for group in groups for name in group.layers}
    return {
        "quant_method": METHOD,
        "quant_mode": "eager_mode",
        "global_quant_config": _layer(groups[0].scheme),
        "layer_quant_config": named if len({group.scheme for group in groups}) > 1 else {},
        "layer_type_quant_config": {},
        "kv_cache_quant_config": {},
        "exclude": dense,
        "algo_config": None,
        "softmax_quant_spec": None,
        "export": {
            "weight_format": "real_quantized",
            "pack_method": "reorder",
            "kv_cache_group": [],
            "min_kv_scale": 0.0,
            "weight_merge_groups": None,
        },
    }


def _layer(scheme: Scheme) -> dict[str, Any]:
    weight = {
        **dict.fromkeys(["ch_axis", "group_size", "symmetric", "scale_format"]),
        "is_dynamic": False,
        "round_method": "half_even",
        "scale_type": "float",
        **_NAMES[scheme],
        **_DETAILS[_NAMES[scheme]["qscheme"]],
    }
    unused = dict.fromkeys(["input_tensors", "output_tensors", "bias", "target_device"])
    return {"weight": weight, **unused}
