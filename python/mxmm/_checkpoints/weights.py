"""Reads one packed weight, in whichever of a config's schemes its tensors fit."""

import re
from collections import Counter
from collections.abc import Sequence

from torch import Tensor

from mxmm._checkpoints.scheme import Scheme
from mxmm._checkpoints.tensors import Tensors
from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor

# Calibration for rounding activations or the KV cache, which we leave unrounded.
CALIBRATION = re.compile(
    r"(\.|_proj_)((input|output|prob_output|activation|[qkv]|kv)_(global_)?(scale(_2)?|zero_point)"
    r"|[kv]_proj\.[kv]_bias|(input|output|[qkv]_bmm)_quantizer\._amax)$"
)
INPUT_SCALES = "pre_quant_scale"


def read_weight(
    tensors: Tensors, key: str, shape: Sequence[int], schemes: list[Scheme], usage: Counter[str]
) -> tuple[Scheme, QTensor]:
    """The weight of which `key` is a part. `usage` counts the suffixes of the checkpoint's keys."""
    layer = key.rpartition(".")[0]

    def present(scheme: Scheme) -> list[bool]:
        return [f"{layer}.{suffix}" in tensors.values for suffix in scheme.suffixes]

    schemes = [scheme for scheme in schemes if any(present(scheme))]
    if not schemes:
        tensors.refuse(
            key,
            f"is {tensors.values[key].dtype}, but the checkpoint's quantization_config is missing "
            "or describes no such weight",
        )
    # The likeliest scheme comes first, as its error is the one to report. If a part is missing,
    # that is the one which spells it as the other layers do.
    schemes.sort(key=lambda scheme: -min(usage[suffix] for suffix in scheme.suffixes))
    schemes.sort(key=lambda scheme: (-sum(present(scheme)), not all(present(scheme))))
    fits: dict[str, tuple[Scheme, QTensor]] = {}
    errors = []
    for scheme in schemes:
        reason = PACKED[scheme.format].misfit(shape[-1])
        try:
            if reason:
                tensors.refuse(key, f"quantises a layer that mxmm cannot replace: {reason}")
            weight = scheme.read(tensors, layer, shape)
        except ValueError as error:
            errors.append(error)
        else:
            fits.setdefault(scheme.format, (scheme, weight))
    if not fits:
        raise errors[0]
    if len(fits) > 1 and set(fits) != {"fp8_block", "fp8_group"}:  # those agree on a single row
        tensors.refuse(key, f"could be {' or '.join(fits)}; no rule of the config names its layer")
    return next(iter(fits.values()))


def redundant(parts: dict[str, Tensor], weight: QTensor) -> list[str]:
    """The suffixes among a packed layer's tensors that only repeat what `weight` says."""
    suffixes = []
    if "weight_zero_point" in parts and not parts["weight_zero_point"].float().any():
        suffixes.append("weight_zero_point")
    if "weight_shape" in parts and parts["weight_shape"].tolist() == list(weight.shape):
        suffixes.append("weight_shape")
    return suffixes
