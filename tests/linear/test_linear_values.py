"""Every code and scale byte through linear, and the numerical faults that matmuls tend to have."""

import itertools

import pytest
import torch
from support.harness import check_linear, run_plans
from support.reference import (
    DTYPES,
    E8M0,
    FORMATS,
    SPECS,
    constant,
    encode,
    exact_operand,
    pack,
    random_operand,
    scales_shape,
    table,
)

from mxmm import QTensor

K = 256
MX = [format for format in FORMATS if SPECS[format].scale is E8M0]
ROW_COUNTS = (3, 20)  # few enough for any decode kernel, and more than that


def aligned_k(k, format):
    """The least K from `k` on whose rows are whole 16 bytes. Others are copied first."""
    bits = SPECS[format].bits if format in SPECS else 16
    return next(size for size in itertools.count(k, 16) if size * bits % 128 == 0)


def signs(shape, dtype, device):
    return (torch.randint(2, shape, device=device) * 2 - 1).to(dtype)


def one_code_per_row(format, codes, columns):
    """Packed rows of zeros with `codes[n]` at `columns[n]`, so that each output shows one code."""
    rows = torch.zeros(len(codes), K, dtype=torch.uint8, device=codes.device)
    return pack(rows.scatter_(1, columns[:, None], codes[:, None].to(torch.uint8)), format)


def every_code(format, device, repeats):
    """Each code `repeats` times, in consecutive columns from a random one."""
    count = 2 ** SPECS[format].bits
    index = torch.arange(count * repeats, device=device)
    columns = (torch.randint(K, (count,), device=device)[index // repeats] + index) % K
    codes = one_code_per_row(format, index // repeats, columns)
    return QTensor(format, codes, exact_operand(format, (len(index), K), device).scales)


def assert_every_plan_gives(value, x, w, out_dtype=None, fp8_tolerance=0):
    for name, y in run_plans(x, w, out_dtype=out_dtype).items():
        expected = torch.as_tensor(value, dtype=torch.float64)
        tolerance = fp8_tolerance if "fp8 tensor cores" in name.lower() else 0
        assert ((y.cpu().double() - expected).abs() <= tolerance).all(), f"{name} gave {y}"


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_every_weight_code(format, dtype, device):
    w = every_code(format, device, repeats=32)
    for m in ROW_COUNTS:
        check_linear(signs((m, K), DTYPES[dtype], device), w, exact=True)


@pytest.mark.parametrize("w_format", ["fp8", "fp8_e5m2", "nvfp4", "bf16"])
@pytest.mark.parametrize("format", FORMATS)
def test_every_code_of_packed_x(format, w_format, device):
    x, w = every_code(format, device, repeats=1), exact_operand(w_format, (24, K), device)
    check_linear(x, w, exact=True)
    for start in range(0, x.shape[0], 16):
        check_linear(x[start : start + 16], w, exact=True, note=f"codes from {start}")


@pytest.mark.parametrize(
    "pair", list(itertools.product(["fp8", "fp8_e5m2"], repeat=2)), ids="-".join
)
def test_every_weight_code_against_fp8_x(pair, device):
    w = every_code(pair[1], device, repeats=32)
    for m in ROW_COUNTS:
        check_linear(exact_operand(pair[0], (m, K), device), w, exact=True)


def every_scale(format, device):
    """One row for each pair of scale byte and code whose product bf16 holds; zeros elsewhere."""
    spec = SPECS[format]
    elements, scale_values = table(spec.element, device), table(spec.scale, device)
    size = (scale_values[:, None] * elements).abs()
    outside = ((size > 0) & (size < 2.0**-126)) | (size >= 2.0**128)
    scale_bytes, codes = (~outside).nonzero().unbind(1)
    assert len(scale_bytes.unique()) == 256
    columns = torch.randint(K, (len(codes),), device=device)
    scales = exact_operand(format, (len(codes), K), device).scales
    scales.scatter_(1, columns[:, None] // spec.block, scale_bytes[:, None].to(torch.uint8))
    return QTensor(format, one_code_per_row(format, codes, columns), scales)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["nvfp4", *MX])
def test_every_scale_byte_with_every_code(format, dtype, device):
    w = every_scale(format, device)
    for m in ROW_COUNTS:
        check_linear(signs((m, K), DTYPES[dtype], device), w, exact=True)


@pytest.mark.parametrize("outlier", [None, 129, 250, 255])
def test_mxfp4_scales_on_both_sides_of_the_shortcut(outlier, device):
    """A warp decodes faster when all the scale bytes of its 32 rows x 128 columns are at most 128.

    Each 32 rows get one `outlier`, in another of their places.
    """
    places = 32 * K // 32
    n = 32 * places
    small = torch.tensor([0, 1, 126, 127, 128], dtype=torch.uint8, device=device)
    scales = small[torch.randint(len(small), (n, K // 32), device=device)]
    if outlier is not None:
        scales.view(places, places).diagonal().fill_(outlier)
    # Magnitudes from 2 up, which stay normal under scale byte 0.
    codes = torch.randint(4, 8, (n,), device=device) + 8 * torch.randint(2, (n,), device=device)
    columns = torch.randint(K, (n,), device=device)
    w = QTensor("mxfp4", one_code_per_row("mxfp4", codes, columns), scales)
    for m in ROW_COUNTS:
        check_linear(signs((m, K), torch.bfloat16, device), w, exact=True)


@pytest.mark.parametrize("format", ["nvfp4", *MX])
def test_every_scale_byte_of_packed_x(format, device):
    check_linear(every_scale(format, device), constant("fp8", (8, K), 1, device), exact=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", ["fp8_block", "fp8_group"])
def test_fp32_block_scales_keep_their_range_and_precision(format, dtype, device):
    values = torch.tensor([1 + 2.0**-12, -0.7, 0, 1e-25, 1e25, float("nan")], device=device)
    w = random_operand(format, (128 * len(values), K), device)
    w.scales.mul_(values.repeat_interleave(len(w.scales) // len(values))[:, None])
    for m in ROW_COUNTS:
        check_linear(random_operand(dtype, (m, K), device), w)


@pytest.mark.parametrize("format", ["fp8_block", "fp8_group"])
def test_any_fp32_block_scale_may_follow_any_other(format, device):
    """Each token meets one block, whose sum must outlast the others' scales."""
    values = torch.tensor([1.3, -0.7, 0, 3e-36, 1e-40, 3e31], device=device)
    pairs = torch.cartesian_prod(values, values)
    w = random_operand(format, (128 * len(pairs), 512), device)
    scales = torch.cat([pairs, pairs.flip(1)], 1)
    w.scales.copy_(scales.repeat_interleave(len(w.scales) // len(pairs), 0))
    x = random_operand("bf16", (20, 4, 128), device).abs() + 1
    x *= torch.eye(4, device=device).repeat(5, 1)[..., None]
    w.codes.copy_(w.codes % 15 + 0x70)  # from 128 up, so that no product is subnormal
    check_linear(x.flatten(1), w)


@pytest.mark.parametrize("format", FORMATS)
def test_activations_keep_their_range(format, device):
    w = exact_operand(format, (40, K), device, "row")
    for m, (dtype, factor) in itertools.product(
        ROW_COUNTS, [("fp16", 2.0**-24), ("fp16", 2.0**13), ("bf16", 2.0**-90), ("bf16", 2.0**90)]
    ):
        x = (exact_operand("fp32", (m, K), device) * factor).to(DTYPES[dtype])
        check_linear(x, w, exact=True, note=f"x times {factor}")


@pytest.mark.parametrize("format", FORMATS)
def test_global_scales_of_any_sign_and_size(format, device):
    scales = torch.tensor([0, -1.3, 1e-30, 1e30, float("nan")], device=device)[:, None]
    w = random_operand(format, (len(scales), K), device)
    for m, dtype in itertools.product(ROW_COUNTS, ["bf16", "fp16"]):
        x = random_operand(dtype, (m, K), device)
        check_linear(x, QTensor(format, w.codes, w.scales, scales))


@pytest.mark.parametrize("format", [*FORMATS, "bf16"])
def test_nan_in_one_row_stays_there(format, device):
    k = aligned_k(160, format)
    w = random_operand(format, (40, k), device)
    for m in (2, 13, 70):
        x = random_operand("bf16", (m, k), device)
        x[1::3, 0] = x[1::3, -1] = float("nan")
        y = check_linear(x, w)
        assert y[1].isnan().all()
        assert y[0].isfinite().all()


def test_output_overflows_to_infinity(device):
    x = torch.tensor([[256.0], [-256.0]], dtype=torch.float16, device=device).repeat(1, K)
    y = check_linear(x, constant("fp8", (8, K), 2, device), None, torch.float16, exact=True)
    assert y[:, 0].tolist() == [float("inf"), -float("inf")]


@pytest.mark.parametrize("m", [1, 70])
class TestKnownFaults:
    @pytest.mark.parametrize("dtype", DTYPES)
    def test_sum_is_not_narrowed_before_the_global_scale(self, m, dtype, device):
        x = torch.ones(m, 128, dtype=DTYPES[dtype], device=device)
        w = constant("nvfp4", (8, 128), 6, device, 0x7E, 2.0**-12)
        assert_every_plan_gives(84, x, w, torch.float16)

    @pytest.mark.parametrize("dtype", DTYPES)
    def test_small_scale_survives_beside_a_large_one(self, m, dtype, device):
        x = torch.zeros(m, 32, dtype=DTYPES[dtype], device=device)
        x[:, :16] = 1
        assert_every_plan_gives(0.03125, x, constant("nvfp4", (8, 32), 1, device, [0x01, 0x7E]))

    @pytest.mark.parametrize("format", MX)
    def test_mx_scale_does_not_pass_through_fp16(self, m, format, device):
        k = aligned_k(32, format)
        x = torch.full((m, k), 1024 * 32 / k, dtype=torch.float16, device=device)
        assert_every_plan_gives(1, x, constant(format, (8, k), 4, device, 110))
        large = encode([2.0**17], E8M0).item()
        w = constant(format, (8, k), 4, device, large)
        assert_every_plan_gives(16384, x / 2**10 / 2**10, w)

    @pytest.mark.parametrize("pair", [("fp8", "fp8"), ("fp8_group", "fp8_block")], ids="-".join)
    def test_fp8_accumulator_keeps_small_terms(self, m, pair, device):
        def one_large_term(format, rows):
            codes = constant("fp8", (rows, 16384), 1, device).codes
            codes[:, 0] = encode([256], SPECS["fp8"].element).item()
            scales = torch.ones(scales_shape(format, codes.shape), device=device)
            return QTensor(format, codes, scales if SPECS[format].scale else None)

        x, w = one_large_term(pair[0], m), one_large_term(pair[1], 8)
        assert_every_plan_gives(81919, x, w, torch.float32, fp8_tolerance=128)

    @pytest.mark.parametrize("k", [16, aligned_k(16, "nvfp4")])
    def test_global_scale_multiplies_and_fused_layers_keep_their_own(self, m, k, device):
        x = torch.ones(m, k, dtype=torch.bfloat16, device=device)
        assert_every_plan_gives(k / 4, x, constant("nvfp4", (8, k), 1, device, 0x38, 0.25))
        fused = constant("nvfp4", (10, k), 1, device, 0x38, [[1.0]] * 5 + [[3.0]] * 5)
        assert_every_plan_gives([k] * 5 + [3 * k] * 5, x, fused)
