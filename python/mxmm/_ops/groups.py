"""What a product with offsets leaves to torch's own ops."""

import torch
from torch import Tensor

from mxmm._ops.arguments import Operand, has_row_scales
from mxmm._tensor.formats import DENSE_IDS


def with_row_scales_in_x(x: Operand, w: Operand, offsets: Tensor) -> tuple[Operand, Operand]:
    """The operands of a transposed product, along whose sum the op takes no global scale."""
    codes, scales, global_scale, format = w
    if global_scale is None or not has_row_scales(w):
        return x, w
    table = global_scale[..., 0].expand(codes.shape[:2])
    table = torch.nn.functional.pad(table, (0, 0, 0, 1))
    scaled = x[0] * table[_experts_of_rows(offsets, x[0].shape[0])]
    # Tensor cores need 16 bits, and small scales would underflow in fp16.
    if scaled.is_cuda and x[0].dtype != torch.float32:
        scaled = scaled.bfloat16()
    return (scaled, None, None, DENSE_IDS[scaled.dtype]), (codes, scales, None, format)


def group_sums(rows: Tensor, offsets: Tensor) -> Tensor:
    """The fp32 sum of each expert's rows."""
    sums = rows.new_zeros((offsets.shape[0] + 1, rows.shape[1]), dtype=torch.float32)
    return sums.index_add(0, _experts_of_rows(offsets, rows.shape[0]), rows.float())[:-1]


def _experts_of_rows(offsets: Tensor, rows: int) -> Tensor:
    """The expert of each row, which is E past the last offset."""
    index = torch.arange(rows, dtype=offsets.dtype, device=offsets.device)
    return torch.searchsorted(offsets.cummax(0).values, index, right=True)
