"""How far an answer is from the fp32 result on the decoded operands, and how far it may be."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxmm import QTensor

Operand = Tensor | QTensor

# What an element may be off by beyond its own rounding to bf16, in standard deviations of the
# output. Leaving out one run of 128 terms in 28672 moves some element by about 2^-2.
FP32_SUMS = 2**-11
FP8_TENSOR_CORES = 2**-7  # they keep about 14 bits within a run of 128 terms
LONG_RUNS = 2**-6  # of 1024 terms
ROUNDED_SCALES = 2**-5  # backward rounds an fp32 block scale, and its product with a code, to bf16
# Rivals and fast_accum may keep partial sums in bf16, or in 14 bits throughout. Over 28672 terms
# that moves the worst element by about 2^-4.
RIVALS = 2**-3
LAYER = 2**-3  # a layer rounds to bf16 several times on the way
FP8_LAYER = 2**-1  # or to FP8, which moves the worst element by about 2^-2


class Check(NamedTuple):
    """Measures the error of an answer. NaN is never allowed."""

    error: Callable[[Any], float]
    allowed: float

    def provided(self, condition: bool) -> "Check":
        """This check, or one that fails if `condition` is false."""
        return self if condition else Check(lambda _: math.inf, self.allowed)


def values(operand: Operand, dtype: torch.dtype = torch.float32) -> Tensor:
    return operand.dequantize(dtype) if isinstance(operand, QTensor) else operand.to(dtype)


def folded(w: Any) -> Tensor:
    """What FP8 tensor cores take for w. On normal data only NVFP4 loses anything."""
    if w.format != "nvfp4":
        return values(w)
    largest = w.scales.view(torch.float8_e4m3fn).float().amax(-1, keepdim=True)
    unit = torch.ldexp(torch.ones_like(largest), largest.frexp().exponent - 6)
    codes = (values(QTensor(w.format, w.codes, w.scales)) / unit).to(torch.float8_e4m3fn)
    return torch.mul(codes.float() * unit, w.global_scale)


def spaced_rows(x: Tensor, count: int) -> Tensor:
    return torch.linspace(0, len(x) - 1, min(len(x), count), device=x.device).long()


def error(y: Tensor, expected: Tensor) -> float:
    """That of the worst element, in the unit of the tolerances above."""
    excess = (y - expected).abs() - 2**-8 * expected.abs()
    return float(excess.max().clamp(min=0) / expected.std())


def product_error(y: Tensor, x: Operand, w: Operand, backward: bool = False) -> float:
    """That of `y` as `x @ w.T`, or as `x @ w`, in evenly spaced rows."""
    rows = spaced_rows(y, 128)
    return error(y[rows], values(x)[rows] @ (values(w) if backward else values(w).T))
