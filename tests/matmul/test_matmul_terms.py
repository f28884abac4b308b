"""alpha, beta, c and bias, on every kernel."""

import itertools

import pytest
import torch
from support.harness import LAYOUTS, among_nans, capture, check_results
from support.matmul_harness import (
    PATHS,
    check_matmul,
    every_path,
    few_paths,
    float64_matmul,
    operands,
    run_matmul_plans,
)
from support.reference import (
    DTYPES,
    FORMATS,
    Product,
    assert_within,
    decode,
    exact_operand,
    random_operand,
)

import mxmm


def terms(a, b, c_format="bf16"):
    shape = (*a.shape[:-1], b.shape[-1])
    c, bias = exact_operand(c_format, shape, a.device), exact_operand("fp16", shape[-1:], a.device)
    return {"alpha": -1.5, "beta": 0.75, "c": c, "bias": bias}


@every_path
def test_each_option_alone(path, device):
    a, b = operands(exact_operand, path, (19, 160, 1088), device)
    options = terms(a, b)
    for names in (["alpha"], ["c"], ["c", "beta"], ["bias"], ["alpha", "bias"]):
        check_matmul(a, b, str(names), **{name: options[name] for name in names})


@every_path
def test_ragged_shapes_with_each_dtype_of_c_and_of_the_result(path, device):
    shapes = [
        (1, 257),
        (5, 130),
        (16, 7),
        (33, 129),
        (300, 131),
        (2, 1),
        (65, 200),
        (9, 64),
        (130, 256),
    ]
    for (m, n), (c_format, dtype) in zip(
        shapes, itertools.product(DTYPES, DTYPES.values()), strict=True
    ):
        a, b = operands(exact_operand, path, (m, n, 576), device)
        check_matmul(a, b, f"c in {c_format}", dtype, **terms(a, b, c_format))


@every_path
def test_aligned_rows_with_each_dtype_of_c_and_of_the_result(path, device):
    shapes = itertools.cycle([(300, 200), (37, 136), (70, 8), (145, 264)])
    for (c_format, dtype), (m, n) in zip(
        itertools.product(DTYPES, DTYPES.values()), shapes, strict=False
    ):
        a, b = operands(exact_operand, path, (m, n, 576), device)
        check_matmul(a, b, f"c in {c_format}", dtype, **terms(a, b, c_format))


@every_path
def test_batches(path, device):
    for m, dtype in [(1, torch.float32), (37, torch.bfloat16)]:
        a, b = operands(exact_operand, path, (m, 136, 576), device, (3,))
        check_matmul(a, b, "", dtype, **terms(a, b))
        check_matmul(a[0], b, "one a for all", dtype, **terms(a, b, "fp32"))


@every_path
def test_random_data_and_factors(path, device):
    a, b = operands(random_operand, path, (21, 160, 576), device)
    c, bias = random_operand("fp32", (21, 160), device), random_operand("fp32", (160,), device)
    options = {"alpha": 0.3, "beta": -7.1, "c": c, "bias": bias}
    product = Product(a, b.mT)
    product.expected = float64_matmul(a, b, **options)
    product.magnitude = 0.3 * product.magnitude + 7.1 * decode(c).abs() + decode(bias).abs()
    results = run_matmul_plans(a, b, out_dtype=torch.float32, **options)
    check_results({f"matmul: {name}": result for name, result in results.items()}, product)


@few_paths
@pytest.mark.parametrize("c_format", DTYPES)
def test_c_in_each_layout(c_format, path, device):
    a, b = operands(exact_operand, path, (37, 160, 320), device)
    options = terms(a, b, c_format)
    for (name, layout), dtype in zip(LAYOUTS.items(), itertools.cycle(DTYPES.values())):
        check_matmul(a, b, name, dtype, **{**options, "c": layout(options["c"])})


@few_paths
def test_c_broadcasts(path, device):
    a, b = operands(exact_operand, path, (19, 96, 320), device, (2,))
    shapes = [(), (96,), (19, 1), (19, 96), (2, 1, 1), (2, 1, 96), (2, 19, 1)]
    for shape, c_format in zip(shapes, itertools.cycle(DTYPES)):
        c = among_nans(exact_operand(c_format, shape, device))
        check_matmul(a, b, f"c of {shape}", c=c, beta=-2)
        check_matmul(a, b[0], f"c of {shape}, one b for all", torch.bfloat16, c=c, beta=-2)


@pytest.mark.parametrize("format", FORMATS)
def test_packed_c(format, device):
    a, b = operands(exact_operand, PATHS[0], (32, 96, 128), device)
    check_matmul(a, b, c=exact_operand(format, (32, 96), device, "row"), beta=0.5)
    check_matmul(a, b, c=exact_operand(format, (96, 32), device, "row").mT)
    check_matmul(a, b, c=exact_operand(format, (96,), device, "tensor"))


@few_paths
def test_nan_and_inf_in_c_stay_in_place_and_beta_0_ignores_them(path, device):
    a, b = operands(exact_operand, path, (19, 160, 320), device)
    options = terms(a, b)
    options["c"][::2, 3], options["c"][-1, -1] = float("nan"), float("inf")
    check_matmul(a, b, **options)
    check_matmul(a, b, **{**options, "beta": 0})
    check_matmul(a, b, c=mxmm.quantize(options["c"], "mxfp4"), beta=0.0)


@few_paths
def test_terms_join_before_the_result_is_narrowed(path, device):
    """The product is far beyond fp16, and c takes it away again."""
    a, b = operands(exact_operand, path, (19, 160, 320), device)
    c = (float64_matmul(a, b, alpha=1024) + exact_operand("fp32", (19, 160), device)).float()
    check_matmul(a, b, "", torch.float16, alpha=1024, c=c, beta=-1)


@few_paths
def test_an_empty_sum_leaves_c_and_bias(path, device):
    for shape in [(5, 64, 0), (0, 64, 32), (5, 0, 32)]:
        a, b = operands(exact_operand, path, shape, device)
        check_matmul(a, b, **terms(a, b))


@few_paths
def test_blocks_that_take_many_tiles(path, cuda):
    for shape in [(3, 20016, 256), (513, 4240, 320), (48, 250, 8192)]:
        a, b = operands(exact_operand, path, shape, cuda)
        check_matmul(a, b, "", torch.bfloat16, **terms(a, b))


def test_a_graph_follows_c_and_the_output_scale(cuda):
    a, b = operands(exact_operand, ("nvfp4", "nvfp4", "along"), (1, 160, 256), cuda, (3,))
    options, scale = terms(a, b), torch.ones(3, 1, 1, device=cuda)
    graph, (dense, packed) = capture(
        lambda: (
            mxmm.matmul(a, b, **options),
            mxmm.matmul(a, b, out_format="nvfp4", out_global_scale=scale, **options),
        )
    )
    options["c"].mul_(-32)
    scale.uniform_(0.1, 0.2)
    a.copy_(exact_operand("nvfp4", a.shape, cuda, "row"))
    graph.replay()
    expected = float64_matmul(a, b, **options)
    assert_within(dense, expected)
    wanted = mxmm.quantize(expected.float(), "nvfp4", global_scale=scale)
    assert torch.equal(decode(packed), decode(wanted))
