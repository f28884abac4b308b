"""What the planner makes of a call."""

from typing import Literal

import torch
from torch import Tensor

from mxmm import _C
from mxmm._functional.grouped import check_blocks_along_sum
from mxmm._functional.linear import linear_arguments, weight
from mxmm._functional.lowering import Call, lower
from mxmm._functional.plans import (
    PlannerInput,
    describe_plan,
    grouped_planner_input,
    planner_input_of,
)
from mxmm._ops.invariance import current_invariance
from mxmm._tensor.formats import FORMATS
from mxmm._tensor.qtensor import QTensor


def explain(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str | None = None,
    fast_accum: bool = False,
    op: Literal["linear", "matmul", "grouped_linear"] = "linear",
    alpha: float = 1,
    c: Tensor | QTensor | None = None,
    beta: float = 1,
    out_format: str | None = None,
    out_global_scale: Tensor | None = None,
    offsets: Tensor | None = None,
) -> str:
    """The kernel and tiling that the function named `op` would use, as text for people.

    It takes the arguments of that function and checks them. Only the operands, `activations` and
    `fast_accum` affect the choice of kernel, so `offsets` may be left out. Inside
    `batch_invariant()` it describes that mode's choice.
    """
    if op not in ("linear", "matmul", "grouped_linear"):
        raise ValueError(f"op is {op!r}; it must be 'linear', 'matmul' or 'grouped_linear'")
    if offsets is not None and op != "grouped_linear":
        raise ValueError("only grouped_linear takes offsets; pass op='grouped_linear'")
    if op == "matmul":
        if activations is not None or fast_accum:
            raise ValueError("matmul takes neither activations nor fast_accum")
        call = lower(x, w, bias, alpha, c, beta, out_dtype, out_format, out_global_scale)
        kernel = _kernel(x, planner_input_of(call.product))
        return "; ".join([kernel, *_steps(call)])
    if (alpha, beta) != (1, 1) or any(v is not None for v in (c, out_format, out_global_scale)):
        raise ValueError(
            "only matmul takes alpha, c, beta, out_format and out_global_scale; pass op='matmul'"
        )
    if op == "grouped_linear":
        if out_dtype is not None:
            raise ValueError("grouped_linear takes no out_dtype")
        check_blocks_along_sum(w)
        found = grouped_planner_input(x, w, offsets, bias, activations, fast_accum)
        return _kernel(x, found)
    right, transposed = weight(w)
    args = linear_arguments(x, right, transposed, bias, out_dtype, activations, fast_accum)
    return _kernel(x, planner_input_of(args))


def _kernel(x: Tensor | QTensor, found: PlannerInput) -> str:
    mode = "; batch-invariant" if current_invariance() else ""
    if found is None:
        if x.device.type == "cpu":
            return f"cpu: {_C.cpu_instruction_set}, {torch.get_num_threads()} threads{mode}"
        return "none: the output is empty"
    problem, device = found
    text = describe_plan(problem, device)
    built = "test build, with a software model of" if _C.blackwell_model else "built for"
    return f"{text} ({built} sm_{device.arch}){mode}"


def _steps(call: Call) -> list[str]:
    """What `matmul` does around the op."""
    steps = []
    if call.computed_scale is not None:
        each = "row" if call.computed_scale == "row" else "matrix"
        steps.append(f"the result's global scale is computed for each {each}")
    if call.swapped:
        steps.append("computed as (b.mT @ a.mT).mT, with a as the weight")
    if call.expanded:
        name = "b" if call.swapped else "a"
        steps.append(f"{name} is first expanded to {FORMATS[call.product.x_format].name}")
    if call.packed is not None and FORMATS[call.product.out_format].dense:
        steps.append(f"an fp32 result is then quantised to {call.packed.name}")
    return steps
