"""What the planner makes of a call."""

from typing import Literal

import torch
from torch import Tensor

from mxmm import _C
from mxmm._formats import dense_id
from mxmm._linear import operands, stored, weight
from mxmm._matmul import right_operand
from mxmm._product import Operand, quantized_before_op
from mxmm._qtensor import QTensor


def explain(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str | None = None,
    op: Literal["linear", "matmul"] = "linear",
) -> str:
    """The kernel and tiling that `linear(x, w)` or `matmul(x, w)` would use, as text for people.

    `bias` and `out_dtype` are checked, but every kernel takes them all.
    """
    if op not in ("linear", "matmul"):
        raise ValueError(f"op is {op!r}; it must be 'linear' or 'matmul'")
    if op == "matmul" and activations is not None:
        raise ValueError(f"activations is {activations!r}, but only linear takes that argument")
    if out_dtype is not None:
        dense_id(out_dtype, "out_dtype")
    right = weight(w) if op == "linear" else right_operand(x, w)
    found = _planner_input(x, *right, bias, activations)
    if found is None:
        if x.device.type == "cpu":
            return f"cpu: {_C.cpu_instruction_set}, {torch.get_num_threads()} threads"
        return "none: the output is empty"
    problem, device = found
    plan = _C.choose(problem, device)
    text = _C.describe(problem, plan)
    if plan.kernel == _C.Kernel.general:
        _, transposed = right
        plan.kernel, plan.tokens = (
            (_C.Kernel.transposed, 128) if transposed else (_C.Kernel.tile, 64)
        )
        text += f", because {_C.obstacle(problem, device, plan)}"
    return f"{text} (built for sm_{device.arch})"


def planner_input(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    activations: str | None = None,
) -> tuple[_C.Problem, _C.Device] | None:
    """What `linear_with_plan` would tell the planner, or None if it would launch nothing."""
    return _planner_input(x, *stored(w, "w"), bias, activations)


def every_plan(
    x: Tensor | QTensor, w: Tensor | QTensor, activations: str | None = None
) -> list[list[int] | None]:
    """None, for the planner's own choice, then a plan for each kernel variant that can run."""
    found = planner_input(x, w, None, activations)
    return [None, *(plan.integers() for plan in (_C.every_plan(*found) if found else ()))]


def _planner_input(
    x: Tensor | QTensor, w: Operand, transposed: bool, bias: Tensor | None, activations: str | None
) -> tuple[_C.Problem, _C.Device] | None:
    left, w, _ = operands(x, w, transposed, activations)
    if left[0].is_meta or w[0].is_meta:
        raise ValueError("an operand is on the meta device; the kernel depends on the real one")
    left, fp8_activations = quantized_before_op(left, activations, transposed)
    problem, device = torch.ops.mxmm._planner_input(*left, *w, bias, transposed, fp8_activations)
    if x.device.type == "cpu" or 0 in problem[2:5]:
        return None
    return _C.Problem(*problem), _C.Device(*device)
