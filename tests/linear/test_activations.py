"""`activations=`: x is quantised on the way, row by row, on every kernel that can run the call."""

import copy
import itertools

import pytest
import torch
from support.harness import (
    LAYOUTS,
    among_nans,
    capture,
    check_linear,
    check_results,
    map_parts,
    run_plans,
)
from support.reference import (
    DTYPES,
    FOLDED,
    FORMATS,
    Product,
    exact_activations,
    exact_operand,
    fit_k,
    pack,
    random_operand,
)
from support.shapes import DEEP, LARGE, PERSISTENT, RAGGED

import mxmm
from mxmm import QTensor

# The weights that FP8 tensor cores may take.
FAST = ["fp8", "fp8_e5m2", "fp8_block", *FOLDED]


def exact_problem(dtype, format, shape, device):
    m, n, k = shape
    k = fit_k(k, format)
    x, w = exact_activations(dtype, (m, k), device), exact_operand(format, (n, k), device, "row")
    return x, w, exact_operand("bf16", (n,), device)


def check_exact(x, w, bias=None, out_dtype=torch.float32, **options):
    return check_linear(x, w, bias, out_dtype, exact=True, activations="fp8", **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_fp8_on_ragged_shapes(format, dtype, device):
    for m, n, least_k in RAGGED[1::3]:
        k = fit_k(least_k, format)
        x, w = random_operand(dtype, (m, k), device), random_operand(format, (n, k), device, "row")
        check_linear(x, w, random_operand("fp32", (n,), device), activations="fp8")


@pytest.mark.parametrize("format", [*FORMATS, "bf16"])
def test_exactly_summable_data_gives_equality(format, device):
    for shape in RAGGED + DEEP:
        check_exact(*exact_problem("bf16", format, shape, device))


@pytest.mark.parametrize("format", FAST)
def test_tile_counts_tails_and_splits(format, cuda):
    for at, (shape, dtype) in enumerate(zip(PERSISTENT + LARGE[2:], itertools.cycle(DTYPES))):
        check_exact(*exact_problem(dtype, format, shape, cuda), None, fast_accum=at % 2 == 0)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_fp8_has_the_bytes_of_quantize(format, dtype, device):
    """Against an identity each output is one code of x, so no sum can hide a wrong rounding."""
    one = {"fp8": 0x38, "mxfp4": 2}[format]
    codes = pack(torch.eye(288, dtype=torch.uint8, device=device) * one, format)
    scales = torch.full((288, 9), 127, dtype=torch.uint8, device=device)
    w = QTensor(format, codes, scales if format == "mxfp4" else None)
    sizes = 2.0 ** torch.randint(-16, 1, (70, 288), device=device)
    x = (torch.randn(70, 288, device=device) * sizes).to(DTYPES[dtype])
    x[1], x[2, 5], x[3, -1] = 0, float("inf"), float("nan")
    product = Product(x, w, activations="fp8")
    assert product.expected.isnan().any(1).tolist() == [row in (2, 3) for row in range(70)]
    for name, y in run_plans(x, w, None, torch.float32, "fp8").items():
        product.check(y, name)  # the strict bound, on FP8 tensor cores too


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4", "mxfp6_e3m2", "mxfp8"])
def test_x_in_each_layout_and_among_nans(format, device):
    x, w, bias = exact_problem("bf16", format, (37, 136, 480), device)
    for name, layout in LAYOUTS.items():
        check_exact(layout(x), map_parts(among_nans, w), bias, note=f"x {name}")
        check_exact(x, map_parts(layout, w), bias, note=f"w {name}")


@pytest.mark.parametrize("activations", FORMATS)
def test_every_format_with_leading_dimensions_and_empties(activations, device):
    for format, leading in zip(
        [*FAST[:4], "fp16"], [(), (5,), (2, 35), (2, 0), (3, 1, 2)], strict=True
    ):
        x = random_operand("fp16", (*leading, 160), device)
        w = random_operand(format, (40, 160), device, "row")
        assert check_linear(x, w, None, None, activations=activations).dtype == torch.float16
    x, w, bias = exact_problem("bf16", "fp8", (3, 8, 0), device)
    assert torch.equal(mxmm.linear(x, w, bias, activations=activations), bias.expand(3, 8))


@pytest.mark.parametrize("activations", FORMATS)
def test_rows_do_not_affect_each_other(activations, device):
    x, w = random_operand("bf16", (2, 9, 256), device), random_operand("fp8", (40, 256), device)
    other = x * 4096
    other[:, 0], other[0, 1, 0] = x[:, 0], float("nan")
    first, second = (mxmm.linear(rows, w, activations=activations) for rows in (x, other))
    assert torch.equal(first[:, 0], second[:, 0])
    assert not torch.equal(first, mxmm.linear(x, w))


@pytest.mark.parametrize("format", ["fp8", "mxfp4"])
def test_graph_follows_new_inputs_and_weights(format, cuda):
    held, fresh = (exact_problem("bf16", format, (70, 136, 512), cuda) for _ in range(2))
    graph, results = capture(lambda: run_plans(*held, torch.float32, "fp8"))
    for target, source in zip(held, fresh, strict=True):
        target.copy_(source)
    graph.replay()
    check_results(results, Product(*fresh, exact=True, activations="fp8"))


@pytest.mark.parametrize("function", [mxmm.linear, mxmm.explain])
def test_bad_activations(function):
    x, w = random_operand("bf16", (3, 48)), random_operand("fp8", (8, 48))
    for left, activations, error, message in [
        (x, "bf16", ValueError, "activations is 'bf16'.*fp8_group"),
        (x, torch.float8_e4m3fn, TypeError, "activations is torch.float8_e4m3fn"),
        (x, "mxfp4", ValueError, "K = 48; mxfp4 needs a multiple of 32"),
        (w, "fp8", ValueError, "x is already fp8"),
    ]:
        with pytest.raises(error, match=message):
            function(left, w, activations=activations)


def test_layer_keeps_the_setting_out_of_its_state_dict(device):
    dense = torch.nn.Linear(64, 24, device=device)
    plain = mxmm.nn.Linear.from_linear(dense, "mxfp4")
    layer = mxmm.nn.Linear.from_linear(dense, "mxfp4", activations="fp8")
    assert "activations=fp8" in repr(layer)
    assert list(layer.state_dict()) == list(plain.state_dict())
    layer.load_state_dict(plain.state_dict())
    x = torch.randn(3, 64, device=device)
    expected = mxmm.linear(x, plain.weight, plain.bias, activations="fp8")
    assert torch.equal(copy.deepcopy(layer)(x), expected)
    assert not torch.equal(plain(x), expected)


def test_layer_refuses_activations_that_cannot_run():
    w = random_operand("fp8", (8, 48))
    with pytest.raises(ValueError, match="activations is 'int8'"):
        mxmm.nn.Linear(w, activations="int8")
    with pytest.raises(ValueError, match=r"K = 48.*multiple of 32"):
        mxmm.nn.Linear(w, activations="mxfp8")


def test_quantize_model_passes_activations_on():
    model = torch.nn.Sequential(torch.nn.Linear(64, 48), torch.nn.Linear(48, 8))
    with pytest.raises(ValueError, match="activations is 'int8'"):
        mxmm.quantize_model(model, "fp8", activations="int8")
    assert type(model[0]) is torch.nn.Linear
    with pytest.warns(UserWarning, match="1: it has 48 input features, and mxfp8"):
        mxmm.quantize_model(model, "fp8", activations="mxfp8", progress=False)
    assert (model[0].activations, type(model[1])) == ("mxfp8", torch.nn.Linear)


@pytest.mark.parametrize("activations", ["fp8", "nvfp4"])
@pytest.mark.parametrize("leading", [(), (5,), (2, 3)])
def test_column_major_dense_weight(leading, activations, device):
    x, w = (
        random_operand("bf16", (*leading, 64), device),
        random_operand("bf16", (64, 24), device).T,
    )
    rounded = mxmm.quantize(x, activations, global_scale="row")
    kernel = mxmm.explain(x, w, activations=activations)
    Product(rounded, w).check(mxmm.linear(x, w, activations=activations), kernel=kernel)
