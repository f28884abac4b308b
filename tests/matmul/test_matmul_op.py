"""The product op, called directly, as a saved program calls it."""

import itertools

import pytest
import torch
from support.reference import DTYPES, FORMATS, assert_within, decode, exact_operand, random_operand

import mxmm
from mxmm._functional.operands import operand
from mxmm._ops.arguments import Product
from mxmm._tensor.formats import DENSE_IDS, PACKED_IDS

FP32 = DENSE_IDS[torch.float32]
PARTS = ("", "_scales", "_global_scale", "_format")


def call(x, w, /, **changes):
    arguments = {"bias": None, "out_format": FP32}
    for name, value in (("x", x), ("w", w)):
        arguments |= dict(zip([name + part for part in PARTS], operand(value, name), strict=True))
    return torch.ops.mxmm._product_forward(**arguments | changes)


@pytest.mark.parametrize("pair", list(itertools.product(DTYPES, repeat=2)), ids="-".join)
def test_dense_operands_of_any_two_dtypes_under_a_global_scale(pair, device):
    for m, transposed in itertools.product([3, 70], [False, True]):
        x, w = exact_operand(pair[0], (m, 64), device), exact_operand(pair[1], (64, 64), device)
        scale = 2.0 ** torch.randint(-3, 3, (m, 1), device=device)
        out, _ = call(x, w, x_global_scale=scale, transposed=transposed)
        assert_within(out, (decode(x) * scale) @ decode(w if transposed else w.T))


@pytest.mark.parametrize("m", [2, 200])
def test_terms_and_packed_output_over_several_tiles_of_an_expanded_batch(m, device):
    x = exact_operand("bf16", (m, 64), device).expand(2, m, 64)
    w = exact_operand("mxfp6_e3m2", (2, 544, 64), device, "row")
    bias, c = exact_operand("fp16", (544,), device), exact_operand("bf16", (2, 544, m), device).mT
    terms = {"bias": bias, "c": c, "alpha": -0.5, "beta": 3.0}
    out, nothing = call(x, w, **terms)
    assert nothing is None
    _, nothing = torch.ops.mxmm._product(*operand(x, "x"), *operand(w, "w"), None, FP32)
    assert (nothing.shape, nothing.dtype) == ((0,), torch.uint8)  # AOTInductor takes no None
    assert_within(out, -0.5 * decode(x) @ decode(w).mT + 3 * decode(c) + decode(bias))
    scale = torch.rand(2, m, 1, device=device) + 0.5
    for format in ("nvfp4", "mxfp4", "mxfp8"):
        codes, scales = call(x, w, **terms, out_format=PACKED_IDS[format], out_global_scale=scale)
        expected = mxmm.quantize(out, format, global_scale=scale)
        assert torch.equal(codes, expected.codes), format
        assert torch.equal(scales, expected.scales), format


@pytest.mark.parametrize("activations", FORMATS)
def test_activations_are_those_of_quantize(activations, device):
    w = random_operand("mxfp4", (160, 160), device, "row")
    for m, transposed in itertools.product([3, 70], [False, True]):
        x = random_operand("bf16", (2, m, 160), device)
        out, _ = call(x, w, activations=PACKED_IDS[activations], transposed=transposed)
        if activations == "fp8" and not transposed and device == "cuda":
            continue  # which has plans of its own; see test_activations.py
        format = "fp8_group" if activations == "fp8_block" else activations
        rounded = mxmm.quantize(x.flatten(0, 1), format, global_scale="row")
        assert torch.equal(out.flatten(0, 1), call(rounded, w, transposed=transposed)[0])


@pytest.mark.parametrize("activations", [None, "fp8", "mxfp8", "nvfp4"])
@pytest.mark.parametrize("leading", [(), (3,), (2, 100), (2, 1, 3)], ids=str)
def test_activations_combine_with_terms_and_a_packed_output(leading, activations, device):
    x = random_operand("bf16", (*leading, 256), device)
    w = random_operand("mxfp4", (160, 256), device, "row")
    bias, c = (random_operand("bf16", shape, device) for shape in [(160,), (*leading, 160)])
    rounding = {"activations": PACKED_IDS.get(activations)}
    terms = {"bias": bias, "c": c, "alpha": -0.5, "beta": 3.0}
    # No plan depends on the epilogue, so these are the very sums that it is given.
    parts = [-0.5 * decode(call(x, w, **rounding)[0]), 3 * decode(c), decode(bias)]
    out, _ = call(x, w, **rounding, **terms)
    assert_within(out, sum(parts), 2.0**-22 * sum(part.abs() for part in parts))
    scale = torch.tensor(0.75, device=device)
    for format in ("nvfp4", "mxfp4", "mxfp8"):
        packing = {"out_format": PACKED_IDS[format], "out_global_scale": scale}
        codes, scales = call(x, w, **rounding, **terms, **packing)
        expected = mxmm.quantize(out, format, global_scale=scale)
        assert torch.equal(codes, expected.codes), format
        assert torch.equal(scales, expected.scales), format


def test_activations_and_terms_have_gradients(device):
    x, c = (exact_operand("fp32", (2, 3, n), device).requires_grad_() for n in (64, 32))
    w, dy = exact_operand("mxfp4", (32, 64), device), exact_operand("fp32", (2, 3, 32), device)
    p = Product(*operand(x, "x"), *operand(w, "w"), None, FP32, c=c, alpha=0.5, beta=2)
    out, _ = torch.ops.mxmm._product(*p._replace(activations=PACKED_IDS["nvfp4"]))
    out.backward(dy)
    assert_within(x.grad, 0.5 * decode(dy) @ decode(w))
    assert_within(c.grad, 2 * decode(dy))


@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("mxfp6_e3m2", torch.int8),
        ("fp8_e5m2", torch.float8_e5m2),
        ("mxfp8_e5m2", torch.float8_e5m2),
    ],
)
def test_codes_may_have_the_dtype_that_layers_hold(format, dtype, device):
    x, w = (exact_operand(format, (rows, 64), device) for rows in (70, 32))
    strided = x.codes.mT.contiguous().mT  # which a GPU first copies
    out, _ = call(x, w, x=strided.view(dtype), w=w.codes.view(dtype))
    assert_within(out, decode(x) @ decode(w).T)


def test_codes_that_require_a_gradient_are_refused_in_backward():
    x, w = exact_operand("fp32", (3, 64)), exact_operand("fp8_e5m2", (8, 64))
    p = Product(*operand(x, "x"), *operand(w, "w"), None, FP32)
    out, _ = torch.ops.mxmm._product(*p._replace(w=p.w.view(torch.float8_e5m2).requires_grad_()))
    with pytest.raises(RuntimeError, match="no gradient for a QTensor's codes"):
        out.sum().backward()


def test_python_carries_the_arguments_of_the_schema():
    arguments = torch.ops.mxmm._product.default._schema.arguments
    assert Product._fields == tuple(argument.name for argument in arguments)
    defaults = {each.name: each.default_value for each in arguments if each.has_default_value()}
    assert Product._field_defaults == defaults


def test_beta_0_ignores_c(device):
    x, w = exact_operand("bf16", (3, 64), device), exact_operand("nvfp4", (8, 64), device)
    out, _ = call(x, w, c=torch.full((3, 8), float("nan"), device=device), beta=0.0)
    assert_within(out, decode(x) @ decode(w).T)


def test_empty_packed_outputs_have_their_shapes(device):
    for m, n in [(0, 32), (3, 0)]:
        x, w = exact_operand("bf16", (m, 64), device), exact_operand("fp8", (n, 64), device)
        codes, scales = call(x, w, out_format=PACKED_IDS["nvfp4"])
        assert (codes.shape, scales.shape) == ((m, n // 2), (m, n // 16))


def test_each_argument_is_checked(device):
    x, w = exact_operand("bf16", (3, 64), device), exact_operand("mxfp6_e2m3", (48, 64), device)
    c, nvfp4 = torch.ones(3, 48, device=device), {"out_format": PACKED_IDS["nvfp4"]}
    for changes, message in [
        ({"x": x[0], "c": c}, r"c has shape \[3, 48\].*\[48\]"),
        ({"w": w.codes[None]}, r"x has shape \[3, 64\].*with x \[B, M, K\]"),
        ({"w": w.codes.view(torch.float8_e5m2)}, r"w\.codes is Float8_e5m2"),
        ({"x": x[0], "w": w.codes[0]}, r"w must be \[N, K\]"),
        ({"x": x[:, :32]}, "K = 32 but w has K = 64"),
        ({"transposed": True}, "K = 64 but w has K = 48"),
        ({"w": w.codes[:, :47]}, "47 bytes in a row.*32 codes into 24 bytes"),
        ({"w": w.codes[:, :36]}, "K = 48.*multiple of 32"),
        ({"w_scales": w.scales[:, :1]}, r"w\.scales has shape"),
        ({"x_global_scale": c[:2, :1]}, r"x\.global_scale has shape"),
        ({"bias": c[0, :47]}, "bias has shape"),
        ({"c": c[:1]}, r"c has shape \[1, 48\].*\[3, 48\]"),
        ({"c": c[None], "beta": 0.0}, "c has shape"),
        ({"c": c.double()}, "c is Double"),
        ({"alpha": 1e39}, "alpha is 1e.39.*float32"),
        ({"beta": -1e39}, "beta is -1e.39"),
        ({"out_format": 99}, "format id 99"),
        ({"out_format": PACKED_IDS["fp8"]}, "out_format is fp8.*nvfp4"),
        ({"out_format": PACKED_IDS["mxfp4"]}, "N = 48.*multiple of 32"),
        ({"out_global_scale": c[0, 0]}, "only a packed output"),
        ({**nvfp4, "out_global_scale": c[:2, :1]}, r"out_global_scale has shape \[2, 1\]"),
        ({**nvfp4, "out_global_scale": c[0, 0].half()}, "out_global_scale is Half"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            call(x, w, **changes)


def test_c_and_the_output_scale_must_be_on_the_device(cuda):
    x, w = exact_operand("bf16", (3, 64), cuda), exact_operand("nvfp4", (16, 64), cuda)
    with pytest.raises(RuntimeError, match="c is on cpu"):
        call(x, w, c=torch.ones(3, 16))
    with pytest.raises(RuntimeError, match="out_global_scale is on cpu"):
        call(x, w, out_format=PACKED_IDS["nvfp4"], out_global_scale=torch.ones(()))
