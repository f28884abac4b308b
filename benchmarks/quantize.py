"""Times each pass of quantising and dequantising on the GPU, beside a device copy.

Bandwidth counts the bytes that a pass must read and write; "dense GB/s" only the dense side's.
"""

import argparse
import csv
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from timing import copies_needed, microseconds
from torch import Tensor

import mxmm
from mxmm._formats import FORMATS, PACKED, PACKED_IDS
from mxmm._quantize import recipes_of

DTYPES = {format.name: format.code_dtype for format in FORMATS if format.dense}
ROUNDS = 3

# A name, the bytes moved, and a call that takes the index of an operand.
Pass = tuple[str, int, Callable[[int], object]]


def check(x: Tensor, format: str, recipe: str) -> None:
    """Exits unless the GPU gives the CPU's bytes and values for the last rows of `x`."""
    start = max(0, len(x) // 128 - 2) * 128
    on_gpu = mxmm.quantize(x, format, recipe=recipe, global_scale="row")
    on_cpu = mxmm.quantize(x[start:].cpu(), format, recipe=recipe, global_scale="row")
    same = torch.equal(on_gpu.codes[start:].cpu(), on_cpu.codes)
    same &= torch.equal(on_gpu.dequantize(x.dtype)[start:].cpu(), on_cpu.dequantize(x.dtype))
    if on_gpu.global_scale is not None:
        whole = mxmm.quantize(x, format).global_scale
        same &= bool(whole == on_gpu.global_scale.max())
    if not same:
        raise SystemExit(f"{format}, {recipe}: the GPU's answer differs from the CPU's")


def passes(inputs: list[Tensor], format: str) -> Iterator[Pass]:
    x = inputs[0]
    packed = [mxmm.quantize(operand, format) for operand in inputs]
    # Given its global scale, quantize runs only its second pass.
    scales = ["tensor" if q.global_scale is None else q.global_scale for q in packed]
    if packed[0].global_scale is not None:
        find = torch.ops.mxmm._global_scale
        yield "amax", x.nbytes, lambda i: find(inputs[i], PACKED_IDS[format], False)
        yield "amax by row", x.nbytes, lambda i: find(inputs[i], PACKED_IDS[format], True)
    moved = x.nbytes + packed[0].nbytes
    yield "quantise", moved, lambda i: mxmm.quantize(inputs[i], format, global_scale=scales[i])
    if "mse" in recipes_of(PACKED[format]):
        search = partial(mxmm.quantize, format=format, recipe="mse")
        yield "mse", moved, lambda i: search(inputs[i], global_scale=scales[i])
    yield "dequantise", moved, lambda i: packed[i].dequantize(x.dtype)


def measure(shape: list[int], dtype: str, formats: list[str]) -> Iterator[dict[str, object]]:
    copies = copies_needed(shape[0] * shape[1] // 2)  # even 4-bit codes must outgrow L2
    inputs = [torch.randn(shape, device="cuda", dtype=DTYPES[dtype]) for _ in range(copies)]
    target = torch.empty_like(inputs[0])
    for format in formats:
        for recipe in recipes_of(PACKED[format]):
            check(inputs[0], format, recipe)
        for name, moved, call in passes(inputs, format):
            rivals = (call, lambda i: target.copy_(inputs[i]))
            rounds = [[microseconds(rival, copies) for rival in rivals] for _ in range(ROUNDS)]
            ours, copy = map(statistics.median, zip(*rounds, strict=True))
            rate, copy_rate = moved / ours / 1e3, 2 * target.nbytes / copy / 1e3
            yield {
                "dtype": dtype,
                "format": format,
                "pass": name,
                "us": round(ours, 1),
                "GB/s": round(rate),
                "dense GB/s": round(target.nbytes / ours / 1e3),
                "copy GB/s": round(copy_rate),
                "of copy": round(rate / copy_rate, 2),
            }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", nargs=2, type=int, default=[28672, 4096], metavar=("N", "K"))
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=["bf16"])
    parser.add_argument("--formats", nargs="+", choices=PACKED_IDS, default=list(PACKED_IDS))
    parser.add_argument("--csv", type=Path, help="also write the table to this file")
    args = parser.parse_args()
    if not torch.cuda.is_available():
        raise SystemExit("this benchmark needs a GPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, shape {args.shape}")
    rows: list[dict[str, object]] = []
    for dtype in args.dtypes:
        for row in measure(args.shape, dtype, args.formats):
            if not rows:
                print("".join(f"{name:>12}" for name in row))
            print("".join(f"{value!s:>12}" for value in row.values()), flush=True)
            rows.append(row)
    if args.csv:
        with args.csv.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)


if __name__ == "__main__":
    main()
