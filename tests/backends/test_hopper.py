"""The Hopper kernel's plans, which need no GPU, and its pipelines under full load."""

import itertools

import pytest
import torch
from support.cards import HOPPER, problem
from support.harness import check_results
from support.reference import FOLDED, FORMATS, Product, exact_operand

from mxmm import _C
from mxmm._functional.plans import linear_with_plan, planner_input

SHAPES = [(4096, 4096), (28672, 4096), (4096, 14336), (2880, 2880), (1024, 7168)]
FP8_PAIRS = list(itertools.product(["fp8", "fp8_group"], ["fp8", "fp8_block", "fp8_group"]))


def plans_of(case, card=HOPPER):
    return [plan for plan in _C.every_plan(case, card) if plan.kernel.name == "hopper"]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("w", FORMATS)
def test_every_weight_format_gets_it_whatever_the_scales_alignment(w, transposed):
    for x, m, aligned in itertools.product(["bf16", "fp16"], [65, 333, 8192], [True, False]):
        case = problem(x, w, m, 2880, 2880, scales_aligned=aligned, transposed=transposed)
        assert _C.choose(case, HOPPER).kernel.name == "hopper"


@pytest.mark.parametrize(("x", "w"), FP8_PAIRS)
def test_two_fp8_operands_get_fp8_tensor_cores(x, w):
    case = problem(x, w, 4096)
    text = _C.describe(case, _C.choose(case, HOPPER))
    assert text.startswith("hopper: wgmma on fp8 tensor cores")
    assert "x is first" not in text


@pytest.mark.parametrize("w", FOLDED)
def test_scales_are_folded_only_when_the_caller_asks_for_fp8_activations(w):
    for asked in (False, True):
        case = problem("fp8", w, 4096, quantizes_x=asked, fast_accum=True)
        assert {"folded" in _C.describe(case, plan) for plan in plans_of(case)} == {asked}


@pytest.mark.parametrize(("n", "k"), SHAPES)
def test_most_sms_work_at_any_number_of_rows(n, k):
    for m in [*range(65, 1100, 13), 4097]:
        deal = _C.choose(problem("bf16", "nvfp4", m, n, k), HOPPER).deal
        # Eight tiles in the largest clusters fall just short of half of the SMs.
        assert deal.workers * deal.pair >= (64 if deal.cluster == 8 else HOPPER.sms / 2), m


def test_tests_reach_every_way_to_deal_tiles():
    plans = plans_of(problem("bf16", "nvfp4", 70, 1000, 4160))

    def way(plan):
        tiles = -(-70 // plan.tokens) * 8 // plan.deal.pair
        if plan.deal.cluster > 1 or plan.deal.sharers == 0:
            return "cluster" if plan.deal.sharers else "whole"
        return "straddling" if plan.deal.sharers % (tiles % plan.deal.workers) else "aligned"

    ways = {(1, "cluster"), *itertools.product([1, 2], ["whole", "aligned", "straddling"])}
    assert {(plan.deal.pair, way(plan)) for plan in plans} == ways
    narrow = {32, 48, 64, 96, 128, 144, 160}
    assert {plan.tokens for plan in plans if plan.deal.cluster > 3} == narrow | {192}
    assert {plan.tokens for plan in plans if plan.reorders_x} == narrow
    plain = {32, 64, 96, 128, 144, *range(160, 257, 8)}
    assert {plan.tokens for plan in plans if not plan.reorders_x} == plain


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tokens": 72}, "no such kernel"),
        ({"x_stages": 1}, "2 to 8 stages"),
        ({"stages": 9}, "2 to 8 stages"),
        ({"stages": 8, "x_stages": 8}, "shared memory"),
        ({"pair": 3}, "workers"),
        ({"pair": 2}, "workers"),
        ({"workers": 0}, "workers"),
        ({"band": 0}, "band"),
        ({"sharers": 31}, "at most one tile"),
        ({"sharers": 133}, "at least one stage"),
        ({"workers": 32, "sharers": 32}, "at least one stage"),
        ({"cluster": 0}, "1 to 8"),
        ({"cluster": 4}, "one tile"),
    ],
)
def test_a_plan_that_cannot_run_says_why(fields, reason):
    case = problem("bf16", "nvfp4", 64)
    plan = _C.choose(case, HOPPER)
    plan.tokens, plan.stages, plan.x_stages, plan.reorders_x = 64, 3, 3, False
    deal = plan.deal
    deal.pair, deal.workers, deal.sharers, deal.cluster = 1, 132, 132, 1
    assert _C.obstacle(case, HOPPER, plan) is None
    for field, value in fields.items():
        setattr(deal if hasattr(deal, field) else plan, field, value)
    assert reason in _C.obstacle(case, HOPPER, plan)


def test_a_build_without_sm_90a_refuses_it():
    case = problem("bf16", "nvfp4", 4096)
    from_ptx = _C.Device(90, HOPPER.sms, HOPPER.shared_bytes, HOPPER.shared_bytes_per_sm)
    assert "sm_90a" in _C.obstacle(case, from_ptx, _C.choose(case, HOPPER))


@pytest.mark.parametrize("shape", [(2048, 4096, 4096), (1000, 2880, 2880), (64, 4096, 14336)])
@pytest.mark.parametrize(
    ("x_format", "w_format", "how"),
    [
        *(("bf16", w, how) for w in [*FORMATS, "bf16"] for how in ("plain", "transposed")),
        *((x, w, "plain") for x, w in FP8_PAIRS),
        ("fp16", "mxfp4", "plain"),
        *(("bf16", w, how) for w in [*FOLDED, "fp8"] for how in ("rounded", "fast")),
    ],
)
def test_no_stage_is_overwritten_too_early(x_format, w_format, how, shape, cuda):
    """Such a race shows only when every SM works through many stages."""
    m, n, k = shape
    x = exact_operand(x_format, (m, k), cuda)
    w = exact_operand(w_format, (k, n) if how == "transposed" else (n, k), cuda)
    w = w.mT if how == "transposed" else w
    activations = "fp8" if how in ("rounded", "fast") else None
    rounding = {"activations": activations, "fast_accum": how == "fast"}
    if activations:
        # The rows then quantise to 0 and 448, under a scale of 2^-7, and sum exactly.
        x = 3.5 * x.sign()
    case, card = planner_input(x, w, **rounding)
    if not card.has_wgmma:
        pytest.skip("needs Hopper's own kernels")
    product = Product(x, w, exact=True, activations=activations)
    for plan in plans_of(case, card):
        options = {"out_dtype": torch.bfloat16, **rounding, "plan": plan.integers()}
        name = f"{plan.integers()}: {_C.describe(case, plan)}"
        check_results({name: linear_with_plan(x, w, **options)}, product)


@pytest.mark.parametrize(
    ("x_format", "w_format", "how"),
    [
        *(
            (x, w, how)
            for x in ("bf16", "fp16")
            for w in [*FORMATS, x]
            for how in ("plain", "transposed")
        ),
        *(("fp8", w, "plain") for w in ("fp8", "fp8_e5m2", "fp8_block")),
        ("fp8_e5m2", "fp8", "plain"),
        *(("bf16", w, how) for w in [*FOLDED[:-1], "fp8"] for how in ("rounded", "fast")),
    ],
)
def test_every_main_loop_of_a_wide_kernel(x_format, w_format, how, cuda):
    """The tokens that a tile really has pick the loop. K has two runs, and an odd chunk or none."""
    activations = "fp8" if how in ("rounded", "fast") else None
    rounding = {"activations": activations, "fast_accum": how == "fast"}
    for m, k in zip(range(125, 257, 8), itertools.cycle([1152, 1152, 1280]), strict=False):
        x = exact_operand(x_format, (m, k), cuda)
        x = 3.5 * x.sign() if activations else x
        w = exact_operand(w_format, (k, 160) if how == "transposed" else (136, k), cuda)
        w = w.mT if how == "transposed" else w
        case, card = planner_input(x, w, **rounding)
        if not card.has_wgmma:
            pytest.skip("needs Hopper's own kernels")
        plans = [plan for plan in plans_of(case, card) if plan.tokens == 256]
        options = {"out_dtype": torch.bfloat16, **rounding}
        results = {
            f"{p.integers()}: {_C.describe(case, p)}": linear_with_plan(
                x, w, **options, plan=p.integers()
            )
            for p in plans
        }
        assert results
        check_results(results, Product(x, w, exact=True, activations=activations))


@pytest.mark.parametrize("pair", [1, 2])
def test_any_number_of_workers_shares_the_last_round(pair, cuda):
    """Tiles get one leader or several, and a tail may span several tiles or part of one."""
    x, w = exact_operand("bf16", (100, 1280), cuda), exact_operand("fp8", (768, 1280), cuda)
    case, card = planner_input(x, w)
    if not card.has_wgmma:
        pytest.skip("needs Hopper's own kernels")
    plan = next(p for p in plans_of(case, card) if p.tokens == 64 and p.deal.cluster == 1)
    results = {}
    for workers in range(2, 61):
        plan.deal.pair, plan.deal.workers, plan.deal.sharers = pair, workers, workers
        if _C.obstacle(case, card, plan) is None:
            y = linear_with_plan(x, w, out_dtype=torch.float32, plan=plan.integers())
            results[f"{plan.integers()}: {_C.describe(case, plan)}"] = y
    assert len(results) > 50
    check_results(results, Product(x, w, exact=True))


def test_sums_are_carried_in_bf16_only_while_k_is_short_and_bits_may_vary():
    def widest(k=32768, invariant=False, **flags):
        case = problem("fp8", "nvfp4", 4096, k=k, quantizes_x=True, **flags)
        case.invariant = invariant
        return max(plan.tokens for plan in [*plans_of(case), _C.choose(case, HOPPER)])

    assert widest() == widest(65536, fast_accum=True) == 256
    assert widest(32768 + 256) == widest(invariant=True) == 160


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("m", [1, 16, 17, 25, 33, 49, 64, 73, 81, 161, 230])
def test_large_clusters_share_out_any_number_of_tokens(m, out_dtype, cuda):
    """Each M ends some tile at or just past the middle, where its tokens change owner."""
    x = exact_operand("bf16", (m, 2304), cuda)
    w = exact_operand("nvfp4", (200, 2304), cuda, "row")
    bias = exact_operand("bf16", (200,), cuda)
    case, card = planner_input(x, w)
    if not card.has_wgmma:
        pytest.skip("needs Hopper's own kernels")
    results = {}
    for plan in [plan for plan in plans_of(case, card) if plan.deal.cluster > 3]:
        tiles = plan.deal.workers // plan.deal.cluster
        for size in range(4, plan.deal.cluster + 1):
            plan.deal.cluster = size
            plan.deal.workers = plan.deal.sharers = tiles * size
            y = linear_with_plan(x, w, bias, out_dtype=out_dtype, plan=plan.integers())
            results[f"{plan.integers()}: {_C.describe(case, plan)}"] = y
    assert len(results) > 30
    check_results(results, Product(x, w, bias, exact=True))
