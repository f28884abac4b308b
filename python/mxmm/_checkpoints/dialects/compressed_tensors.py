"""compressed-tensors, which llm-compressor writes and vLLM, SGLang and transformers read."""

import re
from typing import Any

from torch import Tensor

from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.scheme import Group, Matcher, Rules, Scheme, block_scaled, scheme_among
from mxmm._tensor.qtensor import QTensor

METHOD = "compressed-tensors"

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
_BY_TOKEN, _BY_GROUP = {"strategy": "token"}, {"strategy": "group", "group_size": 128}
# The pairs of weights and activations that vLLM and SGLang both run. They refuse most others.
_ACTIVATIONS: dict[tuple[str, str | None], dict[str, Any]] = {
    ("fp8", "fp8"): _BY_TOKEN,
    ("fp8_block", "fp8_block"): _BY_GROUP,
    ("fp8_block", "fp8_group"): _BY_GROUP,
    ("mxfp8", "mxfp8"): _E8M0,
}
# Engines call an expert's projections by one spelling, whichever the files use.
_ROLES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}
_ROLES |= {long: short for short, long in _ROLES.items()}
_ANY_EXPERT = rf"re:.*experts\.\d+\.({'|'.join(_ROLES)})$"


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


def describe(groups: list[Group], dense: list[str]) -> dict[str, Any]:
    """The config for these packed layers, and for others that are `dense`."""
    experts = [group for group in groups if group.of_experts]
    described: dict[str, Any] = {}
    for group in groups:
        format, arguments = _SCHEMES[group.scheme]
        # Engines rename layers, so a class or a loose pattern is likelier to match than a name.
        if not group.of_experts:
            targets = ["Linear"] if len(groups) - len(experts) == 1 else group.layers
        elif len(experts) == 1:
            targets = [_ANY_EXPERT]
        else:
            targets = list(map(_target, group.layers))
        # Engines have no kernel for 8-bit experts with 16-bit activations. transformers expands
        # experts on loading, so to it this means nothing.
        activations = group.scheme.format if group.of_experts else group.activations
        inputs = _ACTIVATIONS.get((group.scheme.format, activations))
        described[f"group_{len(described)}"] = {
            "format": format,
            "targets": list(dict.fromkeys([*targets, *_output_layers(group.layers)])),
            "weights": _arguments(arguments, dynamic=False),
            "input_activations": inputs and _arguments({"num_bits": 8, **inputs}, dynamic=True),
            "output_activations": None,
        }
    formats = {_SCHEMES[group.scheme][0] for group in groups}
    return {
        "quant_method": METHOD,
        "quantization_status": "compressed",
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "config_groups": described,
        "ignore": list(map(_target, dense)),
        "kv_cache_scheme": None,
    }


def _arguments(arguments: dict[str, Any], dynamic: bool) -> dict[str, Any]:
    return {"type": "float", "symmetric": True, "dynamic": dynamic, **arguments}


def _target(layer: str) -> str:
    """One pattern for a projection of all experts. There may be thousands."""
    module, wildcard, role = layer.partition(".*.")
    return rf"re:{re.escape(module)}\.\d+\.({role}|{_ROLES[role]})$" if wildcard else layer


def _output_layers(layers: list[str]) -> list[str]:
    """To an engine the output layer is no `Linear`, and is packed only if a target names it."""
    heads = [name for name in layers if name.rpartition(".")[2] in ("lm_head", "embed_out")]
    return [*heads, "re:(.*\\.)?(lm_head|embed_out)$"] if heads else []


def name_output_layer(config: dict[str, Any], scheme: Scheme, layer: str) -> None:
    """Adds a packed output layer to the group of another producer's config that has its scheme."""
    for group in config["config_groups"].values() if _output_layers([layer]) else ():
        if group.get("weights") and _scheme(Entry(group["weights"], "")) == scheme:
            if not any(_by_name(Entry(target, ""))(layer, []) for target in group["targets"]):
                group["targets"] += _output_layers([layer])
            return


def says_only_weights(config: dict[str, Any]) -> bool:
    """Whether `describe` could make all that this config says."""
    groups = config.get("config_groups", {}).values()
    return config.keys() <= describe([], []).keys() and not (
        config.get("kv_cache_scheme")
        or any(group.get(f"{side}_activations") for group in groups for side in ("input", "output"))
    )
