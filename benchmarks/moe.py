"""Times a mixture-of-experts layer on the GPU, with routing that varies between launches.

First mxmm.moe, beside the same layer on F.grouped_mm in bf16 and a kernel that only reads the
experts in use. Then its two grouped products alone, without biases, beside F.grouped_mm and
Humming. An answer that is wrong is not timed. If it is mxmm's, the exit status is 1.
"""

import argparse
import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import read_only
import torch
import torch.nn.functional as F
from check import FP32_SUMS, RIVAL_TOLERANCE
from expert_layers import (
    COPIES,
    MODELS,
    PRODUCTS,
    ROUTINGS,
    Layer,
    Routing,
    normal,
    random_routing,
    torch_layer,
)
from grouped_plans import candidates
from table import Row, record
from timing import Call, Replay, best_times, compare, kernels
from torch import Tensor

import mxmm
from mxmm import _C
from mxmm._explain import grouped_planner_input
from mxmm._formats import PACKED
from mxmm._grouped import grouped_linear_with_plan

# In standard deviations of the output. A layer rounds to bf16 several times on the way.
LAYER_TOLERANCE = 2**-3
RIVALS = ("bf16", "compiled", "read", "humming")
COLUMNS = [
    *("model", "format", "tokens", "part", "plan", "integers", "mxmm_us"),
    *(f"{name}_us" for name in RIVALS),
    *(f"{name}_error" for name in ("mxmm", *RIVALS) if name != "read"),
    "fault",
]
Check = Callable[[Tensor], float]


class Cell(NamedTuple):
    """One line of the table."""

    model: str
    format: str
    tokens: int


@cache
def layer_of(model: str, format: str) -> Layer:
    return Layer(MODELS[model], format)


@cache
def inputs_of(model: str, tokens: int) -> tuple[Tensor, list[Routing]]:
    routings = [random_routing(MODELS[model], tokens) for _ in range(ROUTINGS)]
    return normal(tokens, MODELS[model].hidden), routings


def timed(
    calls: dict[str, Call], check: Check, tolerance: float, **others: tuple[Call, int]
) -> Row:
    """Errors, faults and the times of what is right. `others` have no answer to check."""
    row: Row = {}
    rivals, faults = dict(others), []
    for name, call in calls.items():
        try:
            error = check(call(0))
        except Exception as failure:  # rivals refuse with errors of many types
            if name == "mxmm":
                raise
            faults.append(f"{name} failed: {failure!r:.300}")
            continue
        row[f"{name}_error"] = round(error, 5)
        if error <= (tolerance if name == "mxmm" else max(tolerance, RIVAL_TOLERANCE)):
            rivals[name] = call, ROUTINGS
        else:
            faults.append(f"{name} is wrong")
    return row | best_times(rivals) | ({"fault": "; ".join(faults)} if faults else {})


def time_layer(cell: Cell, compiled: bool) -> Row:
    layer, (x, routings) = layer_of(*cell[:2]), inputs_of(cell.model, cell.tokens)
    calls = {"mxmm": partial(layer.ours, x, routings)}
    calls["bf16"] = partial(layer.in_bf16, torch_layer, x, routings)
    if compiled:
        torch.compiler.reset()
        function = torch.compile(torch_layer, fullgraph=True, dynamic=False)
        calls["compiled"] = partial(layer.in_bf16, function, x, routings)
    readers = read_only.readers(layer.bytes_in_use(routings), overlap=True)
    reads = {f"read {grid}": reader for grid, reader in enumerate(readers)}
    times = timed(calls, layer.layer_check(x, routings[0]), LAYER_TOLERANCE, **reads)
    return {**cell._asdict(), "part": "layer", **times}


def print_profile(cell: Cell) -> None:
    ours = partial(layer_of(*cell[:2]).ours, *inputs_of(cell.model, cell.tokens))
    replay = Replay(ours, ROUTINGS)
    print("\n{} in {}, {} tokens: us a layer, launches, kernel".format(*cell))
    for name, times in kernels(replay.graph.replay).items():
        label = name.removeprefix("void ").replace("(anonymous namespace)::", "")
        print(f"{sum(times) / replay.launches:9.1f} {len(times) / replay.launches:3g}  {label:.90}")


class Product:
    """One of a cell's two grouped products."""

    def __init__(self, cell: Cell, name: str) -> None:
        layer, routings = layer_of(*cell[:2]), inputs_of(cell.model, cell.tokens)[1]
        self.x = normal(cell.tokens * layer.model.top_k, layer.model.sizes(name)[1])
        self.packed = [getattr(weights, name) for weights in layer.packed]
        self.dense = [getattr(weights, name) for weights in layer.dense]
        self.offsets = [routing.offsets for routing in routings]
        self.check = layer.product_check(name, self.x, routings[0])
        self.row = {**cell._asdict(), "part": name}

    def ours(self, plan: list[int] | None, i: int) -> Tensor:
        return grouped_linear_with_plan(self.x, self.packed[i % COPIES], self.offsets[i], plan=plan)

    def in_bf16(self, i: int) -> Tensor:
        return F.grouped_mm(self.x, self.dense[i % COPIES].mT, offs=self.offsets[i])


def time_product(product: Product, humming_rival: ModuleType | None) -> Row:
    calls = {"mxmm": partial(product.ours, None), "bf16": product.in_bf16}
    w = product.packed[0]
    if humming_rival and w.format in humming_rival.NAMES:
        humming = humming_rival.Humming(w.format, product.packed)
        calls["humming"] = humming.grouped_call(product.x, product.offsets)
    plan = mxmm.explain(product.x, w, op="grouped_linear")
    return product.row | timed(calls, product.check, FP32_SUMS) | {"plan": plan}


def sweep(product: Product) -> Iterator[Row]:
    """A row for each plan, the default first. Prints that one and the fastest few."""
    problem, device = grouped_planner_input(product.x, product.packed[0])
    rows, rivals = {}, {}
    for plan in candidates(problem, device, len(product.x), *product.packed[0].shape[:2]):
        name, call = str(plan.integers()), partial(product.ours, plan.integers())
        rows[name] = product.row | {"part": f"{product.row['part']} sweep", "integers": name}
        rows[name]["plan"] = _C.describe(problem, plan)
        if product.check(call(0)) <= FP32_SUMS:
            rivals[name] = call, ROUTINGS
        else:
            rows[name]["fault"] = "mxmm is wrong"
    times = compare(rivals, rounds=2, replays=2, launches=ROUTINGS)
    print("\n{model} in {format}, {tokens} tokens, {part}".format(**product.row))
    default = next(iter(rows))
    for place, name in enumerate(sorted(times, key=times.get)):
        rows[name]["mxmm_us"] = round(times[name], 2)
        if place < 5 or name == default:
            mark = "default" if name == default else ""
            print(f"{times[name]:9.1f} {mark:7} {name} {rows[name]['plan']}")
    yield from rows.values()


def measure(
    cells: list[Cell], args: argparse.Namespace, humming_rival: ModuleType | None
) -> Iterator[Row]:
    """Humming runs last, since a fault in a kernel would end all that follows."""
    print("\nMicroseconds, and in brackets our speed over the rival's")
    for cell in cells:
        yield show(time_layer(cell, args.compile))
    for cell in () if args.no_profile else cells:
        print_profile(cell)
    products = [Product(cell, name) for cell, name in itertools.product(cells, PRODUCTS)]
    for product in products if args.sweep else ():
        yield from sweep(product)
    print()
    for product in products:
        yield show(time_product(product, humming_rival))


def show(row: Row) -> Row:
    ours = row.get("mxmm_us", float("nan"))
    times = {name: row[f"{name}_us"] for name in RIVALS if f"{name}_us" in row}
    print(
        "{model:13} {format:9} {tokens:5} {part:7}".format(**row),
        f"mxmm {ours:7.1f}",
        *(f" {name} {us:7.1f} ({us / ours:.2f})" for name, us in times.items()),
        *(f" {row[key]}" for key in ("plan", "fault") if key in row),
        flush=True,
    )
    return row


def load_humming(cells: list[Cell]) -> ModuleType | None:
    if not importlib.util.find_spec("humming"):
        print("Humming is not installed, so it is skipped; the `rivals` extra has it")
        return None
    try:
        import humming_rival
    except Exception as failure:  # it loads libraries of its own
        print(f"Humming failed to load: {failure!r:.300}")
        return None
    products = []
    for cell, name in itertools.product(cells, PRODUCTS):
        model = MODELS[cell.model]
        products.append((cell.format, *model.sizes(name), cell.tokens * model.top_k, model.experts))
    humming_rival.compile_all(products)
    print(f"Humming {humming_rival.VERSION}")
    return humming_rival


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("--models", nargs="+", choices=MODELS, default=list(MODELS))
    add("--formats", nargs="+", choices=PACKED, help="by default each model has its own")
    add("--tokens", nargs="+", type=int, default=[1, 64, 4096], metavar="T")
    add("--compile", action="store_true", help="also time the bf16 layer under torch.compile")
    add("--sweep", action="store_true", help="also time the products under other plans")
    add("--no-profile", action="store_true", help="skip the time of each of our kernels")
    add("--no-humming", action="store_true", help="skip it even if installed")
    add("--csv", type=Path, help="save every row here")
    args = parser.parse_args()
    if min(args.tokens) < 1:
        parser.error("--tokens must be at least 1")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    began = time.perf_counter()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    # Few tokens come first, since large products lower the card's clock for a while.
    cells = [
        Cell(model, format, tokens)
        for tokens, model in itertools.product(sorted(set(args.tokens)), args.models)
        for format in args.formats or [MODELS[model].format]
    ]
    with ThreadPoolExecutor() as pool:
        pool.submit(read_only.library)
        for cell in cells:
            layer_of(*cell[:2])
        humming_rival = None if args.no_humming else load_humming(cells)
    rows = record(measure(cells, args, humming_rival), COLUMNS, args.csv, quiet=True)
    print(f"\n{time.perf_counter() - began:.0f} s in all")
    if wrong := [row for row in rows if "mxmm_us" not in row]:
        raise SystemExit("\n".join(["mxmm gave wrong answers:", *map(str, wrong)]))


if __name__ == "__main__":
    main()
