"""The method `mxfp4`, in which gpt-oss packs its experts and nothing else."""

from typing import Any

from torch import Tensor

from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.scheme import Group, Rules, Scheme, scheme_among
from mxmm._tensor.qtensor import QTensor

METHOD = "mxfp4"

_SCHEME = Scheme("mxfp4", "weight_proj_blocks", "weight_proj_scales", stacks=True)


def rules(config: Entry) -> Rules:
    """Reads `quantization_config`, which has no choices."""
    result = Rules()
    result.add([_SCHEME])
    return result


def scheme_of(weight: QTensor) -> Scheme | None:
    """The scheme that holds `weight` exactly, if this dialect has one."""
    return scheme_among([_SCHEME], weight)


def write(scheme: Scheme, weight: QTensor) -> dict[str, Tensor]:
    """A weight's tensors by suffix."""
    parts = scheme.write(weight, [], [])
    return {**parts, scheme.codes: weight.codes.unflatten(-1, (-1, 16))}


def describe(groups: list[Group], dense: list[str]) -> dict[str, Any]:
    """The config for a model whose layers of these names are `dense`."""
    return {"quant_method": METHOD, "modules_to_not_convert": dense}
