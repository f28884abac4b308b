"""Turns an index into a QTensor's logical shape into indices for its codes and scales."""

import operator
from typing import Any

import torch
from torch import Tensor

Entry = int | slice | Tensor | None
_ALL = slice(None)


def _entry(item: Any) -> Entry:
    if item is None or isinstance(item, slice):
        return item
    if isinstance(item, list):
        item = torch.tensor(item, dtype=None if item else torch.int64)
    if isinstance(item, Tensor):
        if item.dtype in (torch.int32, torch.int64) or (item.dtype, item.ndim) == (torch.bool, 1):
            return item
    elif not isinstance(item, bool) and hasattr(item, "__index__"):
        return operator.index(item)
    raise TypeError(
        f"index holds {item!r}; a QTensor takes integers, slices, None, ..., "
        "lists or tensors of integers, and 1-D masks"
    )


def row_index(index: Any, shape: torch.Size, transposed: bool) -> tuple[Entry, ...]:
    """`index` spelled out for every stored dimension but K, which it must leave whole."""
    items = list(index) if isinstance(index, tuple) else [index]
    gaps = [at for at, item in enumerate(items) if item is Ellipsis]
    missing = len(shape) - sum(item is not None and item is not Ellipsis for item in items)
    if missing < 0 or len(gaps) > 1:
        raise IndexError(f"index {index!r} does not fit a QTensor of shape {list(shape)}")
    at = gaps[0] if gaps else len(items)
    entries = [_entry(item) for item in items[:at] + [_ALL] * missing + items[at + 1 :]]
    k = entries.pop(-2 if transposed else -1)
    if not isinstance(k, slice) or k != _ALL:
        raise ValueError(
            f"index {index!r} cuts K, the dimension that blocks run along; index only leading "
            "dimensions and rows, or dequantize() first"
        )
    if transposed and not isinstance(entries[-1], slice):
        raise ValueError(
            f"index {index!r} picks from the last dimension of a transposed QTensor, which takes "
            "only a slice; index its .mT instead"
        )
    return tuple(entries)


def gives_copy(index: tuple[Entry, ...]) -> bool:
    """Whether indexing a tensor copies it. torch takes a scalar tensor as an integer."""
    return any(isinstance(entry, Tensor) and entry.ndim > 0 for entry in index)


def block_index(index: tuple[Entry, ...], rows: int, block_rows: int) -> tuple[Entry, ...] | None:
    """The index for scales that each cover `block_rows` rows, or None if it splits a block."""
    if not isinstance(index[-1], slice):
        return None
    picked = range(rows)[index[-1]]
    start, stop = picked.start, picked.stop
    if picked.step != 1 or start % block_rows or (stop % block_rows and stop != rows):
        return None
    return (*index[:-1], slice(start // block_rows, (stop + block_rows - 1) // block_rows))


def index_global_scale(scale: Tensor, index: tuple[Entry, ...], shape: torch.Size) -> Tensor:
    """Indexes a scale that broadcasts to `shape[:-1] + (1,)`, keeping it as small as it was."""
    if scale.numel() == 1:
        scale = scale if scale.ndim <= 1 else scale.reshape(())
        return scale.clone() if gives_copy(index) else scale
    if any(isinstance(entry, Tensor) for entry in index):
        return scale.expand(*shape[:-1], 1)[index]
    scale = scale[(None,) * (len(shape) - scale.ndim)]
    entries, dim = list(index), 0
    for at, entry in enumerate(index):
        if entry is not None:
            if scale.shape[dim] != shape[dim]:
                entries[at] = _ALL if isinstance(entry, slice) else 0
            dim += 1
    return scale[tuple(entries)]
