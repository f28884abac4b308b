"""linear and matmul, beside cuBLAS, Humming and a kernel that only reads the weight.

  nvfp4, fp8, ...      those weights with bf16 activations, against F.linear in bf16
  nvfp4_a8, ...        activations="fp8", quantising included, against F.linear in bf16
  nvfp4_a8_fast, ...   the same with fast_accum=True
  nvfp4_auto           activations="auto"
  fp8xfp8              FP8 on both sides, against torch._scaled_mm with the same scales:
  fp8xfp8_row            one for each tensor, one for each row,
  fp8xfp8_block          or fp8_group by fp8_block
  nvfp4_backward, ...  matmul(dy, w), against dy @ w in bf16

Without --tokens, each of these has its own.
"""

import argparse
import bisect
import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from benchmarks import candidates, flags, machine, table
from benchmarks.cases import CASES, DECODE_TOKENS, ODD_TOKENS, OTHER_SHAPES, SHAPES, random_weights
from benchmarks.contest import Entry, duel
from benchmarks.internals import linear_with_plan
from benchmarks.rivals import load_humming, pytorch
from benchmarks.rivals.read_only import readers
from benchmarks.rows import Row

COLUMNS = [
    *("format", "n", "k", "m", "kernel"),
    *("mxmm_us", "cublas_us", "mxmm_no_overlap_us", "read_us", "read_no_overlap_us", "humming_us"),
    *("mxmm_error", "humming_error", "fault"),
]
# Left out by default, since they run much the same code as fp8, mxfp8, fp8_block and mxfp6_e2m3.
_ALIKE = ("fp8_e5m2", "mxfp8_e5m2", "fp8_group", "mxfp6_e3m2")
# After a large product the card's clock stays low for a while, so cells run in order of size: all
# those up to the first of these M, then all up to the next, and so on.
_PASSES = (DECODE_TOKENS, 128, 256)


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.formats(parser, CASES, [name for name in CASES if CASES[name].w_format not in _ALIKE])
    flags.tokens(parser, None)
    flags.shapes(parser, None)
    add = parser.add_argument
    add("--other-models", action="store_true", help="their shapes and odd M, in place of Llama's")
    add("--no-humming", action="store_true", help="skip it even if installed")


def _without_overlap(x: Any, weights: list[Any]) -> Entry:
    plan = candidates.without_overlap(x, weights[0])
    return Entry(lambda i: linear_with_plan(x, weights[i], plan=plan), len(weights))


def _case_rows(name: str, tokens: list[int], dense: list[Tensor], rival: Any) -> Iterator[Row]:
    case, (n, k) = CASES[name], dense[0].shape
    weights = dense if case.w_format == "bf16" else case.weights(n, k)
    decoding = max(tokens) <= DECODE_TOKENS and not (case.backward or case.activations)
    nbytes = weights[0].nbytes
    reads = readers(nbytes) | readers(nbytes, "read_no_overlap", overlap=False) if decoding else {}
    humming = rival.Humming(name, weights) if rival and name in rival.NAMES else None
    for m in tokens:
        x = case.x(m, n, k)
        if case.x_format == "bf16":
            rivals = {"cublas": pytorch.in_bf16(x, dense, case.backward)}
        else:
            rivals = {"cublas": pytorch.in_fp8(x, weights)}
        if decoding and machine.device == "cuda":
            rivals |= {"mxmm_no_overlap": _without_overlap(x, weights)} | reads
        if humming:
            rivals["humming"] = humming.linear(x)
        kernel = case.plan(x, weights[0]).partition(":")[0]
        row = {"format": name, "n": n, "k": k, "m": m, "kernel": kernel}
        yield row | duel(case.ours(x, weights), rivals)


def measure(args: argparse.Namespace) -> Iterator[Row]:
    shapes, tokens = (OTHER_SHAPES, ODD_TOKENS) if args.other_models else (SHAPES, None)
    cells = [
        (name, n, k, m)
        for (n, k), name in itertools.product(args.shapes or shapes, args.formats)
        for m in sorted(args.tokens or tokens or CASES[name].tokens)
    ]
    humming = load_humming(args, cells)

    def size(cell: tuple[str, int, int, int]) -> int:
        return bisect.bisect_left(_PASSES, cell[3])

    in_order = sorted(cells, key=size)
    for (_, n, k), of_shape in itertools.groupby(in_order, lambda cell: (size(cell), *cell[1:3])):
        dense = random_weights(n, k)
        for name, of_case in itertools.groupby(of_shape, lambda cell: cell[0]):
            yield from _case_rows(name, [cell[3] for cell in of_case], dense, humming)


def summary(rows: list[Row]) -> dict[str, list[Row]]:
    return table.summary(rows, "format", "m")
