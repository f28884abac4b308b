"""linear beside cuBLAS in bf16 from M = 1 to 8192, to find cliffs between kernels."""

import argparse
import itertools
from collections.abc import Iterator

from benchmarks import flags
from benchmarks.cases import CASES, random_matrix, random_weights
from benchmarks.contest import contest
from benchmarks.internals import PACKED
from benchmarks.rivals import pytorch
from benchmarks.rows import Row, grouped

COLUMNS = ["format", "n", "k", "m", "plan", "mxmm_us", "cublas_us", "mxmm_error", "fault"]
# Sizes that fill whole tiles. One row more is the worst case for each.
_FULL = [2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 512, 640]
_FULL += [768, 1024, 1536, 2048, 4096]


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.formats(parser, PACKED, ["nvfp4", "fp8"])
    odd = [1, 13, 41, 57, 451, 899, 1283, 3001]
    flags.tokens(parser, [*odd, 8192, *_FULL, *(m + 1 for m in _FULL)])
    flags.shapes(parser, [(4096, 4096), (4096, 14336), (28672, 4096)])  # square, deep and wide


def measure(args: argparse.Namespace) -> Iterator[Row]:
    """Takes M in rising order over all shapes, since large products lower the card's clock."""
    names = ["bf16", *args.formats]
    weights = {(n, k): {name: random_weights(n, k, name) for name in names} for n, k in args.shapes}
    for m, (n, k) in itertools.product(sorted(set(args.tokens)), args.shapes):
        x, own = random_matrix(m, k), weights[n, k]
        ours = {name: CASES[name].ours(x, own[name]) for name in args.formats}
        for name, row in contest(ours, {"cublas": pytorch.in_bf16(x, own["bf16"])}).items():
            plan = CASES[name].plan(x, own[name][0])
            yield {"format": name, "n": n, "k": k, "m": m, "plan": plan} | row


def _step(curve: list[Row], column: str, per_row: bool) -> str:
    """Where time per row rises most, or where a call with more rows saves the most time."""
    steps = [
        (b[column] / a[column] * (a["m"] / b["m"] if per_row else 1), a["m"], b["m"])
        for a, b in itertools.pairwise(curve)
    ]
    return "{:.2f} ({} to {})".format(*(max if per_row else min)(steps)) if steps else ""


def summary(rows: list[Row]) -> dict[str, list[Row]]:
    timed = [row for row in rows if "cublas_us" in row]
    lines = [
        {
            "weights": f"`{name}`",
            "shape": f"{n}x{k}",
            "largest step, time per row": _step(curve, "mxmm_us", True),
            "cuBLAS's": _step(curve, "cublas_us", True),
            "least step, time per call": _step(curve, "mxmm_us", False),
            "least speed over cuBLAS": "{:.2f} ({})".format(
                *min((row["cublas_us"] / row["mxmm_us"], row["m"]) for row in curve)
            ),
        }
        for (name, n, k), curve in grouped(timed, "format", "n", "k").items()
    ]
    return {"A step is the ratio from one M to the next. M is in brackets": lines}
