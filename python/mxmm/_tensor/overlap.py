"""How two QTensors lie in memory, from their addresses and strides. No element is read."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from mxmm._tensor.formats import PACKED

if TYPE_CHECKING:
    from mxmm._tensor.qtensor import QTensor

Span = tuple[int, int]
Rows = tuple[Tensor, int]  # the address at which each row starts, and the length of all


def span(tensor: Tensor) -> Span:
    """The address of a tensor's first byte, and that after its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * step for size, step in steps)
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.itemsize


def same_memory(a: Tensor, b: Tensor) -> bool:
    """Whether two tensors are the same elements."""
    return a is b or (
        (a.device, a.data_ptr(), a.shape) == (b.device, b.data_ptr(), b.shape)
        and all(size == 1 or a.stride(dim) == b.stride(dim) for dim, size in enumerate(a.shape))
    )


def same_parts(a: QTensor, b: QTensor) -> bool:
    """Whether two weights are tied."""
    ours, theirs = a._parts(), b._parts()
    return ours.keys() == theirs.keys() and all(same_memory(ours[n], theirs[n]) for n in ours)


def mismatched_scales(written: QTensor, other: QTensor) -> set[str]:
    """The scales of `written` of which `other` has only the scale or only the codes."""
    if not (other.codes.ndim and other.codes.numel()):
        return set()
    if not written.codes.numel():
        return {"global_scale"} & written._parts().keys()
    ours, theirs = _rows(written), _rows(other)
    codes, their_codes = ours.pop("codes"), theirs.pop("codes")
    rewritten, row = _met(codes, their_codes)  # for each row of `other`
    mismatched = set()
    for name, (starts, length) in ours.items():
        changed = torch.zeros_like(rewritten)
        for scales in theirs.values():
            changed |= _met((starts, length), scales)[0]
        paired = torch.ones_like(rewritten)  # a wrapper without this scale has none to go stale
        if name in theirs:
            paired = _overlap((starts[row], length), theirs[name])
            if name == "global_scale":  # it covers the whole row, so all of that must be rewritten
                spare = written.codes.shape[-1] - other.codes.shape[-1]
                ahead = their_codes[0] - codes[0][row]
                paired &= (ahead >= 0) & (ahead <= spare)
        if torch.where(rewritten, ~paired, changed).any():
            mismatched.add(name)
    return mismatched


def _rows(weight: QTensor) -> dict[str, Rows]:
    """Where each part keeps what belongs to each row of codes."""
    shape, found = weight.codes.shape[:-1], {}
    for name, part in weight._parts().items():
        # A global scale broadcasts, and tree_map may leave a part of any shape.
        sizes = (*(1,) * (len(shape) + 1), *part.shape)[-len(shape) - 1 :]
        steps = (*(0,) * (len(shape) + 1), *part.stride())[-len(shape) - 1 :]
        starts = torch.tensor(part.data_ptr(), device="cpu")
        for dim, size in enumerate(shape):
            index = torch.arange(size, device="cpu")
            if name == "scales" and dim == len(shape) - 1:
                index = index // PACKED[weight.format].block_rows
            starts = starts[..., None] + index * (steps[dim] * part.itemsize * (sizes[dim] > 1))
        # Strided rows may interleave, so those are known by their first element.
        length = part.itemsize * (sizes[-1] if steps[-1] == 1 else 1)
        found[name] = starts.flatten(), length
    return found


def _met(ours: Rows, theirs: Rows) -> tuple[Tensor, Tensor]:
    """For each of their rows, whether it overlaps one of ours, and then which."""
    starts, order = ours[0].sort()
    last = (torch.searchsorted(starts, theirs[0] + theirs[1]) - 1).clamp(min=0)
    return _overlap((starts[last], ours[1]), theirs), order[last]


def _overlap(a: Rows, b: Rows) -> Tensor:
    return (a[0] < b[0] + b[1]) & (b[0] < a[0] + a[1])
