"""The plans that `moe.py --sweep` times beside the planner's own."""

import itertools
from collections.abc import Iterator

from mxmm import _C

_STRIPE_ROWS = (32, 64, 128, 256, 512, 1024)
# Past this many rows for each expert, the decode kernel reads the weights too often to compete.
_MOST_DECODE_ROWS = 64


def _with(plan: _C.Plan, **fields: int) -> _C.Plan:
    changed = _C.Plan(plan.integers())
    for name, value in fields.items():
        setattr(changed, name, value)
    return changed


def _outlines(problem: _C.Problem, device: _C.Device) -> Iterator[_C.Plan]:
    """One plan for each kernel and height of tile."""
    seen = set()
    for plan in _C.every_plan(problem, device):
        if plan.kernel != _C.Kernel.general and (plan.kernel, plan.tokens, plan.tall) not in seen:
            seen.add((plan.kernel, plan.tokens, plan.tall))
            yield plan


def _decode_plans(outline: _C.Plan, n: int, few_groups: bool) -> Iterator[_C.Plan]:
    splits = (1, 2, 4) if few_groups else (1,)
    for rows, split, stages in itertools.product(_STRIPE_ROWS, splits, {2, 3, outline.stages}):
        yield _with(outline, stripes=-(-n // rows), split=split, stages=stages)


def _neighbours(plan: _C.Plan) -> Iterator[_C.Plan]:
    """The plan with one setting changed."""
    yield _with(plan, overlap=False)
    for stages in range(2, 9):
        yield _with(plan, stages=stages)
    if plan.kernel == _C.Kernel.hopper:
        yield from (_with(plan, x_stages=stages) for stages in range(2, 9))
    if plan.kernel == _C.Kernel.decode:
        yield from (_with(plan, lead=lead) for lead in (0, 2, 8, 1000))
        yield from (_with(plan, prefetch_kib=kib) for kib in (0, 64))


def candidates(
    problem: _C.Problem, device: _C.Device, rows: int, experts: int, n: int
) -> list[_C.Plan]:
    """Distinct plans that can run `rows` rows of x on `experts` of N = `n`, the default first."""
    default = _C.choose(problem, device)
    plans = [default, *_neighbours(default)]
    for outline in _outlines(problem, device):
        if outline.kernel != _C.Kernel.decode:
            if outline.kernel == _C.Kernel.hopper:
                outline.deal.workers = device.sms
            plans.append(outline)
        elif rows <= _MOST_DECODE_ROWS * experts and outline.tokens <= max(16, rows):
            plans += _decode_plans(outline, n, rows <= 16)
    distinct = {tuple(plan.integers()): plan for plan in plans}.values()
    return [plan for plan in distinct if _C.obstacle(problem, device, plan) is None]
