"""What `activations="fp8"` may do to the weight and to the sums, and that it does no more."""

import itertools

import pytest
import torch
from support.harness import check_linear, check_results, kernel_of, run_plans
from support.reference import (
    FOLDED,
    LIFTS,
    SPECS,
    Product,
    assert_within,
    decode,
    exact_activations,
    exact_operand,
    fold,
    pack,
    random_operand,
)

import mxmm
from mxmm import QTensor

FP8_WEIGHTS = [*FOLDED, "fp8", "fp8_block"]


def every_code_under(format, pairs):
    """A row for each pair of scale bytes. Every finite code meets the second; no code the first."""
    spec = SPECS[format]
    codes = (torch.arange(256) % 2**spec.bits).byte()
    if spec.bits == 8:
        codes[codes % 128 >= (124 if format == "mxfp8_e5m2" else 127)] = 0
    codes = torch.cat([codes, codes.new_zeros(64)]).expand(len(pairs), -1)
    largest, own = torch.tensor(pairs, dtype=torch.uint8)[..., None].unbind(1)
    scales = torch.where(torch.arange(320 // spec.block) < 256 // spec.block, own, largest)
    return QTensor(format, pack(codes, format).contiguous(), scales)


def scale_pairs(format):
    if format == "nvfp4":  # with negative ones, subnormal ones, zero and NaN
        return list(itertools.product([0, 1, 7, 8, 0x3F, 0x77, 0x7E, 0xF9], range(256)))
    depths = [*range(27), 31, 32, 58]
    return [(top, top - depth) for top in (90, 127, 200) for depth in depths] + [(100, 255)]


@pytest.mark.parametrize("format", FOLDED)
def test_each_code_under_each_scale_is_rounded_once(format, device):
    """Against an identity each output is one weight, so no sum can hide a wrong rounding."""
    w = every_code_under(format, scale_pairs(format)).to(device)
    x = 7 * torch.eye(320, dtype=torch.bfloat16, device=device)
    for fast_accum in (False, True):
        check_linear(x, w, exact=True, activations="fp8", fast_accum=fast_accum)


@pytest.mark.parametrize(
    ("format", "binades"), [("mxfp4", 14), ("mxfp6_e2m3", 7), ("mxfp6_e3m2", 8)]
)
def test_folding_is_exact_while_a_rows_scales_are_close(format, binades):
    w = every_code_under(format, [(127, 127 - depth) for depth in range(binades + 2)])
    assert (fold(w) == decode(w)).all(1).tolist() == [True] * (binades + 1) + [False]


@pytest.mark.parametrize("format", LIFTS)
def test_an_mx_weight_moves_by_a_small_part_of_its_rows_largest_scale(format):
    w = every_code_under(format, [(127, 127 - depth) for depth in range(60)])
    bound = 2**-8 if format == "mxfp8_e5m2" else 2 ** (-10 - LIFTS[format])
    assert bound / 2 < (fold(w) - decode(w)).abs().max() <= bound


@pytest.mark.parametrize("format", FOLDED)
def test_a_nan_scale_makes_only_its_column_nan(format, device):
    x, w = exact_activations("bf16", (70, 352), device), exact_operand(format, (40, 352), device)
    w.scales[3:14].diagonal().fill_(255)
    y = check_linear(x, w, exact=True, activations="fp8")
    assert y[0].isnan().tolist() == [3 <= n < 14 for n in range(40)]


@pytest.mark.parametrize(("format", "code"), [("mxfp8", 0x7F), ("mxfp8_e5m2", 0x7C)])
def test_nan_and_inf_codes_survive_any_scale(format, code, device):
    x, w = torch.full((70, 128), 7.0, device=device), exact_operand(format, (40, 128), device)
    w.codes[:3, 5] = code
    w.scales[:3, 0] = torch.tensor([127, 110, 20])
    y = check_linear(x.bfloat16(), w, exact=True, activations="fp8")
    assert y[0].isfinite().tolist() == [n >= 3 for n in range(40)]


@pytest.mark.parametrize("format", FP8_WEIGHTS)
def test_sums_of_one_sign_lose_at_most_2_percent(format, device):
    x = torch.randn(256, 32768, device=device).abs().bfloat16()
    x[::2] = 1 + x[::2] / 8
    w = torch.randn(24, 32768, device=device).abs()
    w[::2] = 1 + w[::2] / 8
    w = mxmm.quantize(w, format)
    product = Product(x, w, activations="fp8")
    for name, y in run_plans(x, w, None, torch.float32, "fp8").items():
        target = product.target(kernel_of(name))
        assert_within(y, target, 0.02 * target, name)


@pytest.mark.parametrize("format", FOLDED)
def test_a_rows_bits_do_not_depend_on_its_neighbours(format, device):
    """Neighbouring tokens share the words that carry their sums."""
    x, w = torch.randn(256, 2304, device=device), random_operand(format, (24, 2304), device)
    before = run_plans(x, w, None, torch.float32, "fp8")
    x[1::4] = x[2::4] = 0
    for name, y in run_plans(x, w, None, torch.float32, "fp8").items():
        assert not y.view(64, 4, 24)[:, 1:3].any(), name
        assert torch.equal(y.view(64, 4, 24)[:, ::3], before[name].view(64, 4, 24)[:, ::3]), name


@pytest.mark.parametrize("format", FOLDED)
def test_small_rows_keep_their_relative_accuracy(format, device):
    sizes = 10.0 ** -(torch.arange(136, device=device) % 5)
    x = random_operand("bf16", (70, 1024), device)
    w = mxmm.quantize(torch.randn(136, 1024, device=device) * sizes[:, None], format)
    results = run_plans(x, w, None, torch.float32, "fp8")
    product = Product(x, w, activations="fp8")
    check_results(results, product)
    for name, y in results.items():
        errors = (y - product.expected).norm(dim=0) / product.expected.norm(dim=0)
        assert errors.max() < (0.04 if format == "nvfp4" else 0.005), name
