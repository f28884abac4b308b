"""Times mxmm.linear beside cuBLAS in bf16 from M = 1 to 8192, to find cliffs between kernels."""

import argparse
import itertools
from collections.abc import Iterator
from pathlib import Path

import torch
from cases import CASES, random_matrix, random_weights
from check import Reference, tolerance
from table import Row, record
from timing import compare, shape

from mxmm._formats import PACKED

# Square, deep and wide.
SHAPES = [(4096, 4096), (4096, 14336), (28672, 4096)]
# Sizes that fill whole tiles. One row more is the worst case for each.
_FULL = (2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320, 384, 512, 640)
_FULL += (768, 1024, 1536, 2048, 4096)
TOKENS = sorted({1, 13, 41, 57, 451, 899, 1283, 3001, 8192, *_FULL, *(m + 1 for m in _FULL)})
COLUMNS = ["format", "n", "k", "m", "plan", "mxmm_us", "cublas_us"]


def measure(shapes: list[tuple[int, int]], formats: list[str], tokens: list[int]) -> Iterator[Row]:
    """Takes M in rising order over all shapes, since large products lower the card's clock."""
    dense = {size: random_weights(*size) for size in shapes}
    weights = {(name, size): CASES[name].weights(*size) for name in formats for size in shapes}
    references = {key: Reference(CASES[key[0]], copies[0]) for key, copies in weights.items()}
    for m, size in itertools.product(sorted(set(tokens)), shapes):
        x = random_matrix(m, size[1])
        rivals = {name: CASES[name].ours(x, weights[name, size]) for name in formats}
        plans = {name: CASES[name].plan(x, weights[name, size][0]) for name in formats}
        for name, (call, _) in rivals.items():
            if not references[name, size].error(call(0), x) <= tolerance(CASES[name]):
                raise SystemExit(f"wrong result for {name} {size} at M = {m} from {plans[name]}")
        times = compare(rivals | {"cublas": CASES["bf16"].cublas(x, dense[size], dense[size])})
        for name in formats:
            cell = (name, *size, m, plans[name], round(times[name], 2), round(times["cublas"], 2))
            yield dict(zip(COLUMNS, cell, strict=True))


def largest_steps(rows: list[Row], column: str) -> list[str]:
    """Where time per row rises most, and where a call with more rows saves the most time."""
    steps = [
        (after[column] / before[column], before["m"], after["m"])
        for before, after in itertools.pairwise(rows)
    ]
    rise = max((ratio * before / after, before, after) for ratio, before, after in steps)
    return ["{:.2f} at {} to {}".format(*step) for step in (rise, min(steps))]


def summarise(rows: list[Row], shapes: list[tuple[int, int]], formats: list[str]) -> None:
    print(
        "\nFrom one M to the next: the highest ratio of time per row, the lowest of time per call"
    )
    line = "{:10} {:11} {:21} {:21} {:21} {}"
    print(line.format("format", "shape", "per row", "per call", "cuBLAS per row", "worst speed"))
    for name, (n, k) in itertools.product(formats, shapes):
        curve = [row for row in rows if (row["format"], row["n"], row["k"]) == (name, n, k)]
        worst = min((row["cublas_us"] / row["mxmm_us"], row["m"]) for row in curve)
        steps = *largest_steps(curve, "mxmm_us"), largest_steps(curve, "cublas_us")[0]
        print(line.format(name, f"{n}x{k}", *steps, "{:.2f} of cuBLAS's at {}".format(*worst)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", choices=PACKED, default=["nvfp4", "fp8"])
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS, metavar="M")
    parser.add_argument("--shapes", nargs="+", type=shape, default=SHAPES, metavar="NxK")
    parser.add_argument("--csv", type=Path, help="save every cell here, for plot.py")
    args = parser.parse_args()
    if len(set(args.tokens)) < 2:
        parser.error("--tokens needs at least two values to compare")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    rows = record(measure(args.shapes, args.formats, args.tokens), COLUMNS, args.csv)
    summarise(rows, args.shapes, args.formats)


if __name__ == "__main__":
    main()
