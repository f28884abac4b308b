"""`activations=` on grouped_linear, moe and nn.Experts."""

import pytest
import torch
import torch.nn.functional as F
from support.groups import check_grouped, ends_of, exact_case
from support.reference import FORMATS, exact_activations, random_operand
from support.tracing import both_modes

import mxmm

SIZES = [3, 0, 200, 41, 0, 9]


@pytest.mark.parametrize("fast_accum", [False, True])
@pytest.mark.parametrize("format", [*FORMATS, "bf16"])
def test_fp8_on_every_plan(format, fast_accum, device):
    x, *rest = exact_case(format, SIZES, 136, 1440, device, spare=2, scale="row")
    x = exact_activations("bf16", x.shape, device)
    x[-2:] = torch.nan
    check_grouped(x, *rest, activations="fp8", fast_accum=fast_accum)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
@pytest.mark.parametrize("activations", FORMATS)
def test_every_format_of_activations(activations, format, device):
    x = random_operand("bf16", (sum(SIZES), 256), device)
    w = random_operand(format, (len(SIZES), 136, 256), device, "matrix")
    check_grouped(x, w, ends_of(SIZES, device), exact=False, activations=activations)


def experts(device, format="mxfp4", intermediate=96):
    shapes = [(4, 2 * intermediate, 128), (4, 128, intermediate)]
    return [mxmm.quantize(torch.randn(shape, device=device) / 8, format) for shape in shapes]


@both_modes
def test_moe_rounds_the_input_of_both_products(wrap, device):
    torch.compiler.reset()
    (gate_up, down), x = experts(device), torch.randn(80, 128, device=device)
    ids = torch.arange(80, device=device)[:, None] // 20
    weights, offsets = torch.ones(80, 1, device=device), ends_of([20] * 4, device)
    gate, up = mxmm.grouped_linear(x, gate_up, offsets, activations="fp8").chunk(2, 1)
    hidden = F.silu(gate) * up
    expected = mxmm.grouped_linear(hidden, down, offsets, activations="fp8")
    found = wrap(mxmm.nn.Experts(gate_up, down, activations="fp8"))(x, ids, weights)
    # An fp32 rounding of the gate may tip a code. Leaving out one rounding moves all by 2.6%.
    assert (found - expected).norm() < 0.004 * expected.norm()
    assert (found - mxmm.grouped_linear(hidden, down, offsets)).norm() > 0.015 * expected.norm()


@pytest.mark.parametrize("activations", ["fp8", "auto"])
@pytest.mark.parametrize("activation", ["swiglu", "gpt_oss"])
@pytest.mark.parametrize(
    ("format", "dtype", "tokens", "inner"),
    [
        ("nvfp4", torch.bfloat16, 700, 176),
        ("mxfp4", torch.float16, 3, 96),
        ("fp8", torch.bfloat16, 70, 36),
        ("fp8_block", torch.float32, 300, 132),
        ("mxfp6_e2m3", torch.bfloat16, 2000, 32),
        ("mxfp8", torch.bfloat16, 0, 32),
    ],
)
def test_moe_gives_the_same_bits_with_a_gradient_and_without(
    format, dtype, tokens, inner, activation, activations, device
):
    """Without one, the launches that quantise also sort and activate."""
    weights = experts(device, format, inner)
    x = torch.randn(tokens, 256, device=device).to(dtype)[:, :: 1 + tokens % 2][:, :128]
    ids = torch.randint(-1, 5, (tokens, 3), device=device)
    options = {
        "gate_up_bias": torch.randn(4, 2 * inner, device=device),
        "down_bias": torch.randn(4, 128, device=device),
        "activation": activation,
        "activations": activations,
    }
    rest = (*weights, ids, torch.rand(tokens, 3, device=device))
    found = mxmm.moe(x, *rest, **options)
    expected = mxmm.moe(x.detach().requires_grad_(), *rest, **options)
    assert expected.requires_grad
    assert torch.equal(found, expected)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "fp8_block"])
@pytest.mark.parametrize("activations", [None, "fp8"])
@pytest.mark.parametrize("sizes", [[257, 0, 129, 600, 31, 256, 225], [3, 37], [0, 17]])
def test_wide_tiles_share_a_groups_tokens(sizes, format, activations, device):
    x, *rest = exact_case(format, sizes, 136, 256, device)
    check_grouped(exact_activations("bf16", x.shape, device), *rest, activations=activations)


def test_the_gradient_passes_straight_through(device):
    x = random_operand("bf16", (80, 128), device).requires_grad_()
    w, offsets = experts(device)[0], ends_of([20] * 4, device)
    found, exact = (
        torch.autograd.grad(mxmm.grouped_linear(x, w, offsets, activations=each).sum(), x)[0]
        for each in ("fp8", None)
    )
    assert torch.equal(found, exact)


def test_a_setting_that_does_not_fit_is_refused():
    weights, x = experts("cpu", "nvfp4", 48), torch.randn(3, 128)
    with pytest.raises(ValueError, match=r"down has K = 48.*multiple of 32"):
        mxmm.nn.Experts(*weights, activations="mxfp8")
    with pytest.raises(ValueError, match=r"down has K = 48.*multiple of 32"):
        mxmm.moe(x, *weights, torch.zeros(3, 1).long(), torch.ones(3, 1), activations="mxfp8")
    with pytest.raises(ValueError, match="activations is 'int8'"):
        mxmm.grouped_linear(x, weights[0], ends_of([1, 1, 1, 0], "cpu"), activations="int8")
