"""Every private name of mxmm that the benchmarks use."""

import torch

from mxmm import _C as native
from mxmm._convert.compare import WINDOW, compare, predict, windows_of
from mxmm._functional.plans import (
    grouped_linear_with_plan,
    grouped_planner_input,
    linear_with_plan,
    planner_input,
)
from mxmm._ops.quantize import RECIPES, computed_global_scale
from mxmm._tensor.formats import PACKED

__all__ = [
    "PACKED",
    "RECIPES",
    "WINDOW",
    "compare",
    "global_scale",
    "grouped_linear_with_plan",
    "grouped_planner_input",
    "linear_with_plan",
    "native",
    "planner_input",
    "predict",
    "windows_of",
]


def global_scale(x: torch.Tensor, format: str, by_row: bool) -> object:
    """The first pass of `quantize` alone."""
    return computed_global_scale(x, PACKED[format].id, by_row)
