"""Checks that `QTensor.copy_` can write every part, before it writes any."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mxmm._tensor.checks import broadcasts_to
from mxmm._tensor.overlap import same_memory
from mxmm._tensor.sharing import fixed_scales, is_capturing, is_expanded

if TYPE_CHECKING:
    from mxmm._tensor.qtensor import QTensor

# Why copy_ may not change a scale.
_FIXED = {
    "scales": "another weight has these codes under other block scales, or these scales over other "
    "codes, as where fp8_block is cut off a multiple of 128 rows; cut at multiples of 128 rows, "
    "copy into the whole, or build the weights on tensors of their own",
    "global_scale": "this QTensor shares its global scale with rows outside it or with matmul's "
    "out_global_scale, or its codes with a weight that has another global scale; quantise other "
    "with global_scale=this.global_scale, give the whole QTensor a global scale for each row, or "
    "build the weights on tensors of their own",
}


def copy_pairs(
    weight: QTensor, other: QTensor, neighbours: list[QTensor]
) -> list[tuple[Tensor, Tensor]]:
    """What to write to what, given two QTensors of one format and shape."""
    targets, sources = weight._parts(), other._parts()
    held = weight.global_scale
    if held is None and "global_scale" in sources:
        raise ValueError(
            "other has a global scale but this QTensor has no tensor to hold it; build this "
            "one with a global_scale"
        )
    if held is not None:
        scale = sources["global_scale"] if "global_scale" in sources else held.new_ones(())
        while scale.ndim > held.ndim and scale.shape[0] == 1:
            scale = scale[0]
        if not broadcasts_to(scale.shape, held.shape):
            raise ValueError(
                f"other.global_scale has shape {list(scale.shape)}; it must broadcast to "
                f"{list(held.shape)}, the shape of the one that it overwrites"
            )
        sources["global_scale"] = scale
    if same_memory(weight.codes, other.codes):  # only scales change, so `other` keeps its values
        neighbours = [each for each in neighbours if each is not other]
    for name in sorted(fixed_scales(weight, neighbours)):
        origin = other._scale_origin if name == "global_scale" else None
        if _is_unchanged(targets[name], sources[name], origin):
            del targets[name], sources[name]
        elif not is_expanded(targets[name]):  # which has its own error
            raise ValueError(_FIXED[name])
    for name, target in targets.items():
        if is_expanded(target):
            raise ValueError(
                f"{name} is an expanded view, whose elements share memory; copy_ needs a "
                f"QTensor built on {name}.contiguous()"
            )
    # A source that shares memory with a target could be overwritten before it is read.
    written = {target.untyped_storage().data_ptr() for target in targets.values()}
    return [
        (targets[name], part.clone() if part.untyped_storage().data_ptr() in written else part)
        for name, part in sources.items()
    ]


def _is_unchanged(target: Tensor, source: Tensor, origin: Tensor | None) -> bool:
    """Whether `source`, which may be a copy of `origin`, has the bits that `target` has."""
    if same_memory(target, source.expand_as(target)):
        return True
    if is_capturing(target):  # no value can be read
        return origin is not None and same_memory(target, origin)
    bits = torch.uint8 if target.itemsize == 1 else torch.int32
    return torch.equal(target.view(bits), source.to(target.device).view(bits).expand_as(target))
