"""The orders in which tensor cores read block scales, which torch calls swizzles.

The main one is Blackwell's 128x4 layout. Scales are cut into tiles of 128 rows and 4 columns. With
a row's four scales as one cell, a band of 128 rows is `[4, 32, tiles]` cells in row-major order and
`[tiles, 32, 4]` in this one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

BLOCKED = "SWIZZLE_32_4_4"
# For each swizzle, the blocks that it has a layout for, and what that pads rows and columns to.
SWIZZLES = {
    BLOCKED: {16: (128, 4), 32: (128, 4)},
    "SWIZZLE_32_8": {32: (32, 8)},
    "SWIZZLE_MN_K4": {32: (4, 4), 128: (4, 4)},
    "SWIZZLE_128": {16: (1, 8), 32: (1, 4)},
}


def to_blocked(scales: Tensor) -> Tensor:
    """Copies row-major block scales into the 128x4 layout, `SwizzleType.SWIZZLE_32_4_4`.

    Args:
        scales: `[..., rows, columns]`, of any dtype.

    Returns:
        A tensor of the same dtype in which each matrix is flat, and padded with zero bytes to a
        multiple of 128 rows and of 4 columns.
    """
    _check_tensor(scales, "scales")
    if scales.ndim < 2:
        raise ValueError(f"scales has shape {list(scales.shape)}; it must be [..., rows, columns]")
    *batch, rows, columns = scales.shape
    bands, tiles = _tiles(rows, columns)
    source = _movable(scales)
    if source.itemsize == 1 and not torch.compiler.is_compiling() and source.numel() > 0:
        if rows % 128 or columns % 4:
            source = F.pad(source, (0, tiles * 4 - columns, 0, bands * 128 - rows))
        blocked = _swapped(source, 4, tiles).view(*batch, bands * tiles * 512)
    else:
        blocked = source.new_zeros((*batch, bands * tiles * 512))
        blocked[..., _offsets(rows, columns, scales.device)] = source
    return _typed(blocked, scales.dtype)


def from_blocked(blocked: Tensor, rows: int, columns: int) -> Tensor:
    """Copies scales out of the 128x4 layout. Its padding may hold anything.

    Args:
        blocked: One matrix's scales in any shape, or a batch of flat ones as `to_blocked` gives.
        rows: The number of rows of scales, without padding.
        columns: Likewise, of columns.

    Returns:
        A contiguous `[..., rows, columns]` of the same dtype.
    """
    _check_tensor(blocked, "blocked")
    for name, size in (("rows", rows), ("columns", columns)):
        if not isinstance(size, int | torch.SymInt):
            raise TypeError(f"{name} is {size!r}; it must be an integer")
        if size < 0:
            raise ValueError(f"{name} is {size}; it must not be negative")
    bands, tiles = _tiles(rows, columns)
    if blocked.ndim > 1 and blocked.shape[-1] == bands * tiles * 512:
        scales = _movable(blocked)[..., _offsets(rows, columns, blocked.device)]
    else:
        check_blocked(blocked, "blocked", rows, columns)
        if blocked.itemsize == 1:
            scales = unblocked(blocked, rows, columns)
        else:
            scales = blocked.flatten()[_offsets(rows, columns, blocked.device)]
    return _typed(scales.contiguous(), blocked.dtype)


def check_blocked(
    blocked: Tensor, name: str, rows: int, columns: int, swizzle: str = BLOCKED, block: int = 32
) -> None:
    """Raises unless `blocked` can be one matrix's scales in the layout of `swizzle`."""
    height, width = _padded(rows, columns, swizzle, block)
    layout = "the 128x4 layout" if swizzle == BLOCKED else swizzle
    if blocked.numel() != height * width:
        hint = ", as by mxmm.to_blocked" if swizzle == BLOCKED else ""
        raise ValueError(
            f"{name} has shape {list(blocked.shape)}; in {layout}, {rows} x {columns} scales are "
            f"padded to {height * width} elements{hint}"
        )
    if blocked.ndim == 2 and not blocked.is_contiguous() and blocked.T.is_contiguous():
        raise ValueError(
            f"{name} is a transposed view, but {layout} is an order in memory; pass {name}.t()"
        )


def unblocked(
    blocked: Tensor, rows: int, columns: int, swizzle: str = BLOCKED, block: int = 32
) -> Tensor:
    """One matrix of byte scales, unchecked and in one copy: uint8, with gaps between its rows."""
    if torch.compiler.is_compiling():
        op = torch.ops.mxmm._unblock.default
        scales: Tensor = op(_movable(blocked), rows, columns, swizzle, block)
        return scales
    return _unblock(blocked, rows, columns, swizzle, block)


def _unblock(
    blocked: Tensor, rows: int, columns: int, swizzle: str = BLOCKED, block: int = 32
) -> Tensor:
    if blocked.numel() == 0:
        return _empty_unblocked(blocked, rows, columns, swizzle, block)
    if swizzle == BLOCKED:
        tiles = (columns + 3) // 4
        return _swapped(blocked, tiles, 4).as_strided((rows, columns), (tiles * 4, 1))
    height, width = _padded(rows, columns, swizzle, block)
    if swizzle == "SWIZZLE_32_8":  # a tile is [4 columns, 16 rows, 2 runs of each]
        tiled = _movable(blocked).reshape(height // 32, width // 8, 4, 16, 2, 2)
        ordered = tiled.permute(0, 5, 3, 1, 4, 2)
    else:  # a few columns of all the rows, then the next few
        ordered = _movable(blocked).reshape(-1, height, SWIZZLES[swizzle][block][1]).transpose(0, 1)
    copied = ordered.clone(memory_format=torch.contiguous_format)
    return copied.as_strided((rows, columns), (width, 1))


def _empty_unblocked(
    blocked: Tensor, rows: int, columns: int, swizzle: str = BLOCKED, block: int = 32
) -> Tensor:
    strides = (_padded(rows, columns, swizzle, block)[1], 1)
    return blocked.new_empty_strided((rows, columns), strides, dtype=torch.uint8)


# An op, since the compiler cannot see a tensor's alignment, and Triton loads no e4m3 on Ampere.
torch.library.define(
    "mxmm::_unblock",
    f'(Tensor blocked, SymInt rows, SymInt columns, str swizzle="{BLOCKED}", int block=32) '
    "-> Tensor",
)
torch.library.impl("mxmm::_unblock", "default", _unblock)
torch.library.register_fake("mxmm::_unblock", _empty_unblocked)


def _padded(rows: int, columns: int, swizzle: str, block: int) -> tuple[int, int]:
    down, across = SWIZZLES[swizzle][block]
    return (rows + down - 1) // down * down, (columns + across - 1) // across * across


def _tiles(rows: int, columns: int) -> tuple[int, int]:
    return (rows + 127) // 128, (columns + 3) // 4


def _offsets(rows: int, columns: int, device: torch.device) -> Tensor:
    """Where each scale lies. Compiled, this costs no memory and needs no guard on the sizes."""
    row, column = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    tile = row // 128 * ((columns + 3) // 4) + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def _swapped(cells: Tensor, first: int, last: int) -> Tensor:
    """Copies `[bands, first, 32, last]` cells of 4 bytes into `[bands, last, 32, first]`, flat."""
    if not cells.is_contiguous() or cells.storage_offset() % 4:
        cells = _movable(cells).clone(memory_format=torch.contiguous_format)
    words = (cells if cells.ndim == 1 else cells.flatten()).view(torch.int32)
    band = first * 32 * last
    words = words.as_strided((words.numel() // band, last, 32, first), (band, 1, last, 32 * last))
    return words.flatten().view(torch.uint8)


def _movable(tensor: Tensor) -> Tensor:
    """torch cannot pad its narrow dtypes, nor compile copies of them for every device."""
    return _typed(tensor, torch.uint8) if tensor.itemsize == 1 else tensor


def _typed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _check_tensor(value: Tensor, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor of block scales")
