"""linear on the CPU, beside F.linear in bf16. `speed` is ours over that one's.

The formats take turns, and so evict each other's weights from the cache.
"""

import argparse
from collections.abc import Iterator

import mxmm
from benchmarks import flags
from benchmarks.cases import CASES
from benchmarks.contest import contest
from benchmarks.internals import PACKED
from benchmarks.machine import normal
from benchmarks.rivals import pytorch
from benchmarks.rows import Row, speeds

COLUMNS = ["format", "n", "k", "m", "speed", "mxmm_us", "bf16_us", "mxmm_error", "fault"]
DEVICES = ("cpu",)
# Decoding, on matrices too large for the cache; then a prompt on a layer of a small model.
SIZES = [(1, 8192, 8192), (1, 28672, 4096), (4, 8192, 8192), (512, 1536, 576)]


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.formats(parser, PACKED, ["nvfp4", "mxfp4", "fp8"])
    add = parser.add_argument
    add("--shape", nargs=3, type=flags.count, action="append", metavar=("M", "N", "K"))
    add("--seconds", type=float, default=0.5, help="spent timing each shape")


def measure(args: argparse.Namespace) -> Iterator[Row]:
    effort = {"rounds": 1, "samples": 1, "launches": 1, "seconds": args.seconds}
    for m, n, k in args.shape or SIZES:
        # Windows on one random vector, since drawing every element takes longer than the timing.
        x, dense = normal(m, k), normal(n + k - 1).unfold(0, k, 1).contiguous()
        ours = {name: CASES[name].ours(x, [mxmm.quantize(dense, name)]) for name in args.formats}
        for name, row in contest(ours, {"bf16": pytorch.in_bf16(x, [dense])}, **effort).items():
            for speed in speeds([row], "bf16"):
                row["speed"] = round(speed, 3)
            yield {"format": name, "n": n, "k": k, "m": m} | row
