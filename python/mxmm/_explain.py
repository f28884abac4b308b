"""What the planner makes of a call."""

import torch
from torch import Tensor

from mxmm import _C
from mxmm._formats import dense_id
from mxmm._linear import operands
from mxmm._qtensor import QTensor


def explain(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
) -> str:
    """The kernel and tiling that `linear` would use for these arguments, as text for people.

    `bias` and `out_dtype` are checked, but every kernel takes them all.
    """
    if out_dtype is not None:
        dense_id(out_dtype, "out_dtype")
    found = planner_input(x, w, bias)
    if found is None:
        if x.device.type == "cpu":
            return f"cpu: {_C.cpu_instruction_set}, {torch.get_num_threads()} threads"
        return "none: the output is empty"
    problem, device = found
    plan = _C.choose(problem, device)
    text = _C.describe(problem, plan)
    if plan.kernel == _C.Kernel.general:
        plan.kernel, plan.tokens = _C.Kernel.tile, 64
        text += f", because {_C.obstacle(problem, device, plan)}"
    return f"{text} (built for sm_{device.arch})"


def planner_input(
    x: Tensor | QTensor, w: Tensor | QTensor, bias: Tensor | None = None
) -> tuple[_C.Problem, _C.Device] | None:
    """What the op would tell the planner, or None if it would launch nothing."""
    arguments = operands(x, w)
    if "meta" in (x.device.type, w.device.type):
        raise ValueError("an operand is on the meta device; the kernel depends on the real one")
    fields = torch.ops.mxmm._planner_input(*arguments, bias)
    if x.device.type == "cpu" or 0 in fields[2:5]:
        return None
    return _C.Problem(*fields[:8]), _C.Device(*fields[8:])


def every_plan(x: Tensor | QTensor, w: Tensor | QTensor) -> list[list[int] | None]:
    """None, for the planner's own choice, then a plan for each kernel variant that can run."""
    found = planner_input(x, w)
    return [None, *(plan.integers() for plan in (_C.every_plan(*found) if found else ()))]
