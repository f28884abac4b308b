"""The plans that suites time beside the planner's own choice."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from benchmarks.cases import DECODE_TOKENS
from benchmarks.internals import grouped_planner_input, native, planner_input

Plans = dict[tuple[int, ...], str]  # the integers of each and its description, the choice first

_STRIPE_ROWS = (32, 64, 128, 256, 512, 1024)
# Past this many rows for each expert, the decode kernel reads the weights too often to compete.
_MOST_DECODE_ROWS = 64


def _on_gpu(found: Any) -> Any:
    if found is None:
        raise SystemExit("only a GPU has plans to compare")
    return found


def _runnable(
    plans: Iterable[native.Plan], problem: native.Problem, device: native.Device
) -> Plans:
    valid = (plan for plan in plans if native.obstacle(problem, device, plan) is None)
    return {tuple(plan.integers()): native.describe(problem, plan) for plan in valid}


def _changed(plan: native.Plan, **fields: int) -> native.Plan:
    copy = native.Plan(plan.integers())
    for name, value in fields.items():
        setattr(copy.deal if hasattr(copy.deal, name) else copy, name, value)
    return copy


def _decode_plans(chosen: native.Plan, sms: int, n: int) -> Iterator[native.Plan]:
    for tall, split, stages in itertools.product([False, True], [1, 2, 4, 8], [2, 3, 4]):
        passes = -(-n // (chosen.tokens * (8 if tall else 4)))
        for stripes in {passes, sms // split, 2 * sms // split}:
            if split == 1 or stripes * split <= 2 * sms:
                yield _changed(chosen, tall=tall, split=split, stripes=stripes, stages=stages)


def _hopper_plans(listed: list[native.Plan], sms: int, n: int, m: int) -> Iterator[native.Plan]:
    """Each tile that wastes at most a third of its work, dealt in each way."""
    by_tile = {(p.tokens, p.reorders_x): p for p in listed if p.kernel == native.Kernel.hopper}
    for (tokens, _), sample in by_tile.items():
        if tokens < min(m, 256) / 2 or -(-m // tokens) * tokens > max(1.5 * m, 64):
            continue
        plan = _changed(sample, overlap=True, band=2048 // tokens, stages=3, x_stages=4)
        for pair in [1, 2] if tokens >= 192 else [1]:
            tiles, workers = -(-m // tokens) * -(-n // (128 * pair)), sms // pair
            deals = {(min(tiles, workers), 0, 1), (workers, workers, 1)}
            if left := tiles % workers:
                aligned = workers - workers % left
                deals.add((aligned if tiles < workers else workers, aligned, 1))
            deals |= {(tiles * size, tiles * size, size) for size in range(2, sms // tiles + 1)}
            for workers, sharers, cluster in deals:
                yield _changed(plan, pair=pair, workers=workers, sharers=sharers, cluster=cluster)


def for_linear(x: Any, w: Any) -> Plans:
    """On a Hopper GPU."""
    problem, device = _on_gpu(planner_input(x, w))
    chosen, n = native.choose(problem, device), w.shape[0]
    listed = native.every_plan(problem, device)
    if chosen.kernel == native.Kernel.decode_row:
        decode = next(plan for plan in listed if plan.kernel == native.Kernel.decode)
        others = _decode_plans(decode, device.sms, n)
    elif len(x) <= DECODE_TOKENS:
        others = _decode_plans(chosen, device.sms, n)
    else:
        others = _hopper_plans(listed, device.sms, n, len(x))
    return _runnable([chosen, *others], problem, device)


def without_overlap(x: Any, w: Any) -> list[int]:
    """The choice, with no programmatic dependent launch."""
    return _changed(native.choose(*_on_gpu(planner_input(x, w))), overlap=False).integers()


def _outlines(problem: native.Problem, device: native.Device) -> Iterator[native.Plan]:
    """One plan for each kernel and height of tile."""
    seen = set()
    for plan in native.every_plan(problem, device):
        kind = (plan.kernel, plan.tokens, plan.tall, plan.reorders_x)
        if (
            plan.kernel not in (native.Kernel.general, native.Kernel.decode_row)
            and kind not in seen
        ):
            seen.add(kind)
            yield plan


def _grouped_decode_plans(outline: native.Plan, n: int, few_groups: bool) -> Iterator[native.Plan]:
    splits = (1, 2, 4) if few_groups else (1,)
    for rows, split, stages in itertools.product(_STRIPE_ROWS, splits, {2, 3, outline.stages}):
        yield _changed(outline, stripes=-(-n // rows), split=split, stages=stages)


def _neighbours(plan: native.Plan) -> Iterator[native.Plan]:
    """The plan with one setting changed."""
    yield _changed(plan, overlap=False)
    for stages in range(2, 9):
        yield _changed(plan, stages=stages)
    if plan.kernel == native.Kernel.hopper:
        yield from (_changed(plan, x_stages=stages) for stages in range(2, 9))
    if plan.kernel in (native.Kernel.decode, native.Kernel.decode_row):
        yield from (_changed(plan, lead=lead) for lead in (0, 2, 8, 1000))
        yield from (_changed(plan, prefetch_kib=kib) for kib in (0, 64))


def for_grouped_linear(x: Any, w: Any) -> Plans:
    problem, device = _on_gpu(grouped_planner_input(x, w))
    chosen, rows, (experts, n, _) = native.choose(problem, device), len(x), w.shape
    plans = [chosen, *_neighbours(chosen)]
    for outline in _outlines(problem, device):
        if outline.kernel != native.Kernel.decode:
            if outline.kernel == native.Kernel.hopper:
                outline.deal.workers = device.sms
            plans.append(outline)
        elif rows <= _MOST_DECODE_ROWS * experts and outline.tokens <= max(16, rows):
            plans += _grouped_decode_plans(outline, n, rows <= 16)
    return _runnable(plans, problem, device)
