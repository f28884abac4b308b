"""The sections of the `pairs` suite. Each times one cell, and yields a row for each variant."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import mxmm
from benchmarks.cases import SHAPES, Case, random_matrix, random_weights
from benchmarks.checks import Check, product_error, values
from benchmarks.contest import Entry, contest
from benchmarks.internals import PACKED
from benchmarks.machine import normal
from benchmarks.rivals.pytorch import scaled_mm_arguments
from benchmarks.rivals.read_only import readers
from benchmarks.rows import Row
from benchmarks.timing import copies_needed

FORMATS = [*PACKED, "bf16"]
BATCH = 8
# From this M on, x and the output are enough to empty L2, and a launch is long enough to time.
LARGE = 4096

_weights = functools.cache(random_weights)
_input = functools.cache(random_matrix)


def forget_operands() -> None:
    _weights.cache_clear()
    _input.cache_clear()


class Cell(NamedTuple):
    m: int
    n: int
    k: int
    w: str
    x: str
    section: str

    @property
    def case(self) -> Case:
        return Case(self.w, x_format=self.x)

    def operands(self, scale: str = "tensor") -> tuple[Any, list[Any]]:
        weights = _weights(self.n, self.k, self.w, scale)
        if self.m >= LARGE:
            weights = weights[: 2 if self.n * self.k < 10**8 else 1]
        return _input(self.m, self.k, self.x, scale), weights

    def rows(
        self, plan: str, ours: dict[str, Entry], rivals: dict[str, Entry], **effort: int
    ) -> Iterator[Row]:
        effort.setdefault("launches", 4 if self.m >= LARGE else 16)
        for variant, row in contest(ours, rivals, **effort).items():
            yield ({"variant": variant} if variant else {}) | {"kernel": plan.split(":")[0]} | row


def _matmul(x: Any, weights: list[Any], check: Check | None = None, **options: Any) -> Entry:
    transposed = [w.mT for w in weights]
    return Entry(lambda i: mxmm.matmul(x, transposed[i], **options), len(weights), check)


def _packing(x: Any, weights: list[Any], format: str, check: Check, **options: Any) -> Entry:
    """A packed output, which must have the bytes that `quantize` gives the checked fp32 one."""
    exact: Any = mxmm.matmul(x, weights[0].mT, out_dtype=torch.float32, **options)
    # Finding a global scale would take launches of its own.
    scale = torch.full((), 0.5, device=x.device) if format == "nvfp4" else None
    expected = mxmm.quantize(exact, format, global_scale="tensor" if scale is None else scale)

    def error(y: Any) -> float:
        same = all(getattr(y, part).equal(getattr(expected, part)) for part in ("codes", "scales"))
        return check.provided(same).error(exact)

    options |= {"out_format": format, "out_global_scale": scale}
    return _matmul(x, weights, Check(error, check.allowed), **options)


def activations(cell: Cell) -> Iterator[Row]:
    x, weights = cell.operands()
    rival = Case(cell.w).ours(*cell._replace(x="bf16").operands())
    return cell.rows(
        mxmm.explain(x, weights[0]), {"": cell.case.ours(x, weights)}, {"rival": rival}
    )


def output(cell: Cell) -> Iterator[Row]:
    x, weights = cell.operands()
    check = cell.case.check(x, weights[0])
    ours = {f"to_{name}": _packing(x, weights, name, check) for name in ("nvfp4", "mxfp4", "mxfp8")}
    return cell.rows(mxmm.explain(x, weights[0]), ours, {"rival": _matmul(x, weights)})


def gemv(cell: Cell) -> Iterator[Row]:
    x = mxmm.quantize(normal(BATCH, cell.m, cell.k), cell.x)
    copies = copies_needed(BATCH * cell.n * cell.k // 2)
    weights = [mxmm.quantize(normal(BATCH, cell.n, cell.k), cell.w) for _ in range(copies)]
    c = normal(BATCH, cell.m, cell.n) * cell.k**0.5

    def variant(**terms: Any) -> Entry:
        def error(y: Tensor) -> float:
            y = (y - terms["beta"] * values(terms["c"])) / terms["alpha"] if terms else y
            errors = [product_error(y[b], x[b], weights[0][b]) for b in range(BATCH)]
            return float(torch.tensor(errors).max())  # Python's max may drop a NaN

        return _packing(x, weights, "nvfp4", Check(error, cell.case.tolerance), **terms)

    addends = {"with_c": c, "with_nvfp4_c": mxmm.quantize(c, "nvfp4")}
    ours = {"plain": variant()} | {k: variant(alpha=0.75, beta=-0.5, c=addends[k]) for k in addends}
    plan = mxmm.explain(x, weights[0].mT, op="matmul")
    return cell.rows(plan, ours, readers(weights[0].nbytes, "rival"))


def pairs(cell: Cell) -> Iterator[Row]:
    x, weights = cell.operands()
    plan = mxmm.explain(x, weights[0])
    bf16 = functools.partial(values, dtype=torch.bfloat16)
    rival = Entry(lambda i: F.linear(bf16(x), bf16(weights[i])), len(weights))
    # There are thousands of cells, so each gets few samples.
    return cell.rows(
        plan, {"": cell.case.ours(x, weights)}, {"rival": rival}, samples=1, launches=1
    )


def _scaled(function: Callable[..., Tensor], cell: Cell, scale: str = "tensor") -> Entry:
    x, weights = cell.operands(scale)
    calls = [scaled_mm_arguments(x, w) for w in weights]
    return Entry(lambda i: function(*calls[i]), len(calls), cell.case.check(x, weights[0]))


def scaled_mm(cell: Cell) -> Iterator[Row]:
    variants = {"by_tensor": "tensor", "by_row": "row"} if cell.w == "fp8" else {"": "tensor"}
    for variant, scale in variants.items():
        x, weights = cell.operands(scale)
        ours, rival = (_scaled(function, cell, scale) for function in (mxmm.scaled_mm, F.scaled_mm))
        yield from cell.rows(mxmm.explain(x, weights[0]), {variant: ours}, {"rival": rival})


def blocked(cell: Cell) -> Iterator[Row]:
    x, weights = cell.operands()
    ours, rival = _scaled(mxmm.scaled_mm, cell), cell.case.ours(x, weights)
    return cell.rows(mxmm.explain(x, weights[0]), {"": ours}, {"rival": rival})


class Section(NamedTuple):
    measure: Callable[[Cell], Iterator[Row]]
    operands: Sequence[tuple[str, str]]  # the formats of x and w
    tokens: tuple[int, ...]
    shapes: Sequence[tuple[int, int]] = SHAPES


_FP4 = [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4")]
_FP8_BLOCKS = [("fp8_group", "fp8_block"), ("fp8_group", "fp8_group"), ("fp8_block", "fp8_group")]
SECTIONS = {
    "activations": Section(activations, _FP4, (1, 4096)),
    "output": Section(output, [_FP4[0], ("bf16", "nvfp4")], (1, 16, 256, 4096)),
    "gemv": Section(gemv, _FP4[:1], (1,), [(4096, 7168)]),
    "pairs": Section(pairs, list(itertools.product(FORMATS, FORMATS)), (1, 64, 4096)),
    "scaled_mm": Section(scaled_mm, [("fp8", "fp8"), *_FP8_BLOCKS], (16, 256, 4096)),
    "blocked": Section(blocked, [*_FP4, ("mxfp8", "mxfp8")], (1, 4096)),
}
