"""The sections of pairs.py. Each checks and times one cell, and yields a row for each variant."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from cases import Case, Operand, random_matrix, random_weights
from check import RIVAL_TOLERANCE, Reference, tolerance
from linear import Rivals, accepted_cublas
from read_only import readers
from table import Row
from timing import SHAPES, best_times, copies_needed
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

import mxmm
from mxmm import QTensor
from mxmm._formats import PACKED

FORMATS = [*PACKED, "bf16"]
OUT_FORMATS = ("nvfp4", "mxfp4", "mxfp8")
BATCH = 8
# The general kernel is slow, so it is timed only here.
GENERAL_SIZE = (64, 4096, 4096)
WRONG = {"fault": "mxmm is wrong"}


class Cell(NamedTuple):
    m: int
    n: int
    k: int
    w: str
    x: str
    section: str


_weights = functools.cache(random_weights)
_input = functools.cache(random_matrix)


@functools.lru_cache(1)
def _reference(w: Operand) -> Reference:
    return Reference(Case("bf16", ()), w)


def _is_large(cell: Cell) -> bool:
    """Whether x and the output are enough to empty L2, and a launch is long enough to time."""
    return cell.m >= 4096


def _operands(cell: Cell, scale: str = "tensor") -> tuple[Operand, list[Operand]]:
    weights = _weights(cell.n, cell.k, cell.w, scale)
    if _is_large(cell):
        weights = weights[: 2 if cell.n * cell.k < 10**8 else 1]
    return _input(cell.m, cell.k, cell.x, scale), weights


def _times(cell: Cell, rivals: Rivals) -> Row:
    return best_times(rivals, launches=4 if _is_large(cell) else 16)


def _kernel(x: Operand, w: Operand) -> Row:
    return {"kernel": mxmm.explain(x, w).partition(":")[0]}


def _verdict(cell: Cell, error: float) -> Row:
    right = error <= tolerance(Case(cell.w, (), cell.x))
    return {"mxmm_error": round(error, 5)} | ({} if right else WRONG)


def _checked(cell: Cell, y: Tensor, x: Operand, w: Operand) -> Row:
    return _kernel(x, w) | _verdict(cell, _reference(w).error(y, x))


def _linear(x: Operand, weights: list[Operand]) -> tuple[Callable[[int], Tensor], int]:
    return lambda i: mxmm.linear(x, weights[i]), len(weights)


def _matmul(x: Operand, weights: list[Operand], **options: Any) -> tuple[Callable[[int], Any], int]:
    transposed = [w.mT for w in weights]
    return lambda i: mxmm.matmul(x, transposed[i], **options), len(weights)


def _output(format: str, device: torch.device) -> dict[str, Any]:
    scale = torch.full((), 0.5, device=device) if format == "nvfp4" else None
    return {"out_format": format, "out_global_scale": scale}


def _packs(packed: QTensor, values: Tensor) -> bool:
    """Whether `packed` has the bytes that `quantize` gives the fp32 `values`."""
    scale = "tensor" if packed.global_scale is None else packed.global_scale
    expected = mxmm.quantize(values, packed.format, global_scale=scale)
    return torch.equal(packed.codes, expected.codes) and torch.equal(packed.scales, expected.scales)


def _variants(cell: Cell, rows: dict[str, Row], ours: Rivals, rivals: Rivals) -> Iterator[Row]:
    """Times the variants that are right in one contest, against the fastest of `rivals`."""
    right = {name: call for name, call in ours.items() if "fault" not in rows[name]}
    times = _times(cell, right | rivals) if right else {}
    for name, row in rows.items():
        timed = (
            {"mxmm_us": times[f"{name}_us"], "rival_us": times["rival_us"]} if name in right else {}
        )
        yield {"variant": name} | row | timed


def activations(cell: Cell) -> Iterator[Row]:
    x, weights = _operands(cell)
    rivals = {"mxmm": _linear(x, weights), "rival": _linear(*_operands(cell._replace(x="bf16")))}
    row = _checked(cell, rivals["mxmm"][0](0), x, weights[0])
    yield row if "fault" in row else row | _times(cell, rivals)


def output(cell: Cell) -> Iterator[Row]:
    x, weights = _operands(cell)
    values = mxmm.matmul(x, weights[0].mT, out_dtype=torch.float32)
    row = _checked(cell, values, x, weights[0])
    ours = {f"to_{name}": _matmul(x, weights, **_output(name, x.device)) for name in OUT_FORMATS}
    rows = {
        name: row if _packs(call(0), values) else row | WRONG for name, (call, _) in ours.items()
    }
    yield from _variants(cell, rows, ours, {"rival": _matmul(x, weights)})


def gemv(cell: Cell) -> Iterator[Row]:
    def batch(rows: int, columns: int) -> Tensor:
        return random_matrix(BATCH * rows, columns).view(BATCH, rows, columns)

    x = mxmm.quantize(batch(cell.m, cell.k), cell.x)
    copies = copies_needed(BATCH * cell.n * cell.k // 2)
    weights = [mxmm.quantize(batch(cell.n, cell.k), cell.w) for _ in range(copies)]
    c = batch(cell.m, cell.n) * cell.k**0.5
    packed_c, alpha, beta = mxmm.quantize(c, "nvfp4"), 0.75, -0.5
    variants = {
        "plain": ({}, 0.0),
        "with_c": ({"alpha": alpha, "beta": beta, "c": c}, beta * c.float()),
        "with_nvfp4_c": (
            {"alpha": alpha, "beta": beta, "c": packed_c},
            beta * packed_c.dequantize(),
        ),
    }
    kernel = mxmm.explain(x, weights[0].mT, op="matmul").partition(":")[0]
    rows, ours = {}, {}
    for name, (options, added) in variants.items():
        values = mxmm.matmul(x, weights[0].mT, out_dtype=torch.float32, **options)
        product = (values - added) / options.get("alpha", 1)
        errors = [_reference(weights[0][b]).error(product[b], x[b]) for b in range(BATCH)]
        rows[name] = {"kernel": kernel} | _verdict(cell, float(torch.tensor(errors).max()))
        ours[name] = _matmul(x, weights, **options, **_output("nvfp4", x.device))
        if not _packs(ours[name][0](0), values):
            rows[name] |= WRONG
    reads = enumerate(readers(weights[0].nbytes, overlap=True))
    yield from _variants(cell, rows, ours, {f"rival {grid}": read for grid, read in reads})


def _bf16(operand: Operand) -> Tensor:
    return operand if isinstance(operand, Tensor) else operand.dequantize(torch.bfloat16)


def pairs(cell: Cell) -> Iterator[Row]:
    x, weights = _operands(cell)
    row = _kernel(x, weights[0])
    if row["kernel"] != "general" or cell[:3] == GENERAL_SIZE:
        ours = _linear(x, weights)
        row |= _verdict(cell, _reference(weights[0]).error(ours[0](0), x))
        rival = (lambda i: F.linear(_bf16(x), _bf16(weights[i])), len(weights))
        if "fault" not in row:  # there are thousands of cells, so each gets few replays
            row |= best_times({"mxmm": ours, "rival": rival}, replays=1, launches=1)
    yield row


def _scaling(q: QTensor, side: str, by_row: bool) -> dict[str, Any]:
    """One operand as F.scaled_mm wants it."""
    format = PACKED[q.format]
    codes, swizzle = q.codes.view(format.code_dtype), SwizzleType.NO_SWIZZLE
    if q.scales is None:
        scale = q.global_scale.T if by_row and side == "b" else q.global_scale
        recipe = ScalingType.RowWise if by_row else ScalingType.TensorWise
    elif q.format == "fp8_group":
        scale, recipe = q.scales.T.contiguous().T, ScalingType.BlockWise1x128
    elif q.format == "fp8_block":
        scale = F.pad(q.scales, (0, -q.scales.shape[1] % 4)).T
        recipe = ScalingType.BlockWise128x128
    else:
        scale = mxmm.to_blocked(q.scales).view(format.scale_dtype)
        recipe, swizzle = ScalingType.BlockWise1x32, SwizzleType.SWIZZLE_32_4_4
        if q.format == "nvfp4":
            scale, swizzle = [scale, q.global_scale], [swizzle, SwizzleType.NO_SWIZZLE]
            recipe = [ScalingType.BlockWise1x16, ScalingType.TensorWise]
    parts = {"scale": scale, "scale_recipe": recipe, "swizzle": swizzle}
    parts["mat"] = codes if side == "a" else codes.T
    return {f"{name}_{side}": part for name, part in parts.items()}


def _scaled_calls(x: QTensor, weights: list[QTensor], by_row: bool) -> list[dict[str, Any]]:
    left = _scaling(x, "a", by_row)
    return [left | _scaling(w, "b", by_row) for w in weights]


def _against_torch(cell: Cell, scale: str) -> Row:
    x, weights = _operands(cell, scale)
    calls = _scaled_calls(x, weights, scale == "row")
    row = _checked(cell, mxmm.scaled_mm(**calls[0]), x, weights[0])
    if "fault" in row:
        return row
    accepted, refusal = accepted_cublas(lambda i: F.scaled_mm(**calls[i]), len(calls))
    if refusal:
        return row | refusal
    if not _reference(weights[0]).error(F.scaled_mm(**calls[0]), x) <= RIVAL_TOLERANCE:
        return row | {"fault": "F.scaled_mm is wrong"}
    ours = (lambda i: mxmm.scaled_mm(**calls[i]), len(calls))
    return row | _times(cell, {"mxmm": ours, "rival": accepted["cublas"]})


def scaled_mm(cell: Cell) -> Iterator[Row]:
    if cell.w != "fp8":
        yield _against_torch(cell, "tensor")
        return
    for scale in ("tensor", "row"):
        yield {"variant": f"by_{scale}"} | _against_torch(cell, scale)


def blocked(cell: Cell) -> Iterator[Row]:
    x, weights = _operands(cell)
    calls = _scaled_calls(x, weights, False)
    row = _checked(cell, mxmm.scaled_mm(**calls[0]), x, weights[0])
    ours = (lambda i: mxmm.scaled_mm(**calls[i]), len(calls))
    yield (
        row if "fault" in row else row | _times(cell, {"mxmm": ours, "rival": _linear(x, weights)})
    )


class Section(NamedTuple):
    measure: Callable[[Cell], Iterator[Row]]
    rival: str
    operands: Sequence[tuple[str, str]]  # the formats of x and w
    tokens: tuple[int, ...]
    shapes: Sequence[tuple[int, int]] = SHAPES


_FP4 = [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4")]
_HOPPER_RECIPES = [
    ("fp8", "fp8"),
    ("fp8_group", "fp8_block"),
    ("fp8_group", "fp8_group"),
    ("fp8_block", "fp8_group"),
]
SECTIONS = {
    "activations": Section(activations, "bf16 activations", _FP4, (1, 4096)),
    "output": Section(output, "bf16 output", [_FP4[0], ("bf16", "nvfp4")], (1, 16, 256, 4096)),
    "gemv": Section(gemv, "only reading the weights", _FP4[:1], (1,), [(4096, 7168)]),
    "pairs": Section(
        pairs, "dequantising and cuBLAS", list(itertools.product(FORMATS, FORMATS)), (1, 64, 4096)
    ),
    "scaled_mm": Section(scaled_mm, "F.scaled_mm", _HOPPER_RECIPES, (16, 256, 4096)),
    "blocked": Section(blocked, "linear", [*_FP4, ("mxfp8", "mxfp8")], (1, 4096)),
}
