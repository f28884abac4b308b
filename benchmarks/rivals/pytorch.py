"""torch's own products as rivals, which on a GPU are cuBLAS's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

import mxmm
from benchmarks.contest import Entry
from benchmarks.internals import PACKED
from mxmm import QTensor


def in_bf16(x: Tensor, dense: list[Tensor], backward: bool = False) -> Entry:
    product: Any = torch.matmul if backward else F.linear
    return Entry(lambda i: product(x, dense[i]), len(dense))


def in_fp8(x: Any, weights: list[Any]) -> Entry:
    """torch._scaled_mm on the codes and scales of QTensors."""
    if x.scales is not None:
        # cuBLAS wants the scales of one group of columns next to each other.
        x_scale, w_scales = x.scales.T.contiguous().T, [w.scales.T for w in weights]
    else:
        x_scale, w_scales = x.global_scale, [w.global_scale.t() for w in weights]
    a, *b = (t.codes.view(torch.float8_e4m3fn) for t in (x, *weights))
    return Entry(
        lambda i: torch._scaled_mm(a, b[i].T, x_scale, w_scales[i], out_dtype=torch.bfloat16),
        len(b),
    )


def _scaling(q: Any, is_weight: bool) -> tuple[Any, Any, Any]:
    """An operand's scale, recipe and swizzle."""
    plain, swizzled = SwizzleType.NO_SWIZZLE, SwizzleType.SWIZZLE_32_4_4
    if q.scales is None and q.global_scale.ndim < 2:
        return q.global_scale, ScalingType.TensorWise, plain
    if q.scales is None:
        return q.global_scale.T if is_weight else q.global_scale, ScalingType.RowWise, plain
    if q.format == "fp8_group":
        return q.scales.T.contiguous().T, ScalingType.BlockWise1x128, plain
    if q.format == "fp8_block":
        return F.pad(q.scales, (0, -q.scales.shape[1] % 4)).T, ScalingType.BlockWise128x128, plain
    scale = mxmm.to_blocked(q.scales).view(PACKED[q.format].scale_dtype or torch.uint8)
    if q.format == "nvfp4":
        recipes = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
        return [scale, q.global_scale], recipes, [swizzled, plain]
    return scale, ScalingType.BlockWise1x32, swizzled


def scaled_mm_arguments(x: QTensor, w: QTensor) -> tuple[Any, ...]:
    """`x @ w.T` as F.scaled_mm wants it. The last two are the swizzles."""
    a, b = (q.codes.view(PACKED[q.format].code_dtype) for q in (x, w))
    left, right = _scaling(x, False), _scaling(w, True)
    return a, b.T, *left[:2], *right[:2], left[2], right[2]
