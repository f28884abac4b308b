"""The orders in which tensor cores read block scales, which torch calls swizzles.

The main one is Blackwell's 128x4 layout. Scales are cut into tiles of 128 rows and 4 columns. With
a row's four scales as one cell, a band of 128 rows is `[4, 32, tiles]` cells in row-major order and
`[tiles, 32, 4]` in this one.
"""

import torch
from torch import Tensor

from mxmm._ops.define import define

BLOCKED = "SWIZZLE_32_4_4"
# For each swizzle, the blocks that it has a layout for, and what that pads rows and columns to.
SWIZZLES = {
    BLOCKED: {16: (128, 4), 32: (128, 4)},
    "SWIZZLE_32_8": {32: (32, 8)},
    "SWIZZLE_MN_K4": {32: (4, 4), 128: (4, 4)},
    "SWIZZLE_128": {16: (1, 8), 32: (1, 4)},
}


def unblocked(
    blocked: Tensor, rows: int, columns: int, swizzle: str = BLOCKED, block: int = 32
) -> Tensor:
    """One matrix of byte scales, unchecked and in one copy: uint8, with gaps between its rows."""
    if torch.compiler.is_compiling():
        return _op(movable(blocked), rows, columns, swizzle, block)
    return _unblock(blocked, rows, columns, swizzle, block)


def _unblock(
    blocked: Tensor, rows: int, columns: int, swizzle: str = BLOCKED, block: int = 32
) -> Tensor:
    if blocked.numel() == 0:
        return _empty_unblocked(blocked, rows, columns, swizzle, block)
    if swizzle == BLOCKED:
        tiles = (columns + 3) // 4
        return swapped(blocked, tiles, 4).as_strided((rows, columns), (tiles * 4, 1))
    height, width = padded(rows, columns, swizzle, block)
    if swizzle == "SWIZZLE_32_8":  # a tile is [4 columns, 16 rows, 2 runs of each]
        tiled = movable(blocked).reshape(height // 32, width // 8, 4, 16, 2, 2)
        ordered = tiled.permute(0, 5, 3, 1, 4, 2)
    else:  # a few columns of all the rows, then the next few
        ordered = movable(blocked).reshape(-1, height, SWIZZLES[swizzle][block][1]).transpose(0, 1)
    copied = ordered.clone(memory_format=torch.contiguous_format)
    return copied.as_strided((rows, columns), (width, 1))


def _empty_unblocked(
    blocked: Tensor, rows: int, columns: int, swizzle: str = BLOCKED, block: int = 32
) -> Tensor:
    strides = (padded(rows, columns, swizzle, block)[1], 1)
    return blocked.new_empty_strided((rows, columns), strides, dtype=torch.uint8)


def padded(rows: int, columns: int, swizzle: str, block: int) -> tuple[int, int]:
    down, across = SWIZZLES[swizzle][block]
    return (rows + down - 1) // down * down, (columns + across - 1) // across * across


def swapped(cells: Tensor, first: int, last: int) -> Tensor:
    """Copies `[bands, first, 32, last]` cells of 4 bytes into `[bands, last, 32, first]`, flat."""
    if not cells.is_contiguous() or cells.storage_offset() % 4:
        cells = movable(cells).clone(memory_format=torch.contiguous_format)
    words = (cells if cells.ndim == 1 else cells.flatten()).view(torch.int32)
    band = first * 32 * last
    words = words.as_strided((words.numel() // band, last, 32, first), (band, 1, last, 32 * last))
    return words.flatten().view(torch.uint8)


def movable(tensor: Tensor) -> Tensor:
    """torch cannot pad its narrow dtypes, nor compile copies of them for every device."""
    return typed(tensor, torch.uint8) if tensor.itemsize == 1 else tensor


def typed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


# An op, since the compiler cannot see a tensor's alignment, and Triton loads no e4m3 on Ampere.
_op = define(
    "_unblock",
    _empty_unblocked,
    schema=f'(Tensor blocked, SymInt rows, SymInt columns, str swizzle="{BLOCKED}", int block=32) '
    "-> Tensor",
    kernel=_unblock,
)
