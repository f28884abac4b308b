"""The planner is a pure function, so every card's plans can be checked without a GPU."""

import itertools
import math
import random

import pytest
import torch
from support.cards import CARDS, H100, IDS, every_card, problem
from support.reference import fit_k, random_operand

import mxmm
from mxmm import _C
from mxmm._functional.plans import every_plan, linear_with_plan

DECODE = {"decode", "decode_row"}
PACKED = [format.name for format in _C.formats if not format.dense]


def kernel(*args, card=H100, **kwargs):
    return _C.choose(problem(*args, **kwargs), card).kernel.name


def chosen(*args, card=H100, **kwargs):
    case = problem(*args, **kwargs)
    return _C.describe(case, _C.choose(case, card))


def random_problems(count):
    rng = random.Random(0)
    for _ in range(count):
        w = rng.choice(list(IDS))
        x = rng.choice([*PACKED, *([w] * 7 if w not in PACKED else ["bf16", "fp16", "fp32"] * 3)])
        m, n, k, batches = (int(2 ** rng.uniform(0, bits)) for bits in (14, 20, 17, 3))
        flags = [rng.random() < chance for chance in (0.9, 0.5, 0.25, 0.3)]
        quantizes_x = x == "fp8" and rng.random() < 0.5
        yield _C.Problem(IDS[x], IDS[w], batches, m, n, fit_k(k, x, w), *flags, quantizes_x)
        if x not in PACKED and rng.random() < 0.3:
            groups = int(2 ** rng.uniform(0, 10))
            yield _C.Problem(IDS[x], IDS[w], groups, m, n, fit_k(k, w), *flags[:3], grouped=True)


@every_card
def test_plans_fit_the_card(card):
    for case in random_problems(1500):
        for plan in [_C.choose(case, card), *_C.every_plan(case, card)]:
            text = _C.describe(case, plan)
            assert _C.obstacle(case, card, plan) is None, text
            assert _C.shared_bytes(case, plan) <= card.shared_bytes, text
            assert plan.split == 1 or card.arch >= 90, text
            assert "fp8 tensor cores" not in text or card.arch >= 89, text


def test_a_remembered_plan_is_the_one_that_would_be_chosen():
    """Each case differs from the last in one field, and there are more than a thread remembers."""
    cards = [*CARDS.values(), _C.Device(120, 170, 101_376, 102_400, block_scaled_mma=True)]
    formats = [IDS["fp8"], IDS["bf16"]], [IDS["mxfp4"], IDS["fp8"]]
    choices = [*formats, [1, 4], [1, 9, 99], [256, 4096], [512, 8192], *[[False, True]] * 10, cards]
    rng, fields = random.Random(0), [options[0] for options in choices]
    for _ in range(20_000):
        at = rng.randrange(len(fields))
        fields[at] = rng.choice(choices[at])
        *given, invariant, in_n, card = fields
        case = _C.Problem(*given)
        case.invariant, case.invariant_in_n = invariant, in_n
        assert _C.choose_or_recall(case, card).integers() == _C.choose(case, card).integers()


@pytest.mark.parametrize("batches", [140, 180, 270, 600])
def test_many_batches_get_blocks_short_enough_to_even_out(batches):
    plan = _C.choose(_C.Problem(IDS["bf16"], IDS["fp8"], batches, 16, 4096, 4096), H100)
    waves = batches * plan.stripes * plan.split / (2 * H100.sms)
    assert waves / math.ceil(waves) > 0.9


@every_card
def test_the_general_kernel_is_chosen_only_where_no_other_runs(card):
    for at, case in enumerate(random_problems(1500)):
        kernels = {plan.kernel.name for plan in _C.every_plan(case, card)}
        case.invariant = at % 4 == 0
        plan = _C.choose(case, card)
        assert plan.kernel.name != "general" or kernels <= {"general", "few_rows"}, (at, kernels)


@every_card
@pytest.mark.parametrize("w", PACKED)
def test_16_bit_activations_always_get_tensor_cores(card, w):
    many = "hopper" if card.has_wgmma else "tile"
    for x, k, aligned in itertools.product(["bf16", "fp16"], [576, 2880, 8192], [True, False]):
        options = {"card": card, "k": k, "scales_aligned": aligned}
        assert {kernel(x, w, m, **options) for m in range(1, 17)} <= DECODE
        assert {kernel(x, w, m, **options) for m in range(17, 600, 13)} <= {"decode", many}
        assert kernel(x, w, 4096, **options) == many


@pytest.mark.parametrize(
    ("x", "w", "flags"),
    [
        ("fp32", "nvfp4", {}),
        ("fp32", "fp32", {}),
        ("fp8_block", "nvfp4", {}),
        ("mxfp4", "fp16", {}),  # fp16 can't hold MX values, and the weight must not be converted
        ("bf16", "nvfp4", {"k": 0}),
    ],
)
def test_what_tensor_cores_cannot_take_as_it_is_has_only_the_general_kernel(x, w, flags):
    assert {kernel(x, w, m, **flags) for m in (9, 64, 4096)} == {"general"}


def test_without_fp8_tensor_cores_activations_are_expanded_only_for_many_rows():
    texts = [chosen("fp8", "fp8_e5m2", m, card=CARDS["A100"]) for m in (1, 16, 4096)]
    assert ["expanded" in text for text in texts] == [False, False, True]


@pytest.mark.parametrize("card", ["RTX 4090", "RTX 5090"])
@pytest.mark.parametrize("x", ["fp8", "fp8_e5m2", "fp8_group", "fp8_block"])
@pytest.mark.parametrize("w", ["fp8", "fp8_e5m2", "fp8_block", "fp8_group"])
def test_two_fp8_operands_get_fp8_tensor_cores(card, x, w):
    for m in (256, 4096):
        text = chosen(x, w, m, card=CARDS[card], scales_aligned=False)
        assert "fp8 tensor cores" in text
        assert "16" not in text.partition("expanded")[2]
    assert kernel(x, w, 1, card=CARDS[card]) == (
        "decode" if x in ("fp8", "fp8_e5m2") else "fp8_tile"
    )


@every_card
def test_tests_reach_the_fp8_tile_wherever_it_runs(card):
    plans = _C.every_plan(problem("fp8_group", "fp8_block", 33), card)
    tokens = {plan.tokens for plan in plans if plan.kernel.name == "fp8_tile"}
    assert tokens == ({64, 128} if card.arch >= 89 else set())
    assert (kernel("fp8_group", "fp8_block", 33, card=card) == "general") == (card.arch < 89)


@every_card
@pytest.mark.parametrize("w", [*PACKED, "bf16", "fp16"])
def test_transposed_weights_get_tensor_cores_for_any_length_of_sum(card, w):
    for x in ["bf16", "fp16", "fp8"] if w in PACKED else [w, "fp8"]:
        for m, k, row_scales in itertools.product([1, 4096], [1, 131, 4096], {False, w in PACKED}):
            flags = {"transposed": True, "w_row_scales": row_scales, "scales_aligned": False}
            case = problem(x, w, m, 2880, k, **flags)
            assert _C.choose(case, card).kernel.name != "general"
            kernels = {plan.kernel.name for plan in _C.every_plan(case, card)}
            assert "transposed" in kernels
            assert not kernels & {*DECODE, "tile", "fp8_tile"}


@pytest.mark.parametrize(
    ("x", "w", "flags"),
    [
        ("fp32", "nvfp4", {}),
        ("fp8_group", "fp8", {}),
        ("mxfp4", "fp16", {}),
        ("bf16", "nvfp4", {"k": 0}),
    ],
)
def test_other_transposed_problems_have_only_the_general_kernel(x, w, flags):
    text = chosen(x, w, 64, transposed=True, w_row_scales=w in PACKED, **flags)
    assert text.startswith("general")
    assert "x is first" not in text


@pytest.mark.parametrize(
    ("x", "w", "row_scales", "steps"),
    [
        ("bf16", "mxfp4", False, ""),
        ("fp16", "nvfp4", False, ""),
        ("fp16", "mxfp4", False, "split into two bf16 planes"),
        ("fp16", "fp8_block", False, "split into two bf16 planes"),
        ("bf16", "fp8", True, "multiplied by the weight's row scales"),
        (
            "fp16",
            "fp8",
            True,
            "multiplied by the weight's row scales, then split into two bf16 planes",
        ),
        ("fp8", "fp8", False, "expanded to fp16"),
        ("fp8", "fp8", True, "expanded to bf16, then multiplied by the weight's row scales"),
    ],
)
def test_how_x_is_staged_for_a_transposed_weight(x, w, row_scales, steps):
    text = chosen(x, w, 64, card=CARDS["A100"], transposed=True, w_row_scales=row_scales)
    assert text.partition("; x is first ")[2] == steps


@every_card
def test_plans_say_that_x_is_quantised(card):
    case = problem("fp8", "mxfp4", 64, quantizes_x=True)
    assert all("quantised to fp8" in _C.describe(case, plan) for plan in _C.every_plan(case, card))


@pytest.mark.parametrize(("n", "k"), [(512, 7168), (1024, 4096), (4096, 4096), (28672, 4096)])
@pytest.mark.parametrize("m", [1, 16])
def test_decode_occupies_much_of_the_card_however_narrow_the_matrix(m, n, k):
    plan = _C.choose(problem("bf16", "nvfp4", m, n, k), H100)
    assert plan.stripes * plan.split >= 0.45 * H100.sms


@every_card
@pytest.mark.parametrize("w", PACKED)
def test_groups_get_a_tile_that_suits_their_usual_size(card, w):
    for rows, most in [(4, 16), (512, 16), (2048, 32)]:
        plan = _C.choose(_C.Problem(IDS["bf16"], IDS[w], 128, rows, 1536, 2048, grouped=True), card)
        assert plan.kernel.name in {*DECODE, "hopper"}
        assert plan.tokens <= most
    plan = _C.choose(_C.Problem(IDS["bf16"], IDS[w], 128, 32768, 1536, 2048, grouped=True), card)
    assert plan.kernel.name == ("hopper" if card.has_wgmma else "tile")


def test_tests_reach_every_variant():
    plans = _C.every_plan(problem("bf16", "nvfp4", 33), H100)
    assert {(plan.kernel.name, plan.tokens) for plan in plans} == {
        *(("general", tokens) for tokens in (16, 64)),
        *(("decode", tokens) for tokens in (8, 16, 32)),
        *(("tile", tokens) for tokens in (64, 128, 256)),
    }
    assert {plan.split for plan in plans} == {1, 2, 4, 8}
    assert {plan.tokens for plan in plans if plan.tall} == {8, 16}


@pytest.mark.parametrize(
    ("field", "value", "reason"),
    [
        ("tokens", 0, "no such kernel"),
        ("tokens", 64, "no such kernel"),
        ("stages", 1, "stages"),
        ("stages", 5, "stages"),
        ("split", 3, "split"),
        ("stripes", 0, "stripes"),
        ("stripes", 257, "stripes"),
        ("stripes", 63, "one pass"),
    ],
)
def test_a_plan_that_cannot_run_says_why(field, value, reason):
    case = problem("bf16", "nvfp4", 16)
    plan = _C.choose(case, H100)
    plan.split, plan.stripes = 2, 64
    assert _C.obstacle(case, H100, plan) is None
    setattr(plan, field, value)
    assert reason in _C.obstacle(case, H100, plan)


def test_a_tile_too_large_for_the_card_is_refused():
    case = problem("bf16", "nvfp4", 4096)
    assert "shared memory" in _C.obstacle(case, CARDS["RTX 4090"], _C.choose(case, H100))


def test_the_op_refuses_a_forced_plan_that_cannot_run(cuda):
    x, w = random_operand("bf16", (1, 64), cuda), random_operand("nvfp4", (8, 64), cuda)
    plan = every_plan(x, w)[-1]
    with pytest.raises(RuntimeError, match="no such kernel"):
        linear_with_plan(x.float(), w, plan=plan)
    with pytest.raises((RuntimeError, ValueError), match="malformed"):
        linear_with_plan(x, w, plan=plan[:-1])


@every_card
@pytest.mark.parametrize("transposed", [False, True])
def test_a_weight_with_odd_rows_is_copied_for_the_tensor_cores(transposed, card):
    for w, m in itertools.product(["nvfp4", "fp8", "bf16"], [9, 64, 4096]):
        case = problem("bf16", w, m, 1152, 4304, w_aligned=False, transposed=transposed)
        assert "w is first copied" in _C.describe(case, _C.choose(case, card))


@every_card
def test_a_dense_weight_is_not_rewritten_for_a_few_rows(card):
    for dtype, aligned in [("fp32", True), ("fp32", False), ("bf16", False), ("fp16", False)]:
        case = problem(dtype, dtype, 2, w_aligned=aligned)
        assert _C.choose(case, card).kernel.name == "few_rows"
        assert _C.choose_detour(case, card) is None
    assert kernel("bf16", "bf16", 2, card=card) == "decode"


def test_explain_names_the_kernel(device):
    def first_word(m, dtype=torch.bfloat16):
        x = torch.zeros(m, 256, dtype=dtype, device=device)
        return mxmm.explain(x, random_operand("nvfp4", (4096, 256), device)).partition(":")[0]

    words = [first_word(1), first_word(2048), first_word(1, torch.float32), first_word(0)]
    on_gpu = [["decode", many, "general", "none"] for many in ("tile", "hopper")]
    assert words in (on_gpu if device == "cuda" else [["cpu"] * 4])


def test_explain_says_what_is_done_to_the_operands(cuda):
    x, w = random_operand("bf16", (1, 464), cuda), random_operand("nvfp4", (8, 464), cuda)
    assert "w is first copied" in mxmm.explain(x, w)
    assert "w is first copied" in mxmm.explain(x[:, :8], w, op="matmul")
    assert "three bf16 planes" in mxmm.explain(x.float(), w)


def test_explain_checks_its_arguments(device):
    x, w = random_operand("bf16", (1, 64), device), random_operand("fp8", (8, 64), device)
    with pytest.raises(RuntimeError, match="K = 32"):
        mxmm.explain(x[:, :32], w)
    with pytest.raises(RuntimeError, match="bias has shape"):
        mxmm.explain(x, w, x[0])
    with pytest.raises(ValueError, match="meta device"):
        mxmm.explain(x.to("meta"), w.to("meta"))
