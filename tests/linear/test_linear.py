"""linear against float64, over formats, shapes and options, on every kernel that can run them."""

import itertools

import pytest
import torch
from support.harness import check_linear, run_plans
from support.reference import DTYPES, FORMATS, Product, exact_operand, fit_k, random_operand
from support.shapes import DEEP, DEEPEST, LARGE, PERSISTENT, RAGGED, WIDE

import mxmm
from mxmm._functional.plans import linear_with_plan

FP8 = ["fp8", "fp8_e5m2"]
# Formats of (x, w). Those with kernels of their own get the longest sweeps.
TUNED = [
    *itertools.product(["bf16", "fp16"], FORMATS),
    *itertools.product(FP8, FP8),
    ("fp8_group", "fp8_block"),
    ("bf16", "bf16"),
    ("fp16", "fp16"),
]
PAIRS = [*TUNED, *itertools.product(["fp32"], [*FORMATS, "fp32"])]


def problem(make, pair, shape, device):
    """x, w and a bias, with a global scale for each row of a packed operand."""
    m, n, k = shape
    k = fit_k(k, *pair)
    x, w = make(pair[0], (m, k), device, "row"), make(pair[1], (n, k), device, "row")
    return x, w, make("bf16", (n,), device)


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_ragged_shapes(pair, device):
    for shape in RAGGED:
        check_linear(*problem(random_operand, pair, shape, device))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_exactly_summable_data_gives_equality(pair, device):
    # The CPU has the same kernels for every dense x, so one dtype is enough for the slow shapes.
    repeat = device == "cpu" and pair[0] in ("fp16", "fp32") and pair[1] in FORMATS
    for shape in RAGGED + DEEP + ([] if repeat else DEEPEST + WIDE):
        check_linear(*problem(exact_operand, pair, shape, device), exact=True)


@pytest.mark.parametrize("pair", TUNED, ids="-".join)
def test_model_sized_weights(pair, cuda):
    for shape in LARGE:
        check_linear(*problem(exact_operand, pair, shape, cuda), exact=True)
    check_linear(*problem(random_operand, pair, (4, 4096, 4096), cuda), None)


@pytest.mark.parametrize("pair", TUNED, ids="-".join)
def test_tile_counts_tails_and_splits(pair, cuda):
    for shape in PERSISTENT:
        x, w, bias = problem(exact_operand, pair, shape, cuda)
        check_linear(x, w, bias, None, exact=True)


@pytest.mark.parametrize("pair", TUNED, ids="-".join)
def test_row_counts(pair, device):
    x, w, bias = problem(exact_operand, pair, (300, 72, 384), device)
    for m in [*range(1, 19), 23, 24, 25, 31, 32, 33, 47, 48, 49, 63, 64, 65, 127, 128, 255, 257]:
        check_linear(x[-m:], w, bias, exact=True)


@pytest.mark.parametrize("x_format", FORMATS)
def test_packed_x_against_every_weight(x_format, device):
    """On every plan; test_pairs.py has more shapes and data, on one plan of each kernel."""
    shapes = itertools.cycle([(1, 130, 256), (11, 40, 448), (133, 70, 384)])
    shapes = itertools.islice(shapes, FORMATS.index(x_format), None)
    for w_format, shape in zip([*FORMATS, *DTYPES], shapes, strict=False):
        check_linear(*problem(random_operand, (x_format, w_format), shape, device))


@pytest.mark.parametrize("pair", TUNED, ids="-".join)
def test_output_and_bias_dtypes_round_once(pair, device):
    for m, n in [(3, 37), (16, 64), (70, 136)]:
        x, w, _ = problem(exact_operand, pair, (m, n, 1024), device)
        for out_dtype, bias_format in itertools.product(DTYPES.values(), [None, *DTYPES]):
            bias = bias_format and exact_operand(bias_format, (n,), device)
            check_linear(x, w, bias, out_dtype, exact=True)


@pytest.mark.parametrize("format", FORMATS)
def test_fp32_bias_is_not_narrowed(format, device):
    for m in (2, 70):
        x, w, _ = problem(random_operand, ("bf16", format), (m, 40, 128), device)
        check_linear(x * 0, w, random_operand("fp32", (40,), device), exact=True)


@pytest.mark.parametrize("format", FORMATS)
def test_global_scale_shapes(format, device):
    for m, scale in itertools.product([3, 70], [None, (), (1,), (1, 1), "row"]):
        x = random_operand("bf16", (m, 256), device)
        check_linear(x, random_operand(format, (130, 256), device, scale))


@pytest.mark.parametrize(
    "pair", [*itertools.product(FP8, FP8), ("fp8_group", "fp8_block")], ids="-".join
)
def test_fp8_pairs_apply_both_global_scales(pair, device):
    scales = [None, "tensor", "row"]
    for m, x_scale, w_scale in itertools.product([1, 4, 16, 70], scales, scales):
        x = random_operand(pair[0], (m, 512), device, x_scale)
        check_linear(x, random_operand(pair[1], (130, 512), device, w_scale))


@pytest.mark.parametrize(
    ("x_format", "w_format", "expected"),
    [
        ("bf16", "nvfp4", torch.bfloat16),
        ("fp16", "mxfp4", torch.float16),
        ("fp32", "fp8", torch.float32),
        ("fp16", "fp16", torch.float16),
        ("mxfp8", "fp16", torch.float16),
        ("fp8", "fp8", torch.bfloat16),
    ],
)
def test_output_dtype_defaults_to_the_dense_operand(x_format, w_format, expected, device):
    x, w, bias = problem(random_operand, (x_format, w_format), (3, 24, 64), device)
    y = mxmm.linear(x, w, bias.float())
    assert (y.dtype, y.device, y.is_contiguous()) == (expected, bias.device, True)
    Product(x, w, bias).check(y, kernel=mxmm.explain(x, w))


@pytest.mark.parametrize("x_format", ["bf16", "fp32", "nvfp4", "fp8", "fp8_block"])
def test_leading_dimensions_of_x(x_format, device):
    w = random_operand("fp8", (24, 256), device, "tensor")
    for leading, scale in itertools.product(
        [(), (1, 1), (2, 3), (2, 130), (2, 1, 3, 2)], [(), "row"]
    ):
        check_linear(random_operand(x_format, (*leading, 256), device, scale), w)
    for scale in [(1,), (3, 1), "matrix"]:
        check_linear(random_operand(x_format, (2, 3, 256), device, scale), w)


@pytest.mark.parametrize("pair", [*(("bf16", f) for f in FORMATS), ("fp8", "fp8")], ids="-".join)
def test_op_multiplies_batches(pair, device):
    for m, scale in itertools.product([2, 70], ["tensor", "matrix", "row"]):
        x = random_operand(pair[0], (3, m, 512), device, scale)
        w = random_operand(pair[1], (3, 136, 512), device, scale)
        bias = random_operand("fp32", (136,), device)
        check_linear(x, w, bias, note=f"{scale} scales")


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_empty_operands(pair, device):
    for shape in [(0, 8, 64), (3, 0, 64), (0, 0, 0), (3, 8, 0), (70, 130, 0)]:
        x, w, bias = problem(random_operand, pair, shape, device)
        y = check_linear(x, w, bias, exact=True)
        assert torch.equal(y, bias.float().expand(shape[:2]))
        check_linear(x, w, exact=True)
    x = random_operand(pair[0], (2, 0, 64), device)
    assert mxmm.linear(x, random_operand(pair[1], (8, 64), device)).shape == (2, 0, 8)


@pytest.mark.parametrize("pair", TUNED, ids="-".join)
def test_repeated_calls_give_the_same_bits(pair, device):
    for shape in [(3, 264, 4096), (70, 136, 2048)]:
        x, w, bias = problem(random_operand, pair, shape, device)
        first, *others = (run_plans(x, w, bias, torch.float32) for _ in range(4))
        for name, result in first.items():
            assert (torch.stack([other[name] for other in others]) == result).all(), name


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_casts_dense_operands_as_for_torch(dtype, device):
    x, w, bias = problem(random_operand, ("fp32", "nvfp4"), (3, 24, 64), device)
    dense, packed = random_operand("bf16", (24, 64), device), random_operand("fp8", (3, 64), device)
    with torch.autocast(device, dtype):
        results = [mxmm.linear(x, w, bias), mxmm.linear(x, dense), mxmm.linear(packed, w)]
        wide = linear_with_plan(x, w, out_dtype=torch.float32, plan=None)
    assert [y.dtype for y in [*results, wide]] == [dtype, dtype, dtype, torch.float32]
    Product(x.to(dtype), w, bias).check(results[0])
    Product(x.to(dtype), dense.to(dtype)).check(results[1])
    Product(packed, w).check(results[2])
    Product(x.to(dtype), w).check(wide)


def test_autocast_for_another_device_changes_nothing(cuda):
    x, w, _ = problem(random_operand, ("fp32", "nvfp4"), (3, 24, 64), cuda)
    with torch.autocast("cpu"):
        assert mxmm.linear(x, w).dtype == torch.float32
