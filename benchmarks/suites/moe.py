"""A mixture-of-experts layer, with routing that varies between launches.

First mxmm.moe, exact and with activations="auto", beside the same layer on F.grouped_mm in bf16 and
a kernel that only reads the experts in use. Then its two grouped products alone, without biases,
beside F.grouped_mm and Humming. Without --formats, each model has its own.
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

import torch

import mxmm
from benchmarks import candidates, flags, table, timing
from benchmarks.contest import Entry, contest, duel
from benchmarks.expert_layers import (
    MODELS,
    PRODUCTS,
    ROUTINGS,
    Layer,
    Product,
    Routing,
    random_routings,
    torch_layer,
)
from benchmarks.internals import PACKED
from benchmarks.machine import normal
from benchmarks.rivals import load_humming
from benchmarks.rivals.read_only import readers
from benchmarks.rows import Row, grouped

COLUMNS = [
    *("model", "format", "tokens", "part", "plan", "integers"),
    *("mxmm_us", "bf16_us", "compiled_us", "read_us", "humming_us"),
    *("mxmm_error", "bf16_error", "compiled_error", "humming_error", "fault"),
]


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.formats(parser, MODELS, list(MODELS), "--models")
    flags.formats(parser, PACKED, None)
    flags.tokens(parser, [1, 64, 4096])
    add = parser.add_argument
    add("--compile", action="store_true", help="also time the bf16 layer under torch.compile")
    add("--sweep", action="store_true", help="also time the products under other plans")
    add("--no-profile", action="store_true", help="skip the time of each of our kernels")
    add("--no-humming", action="store_true", help="skip it even if installed")


def _layer_rows(layer: Layer, routings: list[Routing], args: argparse.Namespace) -> dict[str, Row]:
    x = normal(len(routings[0].ids), layer.model.hidden)
    ours, functions = layer.ours(x, routings), {"bf16": torch_layer}
    if args.compile:
        torch.compiler.reset()
        functions["compiled"] = torch.compile(torch_layer, fullgraph=True, dynamic=False)
    rivals = {
        name: Entry(partial(layer.in_bf16, function, x, routings), ROUTINGS, ours.check)
        for name, function in functions.items()
    }
    calls = {"layer": ours, "auto": layer.ours(x, routings, "auto")}
    return contest(calls, rivals | readers(layer.bytes_in_use(routings)))


def _profile(layer: Layer, routings: list[Routing]) -> list[Row]:
    ours = layer.ours(normal(len(routings[0].ids), layer.model.hidden), routings)
    return timing.profile(timing.graph_clock(ours.call, [*range(ROUTINGS)] * 2), 2 * ROUTINGS)


def _sweep_rows(product: Product) -> Iterator[Row]:
    """One for each plan, the planner's own first."""
    plans = candidates.for_grouped_linear(product.x, product.packed[0])
    ours = {plan: product.ours([*plan]) for plan in plans}
    for plan, row in contest(ours, {}, rounds=2, samples=2, launches=ROUTINGS).items():
        yield row | {"integers": str([*plan]), "plan": plans[plan]}


def _product_row(product: Product, rival: Any) -> Row:
    rivals, w = {"bf16": product.in_bf16()}, product.packed[0]
    if rival and w.format in rival.NAMES:
        humming = rival.Humming(w.format, product.packed)
        rivals["humming"] = humming.grouped(product.x, product.offsets, product.check)
    return duel(product.ours(), rivals) | {"plan": mxmm.explain(product.x, w, op="grouped_linear")}


def measure(args: argparse.Namespace) -> Iterator[Row]:
    if args.sweep and args.device != "cuda":
        raise SystemExit("--sweep needs a GPU")
    layer_of = cache(Layer)
    # Few tokens come first, since large products lower the card's clock for a while.
    cells = [
        ({"model": name, "format": format, "tokens": m}, layer_of(model, format), routings)
        for m, name in itertools.product(sorted(set(args.tokens)), args.models)
        for model, routings in [(MODELS[name], random_routings(MODELS[name], m))]
        for format in args.formats or [model.format]
    ]
    products = [
        (row | {"part": name}, Product(layer, name, routings))
        for (row, layer, routings), name in itertools.product(cells, PRODUCTS)
    ]
    shapes = [(each.packed[0], len(each.x)) for _, each in products]
    humming = load_humming(args, [(w.format, *w.shape[1:], m, w.shape[0]) for w, m in shapes])
    for row, layer, routings in cells:
        for part, times in _layer_rows(layer, routings, args).items():
            yield row | {"part": part} | times
    for row, layer, routings in cells if args.device == "cuda" and not args.no_profile else ():
        table.show("{model} in {format}, {tokens} tokens".format(**row), _profile(layer, routings))
    for row, product in products if args.sweep else ():
        yield from (row | {"part": f"{row['part']} sweep"} | each for each in _sweep_rows(product))
    for row, product in products:  # Humming runs last: a fault in a kernel would end all the rest
        yield row | _product_row(product, humming)


def summary(rows: list[Row]) -> dict[str, list[Row]]:
    keys = ("model", "format", "tokens", "part")
    swept = grouped((row for row in rows if "integers" in row and "mxmm_us" in row), *keys)
    return {
        "{} in {}, {} tokens, {}: the planner's choice, then the fastest".format(*key): [
            {column: row[column] for column in ("mxmm_us", "integers", "plan")}
            for row in [plans[0], *sorted(plans, key=lambda row: row["mxmm_us"])[:5]]
        ]
        for key, plans in swept.items()
    } | table.summary([row for row in rows if "integers" not in row], *keys)
