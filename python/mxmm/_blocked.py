"""The 128x4 layout, in which Blackwell's tensor cores read block scales.

Scales are cut into tiles of 128 rows and 4 columns. With a row's four scales as one cell, a band
of 128 rows is `[4, 32, tiles]` cells in row-major order and `[tiles, 32, 4]` in this one.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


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
    padded = F.pad(_movable(scales), (0, tiles * 4 - columns, 0, bands * 128 - rows))
    blocked = _swapped(padded.flatten(), math.prod(batch) * bands, 4, tiles)
    return _typed(blocked.view(*batch, bands * tiles * 512), scales.dtype)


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
    batched = blocked.ndim > 1 and blocked.shape[-1] == bands * tiles * 512
    if not batched:
        check_blocked(blocked, "blocked", rows, columns)
    scales = unblocked(blocked, rows, columns, tuple(blocked.shape[:-1]) if batched else ())
    return _typed(scales.contiguous(), blocked.dtype)


def check_blocked(blocked: Tensor, name: str, rows: int, columns: int) -> None:
    """Raises unless `blocked` can be one matrix's scales in the 128x4 layout."""
    bands, tiles = _tiles(rows, columns)
    if blocked.numel() != bands * tiles * 512:
        raise ValueError(
            f"{name} has shape {list(blocked.shape)}; in the 128x4 layout, {rows} x {columns} "
            f"scales are padded to {bands * tiles * 512} elements, as by mxmm.to_blocked"
        )
    if blocked.ndim == 2 and not blocked.is_contiguous() and blocked.T.is_contiguous():
        raise ValueError(
            f"{name} is a transposed view, but the 128x4 layout is an order in memory; pass "
            f"{name}.t()"
        )


def unblocked(blocked: Tensor, rows: int, columns: int, batch: tuple[int, ...] = ()) -> Tensor:
    """`from_blocked` in one copy: unchecked, with narrow dtypes as uint8 and gaps between rows."""
    bands, tiles = _tiles(rows, columns)
    flat = _movable(blocked if blocked.ndim == 1 else blocked.flatten())
    padded = _swapped(flat, math.prod(batch) * bands, tiles, 4)
    if batch:
        return padded.view(*batch, bands * 128, tiles * 4)[..., :rows, :columns]
    return padded.as_strided((rows, columns), (tiles * 4, 1))


def _tiles(rows: int, columns: int) -> tuple[int, int]:
    return (rows + 127) // 128, (columns + 3) // 4


def _swapped(flat: Tensor, bands: int, first: int, last: int) -> Tensor:
    """Copies `[bands, first, 32, last]` cells into the order `[bands, last, 32, first]`."""
    if (  # a cell of bytes moves as one word; the compiler cannot know that it is aligned
        flat.dtype == torch.uint8
        and not torch.compiler.is_compiling()
        and flat.numel() > 0
        and flat.stride(0) == 1
        and flat.storage_offset() % 4 == 0
    ):
        cells = first * 32 * last
        words = flat.view(torch.int32).as_strided(
            (bands, last, 32, first), (cells, 1, last, 32 * last)
        )
        return words.flatten().view(torch.uint8)
    return flat.view(bands, first, 32, last, 4).transpose(1, 3).flatten()


def _movable(tensor: Tensor) -> Tensor:
    """torch cannot pad its narrow dtypes, nor compile copies of them for every device."""
    narrow = tensor.dtype.itemsize == 1
    return _typed(tensor, torch.uint8) if narrow else tensor


def _typed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.view(dtype)


def _check_tensor(value: Tensor, name: str) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor of block scales")
