"""Known faults of block-scaled matmuls, by each way into the kernels other than a plain `linear`.

docs/internals/testing.md lists the other tests of each kind.
"""

import math
from typing import NamedTuple

import pytest
import torch
from support import scaled
from support.groups import ends_of
from support.harness import capture, map_parts, run_named
from support.matmul_harness import check_packed, few_paths, operands
from support.random_cases import Case, check_result
from support.reference import (
    SPECS,
    assert_within,
    constant,
    decode,
    encode,
    exact_operand,
    fold,
    mismatches,
    pack,
    random_operand,
    scales_shape,
)

import mxmm
from mxmm import QTensor


def on_every_plan(op, *operands, **options):
    case = Case(op, list(operands), options, exact=True)
    return run_named(case.call, case.planner_input(), str(case))


def twice(operand):
    return map_parts(lambda tensor: torch.stack([tensor, tensor]), operand)


def packed(x, format, unit=1.0):
    """The values of `x`, which are codes of `format` times `unit`, as a QTensor."""
    spec = SPECS[format]
    codes = pack(encode((x.cpu().float() / unit).numpy(), spec.element), format)
    in_blocks = spec.block > 16
    scales = spec.scale and encode([unit if in_blocks else 1], spec.scale)
    scales = spec.scale and scales.expand(scales_shape(format, x.shape)).contiguous()
    result = QTensor(format, codes, scales, None if in_blocks else torch.full((1, 1), unit))
    assert torch.equal(decode(result), x.cpu().double())
    return result.to(x.device)


def through_scaled_mm(x, w, out_dtype):
    def kind(operand):
        scale = operand.global_scale
        level = None if scale is None else "tensor" if scale.numel() == 1 else "row"
        return next(
            name for name, row in scaled.KINDS.items() if row[:2] == (operand.format, level)
        )

    arguments = scaled.arguments((kind(x), kind(w)), x, w)
    return {"scaled_mm": mxmm.scaled_mm(**arguments, output_dtype=out_dtype)}


def product_by(way, x, w, dtype):
    """`x @ w.T` on every plan, by name. A batch gives it twice."""
    if way == "scaled_mm":
        return through_scaled_mm(x, w, dtype)
    if way == "activations":
        return on_every_plan("linear", x, w, out_dtype=dtype, activations="fp8")
    if way == "grouped":
        offsets = ends_of([len(x) // 2, len(x) - len(x) // 2], x.device)
        return on_every_plan("grouped_linear", x, twice(w), offsets, out_dtype=dtype)
    if way == "on the left":
        return {name: y.mT for name, y in on_every_plan("matmul", w, x.mT, out_dtype=dtype).items()}
    x, w = (twice(x), twice(w)) if way == "batched" else (x, w)
    return on_every_plan("matmul", x, w.mT, out_dtype=dtype)


def assert_all_give(results, expected, bound=0.0):
    stacked = torch.stack(list(results.values())).cpu()
    expected = torch.as_tensor(expected, dtype=torch.float64).cpu()
    assert expected.ndim == 0 or stacked.shape[-2:] == expected.shape
    if mismatches(stacked, expected, bound).any():
        for name, result in zip(results, stacked, strict=True):
            assert_within(result, expected.expand(result.shape), bound, name)


class Fault(NamedTuple):
    """Each row of the weight is `code` under `scales`, which are bytes for equal shares of K."""

    format: str
    k: int
    code: float
    scales: list
    global_scale: float | None
    x: list  # also for equal shares of K
    dtype: torch.dtype
    right: float


HALF, SINGLE = torch.float16, torch.float32
FAULTS = {
    "sum narrowed before g": Fault("nvfp4", 128, 6, [0x7E], 2.0**-12, [1], HALF, 84),
    "small scale lost": Fault("nvfp4", 32, 1, [0x01, 0x7E], None, [1, 0], SINGLE, 0.03125),
    "MX scale in fp16": Fault("mxfp4", 32, 4, [110], None, [1024], HALF, 1),
    "MXFP8 scale in fp16": Fault("mxfp8", 32, 4, [110], None, [1024], HALF, 1),
    "e8m0 byte 0": Fault("mxfp4", 32, 4, [0], None, [1024], SINGLE, 2.0**-110),
    "e8m0 byte 134": Fault("mxfp4", 32, 4, [134], None, [1], SINGLE, 128 * 128),
    "e8m0 byte 255": Fault("mxfp4", 32, 4, [255], None, [1], SINGLE, math.nan),
}


@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
@pytest.mark.parametrize(
    "way",
    [
        *("batched", "grouped", "on the left", "activations", "packed x", "fp8 x", "scaled_mm"),
        *("plain across", "batched across", "grouped across", "on the left across"),
    ],
)
def test_scales_and_sums_keep_their_range(way, fault, device):
    format, k, code, scales, scale, values, dtype, right = fault
    scale = scale and [[scale]]
    if way.endswith(" across"):
        scales = [[byte] for byte in scales for _ in range(k // len(scales))]
        w = constant(format, (k, 32), code, device, scales, scale).mT
    else:
        w = constant(format, (32, k), code, device, scales, scale)
    # Only bf16 takes an NVFP4 weight to Hopper's reordered tiles.
    for m, x_dtype in [(1, HALF), (70, HALF), (70, torch.bfloat16)]:
        row = torch.tensor(values, dtype=x_dtype, device=device)
        x = row.repeat_interleave(k // len(values)).repeat(m, 1)
        if way in ("packed x", "fp8 x", "scaled_mm"):
            x = packed(x, "fp8" if way == "fp8 x" else format, float(values[0]))
        # A row's scale of 1/448 is rounded, and so are the products with it.
        bound = 2.0**-22 * right if way == "activations" else 0.0
        results = product_by(way.removesuffix(" across"), x, w, dtype)
        if folded := {name: results.pop(name) for name in list(results) if "folded" in name}:
            assert_all_give(folded, decode(x) @ fold(w).mT, bound)
        assert_all_give(results, right, bound)


@pytest.mark.parametrize(
    ("way", "x_format", "w_format"),
    [
        ("batched", "fp8", "fp8"),
        ("batched", "fp8_group", "fp8_block"),
        ("plain", "fp8_e5m2", "fp8"),
        ("plain", "fp8_group", "fp8_group"),
        ("plain", "mxfp8", "mxfp8"),
        ("on the left", "fp8", "fp8"),
        ("scaled_mm", "fp8", "fp8"),
        ("scaled_mm", "fp8_group", "fp8_block"),
        ("activations", None, "fp8"),
        ("activations", None, "fp8_block"),
    ],
)
def test_fp8_accumulator_keeps_small_terms(way, x_format, w_format, device):
    values = torch.ones(70, 16384, dtype=torch.bfloat16, device=device)
    values[:, 0] = 256
    w = packed(values[:8], w_format)
    for m in (1, 70):
        x = packed(values[:m], x_format) if x_format else values[:m]
        assert_all_give(product_by(way, x, w, SINGLE), 81919, 128)


@pytest.mark.parametrize("way", ["batched", "grouped", "on the left", "scaled_mm"])
@pytest.mark.parametrize("shape", [(160, 2880), (130, 256), (1, 464)], ids=str)
def test_shapes_that_fit_no_tile_with_a_global_scale_for_each_row(shape, way, device):
    w = exact_operand("nvfp4", shape, device, "row")
    for m in (1, 70):
        x = exact_operand("nvfp4" if way == "scaled_mm" else "bf16", (m, shape[1]), device, "row")
        assert_all_give(product_by(way, x, w, SINGLE), decode(x) @ decode(w).mT)


@few_paths
@pytest.mark.parametrize(
    ("format", "values", "right"),
    [
        ("nvfp4", [6 * 2.0**-9], [6 * 2.0**-9]),
        ("nvfp4", [6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], [6, 0, 1, 1, 2, 2, 4, 4]),
        ("mxfp8", [400.2, 272.15], [416, 288]),
    ],
    ids=["subnormal scale", "ties", "double rounding"],
)
def test_packed_results_are_rounded_once_and_to_even(format, values, right, path, device):
    a, b = operands(exact_operand, path, (3, 32, 128), device)
    bias = torch.tensor(values, device=device).repeat(32 // len(values))
    one = torch.ones((), device=device)
    check_packed(a, b, format, one, alpha=0, bias=bias)  # holds every plan to quantize's bytes
    result = mxmm.matmul(a, b, alpha=0, bias=bias, out_format=format, out_global_scale=one)
    assert decode(result).tolist() == [right * (32 // len(right))] * 3


def chains(device):
    """By name: a weight's format and shape, and a product of [40, 512] that gives another."""
    offsets = ends_of([1, 39], device)

    def case(op, *operands, **options):
        return Case(op, list(operands), options, exact=False)

    def fp8(x):
        return mxmm.quantize(x, "fp8", global_scale="row")

    def as_batches(x):
        return x.view(2, 20, 512)

    one, two = (512, 512), (2, 512, 512)
    return {
        "across": ("nvfp4", one, lambda x, w: case("matmul", x, w)),
        "batches": (
            "mxfp4",
            two,
            lambda x, w: case("matmul", as_batches(x), w.mT, c=as_batches(x)),
        ),
        "grouped": ("mxfp4", two, lambda x, w: case("grouped_linear", x, w, offsets)),
        "grouped across": ("nvfp4", two, lambda x, w: case("grouped_linear", x, w.mT, offsets)),
        "activations": ("mxfp4", one, lambda x, w: case("linear", x, w, activations="fp8")),
        "fp8 x": ("fp8", one, lambda x, w: case("linear", fp8(x), w)),
        "packed x": ("nvfp4", one, lambda x, w: case("linear", mxmm.quantize(x, "nvfp4"), w)),
    }


@pytest.mark.parametrize("name", chains("cpu"))
def test_launches_wait_for_the_kernels_that_write_their_operands(name, cuda):
    """Quantises, multiplies, and multiplies that result, 4000 times with no gap between."""
    format, shape, make = chains(cuda)[name]
    sources = [random_operand("bf16", shape, cuda) * size for size in (1, 3)]
    x = random_operand("bf16", (40, 512), cuda)

    def chain(source, plan, between):
        w, y = mxmm.quantize(source, format), x
        for _ in range(2):
            between()
            case = make(y, w)
            between()
            y = case.call(plan)
        return y

    def on_each_plan(between):
        # Sources alternate and memory is reused, so reading early finds the other source's bytes.
        def run(plan):
            return torch.stack([chain(source, plan, between) for source in sources])

        results = run_named(run, found, name)
        return list(results), torch.stack(list(results.values()))

    found = make(x, mxmm.quantize(sources[0], format)).planner_input()
    names, expected = on_each_plan(torch.cuda.synchronize)
    graph, (_, results) = capture(lambda: on_each_plan(lambda: None))
    wrong = torch.zeros(len(names), dtype=torch.bool, device=cuda)
    for _ in range(4000 // (2 * len(names)) + 1):
        graph.replay()
        wrong |= (results != expected).flatten(1).any(1)
    assert not [name for name, bad in zip(names, wrong.tolist(), strict=True) if bad]


@pytest.mark.parametrize("way", ["batched", "grouped", "on the left"])
def test_a_graph_follows_reloaded_weights_and_global_scales(way, cuda):
    def draw():
        x = exact_operand("bf16", (2, 40, 256), cuda)
        return x, exact_operand("nvfp4", (2, 136, 256), cuda, "matrix")

    x, w = draw()
    case = {
        "batched": Case("matmul", [x, w.mT], {}, True),
        "grouped": Case("grouped_linear", [x[0], w, ends_of([3, 37], cuda)], {}, True),
        "on the left": Case("matmul", [w, x.mT], {}, True),
    }[way]
    found = case.planner_input()
    graph, results = capture(lambda: run_named(case.call, found, way))
    fresh = draw()
    fresh[1].global_scale.copy_(2 * w.global_scale)
    x.copy_(fresh[0])
    w.copy_(fresh[1])
    graph.replay()
    expected = case.expected()
    for name, result in results.items():
        check_result(result, *expected, name)
