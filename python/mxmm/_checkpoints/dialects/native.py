"""The keys of our modules' own state dicts, for weights that no other dialect can hold."""

from collections.abc import Collection
from typing import Any

from torch import Tensor

from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.scheme import STATE_DICT_CODES, Group, Matcher, Rules, Scheme
from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.state import saved_parts

METHOD = "mxmm"

_GLOBALLY_SCALED = ("nvfp4", "fp8", "fp8_e5m2")  # by `quantize`, unless it is given a scale


def rules(config: Entry) -> Rules:
    """Reads `quantization_config`, which a plain state dict lacks."""
    result = Rules()
    for group in config["groups"].elements():
        format = group["format"].choose(PACKED)
        scaled = group["global_scale"].choose({True: True, False: False})
        names = {name.of(str) for name in group["layers"].elements()}
        result.add([_scheme(format.name, scaled)], _among(names))
    result.add([_scheme(format, format in _GLOBALLY_SCALED) for format in PACKED])
    return result


def _scheme(format: str, scaled: bool) -> Scheme:
    scales = "weight_scales" if PACKED[format].scale_dtype else None
    global_scale = "weight_global_scale" if scaled else None
    return Scheme(format, STATE_DICT_CODES, scales, global_scale, per="either", stacks=True)


def _among(names: Collection[str]) -> Matcher:
    return lambda name, classes: name in names


def scheme_of(weight: QTensor) -> Scheme:
    """The scheme that holds `weight` exactly."""
    return _scheme(weight.format, weight.global_scale is not None)


def write(scheme: Scheme, weight: QTensor) -> dict[str, Tensor]:
    """A weight's tensors by suffix."""
    return saved_parts(weight, "weight")


def describe(groups: list[Group], dense: list[str]) -> dict[str, Any]:
    """The config for these packed layers."""
    described = [
        {"format": g.scheme.format, "global_scale": bool(g.scheme.global_scale), "layers": g.layers}
        for g in groups
    ]
    return {"quant_method": METHOD, "groups": described}
