"""`to_blocked` and `from_blocked`, for scales in the 128x4 layout."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mxmm._ops.unblock import BLOCKED, movable, padded, swapped, typed, unblocked
from mxmm._tensor.checks import is_dense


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
    source = movable(scales)
    if source.itemsize == 1 and not torch.compiler.is_compiling() and source.numel() > 0:
        if rows % 128 or columns % 4:
            source = F.pad(source, (0, tiles * 4 - columns, 0, bands * 128 - rows))
        blocked = swapped(source, 4, tiles).view(*batch, bands * tiles * 512)
    else:
        blocked = source.new_zeros((*batch, bands * tiles * 512))
        blocked[..., _offsets(rows, columns, scales.device)] = source
    return typed(blocked, scales.dtype)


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
        scales = movable(blocked)[..., _offsets(rows, columns, blocked.device)]
    else:
        check_blocked(blocked, "blocked", rows, columns)
        if blocked.itemsize == 1:
            scales = unblocked(blocked, rows, columns)
        else:
            scales = blocked.flatten()[_offsets(rows, columns, blocked.device)]
    return typed(scales.contiguous(), blocked.dtype)


def check_blocked(
    blocked: Tensor, name: str, rows: int, columns: int, swizzle: str = BLOCKED, block: int = 32
) -> None:
    """Raises unless `blocked` can be one matrix's scales in the layout of `swizzle`."""
    height, width = padded(rows, columns, swizzle, block)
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


def _tiles(rows: int, columns: int) -> tuple[int, int]:
    return (rows + 127) // 128, (columns + 3) // 4


def _offsets(rows: int, columns: int, device: torch.device) -> Tensor:
    """Where each scale lies. Compiled, this costs no memory and needs no guard on the sizes."""
    row, column = torch.arange(rows, device=device)[:, None], torch.arange(columns, device=device)
    tile = row // 128 * ((columns + 3) // 4) + column // 4
    return tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4


def _check_tensor(value: Tensor, name: str) -> None:
    if not is_dense(value):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a tensor of block scales")
