"""Random valid calls, each beside `dequantize` followed by torch's matmul in x's dtype.

A seed gives the function, the formats, the sizes, their alignment and the layout. Every call should
reach 0.8 of the rival's speed. Two packed operands are dequantised to bf16.
"""

import argparse
import dataclasses
import statistics
from collections.abc import Iterator

from benchmarks import flags
from benchmarks.contest import duel
from benchmarks.random_calls import draw
from benchmarks.rows import Row, grouped, speeds

COLUMNS = [
    *("seed", "op", "x", "w", "m", "n", "k", "global_scale", "activations", "bias", "layout"),
    *("mxmm_us", "rival_us", "mxmm_error", "fault", "plan"),
]
FLOOR = 0.8


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--first", type=int, default=0, help="seed")
    parser.add_argument("--count", type=flags.count, default=500)
    parser.add_argument("--largest", type=flags.count, default=8192, help="N and K")


def measure(args: argparse.Namespace) -> Iterator[Row]:
    """In order of M, since a large product lowers the card's clock."""
    calls = {seed: draw(seed, args.largest) for seed in range(args.first, args.first + args.count)}
    for seed, call in sorted(calls.items(), key=lambda item: item[1].m):
        row = {"seed": seed} | {k: v for k, v in dataclasses.asdict(call).items() if v}
        try:
            ours, rival, plan = call.entries()
            launches = 8 if call.m < 1024 else 2
            ours, rival = (e._replace(copies=min(e.copies, launches)) for e in (ours, rival))
            row |= duel(ours, {"rival": rival}, samples=1, launches=launches)
            kernel, *steps = plan.replace(" (built for", "; (").split("; ")
            steps = [step for step in steps if not step.startswith("(")]
            row["plan"] = "; ".join([kernel.partition(":")[0], *steps])
        except (RuntimeError, ValueError) as failure:
            row["fault"] = f"mxmm failed: {failure!r:.200}"
        yield row


def spread(rows: list[Row]) -> Row:
    found = speeds(rows, "rival")
    return {
        "calls": len(found),
        "mean": f"{statistics.geometric_mean(found):.2f}",
        "least": f"{min(found):.2f}",
        f"below {FLOOR}": sum(speed < FLOOR for speed in found),
    }


def worst(rows: list[Row], count: int = 10) -> list[Row]:
    """The slowest of the rows that were timed, each with its `speed`."""
    found = sorted((speed, at) for at, row in enumerate(rows) for speed in speeds([row], "rival"))
    return [{"speed": f"{speed:.2f}"} | rows[at] for speed, at in found[:count]]


def summary(rows: list[Row]) -> dict[str, list[Row]]:
    timed = [row for row in rows if speeds([row], "rival")]
    lines = [{"op": op} | spread(group) for (op,), group in sorted(grouped(timed, "op").items())]
    order = ["speed", *COLUMNS]
    slowest = [{key: row.get(key, "") for key in order if key != "fault"} for row in worst(timed)]
    return {"Our speed over the rival's": lines, "The worst ten": slowest}
