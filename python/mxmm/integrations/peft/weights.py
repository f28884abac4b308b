"""How peft sees the weights of experts, and how `moe` takes its adapters for them."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from mxmm._convert.dense_experts import Form, form_of
from mxmm._functional.moe import LowRank
from mxmm.nn import Experts
from mxmm.nn._experts import PROJECTIONS


def _form(experts: Any) -> Form:
    """Of dense experts, or of those that packed ones stand in for."""
    if not isinstance(experts, Experts):
        return form_of(experts)
    if experts._shell is not None:
        return form_of(experts._shell)
    has_gate = experts.gate_up.shape[1] != experts.down.shape[2]
    return Form(False, has_gate, experts.down_bias is not None, Experts)


def dense_keys(experts: Any) -> dict[str, str]:
    """The name of each dense weight, and which of "gate_up" and "down" it is."""
    return {_form(experts).key(name): name for name in PROJECTIONS}


def placeholder(experts: Experts, key: str) -> Tensor:
    """One NaN with the shape, dtype and device of that dense weight, which is all peft reads."""
    weight = experts._weight(dense_keys(experts)[key])
    count, outputs, inputs = weight.shape
    shape = (count, inputs, outputs) if _form(experts).is_transposed else (count, outputs, inputs)
    return torch.full((), torch.nan, dtype=experts._dtype, device=weight.device).expand(shape)


def wrappers_of(module: Any) -> tuple[list[Any], Any]:
    """peft's wrappers for single parameters, if `module` is a nest of them, and what is inside."""
    wrappers = []
    while "parameter_name" in vars(module):
        wrappers.append(module)
        module = module.base_layer
    return wrappers, module


def update_of(wrapper: Any, adapters: Iterable[str]) -> dict[str, LowRank]:
    """What these of a wrapper's adapters add to their weight, under that weight's name."""
    experts, pairs = wrapper.get_base_layer(), []
    for name in adapters:
        left, right, scaling = wrapper.get_delta_factors(name)  # of the weight as it is stored
        first, second = (left.mT, right.mT) if _form(experts).is_transposed else (right, left)
        pairs.append((first, second * scaling))
    if not pairs:
        return {}
    firsts, seconds = zip(*pairs, strict=True)
    update = LowRank(torch.cat(firsts, 1).contiguous(), torch.cat(seconds, 2).contiguous())
    return {dense_keys(experts)[wrapper.parameter_name]: update}
