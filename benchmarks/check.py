"""Compares a timed call's answer with the fp32 product of the decoded operands."""

import torch
from cases import Case, Operand
from torch import Tensor

import mxmm
from mxmm._formats import PACKED

# What an element may be off by beyond its own rounding to bf16, in standard deviations of the
# output. Leaving out one run of 128 terms in 28672 moves some element by about 2^-2.
FP32_SUMS = 2**-11
_FP8_TENSOR_CORES = 2**-7  # they keep about 14 bits within a run of 128 terms
_ROUNDED_SCALES = 2**-5  # backward rounds an fp32 block scale, and its product with a code, to bf16
RIVAL_TOLERANCE = 2**-4  # rivals may also keep partial sums in bf16, or in 14 bits throughout

_CHECKED_ROWS = 128


def tolerance(case: Case) -> float:
    """The error that mxmm's documented numerics allow."""
    if case.backward:
        return _ROUNDED_SCALES if case.w_format in ("fp8_block", "fp8_group") else FP32_SUMS
    bits = [PACKED[name].code_bits for name in (case.x_format, case.w_format) if name in PACKED]
    return _FP8_TENSOR_CORES if bits == [8, 8] or case.activations else FP32_SUMS


def _values(operand: Operand) -> Tensor:
    return operand.float() if isinstance(operand, Tensor) else operand.dequantize()


class Reference:
    """The products of one weight, which is decoded once."""

    def __init__(self, case: Case, w: Operand) -> None:
        self._case = case
        self._right = _values(w) if case.backward else _values(w).T

    def error(self, y: Tensor, x: Operand) -> float:
        """The worst error in evenly spaced rows of `y`, in the unit of `tolerance`, or NaN."""
        if self._case.activations and isinstance(x, Tensor):
            x = mxmm.quantize(x, self._case.activations, global_scale="row")
        rows = torch.linspace(0, len(y) - 1, min(len(y), _CHECKED_ROWS), device=y.device).long()
        expected = _values(x)[rows] @ self._right
        excess = (y[rows] - expected).abs() - 2**-8 * expected.abs()
        return float(excess.max().clamp(min=0) / expected.std())
