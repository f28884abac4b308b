"""Times mxmm.linear on the GPU beside cuBLAS and a kernel that only reads the weight.

A format such as nvfp4 means those weights with bf16 activations. `fp8xfp8` has FP8 on both sides,
and its cuBLAS rival is torch._scaled_mm rather than F.linear in bf16.
"""

import argparse
import csv
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from read_only import readers
from timing import SHAPES, Call, compare, copies_needed
from torch import Tensor

import mxmm
from mxmm import _C, QTensor
from mxmm._explain import planner_input
from mxmm._linear import linear_with_plan

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_block", "fp8xfp8", "bf16"]
TOKENS = [1, 2, 4, 8, 16, 32, 64, 256, 4096]
# Past this, reading the weight is no longer the limit.
DECODE_TOKENS = 16

Row = dict[str, Any]
Operand = Tensor | QTensor


def random_matrix(rows: int, columns: int, format: str = "bf16") -> Operand:
    values = torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16)
    return values if format == "bf16" else mxmm.quantize(values, format)


def random_weights(n: int, k: int, format: str) -> list[Operand]:
    first = random_matrix(n, k, format)
    return [first, *(random_matrix(n, k, format) for _ in range(copies_needed(first.nbytes) - 1))]


def check(x: Operand, w: Operand) -> None:
    """Exits unless the result is the fp32 product of the decoded values, up to bf16's rounding."""
    left, right = (t.float() if isinstance(t, Tensor) else t.dequantize() for t in (x, w))
    rows = torch.linspace(0, len(left) - 1, min(len(left), 64), device="cuda").long()
    expected = left[rows] @ right.T
    error = (mxmm.linear(x, w)[rows] - expected).abs()
    if not (error <= 2**-8 * expected.abs() + 2**-11 * expected.std()).all():
        raise SystemExit(f"wrong result from {mxmm.explain(x, w)}")


def scaled_mm(x: QTensor, w: QTensor) -> Tensor:
    a, b = (t.codes.view(torch.float8_e4m3fn) for t in (x, w))
    return torch._scaled_mm(a, b.T, x.global_scale, w.global_scale, out_dtype=torch.bfloat16)


def without_overlap(x: Operand, weights: list[Operand]) -> Call:
    plan = _C.choose(*planner_input(x, weights[0]))
    plan.overlap = False
    return lambda i: linear_with_plan(x, weights[i], plan=plan.integers())


def time_cell(
    x: Operand,
    weights: list[Operand],
    dense: list[Operand],
    reads: dict[str, list[tuple[Call, int]]],
) -> dict[str, float]:
    rivals = {"mxmm": (lambda i: mxmm.linear(x, weights[i]), len(weights))}
    if isinstance(x, QTensor):
        rivals["cublas"] = (lambda i: scaled_mm(x, weights[i]), len(weights))
    else:
        rivals["cublas"] = (lambda i: F.linear(x, dense[i]), len(dense))
    if x.shape[0] <= DECODE_TOKENS:
        rivals["mxmm_no_overlap"] = (without_overlap(x, weights), len(weights))
        rivals |= {f"{name} {i}": call for name in reads for i, call in enumerate(reads[name])}
    best: dict[str, float] = {}
    for name, time in compare(rivals).items():
        column = f"{name.split()[0]}_us"
        best[column] = min(round(time, 2), best.get(column, float("inf")))
    return best


def measure(shapes: list[tuple[int, int]], formats: list[str], tokens: list[int]) -> Iterator[Row]:
    for n, k in shapes:
        dense = random_weights(n, k, "bf16")
        for format in formats:
            x_format, w_format = ("fp8", "fp8") if format == "fp8xfp8" else ("bf16", format)
            weights = dense if format == "bf16" else random_weights(n, k, w_format)
            reads = {
                "read": readers(weights[0].nbytes, overlap=True),
                "read_no_overlap": readers(weights[0].nbytes, overlap=False),
            }
            for m in tokens:
                x = random_matrix(m, k, x_format)
                check(x, weights[0])
                kernel = mxmm.explain(x, weights[0]).partition(":")[0]
                cell = {"format": format, "n": n, "k": k, "m": m, "kernel": kernel}
                yield cell | time_cell(x, weights, dense, reads)


def speed(rows: list[Row], rival: str, ours: str = "mxmm_us") -> str:
    """Our speed over the rival's: the geometric mean over the shapes, and the worst shape."""
    if rival not in rows[0]:
        return ""
    ratios = [row[rival] / row[ours] for row in rows]
    return f"{statistics.geometric_mean(ratios):.3f} ({min(ratios):.2f})"


def summarise(rows: list[Row], formats: list[str], tokens: list[int]) -> None:
    print("\nSpeed over the rival's: geometric mean (worst shape)")
    line = "{:10} {:>5} {:>14} {:>14} {:>14}"
    print(line.format("format", "M", "cuBLAS", "read-only", "overlap off"))
    for format, m in itertools.product(formats, tokens):
        group = [row for row in rows if (row["format"], row["m"]) == (format, m)]
        overlap_off = speed(group, "read_no_overlap_us", "mxmm_no_overlap_us")
        print(
            line.format(format, m, speed(group, "cublas_us"), speed(group, "read_us"), overlap_off)
        )


def shape(text: str) -> tuple[int, int]:
    n, k = map(int, text.split("x"))
    return n, k


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    parser.add_argument("--tokens", nargs="+", type=int, default=TOKENS, metavar="M")
    parser.add_argument("--shapes", nargs="+", type=shape, default=SHAPES, metavar="NxK")
    parser.add_argument("--csv", type=Path, help="save every cell here, for plot.py")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this needs a GPU; cpu.py times the CPU back end")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    rows = []
    # Few rows go first: after a large product the card's clock stays low for the next cells.
    for _, tokens in itertools.groupby(sorted(args.tokens), lambda m: m > DECODE_TOKENS):
        for row in measure(args.shapes, args.formats, list(tokens)):
            print(*(f"{key}={value}" for key, value in row.items()), flush=True)
            rows.append(row)
    summarise(rows, args.formats, args.tokens)
    if args.csv:
        with args.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(max(rows, key=len)), lineterminator="\n")
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
