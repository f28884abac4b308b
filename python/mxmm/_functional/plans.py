"""The one door to the planner and to forced plans, for tools, tests and benchmarks.

A plan is a `_C.Plan` or a `_C.Detour` as integers, or None for the planner's own choice. Weights
may be transposed here, as they are in backward, and `linear`'s may be a batch `[B, N, K]`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxmm import _C
from mxmm._functional.grouped import grouped_arguments
from mxmm._functional.linear import linear_arguments, linear_result, multiply
from mxmm._functional.lowering import lower
from mxmm._functional.matmul import matmul_result
from mxmm._functional.mlp import run_mlp
from mxmm._functional.moe import run_moe
from mxmm._functional.operands import stored
from mxmm._ops.arguments import Arguments, Product
from mxmm._ops.invariance import NONE, ROWS_AND_COLUMNS
from mxmm._ops.product import planner_fields, product
from mxmm._tensor.formats import dense_id
from mxmm._tensor.qtensor import QTensor

Plan = list[int] | None
PlannerInput = tuple[_C.Problem, _C.Device] | None  # None if no GPU kernel would be launched


def linear_with_plan(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str | None = None,
    fast_accum: bool = False,
    plan: Plan,
) -> Tensor:
    """`linear` on the kernel that `plan` describes."""
    arguments = (x, *stored(w, "w"), bias, out_dtype, activations, fast_accum)
    if plan is None:
        return multiply(*arguments)
    return linear_result(x, Product(*linear_arguments(*arguments))._replace(plan=plan))


def matmul_with_plan(
    a: Tensor | QTensor, b: Tensor | QTensor, *, plan: Plan, **options: Any
) -> Any:
    """`matmul` on the kernel that `plan` describes."""
    call = lower(a, b, **options)
    return matmul_result(call._replace(product=call.product._replace(plan=plan)))


def grouped_linear_with_plan(
    x: Tensor,
    w: Tensor | QTensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    out_dtype: torch.dtype | None = None,
    activations: str | None = None,
    fast_accum: bool = False,
    plan: Plan,
) -> Tensor:
    """`grouped_linear` on the kernel that `plan` describes."""
    p = Product(*grouped_arguments(x, w, offsets, bias, activations, fast_accum))
    out_format = p.out_format if out_dtype is None else dense_id(out_dtype, "out_dtype")
    return product(*p._replace(out_format=out_format, plan=plan))[0]


def layer_with_plans(first: Plan, second: Plan, **arguments: Any) -> Tensor:
    """`mlp`, or given `expert_ids` `moe`, on the kernels that its products' plans describe."""
    run: Callable[..., Tensor] = run_moe if "expert_ids" in arguments else run_mlp
    return run(**arguments, plans=(first, second))


def planner_input(
    x: Tensor | QTensor,
    w: Tensor | QTensor,
    bias: Tensor | None = None,
    activations: str | None = None,
    fast_accum: bool = False,
) -> PlannerInput:
    """What `linear_with_plan` would tell the planner."""
    return planner_input_of(
        linear_arguments(x, *stored(w, "w"), bias, None, activations, fast_accum)
    )


def matmul_planner_input(a: Tensor | QTensor, b: Tensor | QTensor) -> PlannerInput:
    """What `matmul_with_plan` would tell the planner, whatever its options."""
    return planner_input_of(lower(a, b).product)


def grouped_planner_input(
    x: Any,
    w: Tensor | QTensor,
    offsets: Tensor | None = None,
    bias: Tensor | None = None,
    activations: str | None = None,
    fast_accum: bool = False,
) -> PlannerInput:
    """What `grouped_linear_with_plan` would tell the planner, whatever the offsets hold."""
    if offsets is None:
        codes = stored(w, "w")[0][0]
        offsets = codes.new_zeros(codes.shape[:1], dtype=torch.int32)
    return planner_input_of(grouped_arguments(x, w, offsets, bias, activations, fast_accum))


def planner_input_of(args: Arguments) -> PlannerInput:
    """What the op would tell the planner, once it has checked its arguments."""
    p = Product(*args)
    if p.x.is_meta or p.w.is_meta:
        raise ValueError("an operand is on the meta device; the kernel depends on the real one")
    fields, device = planner_fields(*p)
    if p.x.device.type == "cpu" or 0 in fields[2:5]:
        return None
    problem = _C.Problem(*fields)
    problem.invariant = p.invariance != NONE
    problem.invariant_in_n = p.invariance == ROWS_AND_COLUMNS
    return problem, _C.Device(*device)


def every_plan(
    x: Tensor | QTensor, w: Tensor | QTensor, activations: str | None = None
) -> list[Plan]:
    """None, then a plan for each detour and each kernel variant that can run `linear`."""
    return plans_for(planner_input(x, w, None, activations))


def plans_for(found: PlannerInput) -> list[Plan]:
    """`every_plan`, given what the planner would be told."""
    plans: list[_C.Detour | _C.Plan] = []
    if found:
        plans += _C.every_detour(*found)
        if not (plans and found[0].invariant):  # a kernel would sum in another order
            plans += _C.every_plan(*found)
    return [None, *(plan.integers() for plan in plans)]


def describe_plan(problem: _C.Problem, device: _C.Device, plan: Plan = None) -> str:
    """The kernel's name, a colon, its tiling, and what is done to the operands on the way."""
    if plan is None:
        plan = (_C.choose_detour(problem, device) or _C.choose(problem, device)).integers()
    if len(plan) == _C.detour_integers:
        return _C.describe_detour(problem, device, _C.Detour(plan))
    return _C.describe(problem, _C.Plan(plan))
