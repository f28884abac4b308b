"""batch_invariant() beside the default mode. `ratio` is its time over the default's.

A row that differs from the same row in the largest batch counts as a wrong answer.
"""

import argparse
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import mxmm
from benchmarks import flags
from benchmarks.cases import CASES, SHAPES
from benchmarks.contest import Entry, duel
from benchmarks.expert_layers import MODELS, PRODUCTS, Layer, Product, random_routings
from benchmarks.machine import normal
from benchmarks.rows import Row, over_shapes, with_slowdown

COLUMNS = ["call", "format", "shape", "m", "ratio", "mxmm_us", "default_us", "mxmm_error", "fault"]


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.formats(parser, CASES, ["nvfp4"])
    flags.formats(parser, MODELS, list(MODELS), "--models")
    flags.tokens(parser, [1, 16, 64, 256, 4096])
    flags.shapes(parser, SHAPES)
    parser.add_argument("--only", choices=["linear", "experts"], help="skip the other calls")


def _cell(entry: Entry, invariant: bool = True) -> Row:
    assert entry.check
    mode = Entry(mxmm.batch_invariant()(entry.call), entry.copies, entry.check.provided(invariant))
    row = duel(mode, {"default": entry._replace(check=None)}, samples=2, launches=8)
    return with_slowdown(row, "default")


def _invariant(run: Callable[[int], Any], tokens: list[int]) -> dict[int, bool]:
    """For each number of tokens, whether `run` gives the first rows of the largest batch."""
    with mxmm.batch_invariant():
        most = run(max(tokens))
        return {m: run(m).equal(most[:m]) for m in tokens}


def _linear_rows(name: str, n: int, k: int, tokens: list[int]) -> Iterator[Row]:
    case = CASES[name]
    weights, x = case.weights(n, k), case.x(max(tokens), n, k)
    row = {"call": "matmul" if case.backward else "linear", "format": name, "shape": f"{n}x{k}"}
    for m, same in _invariant(lambda m: case.ours(x[:m], weights).call(0), tokens).items():
        yield row | {"m": m} | _cell(case.ours(x[:m], weights), same)


def _expert_rows(name: str, tokens: list[int]) -> Iterator[Row]:
    model = MODELS[name]
    layer, routings = Layer(model, model.format), {m: random_routings(model, m) for m in tokens}
    for part, m in itertools.product(PRODUCTS, tokens):
        row = {"call": "grouped_linear", "format": model.format, "shape": f"{name} {part}", "m": m}
        yield row | _cell(Product(layer, part, routings[m]).ours())
    x, (ids, weights, _) = normal(max(tokens), model.hidden), routings[max(tokens)][0]
    for m, same in _invariant(lambda m: layer.moe(x[:m], ids[:m], weights[:m]), tokens).items():
        row = {"call": "moe", "format": model.format, "shape": name, "m": m}
        yield row | _cell(layer.ours(x[:m], routings[m]), same)


def measure(args: argparse.Namespace) -> Iterator[Row]:
    tokens, rows = sorted(set(args.tokens)), []
    for name, (n, k) in itertools.product(args.formats, args.shapes):
        for row in () if args.only == "experts" else _linear_rows(name, n, k, tokens):
            rows.append(row)
            yield row
    yield from over_shapes(rows, "call", "format", "m")
    for name in () if args.only == "linear" else args.models:
        yield from _expert_rows(name, tokens)
