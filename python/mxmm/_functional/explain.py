"""What the planner makes of a call."""

from typing import Any, Literal

import torch
from torch import Tensor

from mxmm import _C
from mxmm._functional.grouped import check_blocks_along_sum, grouped_operands, with_row_scales_in_x
from mxmm._functional.linear import operands, weight
from mxmm._functional.lowering import Call, lower
from mxmm._ops.call import quantized_before_op
from mxmm._ops.invariance import NONE, ROWS_AND_COLUMNS, current_invariance
from mxmm._ops.operands import Operand, stored
from mxmm._tensor.formats import FORMATS, dense_id
from mxmm._tensor.qtensor import QTensor

PlannerInput = tuple[_C.Problem, _C.Device] | None  # None if no GPU kernel would be launched


def explain(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str | None = None,
    op: Literal["linear", "matmul", "grouped_linear"] = "linear",
    alpha: float = 1,
    c: Tensor | QTensor | None = None,
    beta: float = 1,
    out_format: str | None = None,
    out_global_scale: Tensor | None = None,
    offsets: Tensor | None = None,
) -> str:
    """The kernel and tiling that the function named `op` would use, as text for people.

    It takes the arguments of that function and checks them. Only the operands and `activations`
    affect the choice of kernel, so `offsets` may be left out. Inside `batch_invariant()` it
    describes that mode's choice.
    """
    if op not in ("linear", "matmul", "grouped_linear"):
        raise ValueError(f"op is {op!r}; it must be 'linear', 'matmul' or 'grouped_linear'")
    if offsets is not None and op != "grouped_linear":
        raise ValueError("only grouped_linear takes offsets; pass op='grouped_linear'")
    if op == "matmul":
        if activations is not None:
            raise ValueError(f"activations is {activations!r}, but only linear takes that argument")
        call = lower(x, w, bias, alpha, c, beta, out_dtype, out_format, out_global_scale)
        found = _ask(call.x, call.w, call.bias, call.transposed, None, call.invariance)
        return "; ".join([_kernel(x, found, call.transposed), *_steps(call, out_format)])
    if (alpha, beta) != (1, 1) or any(v is not None for v in (c, out_format, out_global_scale)):
        raise ValueError(
            "only matmul takes alpha, c, beta, out_format and out_global_scale; pass op='matmul'"
        )
    if op == "grouped_linear":
        if out_dtype is not None or activations is not None:
            raise ValueError("grouped_linear takes neither out_dtype nor activations")
        check_blocks_along_sum(w)
        return _kernel(x, grouped_planner_input(x, w, offsets, bias), stored(w, "w")[1])
    if out_dtype is not None:
        dense_id(out_dtype, "out_dtype")
    right, transposed = weight(w)
    return _kernel(x, _linear_input(x, right, transposed, bias, activations), transposed)


def _kernel(x: Tensor | QTensor, found: PlannerInput, transposed: bool) -> str:
    mode = "; batch-invariant" if current_invariance() else ""
    if found is None:
        if x.device.type == "cpu":
            return f"cpu: {_C.cpu_instruction_set}, {torch.get_num_threads()} threads{mode}"
        return "none: the output is empty"
    problem, device = found
    plan = _C.choose(problem, device)
    text = _C.describe(problem, plan)
    if plan.kernel == _C.Kernel.general:
        plan.kernel, plan.tokens = (
            (_C.Kernel.transposed, 128) if transposed else (_C.Kernel.tile, 64)
        )
        text += f", because {_C.obstacle(problem, device, plan)}"
    built = "test build, with a software model of" if _C.blackwell_model else "built for"
    return f"{text} ({built} sm_{device.arch}){mode}"


def _steps(call: Call, out_format: str | None) -> list[str]:
    """What `matmul` does around the op."""
    steps = []
    if call.computed_scale is not None:
        each = "row" if call.computed_scale == "row" else "matrix"
        steps.append(f"the result's global scale is computed for each {each}")
    if call.swapped:
        steps.append("computed as (b.mT @ a.mT).mT, with a as the weight")
    if call.expanded:
        name = "b" if call.swapped else "a"
        steps.append(f"{name} is first expanded to {FORMATS[call.x[3]].name}")
    if out_format is not None and FORMATS[call.out_format].dense:
        steps.append(f"an fp32 result is then quantised to {out_format}")
    return steps


def planner_input(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    activations: str | None = None,
) -> PlannerInput:
    """What `linear_with_plan` would tell the planner."""
    return _linear_input(x, *stored(w, "w"), bias, activations)


def matmul_planner_input(a: Tensor | QTensor, b: Tensor | QTensor) -> PlannerInput:
    """What `matmul_with_plan` would tell the planner, whatever its options."""
    call = lower(a, b, None, 1.0, None, 1.0, None, None, None)
    return _ask(call.x, call.w, None, call.transposed, None, call.invariance)


def grouped_planner_input(
    x: Any, w: Tensor | QTensor, offsets: Tensor | None = None, bias: Tensor | None = None
) -> PlannerInput:
    """What `grouped_linear_with_plan` would tell the planner, whatever the offsets hold."""
    if offsets is None:
        codes = stored(w, "w")[0][0]
        offsets = codes.new_zeros(codes.shape[:1], dtype=torch.int32)
    x, parts, transposed, _ = grouped_operands(x, w, offsets, bias)
    _check_not_meta(x, parts[0])
    if transposed:
        x, parts = with_row_scales_in_x(x, parts, offsets)
    problem, device = torch.ops.mxmm._grouped_planner_input(x, *parts, offsets, bias, transposed)
    return _found(x, problem, device, current_invariance())


def every_plan(
    x: Tensor | QTensor, w: Tensor | QTensor, activations: str | None = None
) -> list[list[int] | None]:
    """None, for the planner's own choice, then a plan for each kernel variant that can run."""
    return plans_for(planner_input(x, w, None, activations))


def plans_for(found: PlannerInput) -> list[list[int] | None]:
    """`every_plan`, given what the planner would be told."""
    return [None, *(plan.integers() for plan in (_C.every_plan(*found) if found else ()))]


def _linear_input(
    x: Tensor | QTensor, w: Operand, transposed: bool, bias: Tensor | None, activations: str | None
) -> PlannerInput:
    left, w, _ = operands(x, w, transposed, activations)
    return _ask(left, w, bias, transposed, activations, current_invariance())


def _ask(
    x: Operand,
    w: Operand,
    bias: Tensor | None,
    transposed: bool,
    activations: str | None,
    invariance: int,
) -> PlannerInput:
    _check_not_meta(x[0], w[0])
    x, fp8_activations = quantized_before_op(x, activations, transposed)
    problem, device = torch.ops.mxmm._planner_input(*x, *w, bias, transposed, fp8_activations)
    return _found(x[0], problem, device, invariance)


def _check_not_meta(x: Tensor, w: Tensor) -> None:
    if x.is_meta or w.is_meta:
        raise ValueError("an operand is on the meta device; the kernel depends on the real one")


def _found(x: Tensor, problem: Any, device: Any, invariance: int) -> PlannerInput:
    if x.device.type == "cpu" or 0 in problem[2:5]:
        return None
    case = _C.Problem(*problem)
    case.invariant, case.invariant_in_n = invariance != NONE, invariance == ROWS_AND_COLUMNS
    return case, _C.Device(*device)
