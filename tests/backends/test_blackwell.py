"""Blackwell's native kernels: their plans without a GPU, and their numbers on an sm_120 card or, in
the test build, on the software model. The other test files reach them too, through `every_plan`."""

import itertools
import random

import pytest
import torch
from support import scaled
from support.harness import (
    LAYOUTS,
    among_nans,
    capture,
    check_results,
    describe,
    map_parts,
    with_each_part,
)
from support.matmul_harness import check_matmul, check_packed
from support.reference import (
    E4M3,
    E8M0,
    FORMATS,
    SPECS,
    Product,
    encode,
    exact_operand,
    fit_k,
    pack,
    random_operand,
    scales_shape,
)

import mxmm
from mxmm import _C, QTensor
from mxmm._functional.plans import linear_with_plan, planner_input

IDS = {format.name: index for index, format in enumerate(_C.formats)}
MX = [format for format in FORMATS if SPECS[format].scale is E8M0]
PLAIN = ["fp8", "fp8_e5m2"]
PAIRS = [("nvfp4", "nvfp4"), *itertools.product([*MX, *PLAIN], repeat=2)]
# Those with kernels of their own.
BUILT = [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), *itertools.product(["mxfp8", "mxfp8_e5m2"], MX)]
# One for each way in which codes and scales reach the instruction.
ROUTES = [
    ("nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4"),
    ("mxfp8", "mxfp8"),
    ("fp8", "mxfp4"),
    ("mxfp6_e3m2", "mxfp6_e2m3"),
    ("mxfp4", "fp8"),
]
TILES = {("blackwell_tile", tokens) for tokens in (64, 128)}
DECODES = {("blackwell_decode", tokens) for tokens in (8, 16, 32)}
RTX_5090 = _C.Device(120, 170, 101_376, 102_400, block_scaled_mma=True)
DGX_SPARK = _C.Device(120, 48, 101_376, 102_400, block_scaled_mma=True)
UNCHECKED = _C.Device(120, 170, 101_376, 102_400)
every_card = pytest.mark.parametrize("card", [RTX_5090, DGX_SPARK], ids=["RTX 5090", "DGX Spark"])


def each(pairs):
    return pytest.mark.parametrize("pair", pairs, ids="-".join)


def problem(x, w, m, n=4096, k=4096, **flags):
    return _C.Problem(IDS[x], IDS[w], 1, m, n, k, **flags)


def native_plans(case, card):
    return [plan for plan in _C.every_plan(case, card) if plan.kernel.name.startswith("blackwell")]


def variants(plans):
    return {(plan.kernel.name, plan.tokens) for plan in plans}


def variants_for(w_format):
    return TILES if w_format in PLAIN else TILES | DECODES


@every_card
def test_only_pairs_with_an_instruction_get_native_plans(card):
    for x, w, aligned in itertools.product(IDS, IDS, [True, False]):
        found = variants(native_plans(problem(x, w, 33, scales_aligned=aligned), card))
        assert found == (variants_for(w) if (x, w) in PAIRS else set()), (x, w)


@every_card
def test_the_planner_takes_them_for_few_rows_and_for_many(card):
    for (x, w), k, aligned in itertools.product(PAIRS, [576, 2880, 8192], [True, False]):
        kernels = {
            m: _C.choose(problem(x, w, m, k=k, scales_aligned=aligned), card).kernel.name
            for m in (1, 8, 16, 17, 64, 200, 4096)
        }
        assert kernels[4096] == "blackwell_tile", (x, w, k)
        if w not in PLAIN:
            assert kernels[1] == kernels[16] == "blackwell_decode", (x, w, k)
            assert all(kernel.startswith("blackwell") for kernel in kernels.values()), (x, w, k)


@every_card
def test_a_narrow_weight_keeps_them_when_its_twin_fills_shared_memory(card):
    for m, n in itertools.product([32, 48, 64, 128], [512, 1024, 1536]):
        plan = _C.choose(problem("mxfp8", "mxfp8", m, n, 7168), card)
        assert plan.kernel.name.startswith("blackwell"), (m, n)


@every_card
def test_plans_fit_the_card(card):
    rng = random.Random(0)
    for _ in range(1500):
        x, w = rng.choice(PAIRS)
        m, n, k, batches = (int(2 ** rng.uniform(0, bits)) for bits in (14, 20, 17, 3))
        flags = [rng.random() < chance for chance in (0.9, 0.5, 0.1)]
        case = _C.Problem(IDS[x], IDS[w], batches, m, n, fit_k(k, x, w), *flags)
        for plan in [_C.choose(case, card), *_C.every_plan(case, card)]:
            assert _C.obstacle(case, card, plan) is None, _C.describe(case, plan)
            assert _C.shared_bytes(case, plan) <= 99 * 1024, _C.describe(case, plan)


def test_two_tiles_share_a_multiprocessor():
    for x, w in PAIRS:
        case = problem(x, w, 4096)
        plan = _C.choose(case, RTX_5090)
        assert plan.tokens == 128
        assert 2 * (_C.shared_bytes(case, plan) + 1024) <= RTX_5090.shared_bytes_per_sm, (x, w)


def test_what_keeps_a_product_off_them():
    case = problem("nvfp4", "nvfp4", 64)
    invariant = problem("nvfp4", "nvfp4", 64)
    invariant.invariant = True
    for other, card, reason in [
        (case, UNCHECKED, "block-scaled tensor cores"),
        (problem("nvfp4", "mxfp4", 64), RTX_5090, "no such kernel"),
        (problem("bf16", "nvfp4", 64), RTX_5090, "no such kernel"),
        (problem("nvfp4", "nvfp4", 64, transposed=True), RTX_5090, "other direction"),
        (problem("nvfp4", "nvfp4", 64, k=464, w_aligned=False), RTX_5090, "16 bytes"),
        (problem("nvfp4", "nvfp4", 64, k=0), RTX_5090, "K is 0"),
        (invariant, RTX_5090, None),
    ]:
        assert not native_plans(other, card), reason
        assert not _C.choose(other, card).kernel.name.startswith("blackwell"), reason
        for plan in native_plans(case, RTX_5090) if reason else ():
            assert reason in _C.obstacle(other, card, plan)


@pytest.mark.parametrize(
    ("m", "field", "value", "reason"),
    [
        (16, "tokens", 64, "no such kernel"),
        (16, "tall", True, "tall passes"),
        (16, "stages", 5, "stages"),
        (16, "split", 3, "split"),
        (16, "stripes", 0, "stripes"),
        (4096, "tokens", 256, "no such kernel"),
        (4096, "stages", 1, "stages"),
        (4096, "stages", 5, "stages"),
    ],
)
def test_a_plan_that_cannot_run_says_why(m, field, value, reason):
    case = problem("mxfp8", "mxfp4", m)
    plan = _C.choose(case, RTX_5090)
    setattr(plan, field, value)
    assert reason in _C.obstacle(case, RTX_5090, plan)


@pytest.mark.parametrize(
    ("x", "w", "kind", "steps"),
    [
        ("nvfp4", "nvfp4", "mxf4nvf4", ""),
        ("mxfp4", "mxfp4", "mxf4", ""),
        ("mxfp8_e5m2", "mxfp6_e3m2", "mxf8f6f4", ""),
        ("fp8", "mxfp4", "mxf8f6f4", ""),
        ("mxfp4", "mxfp8", "mxf8f6f4", "expanded to mxfp8"),
        ("mxfp6_e2m3", "mxfp6_e2m3", "mxf8f6f4", "expanded to mxfp8"),
    ],
)
def test_a_plan_names_its_instruction_and_how_x_is_staged(x, w, kind, steps):
    for m, kernel in [(1, "decode"), (4096, "tile")]:
        text = _C.describe(problem(x, w, m), _C.choose(problem(x, w, m), RTX_5090))
        assert text.startswith(f"{kernel}: block-scaled mma.sync ({kind})")
        assert text.partition("; x is first ")[2] == steps


@pytest.fixture
def native(cuda):
    """The device string of a GPU with the native kernels. If they fail their check, so do tests."""
    operand = exact_operand("nvfp4", (8, 64), cuda)
    card = planner_input(operand, operand)[1]
    status, finding = _C.native_status(torch.cuda.current_device())
    if status in (_C.Native.absent, _C.Native.off):
        pytest.skip("needs an sm_120 GPU, or the test build: MXMM_BLACKWELL_MODEL=1")
    assert card.block_scaled_mma, finding
    return cuda


def check_native(x, w, bias=None, *, exact=True, note=""):
    """Checks every native plan and the planner's own against float64, and returns that."""
    case, card = planner_input(x, w)
    plans = native_plans(case, card)
    assert variants(plans) == variants_for(w.format)
    chosen = _C.choose(case, card)
    if chosen.kernel.name.startswith("blackwell"):
        plans.append(chosen)  # only its stripes may be shorter than a pass
    results = {
        f"plan {plan.integers()}: {_C.describe(case, plan)}": linear_with_plan(
            x, w, bias, out_dtype=torch.float32, plan=plan.integers()
        )
        for plan in plans
    }
    product = Product(x, w, bias, exact)
    check_results(results, product, f"{note} {describe(x)} x {describe(w)}")
    return product.expected


def operands(pair, m, n, k, device, make=exact_operand, batch=()):
    return make(pair[0], (*batch, m, k), device, "row"), make(
        pair[1], (*batch, n, k), device, "row"
    )


def filled(format, shape, value, device):
    """Codes that all mean `value`, under scales of 1."""
    spec = SPECS[format]
    codes = pack(encode([value], spec.element).repeat(*shape), format)
    scales = spec.scale and encode([1], spec.scale).repeat(*scales_shape(format, shape))
    return QTensor(format, codes, scales).to(device)


@each(PAIRS)
def test_each_pair(pair, native):
    check_native(*operands(pair, 131, 136, 192, native), exact_operand("bf16", (136,), native))
    check_native(*operands(pair, 5, 70, 576, native, random_operand), exact=False)


@each(BUILT)
def test_sums_that_wrap_every_ring(pair, native):
    """At K = 2880 a last stage is short and each row's scales have another misalignment."""
    for shape in [(1, 160, 2880), (35, 40, 2880), (9, 136, 4096), (70, 24, 5184)]:
        check_native(*operands(pair, *shape, native))


@each(ROUTES)
def test_ragged_shapes_and_batches(pair, native):
    unit = 64 if SPECS[pair[1]].bits == 6 else 32
    for m, n, k in [(1, 1, unit), (3, 7, 3 * unit), (17, 257, 5 * unit), (97, 33, 17 * unit)]:
        check_native(*operands(pair, m, n, k, native))
    check_native(*operands(pair, 2, 1500, 128, native))
    check_native(*operands(pair, 20, 40, 320, native, batch=(3,)))


@each(list(itertools.product(PLAIN, repeat=2)))
def test_fp8_may_end_within_a_block(pair, native):
    for k in (16, 464):
        x, w = operands(pair, 70, 130, k, native)
        check_native(map_parts(LAYOUTS["padded rows"], x), map_parts(LAYOUTS["padded rows"], w))


@each(ROUTES)
def test_each_tensor_in_odd_memory_among_nans(pair, native):
    x, w = operands(pair, 11, 40, 320, native)
    for name, layout in LAYOUTS.items():
        for other in with_each_part(layout, x)[:2]:
            check_native(other, w, note=f"x {name}")
        if w.scales is not None:
            check_native(x, with_each_part(layout, w)[1], note=f"w's scales {name}")

    def in_aligned_rows(part):
        return among_nans(part, row_gap=-part.shape[-1] % 16 + 16)

    # These are read where they lie, so a chunk holds the last scales and then NaNs.
    check_native(map_parts(in_aligned_rows, x), map_parts(in_aligned_rows, w))


def every_code(format, device):
    """One code in each row, among zeros. Each comes 8 times, in consecutive columns."""
    spec = SPECS[format]
    index = torch.arange(8 << spec.bits, device=device)
    columns = (torch.randint(128, (1 << spec.bits,), device=device)[index // 8] + index) % 128
    codes = torch.zeros(len(index), 128, dtype=torch.uint8, device=device)
    codes[index, columns] = (index // 8).to(torch.uint8)
    return QTensor(format, pack(codes, format), exact_operand(format, codes.shape, device).scales)


@each([*BUILT, *((x, "mxfp8") for x in MX if SPECS[x].bits < 8)])
def test_every_code_on_each_side(pair, native):
    check_native(exact_operand(pair[0], (3, 128), native), every_code(pair[1], native))
    check_native(every_code(pair[0], native), exact_operand(pair[1], (3, 128), native))


def every_scale_byte(format, device):
    """Row b has scale byte b on one block, of codes 1 and 1.5, and zeros elsewhere."""
    spec = SPECS[format]
    scales = filled(format, (256, 256), 1, device).scales
    rows = torch.arange(256, device=device)
    blocks = torch.randint(scales.shape[1], (256,), device=device)
    scales[rows, blocks] = rows.to(torch.uint8)
    chosen = torch.arange(256, device=device) // spec.block == blocks[:, None]
    values = torch.randint(2, 4, chosen.shape, device=device) / 2 * chosen
    return QTensor(format, pack(encode(values.cpu(), spec.element), format).to(device), scales)


@each([pair for pair in ROUTES if pair[0] not in PLAIN and pair[1] not in PLAIN])
def test_every_scale_byte_on_each_side(pair, native):
    """With e4m3 half of them are negative. e8m0's ends meet scales that keep the sum in range."""
    for step in (1, -1):
        swept, other = every_scale_byte(pair[::step][0], native), pair[::step][1]
        for rows, scale in [(slice(0, 128), 2.0**8), (slice(128, 256), 2.0**-8)]:
            ones = filled(other, (3, 256), 1, native)
            ones.scales.fill_(encode([scale], SPECS[other].scale).item())
            expected = check_native(*(swept[rows], ones)[::step])
            nans = 1 if SPECS[other].scale is E4M3 or rows.start else 0
            assert expected.isnan().sum() == 3 * nans
            assert expected.float().isfinite().sum() == 3 * (128 - nans)


def test_negative_nvfp4_scales(native):
    x, w = operands(("nvfp4", "nvfp4"), 130, 140, 320, native)
    for operand in (x, w):
        operand.scales.bitwise_or_(torch.randint_like(operand.scales, 2) << 7)
    check_native(x, w)
    check_native(x[:3], w)


@pytest.mark.parametrize("side", [0, 1], ids=["x", "w"])
def test_a_lone_negative_scale_is_seen_wherever_it_lies(side, native):
    """A warp looks for signs among the scales of 64 rows and 128 columns. Each batch has one."""
    places = 64 * 8
    pair = [filled("nvfp4", (places, rows, 128), 1, native) for rows in (64, 8)]
    pair[0].scales.view(places, places).diagonal().bitwise_or_(0x80)
    expected = check_native(*(pair[::-1] if side else pair))
    assert (expected == 96).sum() == 8 * places


@each([pair for pair in ROUTES if pair[1] not in PLAIN])
def test_a_nan_scale_spoils_its_own_row_only_even_over_zeros(pair, native):
    x, w = operands(pair, 70, 40, 192, native)
    for operand in (x, w):
        if operand.scales is not None:
            operand.codes[1::3].zero_()
            operand.scales[1::3, 0] = operand.scales[2::3, -1] = 0xFF
    expected = check_native(x, w)
    assert expected[:, 1].isnan().all()
    assert expected[::3, ::3].isfinite().all()


@each([("fp8", "fp8"), ("mxfp8", "mxfp8")])
def test_sums_keep_small_terms_beside_a_large_one(pair, native):
    x, w = (filled(format, (8, 4096), 1, native) for format in pair)
    x.codes[:, 0] = w.codes[:, 0] = encode([256], E4M3).item()
    assert (check_native(x, w) == 65536 + 4095).all()


@each(ROUTES[:4])
def test_the_epilogue(pair, native):
    for m in (3, 100):
        a, w = operands(pair, m, 160, 128, native)
        bias, c = exact_operand("bf16", (160,), native), exact_operand("fp16", (m, 160), native)
        check_matmul(a, w.mT, out_dtype=torch.bfloat16, bias=bias)
        check_matmul(a, w.mT, bias=bias, alpha=0.5, c=c, beta=-2.0)
        check_packed(a, w.mT, "nvfp4")


def native_launches(function):
    """The names of the native kernels that `function` launches, and its result."""
    function()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        result = function()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events()]
    return [name for name in names if "BlockScaled" in name or "native_tile" in name], result


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8"])
def test_each_entry_point_launches_one(format, native):
    for m, kernel in [(2, "decode_kernel"), (2048, "native_tile_kernel")]:
        a, w, arguments = scaled.problem((format, format), m, 2048, 128, native, exact_operand)
        x = random_operand("bf16", (m, 128), native)
        names, results = native_launches(
            lambda a=a, w=w, x=x, arguments=arguments: [
                mxmm.matmul(a, w.mT),
                mxmm.scaled_mm(**arguments),
                mxmm.linear(x, w, activations=format),
            ]
        )
        assert [kernel in name for name in names] == [True] * 3, names
        assert "block-scaled" in mxmm.explain(x, w, activations=format)
        products = [Product(a, w), Product(a, w), Product(x, w, activations=format)]
        for product, result in zip(products, results, strict=True):
            product.check(result)


@pytest.mark.parametrize("m", [3, 300])
def test_a_captured_chain_of_staging_kernels_follows_its_input(m, native):
    """Quantising, copying scales, widening and multiplying may each overlap the one before."""
    w = random_operand("mxfp4", (1024, 448), native)
    x = random_operand("bf16", (m, 448), native)
    graph, y = capture(lambda: mxmm.linear(x, w, activations="mxfp6_e2m3"))
    for _ in range(5):
        x.normal_()
        graph.replay()
        Product(x, w, activations="mxfp6_e2m3").check(y)
