"""Detours: which one each card takes, their workspaces, and the values at the ends of their range.

The tests of linear, matmul and grouped_linear also run every detour, in small slices.
"""

import itertools
import math
import random
import threading

import pytest
import torch
from support.cards import CARDS, HOPPER, IDS, every_card, problem
from support.harness import LAYOUTS, capture, check_linear, map_parts, run_plans
from support.reference import (
    FOLDED,
    FORMATS,
    Product,
    assert_within,
    constant,
    decode,
    exact_activations,
    exact_operand,
    fit_k,
    fold,
    random_operand,
)

import mxmm
from mxmm import _C, QTensor
from mxmm._functional.plans import describe_plan, linear_with_plan, planner_input

B200 = _C.Device(100, 148, 232_448, 233_472)
MX = [name for name in FOLDED if name != "nvfp4"]


def way(*args, card=HOPPER, invariant=False, **flags):
    case = problem(*args, **flags)
    case.invariant = invariant
    detour = _C.choose_detour(case, card)
    return detour and detour.way.name


def forced(x, w, name, by_torch=False, **options):
    """`linear` on that detour, with slices of their usual size."""
    found = planner_input(x, w, None, options.get("activations"))
    plan = _C.sized_detour(found[0], getattr(_C.Way, name), by_torch).integers()
    return linear_with_plan(x, w, plan=plan, **options)


@every_card
def test_no_long_sum_is_left_to_the_general_kernel(card):
    flags = itertools.product(IDS, IDS, [1, 100, 4096], *[[False, True]] * 3)
    for x, w, m, transposed, row_scales, invariant in flags:
        case = problem(x, w, m, transposed=transposed, w_row_scales=row_scales and w in FORMATS)
        case.invariant = invariant
        assert not describe_plan(case, card).startswith("general"), (x, w, m, transposed)


@every_card
def test_under_invariance_neither_detour_nor_slices_of_w_depend_on_the_rows(card):
    rng = random.Random(0)
    for _ in range(300):
        x, w = rng.choice([*IDS]), rng.choice([*IDS])
        n, k = int(2 ** rng.uniform(4, 18)), fit_k(int(2 ** rng.uniform(4, 15)), x, w)
        flags = {"w_aligned": rng.random() < 0.5, "transposed": rng.random() < 0.3}
        choices = set()
        for m in (1, 100, 700, 5000, 100_000):
            case = problem(x, w, m, n, k, quantizes_x=x == "fp8", **flags)
            case.invariant = True
            detour = _C.choose_detour(case, card)
            choices.add(detour and (detour.way.name, detour.outputs))
            assert not describe_plan(case, card).startswith("torch")
        assert len(choices) == 1, (x, w, n, k, choices)


@pytest.mark.parametrize("w", FOLDED)
def test_which_cards_fold_through_a_workspace(w):
    for name, card in CARDS.items():
        on_hopper = "fp4" not in w
        folds = name in ("RTX 4090", "RTX 5090") or (card.has_wgmma and on_hopper)
        options = {"card": card, "quantizes_x": True}
        assert (way("fp8", w, 4096, **options) == "fold") == folds, name
        assert way("fp8", w, 64, **options) is None
        assert (way("fp8", w, 8192, **options) == "fold") == (folds or card.has_wgmma), name
        assert way("fp8", w, 4096, card=card) != "fold", "the caller's packed x stays exact"
        if folds:
            exact, rounded = problem("bf16", w, 4096), problem("fp8", w, 4096, quantizes_x=True)
            assert _C.rounding_pays(exact, rounded, card)
            assert "on fp8 tensor cores" in describe_plan(rounded, card)


def test_only_cards_whose_instructions_we_lack_go_to_torch():
    for x, w, transposed in itertools.product(["bf16", "fp16"], FOLDED, [False, True]):
        for card in [B200, *CARDS.values()]:
            lacks = card in (B200, CARDS["H100 from PTX"])
            for m in (64, 4096):
                text = describe_plan(problem(x, w, m, transposed=transposed), card)
                assert text.startswith("torch") == (lacks and m > 64), text
    # bf16 cannot hold a code times an fp32 scale.
    assert way("bf16", "fp8_block", 4096, card=B200) is None


def fp32_patterns(count, device):
    """Every exponent, the subnormals' too, under random and extreme mantissas."""
    mantissas = torch.randint(2**23, (count,))
    edges = torch.tensor([0, 1, 2**23 - 1, 2**16 - 1, 2**16, 2**15, 2**15 + 2**7, 2**8 - 1])
    mantissas[: 8 * 255] = edges.repeat_interleave(255)
    bits = (torch.arange(count) % 255) << 23 | mantissas
    return (bits - (torch.randint(2, (count,)) << 31)).int().view(torch.float32).to(device)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("rows", [8, 200])
def test_planes_keep_every_bit_of_fp32(rows, transposed, cuda):
    x, eye = fp32_patterns(rows * 512, cuda).view(rows, 512), torch.eye(512, device=cuda)
    for w in (QTensor("fp8", eye.to(torch.float8_e4m3fn).view(torch.uint8)), eye):
        assert_within(forced(x, w.mT if transposed else w, "planes"), x.double())
    assert_within(forced(eye, x, "planes"), x.double().T)


@pytest.mark.parametrize("rows", [1, 40])
def test_planes_give_inf_and_nan_as_fp32_does(rows, cuda):
    nan_in_low_bits = torch.tensor([0x7F800001]).int().view(torch.float32)
    values = torch.tensor([math.inf, -math.inf, math.nan, 0, 1, -1.1, 2.0**-149, 3e38])
    values = torch.cat([values, nan_in_low_bits])
    x = torch.zeros(rows * len(values), 512, device=cuda)
    x[:, 7] = values.repeat(rows)
    w = torch.zeros(6, 512, device=cuda)
    w[:, 7] = torch.tensor([math.inf, -math.inf, math.nan, 0, 1, -1])
    packed = QTensor("fp8_e5m2", w.to(torch.float8_e5m2).view(torch.uint8))
    for right in (packed, w):
        assert_within(forced(x, right, "planes"), x[:, 7:8].double() * w[:, 7].double())


def test_fp32_keeps_its_accuracy_across_fp32_scales(cuda):
    x, w = random_operand("fp32", (70, 512), cuda), random_operand("fp8_group", (512, 200), cuda)
    assert "planes" in mxmm.explain(x, w, op="matmul")
    Product(x, w.mT).check(mxmm.matmul(x, w))


@pytest.mark.parametrize("by_torch", [False, True])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("format", MX)
def test_scales_beyond_fp16_s_range_are_still_exact(format, transposed, by_torch, cuda):
    """x picks single weights, so the smallest count as much as the largest."""
    x = torch.eye(256, dtype=torch.float16, device=cuda)
    for low, high in [(60, 64), (180, 184), (100, 150)]:
        w = random_operand(format, (256, 256), cuda)
        w.scales.random_(low, high)
        w = w.mT if transposed else w
        y = forced(x, w, "halves", by_torch, out_dtype=torch.float32)
        assert_within(y, decode(w).T, note=f"scale bytes {low} to {high}")
        if not transposed:
            assert_within(forced(w, x, "halves", by_torch, out_dtype=torch.float32), decode(w))


@pytest.mark.parametrize("format", FOLDED)
def test_a_workspace_holds_the_values_that_the_kernel_folds(format, cuda):
    w = random_operand(format, (200, 1024), cuda, "row")
    w.scales.random_(*((0, 127) if format == "nvfp4" else (100, 130)))
    w.scales[:50] //= 2
    w.scales[7, 3] = 0xFF
    x = 448 * torch.eye(1024, dtype=torch.bfloat16, device=cuda)
    if planner_input(x, w)[1].arch < 89:
        pytest.skip("needs FP8 tensor cores")
    y = forced(x, w, "fold", activations="fp8", out_dtype=torch.float32)
    expected = 448 * fold(w).T
    assert y[:, 7].isnan().all()
    assert_within(y, expected, expected.abs() * 2.0**-22)


def test_torch_s_matmul_neither_overflows_nor_rounds_twice(cuda):
    w = constant("nvfp4", (136, 2048), 6, cuda, [0x7E], 2.0**-16)
    x, bias = torch.ones(40, 2048, dtype=torch.float16, device=cuda), torch.zeros(136, device=cuda)
    assert (forced(x, w, "expand", True) == 84).all()
    x[:, 0] += 2.0**-4  # which adds less than fp16's last place, and all else is taken away
    assert (forced(x, w, "expand", True, bias=bias - 84) == 2688 * 2.0**-20).all()


def test_torch_s_matmul_is_called_and_what_it_cannot_do_is_done_here(cuda, monkeypatch):
    x, w = exact_operand("fp16", (40, 512), cuda), exact_operand("nvfp4", (136, 512), cuda, "row")
    product, results = Product(x, w, exact=True), []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as trace:
        results.append(forced(x, w, "expand", True))
    assert "aten::bmm" in {event.name for event in trace.events()}

    def replay():  # in a thread that has no cuBLAS handle, and then in one that has
        graph, y = capture(lambda: forced(x, w, "expand", True))
        graph.replay()
        results.append(y.clone())

    thread = threading.Thread(target=replay)
    thread.start()
    thread.join()
    replay()
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_fp16_accumulation", True)
    results.append(forced(x, w, "expand", True))
    assert len(results) == 4
    for y in results:
        product.check(y)


@pytest.mark.parametrize("n", [385, 388, 392])
def test_slices_of_an_output_whose_rows_are_not_aligned(n, cuda):
    x, w = exact_operand("bf16", (150, 272), cuda), exact_operand("nvfp4", (n, 272), cuda, "row")
    assert sum(" slices" in name for name in run_plans(x, w)) >= 3
    for dtype in (torch.bfloat16, torch.float32):
        check_linear(x, w, exact_operand("bf16", (n,), cuda), dtype, exact=True)


LARGE = {  # x, w, M, activations, and what explain says
    "copy": ("bf16", "fp8", 3, None, "copied into aligned rows"),
    "planes": ("fp32", "nvfp4", 600, None, "three bf16 planes"),
    "halves": ("fp16", "mxfp8", 600, None, "expanded to fp16"),
    "swap": ("fp8_group", "mxfp8", 600, None, "swapped"),
    "fold": ("bf16", "mxfp6_e2m3", 1536, "fp8", "first folded"),
}


@pytest.mark.parametrize("case", LARGE.values(), ids=LARGE)
def test_workspaces_are_bounded_and_safe_in_graphs_and_streams(case, roomy_cuda):
    x_format, w_format, m, activations, words = case
    n, k = 65536 + 40, 4096
    make = exact_activations if activations else exact_operand
    xs = [make(x_format, (m, k), roomy_cuda) for _ in range(2)]
    w = map_parts(lambda t: t.repeat(8, 1), exact_operand(w_format, (n // 8, k), roomy_cuda))
    if m < 16:
        w = QTensor(w.format, LAYOUTS["one element in"](w.codes))

    def call(x):
        return mxmm.linear(x, w, activations=activations, out_dtype=torch.bfloat16)

    text = mxmm.explain(xs[0], w, activations=activations)
    assert words in text
    assert " slices" in text or not text.startswith("hopper")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    ys = [call(xs[0])]
    extra = torch.cuda.max_memory_allocated() - before - ys[0].nbytes
    assert extra < 3 * _C.workspace_bytes < w.shape[0] * k
    ys.append(call(xs[1]))
    for x, y in zip(xs, ys, strict=True):
        expected = Product(x, w[: n // 8], exact=True).expected
        assert torch.equal(y, expected.bfloat16().repeat(1, 8))

    graph, replayed = capture(lambda: call(xs[0]))
    streams, results = [torch.cuda.Stream() for _ in xs], []
    torch.cuda.synchronize()
    for _ in range(2):
        for stream, x in zip(streams, xs, strict=True):
            with torch.cuda.stream(stream):
                results.append(call(x))
        graph.replay()
    torch.cuda.synchronize()
    assert all(map(torch.equal, [*results, replayed], ys * 3))


@pytest.mark.parametrize("x_format", ["fp32", "fp8_group"])
def test_planes_are_batch_invariant(x_format, cuda):
    x, w = random_operand(x_format, (300, 2048), cuda), random_operand("nvfp4", (264, 2048), cuda)
    with mxmm.batch_invariant():
        assert "planes" in mxmm.explain(x, w)
        whole = mxmm.linear(x, w, out_dtype=torch.float32)
        for rows in (slice(5, 6), slice(100, 170)):
            assert torch.equal(mxmm.linear(x[rows], w, out_dtype=torch.float32), whole[rows])


@pytest.mark.parametrize("format", FORMATS)
def test_a_detour_that_cannot_be_taken_is_refused(format, cuda):
    x, w = exact_operand("bf16", (4, 256), cuda), exact_operand(format, (8, 256), cuda)
    for name in ("halves", "fold", "planes", "swap", "torch"):
        with pytest.raises(RuntimeError, match="plan cannot run"):
            forced(x, w, name)
