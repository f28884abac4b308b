"""Each pass of quantising and dequantising, beside a device copy.

Bandwidth counts the bytes that a pass must read and write; dense_gb_s only the dense side's.
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import mxmm
from benchmarks import flags
from benchmarks.checks import Check
from benchmarks.contest import Entry, duel
from benchmarks.internals import PACKED, global_scale
from benchmarks.machine import normal
from benchmarks.rows import Row
from benchmarks.timing import Call, copies_needed

COLUMNS = [
    *("dtype", "format", "n", "k", "pass", "of_copy", "gb_s", "dense_gb_s", "copy_gb_s"),
    *("mxmm_us", "copy_us", "mxmm_error", "fault"),
]
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.formats(parser, PACKED, list(PACKED))
    flags.formats(parser, DTYPES, ["bf16"], "--dtypes")
    flags.shapes(parser, [(28672, 4096)])


def _agrees_with_cpu(x: Tensor, format: str, recipe: Any) -> bool:
    """Whether the device gives the CPU's bytes and values for the last rows of `x`."""
    start = max(0, len(x) // 128 - 2) * 128
    whole = mxmm.quantize(x, format, recipe=recipe, global_scale="row")
    on_cpu = mxmm.quantize(x[start:].cpu(), format, recipe=recipe, global_scale="row")
    same = whole.codes[start:].cpu().equal(on_cpu.codes)
    same &= whole.dequantize(x.dtype)[start:].cpu().equal(on_cpu.dequantize(x.dtype))
    if whole.global_scale is not None:
        same &= bool(whole.global_scale.max() == mxmm.quantize(x, format).global_scale)
    return same


def _passes(inputs: list[Tensor], format: str) -> Iterator[tuple[str, int, Call]]:
    """The name of each, the bytes that it moves, and its call."""
    x, quantize = inputs[0], partial(mxmm.quantize, format=format)
    packed = [quantize(operand) for operand in inputs]
    # Given its global scale, quantize runs only its second pass.
    scales: list[Any] = ["tensor" if q.global_scale is None else q.global_scale for q in packed]
    if packed[0].global_scale is not None:
        yield "amax", x.nbytes, lambda i: global_scale(inputs[i], format, by_row=False)
        yield "amax by row", x.nbytes, lambda i: global_scale(inputs[i], format, by_row=True)
    moved = x.nbytes + packed[0].nbytes
    yield "quantise", moved, lambda i: quantize(inputs[i], global_scale=scales[i])
    if "mse" in PACKED[format].recipes:
        yield "mse", moved, lambda i: quantize(inputs[i], global_scale=scales[i], recipe="mse")
    yield "dequantise", moved, lambda i: packed[i].dequantize(x.dtype)


def _rows(inputs: list[Tensor], format: str) -> Iterator[Row]:
    x, target = inputs[0], torch.empty_like(inputs[0])
    copy = Entry(lambda i: target.copy_(inputs[i]), len(inputs))
    agrees = all(_agrees_with_cpu(x, format, recipe) for recipe in PACKED[format].recipes)
    check = Check(lambda _: float(not agrees), 0)
    for name, moved, call in _passes(inputs, format):
        row: Row = {"pass": name} | duel(Entry(call, len(inputs), check), {"copy": copy}, samples=9)
        if "copy_us" in row:
            rates = {"gb_s": moved / row["mxmm_us"], "dense_gb_s": x.nbytes / row["mxmm_us"]}
            rates["copy_gb_s"] = 2 * x.nbytes / row["copy_us"]
            row["of_copy"] = round(rates["gb_s"] / rates["copy_gb_s"], 2)
            row |= {key: round(bytes_per_us / 1e3) for key, bytes_per_us in rates.items()}
        yield row


def measure(args: argparse.Namespace) -> Iterator[Row]:
    for dtype, (n, k) in itertools.product(args.dtypes, args.shapes):
        copies = copies_needed(n * k // 2)  # even 4-bit codes must outgrow L2
        inputs = [normal(n, k, dtype=DTYPES[dtype]) for _ in range(copies)]
        for format in args.formats:
            cell = {"dtype": dtype, "format": format, "n": n, "k": k}
            yield from (cell | row for row in _rows(inputs, format))
