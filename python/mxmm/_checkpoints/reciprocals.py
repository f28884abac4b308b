"""Keeps global scales exact in a dialect that stores their reciprocals.

In fp32, 1 / (1 / g) is often g's neighbour. Those scales are also listed in config.json, under a
key that other tools pass over.
"""

import dataclasses

import torch

from mxmm._checkpoints.entry import Entry
from mxmm._qtensor import QTensor

CONFIG_KEY = "mxmm_global_scales"


def inexact(weights: dict[str, QTensor]) -> dict[str, float]:
    """The global scales, by layer, that their reciprocals would not give back."""
    scales = {
        name: w.global_scale.cpu() for name, w in weights.items() if w.global_scale is not None
    }
    return {name: g.item() for name, g in scales.items() if g.reciprocal().reciprocal() != g}


def restore(weight: QTensor, listed: Entry) -> QTensor:
    """`weight` with the `listed` global scale, unless the file's has changed since."""
    if isinstance(listed.value, float) and weight.global_scale is not None:
        scale = torch.full_like(weight.global_scale, listed.value)
        if torch.equal(scale.reciprocal().reciprocal(), weight.global_scale):
            return dataclasses.replace(weight, global_scale=scale)
    return weight
