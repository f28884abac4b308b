"""grouped_linear on every kernel: which rows meet which expert, and what is written where."""

import random

import pytest
import torch
from support.groups import GroupedProduct, check_grouped, ends_of, exact_case
from support.harness import (
    LAYOUTS,
    among_nans,
    capture,
    check_results,
    map_parts,
    run_named,
    with_each_part,
)
from support.reference import DTYPES, FORMATS, exact_operand, random_operand

import mxmm
from mxmm import QTensor
from mxmm._functional.plans import grouped_linear_with_plan, grouped_planner_input

WEIGHTS = [*FORMATS, *DTYPES]
# Around the height of every tile, with empty groups first, last and side by side.
SEAMS = [0, 1, 8, 9, 0, 0, 16, 17, 31, 33, 63, 64, 65, 97, 128, 129, 193, 255, 256, 257, 7, 0]
FEW = [3, 0, 70, 1, 17]
INT32 = torch.iinfo(torch.int32)

both_ways = pytest.mark.parametrize("across", [False, True], ids=["forward", "transposed"])


@both_ways
@pytest.mark.parametrize("format", WEIGHTS)
def test_groups_around_every_tile_size(format, across, device):
    check_grouped(*exact_case(format, SEAMS, 144, 160, device, spare=5, across=across))


@pytest.mark.parametrize("format", WEIGHTS)
def test_random_values_at_k_2880(format, device):
    dtype = format if format in DTYPES else "bf16"
    x, w = (
        random_operand(dtype, (sum(FEW), 2880), device),
        random_operand(format, (len(FEW), 40, 2880), device, "row"),
    )
    bias = torch.randn(len(FEW), 40, device=device)
    check_grouped(x, w, ends_of(FEW, device), bias, out_dtype=torch.float32, exact=False)
    check_grouped(*exact_case(format, FEW, 40, 2880, device))


@both_ways
@pytest.mark.parametrize("dtype", ["fp16", "fp32"])
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp6_e3m2", "fp8", "fp8_block"])
def test_fp16_and_fp32_rows(format, dtype, across, device):
    sizes = [9, 0, 257, 1, 64]
    x, *rest = exact_case(format, sizes, 144, 96, device, spare=3, dtype=dtype, across=across)
    # Eleven bits, so that a kernel which splits fp16 in two needs both halves of the right row.
    x += torch.randint_like(x, 4) / 256
    check_grouped(x, *rest)
    check_grouped(x, *rest, out_dtype=torch.float32)


@pytest.mark.parametrize("experts", [1, 2, 31, 32, 33, 127, 128, 129, 255, 256, 300])
def test_any_number_of_experts(experts, device):
    draw = random.Random(experts)
    sizes = [draw.choice([0, 0, 1, 1, 2, 9, 20]) for _ in range(experts - 1)] + [11]
    check_grouped(*exact_case("nvfp4", sizes, 24, 64, device, spare=experts % 3))
    check_grouped(*exact_case("mxfp4", sizes, 32, 16, device, spare=1, across=True))


UNEVEN = {
    "one row": [0, 0, 1, 0],
    "a row each": [1] * 40,
    "one token's experts": [int(expert % 16 == 5) for expert in range(128)],
    "all in the first": [600] + [0] * 140,
    "all in the last": [0] * 140 + [600],
    "one large among small": [1, 2, 1, 1100, 1, 0, 3],
    "the most tiles that the rows allow": [257] * 3 + [1] * 5,
    "whole tiles": [256, 0, 512],
    "fewer rows than a tile": [5, 0, 20, 6],
}


@both_ways
@pytest.mark.parametrize("name", UNEVEN)
def test_uneven_groups(name, across, device):
    for spare in (0, 1):
        check_grouped(
            *exact_case("mxfp4", UNEVEN[name], 40, 64, device, spare=spare, across=across)
        )


@both_ways
@pytest.mark.parametrize(("sizes", "spare"), [([0], 1), ([0, 0, 0], 300), ([9, 0, 64], 700)])
def test_rows_past_the_last_offset_are_zero_whatever_they_hold(sizes, spare, across, device):
    for n, out_dtype in ((264, None), (131, None), (131, torch.float32)):
        x, *rest = exact_case("fp8", sizes, n, 64, device, spare=spare, across=across)
        x[-spare:] = torch.nan
        check_grouped(x, *rest, out_dtype=out_dtype)


@both_ways
@pytest.mark.parametrize(
    "offsets",
    [
        [40, 10, 90, 20, 95],
        [-5, -1, 30, -70, 60],
        [10, 150, 101, 50, 4000],
        [INT32.min, 7, INT32.min, INT32.max, 9],
        [INT32.max] * 5,
        [INT32.min] * 5,
        [50, 40, 30, 20, 10],
        [80] + [0] * 135 + [90, 85] + [3] * 140 + [95],
    ],
    ids=lambda offsets: str(offsets[:5]),
)
def test_offsets_mean_their_running_maximum_within_the_rows(offsets, across, device):
    x, w, _, bias = exact_case(
        "nvfp4", [0] * len(offsets), 24, 32, device, spare=100, across=across
    )
    check_grouped(among_nans(x), w, torch.tensor(offsets, dtype=torch.int32, device=device), bias)


def test_offsets_with_any_stride(device):
    x, w, offsets, bias = exact_case("nvfp4", FEW, 24, 64, device, spare=2)
    check_grouped(x, w, among_nans(offsets, offset=1, step=3), bias)
    check_grouped(x, w, offsets[2].expand(len(FEW)), bias)


@both_ways
@pytest.mark.parametrize("scale", [None, "tensor", "matrix", "row", (144, 1)], ids=str)
@pytest.mark.parametrize("format", ["nvfp4", "fp8_group"])
def test_each_kind_of_global_scale(format, scale, across, device):
    x, w, offsets, _ = exact_case(
        format, FEW, 144, 144, device, spare=2, scale=scale, across=across
    )
    check_grouped(x, w, offsets)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_expert_has_its_bias_in_any_dtype(dtype, device):
    x, w, offsets, bias = exact_case("mxfp4", FEW, 136, 32, device, spare=2)
    check_grouped(x, w, offsets, bias.to(DTYPES[dtype]), out_dtype=torch.float32)


@pytest.mark.parametrize("size", [1, 7, 127, 130, 257, 264, 520])
def test_ragged_experts(size, device):
    check_grouped(*exact_case("nvfp4", FEW, size, 464, device, spare=2, scale="row"))
    check_grouped(*exact_case("fp8_block", FEW, size, 144, device, spare=2))
    check_grouped(*exact_case("fp8", FEW, 24, size, device, spare=2))
    check_grouped(*exact_case("mxfp4", FEW, 96, size, device, spare=2, across=True))
    check_grouped(*exact_case("fp8_block", FEW, size, 136, device, spare=2, across=True))


@both_ways
@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_block", "bf16"])
def test_nan_in_dead_experts_and_other_rows_stays_there(format, across, device):
    sizes = [0, 1, 0, 1, 1, 0, 70, 9, 0]
    x, w, offsets, bias = exact_case(format, sizes, 80, 80, device, spare=4, across=across)
    dead = torch.tensor(sizes, device=device) == 0

    def spoil(part):
        part[dead] = torch.nan if part.is_floating_point() else 0xFF
        return part

    x[[1, 3, 72, 82, 85]] = torch.nan  # next to the ends of groups
    check_grouped(among_nans(x), map_parts(spoil, w), offsets, spoil(bias))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_and_misaligned_views(layout, device):
    x, w, offsets, bias = exact_case("nvfp4", FEW, 24, 128, device, spare=2, scale="row")
    arrange = LAYOUTS[layout]
    check_grouped(arrange(x), w, offsets, arrange(bias))
    for view in with_each_part(arrange, w):
        check_grouped(x, view, offsets, bias)
    check_grouped(x, arrange(w.dequantize(torch.bfloat16)), offsets, bias)


def test_slices_of_the_experts_and_their_rows(device):
    x, w, offsets, bias = exact_case("fp8_block", [4, 70, 9, 1], 384, 256, device)
    check_grouped(x, w[1::2, 128:], offsets[1::2], bias[1::2, 128:])


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block", "bf16"])
@pytest.mark.parametrize(
    ("sizes", "spare", "n", "k"),
    [([0, 0], 0, 16, 32), ([], 5, 16, 32), ([], 0, 16, 32), ([2, 3], 1, 0, 32), ([2, 3], 1, 16, 0)],
    ids=["T", "E", "T and E", "N", "K"],
)
def test_empty_operands(format, sizes, spare, n, k, device):
    for across in (False, True):
        check_grouped(*exact_case(format, sizes, n, k, device, spare=spare, across=across))


@pytest.mark.parametrize("seed", range(4))
def test_random_problems(seed, device):
    draw = random.Random(seed)
    for _ in range(4):
        largest = draw.choice([2, 20, 300])
        sizes = [draw.randint(0, largest) * draw.randint(0, 1) for _ in range(draw.randint(1, 12))]
        options = {
            "spare": draw.choice([0, 1, 70]),
            "dtype": draw.choice(["bf16", "fp16"]),
            "scale": draw.choice([None, "matrix", "row"]),
            "across": draw.random() < 0.3,
        }
        n, k = (draw.randint(1, 20) * draw.choice([1, 16, 16]) for _ in range(2))
        check_grouped(*exact_case(draw.choice(FORMATS), sizes, n, k, device, **options))


def test_the_cpu_gives_the_bits_of_linear_with_any_number_of_threads():
    sizes = [1, 0, 12, 13, 200, 5]
    x, w = torch.randn(sum(sizes), 256), random_operand("nvfp4", (6, 600, 256), "cpu", "row")
    expected = torch.cat([mxmm.linear(rows, w[e]) for e, rows in enumerate(x.split(sizes))])
    before = torch.get_num_threads()
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            assert torch.equal(mxmm.grouped_linear(x, w, ends_of(sizes, "cpu")), expected)
    finally:
        torch.set_num_threads(before)


@both_ways
@pytest.mark.parametrize(("format", "k"), [("mxfp4", 64), ("nvfp4", 320), ("fp8_block", 128)])
def test_blocks_that_take_many_tiles_in_a_row(format, k, across, cuda):
    """Short sums and groups of every length, so that one tile's stores meet the next one's."""
    sizes = [random.Random(expert).randint(0, 300) for expert in range(40)]
    check_grouped(*exact_case(format, sizes, 1160, k, cuda, spare=150, across=across))


@pytest.mark.parametrize("tokens", [1, 64])
def test_the_sizes_of_a_real_layer(tokens, cuda):
    sizes = torch.rand(tokens, 8).topk(4).indices.flatten().bincount(minlength=8).tolist()
    check_grouped(*exact_case("mxfp4", sizes, 2880, 2880, cuda, scale=None))


@both_ways
def test_experts_further_apart_than_32_bits(across, cuda):
    x, w, offsets, bias = exact_case("fp8", [3, 40, 9], 64, 64, cuda, across=across)
    memory = torch.empty(2**32 + 2**16, dtype=torch.uint8, device=cuda)
    codes = memory.as_strided(w.codes.shape, (2**31 + 4096, 64, 1)).copy_(w.codes)
    check_grouped(x, QTensor("fp8", codes, None, w.global_scale, transposed=across), offsets, bias)


@both_ways
def test_a_graph_follows_the_offsets_that_the_kernel_before_it_wrote(across, cuda):
    x, w, _, bias = exact_case("nvfp4", [0] * 6, 144, 256, cuda, spare=300, across=across)
    counts = torch.zeros(6, dtype=torch.int32, device=cuda)
    found = grouped_planner_input(x, w)

    def run(plan):
        offsets = counts.cumsum(0, dtype=torch.int32)
        return grouped_linear_with_plan(x, w, offsets, bias, plan=plan)

    graph, results = capture(lambda: run_named(run, found, "capture"))
    for sizes in ([50] * 6, [0, 0, 1, 0, 0, 0], [1, 257, 9, 0, 17, 1], [0] * 6, [0] * 5 + [300]):
        counts.copy_(torch.tensor(sizes))
        x.copy_(exact_operand("bf16", x.shape, cuda))
        graph.replay()
        product = GroupedProduct(x, w, ends_of(sizes, cuda), bias, exact=True)
        check_results(results, product, f"sizes {sizes}")


def test_usual_layers_run_on_tensor_cores(cuda):
    w = exact_operand("mxfp4", (1, 256, 2880), cuda)
    w = map_parts(lambda part: part.expand(32, -1, -1), w)
    for rows in (4, 256, 16384):
        x = torch.empty(rows, 2880, dtype=torch.bfloat16, device=cuda)
        text = mxmm.explain(x, w, op="grouped_linear")
        assert text.startswith(("decode", "tile", "hopper")), text
