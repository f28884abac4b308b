"""The command's problem, and how its result is checked against float64."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import mxmm
from mxmm import QTensor
from mxmm._tensor.formats import FORMATS

DTYPES = {format.name: format.code_dtype for format in FORMATS if format.dense}
_CHECKED_AT_ONCE = 1 << 24  # elements of the weight, or of the result, held in float64
# FP8 tensor cores keep 14 bits of a run's sum. On normal data that stays far below this share of
# the terms' magnitudes, and their worst case would hide real faults.
_FP8_SUM_ERROR = 2.0**-9


class Problem(NamedTuple):
    """`alpha * x @ w.mT + beta * c`, with or without a batch dimension."""

    x: Tensor | QTensor
    w: Tensor | QTensor
    alpha: float
    beta: float
    c: Tensor | None
    dtype: torch.dtype

    def is_plain(self) -> bool:
        """Whether `linear(x, w)` computes it."""
        dense = isinstance(self.x, Tensor) and self.x.dtype == self.dtype and self.x.ndim == 2
        return dense and self.alpha == 1 and self.c is None

    def terms(self) -> dict[str, Any]:
        return {"alpha": self.alpha, "beta": self.beta, "c": self.c}


def convert(values: Tensor, format: str) -> Tensor | QTensor:
    return values.to(DTYPES[format]) if format in DTYPES else mxmm.quantize(values, format)


def _float64(operand: Tensor | QTensor) -> Tensor:
    return (operand.dequantize() if isinstance(operand, QTensor) else operand).double()


def multiply(problem: Problem, w: Tensor | QTensor, output: dict[str, Any]) -> Any:
    if problem.is_plain() and output == {"out_dtype": problem.dtype}:
        return mxmm.linear(problem.x, w)
    return mxmm.matmul(problem.x, w.mT, **problem.terms(), **output)


def worst_error(y: Tensor, problem: Problem, fp8_sums: bool) -> float:
    """The largest error in `y`, as a share of what fp32 sums and one rounding can cause."""
    limits, left = torch.finfo(y.dtype), problem.alpha * _float64(problem.x)
    relative = (left.shape[-1] + 8) * 2.0**-23 + fp8_sums * _FP8_SUM_ERROR
    step = max(_CHECKED_AT_ONCE * min(left.shape[-2:]) // left.numel(), 1)
    worst = []
    for start in range(0, y.shape[-1], step):
        part = slice(start, start + step)
        right = _float64(problem.w[..., part, :]).mT
        exact, magnitude = left @ right, left.abs() @ right.abs()
        if problem.c is not None:
            addend = problem.beta * problem.c[..., part].double()
            exact, magnitude = exact + addend, magnitude + addend.abs()
        bound = relative * magnitude
        bound += (exact.abs() + bound).clamp(min=limits.smallest_normal) * limits.eps / 2
        found = y[..., part]
        overflows = found.isinf() & (found == exact.to(y.dtype))  # as it should
        worst.append(((found - exact).abs() / bound).masked_fill(overflows, 0).max())
    return float(torch.stack(worst).max())


def wrong_bytes(found: QTensor, expected: QTensor) -> int:
    pairs = [(found.codes, expected.codes), (found.scales, expected.scales)]
    return sum(int((a != b).sum()) for a, b in pairs if a is not None and b is not None)


def verdict(passed: bool, finding: str) -> bool:
    print(f"check     {'passed' if passed else 'FAILED'}: {finding}")
    return passed
