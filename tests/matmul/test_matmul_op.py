"""The op behind `matmul`, called directly, as a saved program calls it."""

import itertools

import pytest
import torch
from support.reference import DTYPES, assert_within, decode, exact_operand

import mxmm
from mxmm._functional.linear import operand
from mxmm._tensor.formats import DENSE_IDS, PACKED_IDS

FP32 = DENSE_IDS[torch.float32]
PARTS = ("", "_scales", "_global_scale", "_format")


def call(x, w, /, **changes):
    arguments = {"bias": None, "c": None, "alpha": 1.0, "beta": 1.0, "out_format": FP32}
    arguments |= {"out_global_scale": None, "transposed": False, "plan": None}
    for name, value in (("x", x), ("w", w)):
        arguments |= dict(zip([name + part for part in PARTS], operand(value, name), strict=True))
    return torch.ops.mxmm._matmul_forward(**arguments | changes)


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
    assert (nothing.shape, nothing.dtype) == ((0,), torch.uint8)
    assert_within(out, -0.5 * decode(x) @ decode(w).mT + 3 * decode(c) + decode(bias))
    scale = torch.rand(2, m, 1, device=device) + 0.5
    for format in ("nvfp4", "mxfp4", "mxfp8"):
        codes, scales = call(x, w, **terms, out_format=PACKED_IDS[format], out_global_scale=scale)
        expected = mxmm.quantize(out, format, global_scale=scale)
        assert torch.equal(codes, expected.codes), format
        assert torch.equal(scales, expected.scales), format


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
        ({"x": x[0]}, r"x has shape \[64\].*both must be matrices"),
        ({"x": x[None]}, "both must be matrices"),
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
