"""The product that sums across a weight's blocks, `matmul(dy, w)`, on every kernel that runs it.

The harness takes it as `linear(dy, w.mT)`.
"""

import functools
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
    with_each_part,
)
from support.reference import (
    DTYPES,
    E4M3,
    E8M0,
    FORMATS,
    SPECS,
    Product,
    decode,
    exact_operand,
    fit_k,
    pack,
    random_operand,
    table,
)
from support.shapes import DEEP, LARGE, PERSISTENT, RAGGED

import mxmm
from mxmm import QTensor

TUNED = [*itertools.product(["bf16", "fp16"], FORMATS), ("bf16", "bf16"), ("fp16", "fp16")]
PAIRS = [*TUNED, *itertools.product(["fp32"], [*FORMATS, "fp32"])]
FEW = [*(("bf16", format) for format in [*FORMATS, "bf16"]), ("fp16", "mxfp4")]


def problem(make, pair, shape, device, scale="row"):
    """dy [M, K], w as it is stored, [K, N], and a bias."""
    m, n, k = shape
    n, k = fit_k(n, pair[1]), fit_k(k, pair[0])
    dy, w = make(pair[0], (m, k), device, "row"), make(pair[1], (k, n), device, scale)
    return dy, w, make("bf16", (n,), device)


def check(dy, w, *args, **options):
    return check_linear(dy, w.mT, *args, **options)


def both_ways(shapes):
    """Each shape and that of its backward, under each kind of global scale in turn."""
    flipped = [(m, k, n) for m, n, k in shapes]
    return zip([*shapes, *flipped], itertools.cycle(["row", "tensor", None]))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_ragged_shapes(pair, device):
    for shape, scale in both_ways(RAGGED[::2]):
        check(*problem(random_operand, pair, shape, device, scale))


@pytest.mark.parametrize("pair", PAIRS, ids="-".join)
def test_exactly_summable_data_gives_equality(pair, device):
    for shape, scale in both_ways([*RAGGED[1::2], *DEEP[2:], (33, 160, 2880)]):
        check(*problem(exact_operand, pair, shape, device, scale), exact=True)


@pytest.mark.parametrize("pair", TUNED, ids="-".join)
def test_tile_counts_tails_and_splits(pair, cuda):
    shapes = [*PERSISTENT, *LARGE[2:], (300, 2880, 2880)]
    for shape, scale in zip(shapes, itertools.cycle(["tensor", "row"])):
        # Rows of whole 16-byte chunks keep these on the fast kernels.
        m, n, k = shape
        dy, w, bias = problem(exact_operand, pair, (m, -(-n // 16) * 16, k), cuda, scale)
        check(dy, w, bias, None, exact=True)


@pytest.mark.parametrize("pair", TUNED, ids="-".join)
def test_each_kind_of_global_scale(pair, device):
    """Unless a scale lies along the sum, every kernel is held to the strict bound."""
    for m, scale in itertools.product([3, 70], [None, (), (1, 1), "row"]):
        check(*problem(random_operand, pair, (m, 288, 200), device, scale))


@pytest.mark.parametrize("pair", FEW, ids="-".join)
def test_output_and_bias_dtypes_round_once(pair, device):
    dy, w, _ = problem(exact_operand, pair, (70, 160, 1024), device)
    for out_dtype, bias_format in zip(DTYPES.values(), ["fp32", None, "fp16"], strict=True):
        bias = bias_format and exact_operand(bias_format, (160,), device)
        check(dy, w, bias, out_dtype, exact=True)


@pytest.mark.parametrize("dy_format", FORMATS)
def test_packed_dy_against_every_weight(dy_format, device):
    for w_format in [*FORMATS, *DTYPES]:
        check(*problem(random_operand, (dy_format, w_format), (37, 160, 288), device, "tensor"))


def every_code_and_scale(format, shift, device):
    """Each column holds one code, and meets every scale byte, where bf16 holds their product."""
    spec, index = SPECS[format], torch.arange(256, device=device)
    codes = ((index + shift) % 2**spec.bits).expand(256, -1).byte()
    scales = exact_operand(format, (256, 256), device).scales
    if spec.scale in (E4M3, E8M0):
        scales = ((index[:, None] + 37 * index[: 256 // spec.block]) % 256).byte()
        scales[table(spec.scale, device)[scales.int()].isnan()] = 1
    size = decode(QTensor(format, pack(codes, format).contiguous(), scales)).abs()
    held = (size >= 2.0**-126) & (size < 2.0**128)
    return QTensor(format, pack(codes * held, format), scales)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("format", FORMATS)
def test_every_code_under_every_scale_byte(format, dtype, device):
    dy = -torch.eye(256, dtype=DTYPES[dtype], device=device)  # each output shows one weight
    for shift in (0, 1, 6):
        check(dy, every_code_and_scale(format, shift, device), exact=True, note=f"shift {shift}")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("format", FORMATS)
def test_nan_and_inf_reach_only_their_columns(format, dtype, device):
    spec, w = SPECS[format], exact_operand(format, (200, 384), device)
    specials = (~table(spec.element).isfinite()).nonzero()[:, 0].tolist()
    for at, code in enumerate(specials):
        w.codes[23 * at, 9 * at] = code
    if spec.scale is not None:
        w.scales[-1, -1] = 0xFF if w.scales.dtype == torch.uint8 else float("nan")
    y = check(torch.ones(20, 200, dtype=DTYPES[dtype], device=device), w, exact=True)
    assert (~y[0].isfinite()).sum() == len(specials) + (spec.block if spec.scale else 0)


@pytest.mark.parametrize("format", FORMATS)
def test_nan_in_one_row_of_dy_stays_there(format, device):
    dy, w, _ = problem(random_operand, ("bf16", format), (70, 160, 136), device)
    dy[1::3, 0] = dy[1::3, -1] = float("nan")
    assert check(dy, w)[0].isfinite().all()


@pytest.mark.parametrize("format", FORMATS)
def test_dy_keeps_its_range_and_precision(format, device):
    w = exact_operand(format, (64, 128), device, "tensor")
    for dtype, factor in [("fp16", 2.0**-24), ("fp16", 2.0**13), ("bf16", 2.0**-90)]:
        dy = (exact_operand("fp32", (20, 64), device) * factor).to(DTYPES[dtype])
        check(dy, w, exact=True, note=f"dy times {factor}")
    if SPECS[format].scale in (None, E4M3, E8M0):  # all of fp16's 11 bits
        check(torch.randint(-2047, 2048, (20, 64), device=device).half(), w, exact=True)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("format", FORMATS)
def test_row_scales_of_any_sign_and_beyond_fp16(format, dtype, device):
    w = random_operand(format, (40, 128), device)
    dy = random_operand(dtype, (20, 40), device)
    for size in (1e-20, 1e20):
        scales = torch.tensor([0, -1.3, 0.7, 1], device=device).repeat(10)[:, None] * size
        check(dy, QTensor(format, w.codes, w.scales, scales), note=f"scales near {size}")


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("format", ["fp8_block", "fp8_group"])
def test_fp32_block_scales_keep_their_range(format, dtype, device):
    values = torch.tensor([1 + 2.0**-12, -0.7, 0, 1e-25, 1e25], device=device)
    w = random_operand(format, (136, 128 * len(values)), device)
    w.scales.mul_(values)
    check(random_operand(dtype, (20, 136), device), w)


@pytest.mark.parametrize("pair", FEW, ids="-".join)
def test_each_tensor_in_each_layout(pair, device):
    dy, w, bias = problem(exact_operand, pair, (37, 512, 136), device)
    for name, layout in LAYOUTS.items():
        check(layout(dy), w, layout(bias), exact=True, note=f"dy and bias {name}")
        for part, other in enumerate(with_each_part(layout, w)):
            check(dy, other, bias, exact=True, note=f"part {part} of w {name}")
    check(dy[:1, :1].expand_as(dy), w, exact=True, note="the gradient of a sum")


@pytest.mark.parametrize("pair", FEW, ids="-".join)
def test_memory_after_a_ragged_end_is_not_read(pair, device):
    shapes = [(1, 2880, 160), (19, 464, 1), (70, 96, 33), (19, 32, 130), (19, 160, 2888)]
    for shape, gap in itertools.product(shapes, [0, 16]):
        embed = functools.partial(among_nans, row_gap=gap)
        tensors = problem(exact_operand, pair, shape, device)
        check(*(map_parts(embed, tensor) for tensor in tensors), exact=True, note=f"gap {gap}")


@pytest.mark.parametrize("pair", FEW, ids="-".join)
def test_batches(pair, device):
    for scale in ("tensor", "matrix", "row"):
        dy = exact_operand(pair[0], (3, 70, 136), device)
        w = exact_operand(pair[1], (3, 136, 288), device, scale)
        check(dy, w, exact_operand("fp32", (288,), device), exact=True, note=f"{scale} scales")


@pytest.mark.parametrize("pair", FEW, ids="-".join)
def test_empty_operands(pair, device):
    for shape in [(0, 64, 8), (3, 0, 64), (0, 0, 0), (3, 64, 0), (70, 160, 0)]:
        dy, w, bias = problem(random_operand, pair, shape, device)
        assert torch.equal(check(dy, w, bias, exact=True), bias.float().expand(shape[:2]))


@pytest.mark.parametrize("pair", FEW, ids="-".join)
def test_graph_follows_new_operands_and_repeats_its_bits(pair, cuda):
    held, fresh = (problem(random_operand, pair, (70, 160, 2048), cuda) for _ in range(2))
    graph, results = capture(lambda: run_plans(held[0], held[1].mT, held[2], torch.float32))
    for target, source in zip(held, fresh, strict=True):
        target.copy_(source)
    graph.replay()
    dy, w, bias = fresh
    check_results(results, Product(dy, w.mT, bias))
    for name, again in run_plans(dy, w.mT, bias, torch.float32).items():
        assert torch.equal(again, results[name]), name


@pytest.mark.parametrize("format", FORMATS)
def test_gpu_call_allocates_no_copy_of_the_weight(format, cuda):
    """The weight is large beside a split's partial sums, up to 35 MB, and the planes of fp32."""
    w = random_operand(format, (16384, 12288), cuda, "row")
    for dtype, m in itertools.product(DTYPES, [1, 100]):
        dy = random_operand(dtype, (m, 16384), cuda)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        mxmm.matmul(dy, w)
        assert torch.cuda.max_memory_allocated() - before < 0.75 * w.nbytes, (dtype, m)
