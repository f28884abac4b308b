"""Joins matrices row by row, with no change to any value."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor


def join_rows(weights: Sequence[QTensor]) -> QTensor:
    """A copy of these `[N, K]` matrices, one below the other. Each keeps its global scale."""
    first, formats = weights[0], {weight.format for weight in weights}
    for weight in weights:
        if len(weight.shape) != 2 or weight.transposed:
            raise ValueError(f"cannot join {weight}; it must be a matrix that is not transposed")
        is_alike = weight.format == first.format or formats == {"fp8_block", "fp8_group"}
        if not is_alike or weight.shape[1] != first.shape[1]:
            raise ValueError(f"cannot join {weight} to {first}; format and K must be the same")
    format, sizes = first.format, [weight.shape[0] for weight in weights]
    scales = [weight.scales for weight in weights if weight.scales is not None]
    if len(formats) > 1 or any(size % PACKED[format].block_rows for size in sizes[:-1]):
        format, scales = "fp8_group", [weight._row_scales(slice(None)) for weight in weights]
    factor = per_row([weight.global_scale for weight in weights], sizes, 1.0)
    return QTensor(
        format,
        torch.cat([weight.codes for weight in weights]),
        torch.cat(scales) if scales else None,
        None if factor is None else factor[:, None],
    )


def per_row(parts: Sequence[Tensor | None], sizes: Sequence[int], absent: float) -> Tensor | None:
    """One vector from some matrices' global scales or biases, if any of them has one."""
    given = [part for part in parts if part is not None]
    if not given:
        return None
    filled = [given[0].new_full((), absent) if part is None else part for part in parts]
    return torch.cat([t.reshape(-1).expand(size) for t, size in zip(filled, sizes, strict=True)])
