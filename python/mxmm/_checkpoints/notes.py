"""What config.json says for mxmm alone, under keys that other tools pass over."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from mxmm._checkpoints.entry import Entry
from mxmm._tensor.formats import ACTIVATIONS
from mxmm._tensor.qtensor import QTensor

VERSION = 2  # of saved folders; those of version 1 lack _KEY

SAVED = "saved"  # stands for the setting that each layer was saved with

_KEY = "mxmm"
# In fp32, 1 / (1 / g) is often g's neighbour, so a dialect that stores reciprocals needs these.
_SCALES_KEY = "mxmm_global_scales"
CONFIG_KEYS = (_KEY, _SCALES_KEY)


class Notes:
    """Those of one config.json. A layer is looked up by each of the names that it may have had."""

    def __init__(self, config: Entry) -> None:
        self.entry, self.scales = config[_KEY], config[_SCALES_KEY]
        if self.entry:
            self.entry["version"].expect(VERSION, note="; upgrade mxmm")
        self.repeated = {name.of(str) for name in self.entry["repeated_scales"].elements()}

    def activations(self, names: Iterable[str]) -> str | None:
        """The setting that a layer was saved with."""
        saved = self.entry["activations"]
        if isinstance(saved.value, dict):
            saved = next(filter(None, map(saved.__getitem__, names)), saved[""])
        return saved.choose({name: name for name in ACTIVATIONS}) if saved else None

    def exact(self, weight: QTensor, names: Iterable[str]) -> QTensor:
        """`weight` with the global scale that it was saved with, unless the file's has changed."""
        if weight.global_scale is None:
            return weight
        for listed in map(self.scales.__getitem__, names):
            if isinstance(listed.value, float):
                scale = torch.full_like(weight.global_scale, listed.value)
                if torch.equal(scale.reciprocal().reciprocal(), weight.global_scale):
                    return dataclasses.replace(weight, global_scale=scale)
        return weight


def describe(
    activations: dict[str, str | None], divided: dict[str, QTensor], **members: Any
) -> dict[str, Any]:
    """The entries for layers with these `activations`, of which some store reciprocal scales."""
    settings = set(activations.values())
    named = {name: format for name, format in activations.items() if format}
    members["activations"] = settings.pop() if len(settings) == 1 else named
    scales = {
        name: w.global_scale.cpu() for name, w in divided.items() if w.global_scale is not None
    }
    inexact = {name: g.item() for name, g in scales.items() if g.reciprocal().reciprocal() != g}
    notes = {"version": VERSION, **{key: value for key, value in members.items() if value}}
    return {_KEY: notes} | ({_SCALES_KEY: inexact} if inexact else {})
