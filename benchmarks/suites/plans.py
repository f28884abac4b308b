"""The planner's choice beside other ways to cut the same product, on a Hopper GPU.

The cost models in csrc/plan are fitted to such timings. `ratio` is the choice's time over the best.
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from benchmarks import candidates, flags, timing
from benchmarks.cases import CASES, OTHER_SHAPES, SHAPES, Case
from benchmarks.contest import Entry, duel
from benchmarks.internals import PACKED, linear_with_plan
from benchmarks.rows import Row, over_shapes, where, with_slowdown

COLUMNS = [
    *("format", "shape", "m", "ratio", "mxmm_us", "best_us", "chosen", "best"),
    *("mxmm_error", "best_error", "fault"),
]
DEVICES = ("cuda",)


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.formats(parser, PACKED, ["nvfp4", "fp8"])
    flags.tokens(parser, [1, 13, 41, 100, 451])
    flags.shapes(parser, SHAPES + OTHER_SHAPES)


def _cell(case: Case, x: Any, weights: list[Any]) -> Row:
    def entry(plan: tuple[int, ...]) -> Entry:
        check = case.check(x, weights[0])
        return Entry(lambda i: linear_with_plan(x, weights[i], plan=[*plan]), len(weights), check)

    plans = candidates.for_linear(x, weights[0])
    chosen = next(iter(plans))
    best = min(plans, key=lambda plan: timing.compare([entry(plan)[:2]], rounds=1))
    # The least of many timings flatters its plan, so both are timed anew, in turns.
    row, again = (duel(entry(chosen), {"best": entry(best)}, rounds=1) for _ in range(2))
    row |= {key: min(row[key], again[key]) for key in row.keys() & again if key.endswith("_us")}
    return with_slowdown(row, "best", least=1.0) | {"chosen": plans[chosen], "best": plans[best]}


def measure(args: argparse.Namespace) -> Iterator[Row]:
    if torch.cuda.get_device_capability()[0] != 9:
        raise SystemExit("this needs a Hopper GPU")
    rows = []
    for m, (n, k), name in itertools.product(sorted(args.tokens), args.shapes, args.formats):
        case, row = CASES[name], {"format": name, "shape": f"{n}x{k}", "m": m}
        rows.append(row | _cell(case, case.x(m, n, k), case.weights(n, k)))
        yield rows[-1]
    yield from over_shapes(rows, "format", "m")


def summary(rows: list[Row]) -> dict[str, list[Row]]:
    return {f"The {shape} ratio": where(rows, shape=shape) for shape in ("mean", "worst")}
