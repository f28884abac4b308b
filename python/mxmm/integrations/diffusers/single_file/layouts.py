"""Tells how a file orders its nibbles and block scales, which its keys don't show."""

from typing import NamedTuple

import torch
from torch import Tensor

from mxmm._checkpoints.tensors import Tensors
from mxmm._functional.blocked import from_blocked
from mxmm._ops.unblock import BLOCKED, padded


class Layout(NamedTuple):
    """Whether the even element is the high nibble, and whether scales are in tiles of 128x4."""

    is_high_first: bool
    is_swizzled: bool


LAYOUTS = {
    "comfyui": Layout(True, True),
    "modelopt": Layout(False, False),
    "modelopt_swizzled": Layout(False, True),
}

_CLEAR = 8  # of `_structure`'s units
_SAMPLED_LAYERS, _SAMPLED_ROWS = 32, 512


class Wish(NamedTuple):
    """The caller's layout. Unless it is final, it counts only if the file is unclear."""

    layout: str | None
    is_final: bool


class Blocks(NamedTuple):
    """The key of a weight's block scales, and how many rows and columns of them its codes need."""

    key: str
    rows: int
    columns: int

    def shape(self, is_swizzled: bool) -> list[int]:
        """That of the stored tensor."""
        plain = (self.rows, self.columns)
        return list(padded(*plain, BLOCKED, 32) if is_swizzled else plain)

    def unswizzled(self, stored: Tensor) -> Tensor:
        """Row by row."""
        return from_blocked(stored.flatten(), self.rows, self.columns)


def choose_layout(
    tensors: Tensors, blocks: list[Blocks], has_nibbles: bool, named: list[str], wish: Wish
) -> Layout:
    """The one that the scales allow, among those that the file's description has `named`."""
    names = named = [wish.layout] if wish.layout and wish.is_final else named
    for each in blocks:
        found = list(tensors.values[each.key].shape)
        shapes = {name: each.shape(LAYOUTS[name].is_swizzled) for name in names}
        names = [name for name in names if shapes[name] == found]
        if not names:
            needs = ", and ".join(f"{shape} in layout {name!r}" for name, shape in shapes.items())
            tensors.refuse(each.key, f"has shape {found}; its codes need {needs}")
    is_swizzled = None if wish.is_final else _looks_swizzled(tensors, blocks)
    if is_swizzled is not None:
        names = [name for name in names if LAYOUTS[name].is_swizzled == is_swizzled]
    if not names:
        others = [name for name, each in LAYOUTS.items() if each.is_swizzled == is_swizzled]
        tensors.refuse(
            blocks[0].key,
            f"and the other scales are {'swizzled' if is_swizzled else 'row by row'}, going by "
            f"their values, but the file's description says layout {named[0]!r}; pass "
            f"{_choices([*others, named[0]])} to mxmm.from_pretrained",
        )
    if wish.layout in names:
        names = [wish.layout]
    layouts = {Layout(has_nibbles and LAYOUTS[n].is_high_first, LAYOUTS[n][1]) for n in names}
    if len(layouts) > 1:
        tensors.refuse(
            blocks[0].key,
            f"and its codes fit several layouts, and the file doesn't say which it has; pass "
            f"{_choices(names)} to mxmm.from_pretrained. Files made for ComfyUI have 'comfyui', "
            "and those for diffusers' BFLQuantizationConfig 'modelopt'",
        )
    return layouts.pop()


def _choices(names: list[str]) -> str:
    return "layout=" + " or ".join(map(repr, names))


def _looks_swizzled(tensors: Tensors, blocks: list[Blocks]) -> bool | None:
    """What the values say, if most layers' are clear and none disagree.

    A trained weight's rows and columns differ in size, which its scales show best in their true
    order.
    """
    alike = [each for each in blocks if each.rows and each.shape(True) == each.shape(False)]
    samples, votes = alike[:: len(alike) // _SAMPLED_LAYERS + 1], []
    for each in samples:
        sample = each._replace(rows=min(each.rows, _SAMPLED_ROWS))
        stored = tensors.values[each.key][: sample.rows].view(torch.uint8)
        gain = _structure(sample.unswizzled(stored)) - _structure(stored)
        if abs(gain) > _CLEAR:
            votes.append(gain > 0)
    return votes[0] if len({*votes}) == 1 and 2 * len(votes) > len(samples) else None


def _structure(scales: Tensor) -> float:
    """The variance between rows and between columns, in units of its spread by chance."""
    logs = scales.double()  # a float's bits are nearly its logarithm
    logs -= logs.mean()
    between = logs.mean(0).square().mean() + logs.mean(1).square().mean()
    by_chance = logs.square().mean() * (2 * sum(logs.shape)) ** 0.5 / logs.numel()
    return float((between / by_chance).nan_to_num())
