"""The host's share of an eager call on an NVFP4 weight, beside torch's in bf16.

`nn.Linear` is a call of the module mxmm.nn.Linear, beside one of torch.nn.Linear.
"""

import argparse
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

import mxmm
from benchmarks import checks, flags, machine
from benchmarks.cases import Case, random_matrix
from benchmarks.contest import Entry, duel
from benchmarks.rivals.pytorch import scaled_mm_arguments
from benchmarks.rows import Row, with_slowdown
from benchmarks.timing import Call, wall_clock

COLUMNS = ["call", "x", "ratio", "mxmm_us", "torch_us", "mxmm_error", "fault"]
CALLS = 200  # few enough that the launch queue never fills

Calls = Iterator[tuple[str, Any, Entry, Call]]  # a name, x, our call and torch's


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--size", type=flags.count, default=1024, help="N and K; the GPU must keep up")
    add("--rounds", type=flags.count, default=51, help=f"of {CALLS} calls each")


def _linear(shape: tuple[int, ...], has_bias: bool, as_module: bool = False) -> Calls:
    x, size = machine.normal(*shape), shape[-1]
    dense = torch.nn.Linear(size, size, has_bias, x.device, x.dtype)
    layer = mxmm.nn.Linear.from_linear(dense, "nvfp4")
    w, dense_w, bias = mxmm.quantize(dense.weight, "nvfp4"), dense.weight, dense.bias
    expected = F.linear(x.float(), w.dequantize(), bias.float() if has_bias else None)
    check = checks.Check(partial(checks.error, expected=expected), checks.FP32_SUMS)
    suffix = " with bias" * has_bias
    if as_module:
        yield f"nn.Linear{suffix}", x, Entry(lambda _: layer(x), 1, check), lambda _: dense(x)
    else:
        ours = Entry(lambda _: mxmm.linear(x, w, bias), 1, check)
        yield f"linear{suffix}", x, ours, lambda _: F.linear(x, dense_w, bias)


def _scaled_mm(size: int) -> Calls:
    x, w, mx_x, mx_w = (random_matrix(m, size, f) for f in ("fp8", "mxfp8") for m in (16, size))
    fp8, mx = scaled_mm_arguments(x, w)[:-2], scaled_mm_arguments(mx_x, mx_w)
    case = Case("fp8", x_format="fp8")
    ours = Entry(lambda _: mxmm.scaled_mm(*fp8), 1, case.check(x, w))
    yield "scaled_mm on FP8", x, ours, lambda _: F.scaled_mm(*fp8)
    # Few cards run that recipe in torch, so its time is again that of plain FP8.
    ours = Entry(lambda _: mxmm.scaled_mm(*mx), 1, case.check(mx_x, mx_w))
    yield "scaled_mm on swizzled MXFP8", x, ours, lambda _: F.scaled_mm(*fp8)


def _calls(size: int) -> Calls:
    for rows in [(1,), (1, 1), (16,), (128,)]:
        yield from _linear((*rows, size), has_bias=False)
    yield from _linear((1, size), has_bias=True)
    for has_bias in (False, True):
        yield from _linear((1, size), has_bias, as_module=True)
    yield from _scaled_mm(size)


def measure(args: argparse.Namespace) -> Iterator[Row]:
    effort = {"clock": partial(wall_clock, wait=False), "samples": 1, "launches": CALLS}
    for name, x, ours, theirs in _calls(args.size):
        row = duel(ours, {"torch": Entry(theirs)}, rounds=args.rounds, **effort)
        yield {"call": name, "x": str([*x.shape])} | with_slowdown(row, "torch")
