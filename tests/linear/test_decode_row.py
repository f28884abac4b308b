"""The kernel for a lone row of x. Other files reach it too, wherever N is a multiple of 4."""

import pytest
import torch
from support.cards import CARDS, HOPPER, IDS, problem
from support.harness import among_nans, check_results, map_parts
from support.reference import Product, exact_operand, random_operand

import mxmm
from mxmm import _C, QTensor
from mxmm._functional.plans import linear_with_plan, planner_input

PAIRS = [("bf16", "nvfp4"), ("fp16", "nvfp4"), ("bf16", "mxfp4")]
every_pair = pytest.mark.parametrize(("dtype", "format"), PAIRS)


def row_plans(x, w):
    """With one stripe, with a quad each, and with uneven ones; and with other hints."""
    found, n = planner_input(x, w), w.shape[-2]
    sample = next(p for p in _C.every_plan(*found) if p.kernel == _C.Kernel.decode_row)
    plans = {}
    for at, stripes in enumerate([1, 2, 7, 132, n // 8, n // 4]):
        plan = _C.Plan(sample.integers())
        plan.stripes, plan.lead, plan.prefetch_kib = stripes, at, [0, 7, 64][at % 3]
        if _C.obstacle(*found, plan) is None:
            plans[f"plan {plan.integers()}: {_C.describe(found[0], plan)}"] = plan.integers()
    assert plans
    return plans


def check(x, w, bias=None, exact=True):
    results = {
        name: linear_with_plan(x, w, bias, out_dtype=torch.float32, plan=plan)
        for name, plan in row_plans(x, w).items()
    }
    check_results(results, Product(x, w, bias, exact), f"{list(w.shape)}")
    return torch.stack(list(results.values()))


@every_pair
def test_rows_of_any_length(dtype, format, cuda):
    """From one piece, through each tail of a slab, to more slabs than a turn takes."""
    for k in (32, 64, 96, 128, 160, 1056, 2880, 4096, 16384, 16416, 20000):
        for n in (4, 36, 500 if k < 3000 else 44):
            shapes = [(dtype, (1, k)), (format, (n, k)), (dtype, (n,))]
            operands = (exact_operand(*each, cuda, "row") for each in shapes)
            check(*(map_parts(among_nans, each) for each in operands))


@every_pair
def test_the_bits_do_not_depend_on_the_stripes(dtype, format, cuda):
    x, w = random_operand(dtype, (1, 2880), cuda), random_operand(format, (440, 2880), cuda)
    results = check(x, w, exact=False)
    assert len(results) > 3
    assert (results == results[0]).all()


@every_pair
def test_batches_and_slices_of_rows(dtype, format, cuda):
    """Their scales begin at any byte."""
    x, w = exact_operand(dtype, (3, 2, 1056), cuda), exact_operand(format, (3, 68, 1056), cuda)
    check(x, w)
    for first in range(8):
        check(x[0, :1], w[1][first : first + 60])


@every_pair
def test_a_nan_scale_stays_in_its_row(dtype, format, cuda):
    """A row's last slab reaches past its end, to where the next row's first scale lies."""
    x, w = exact_operand(dtype, (1, 160), cuda), exact_operand(format, (64, 160), cuda)
    scales = w.scales.clone()
    scales[1::3, 0] = 0xFF
    results = check(x, QTensor(format, w.codes, scales))
    assert (results.isnan() == (torch.arange(64, device=cuda) % 3 == 1)).all()


def test_a_weight_with_gaps_goes_to_the_decode_kernel(cuda):
    x, w = exact_operand("bf16", (1, 1024), cuda), exact_operand("nvfp4", (64, 2048), cuda)
    halves = w.codes[:, :512], w.scales[:, :64]
    for codes, scales in [(halves[0].contiguous(), halves[1]), (halves[0], halves[1].contiguous())]:
        part = QTensor("nvfp4", codes, scales)
        assert _C.Kernel.decode_row not in {
            p.kernel for p in _C.every_plan(*planner_input(x, part))
        }
        Product(x, part, exact=True).check(mxmm.linear(x, part))


def test_where_the_planner_takes_it():
    def takes(case, card=HOPPER):
        return _C.choose(case, card).kernel == _C.Kernel.decode_row

    for dtype, format in PAIRS:
        assert takes(problem(dtype, format, 1, 5120, 2880))
        assert takes(_C.Problem(IDS[dtype], IDS[format], 32, 4, 5760, 2880, grouped=True))
    invariant = problem("bf16", "nvfp4", 1)
    invariant.invariant = True
    others = [invariant, problem("bf16", "nvfp4", 2), problem("bf16", "nvfp4", 1, 50257)]
    others += [problem("fp16", "mxfp4", 1), problem("bf16", "fp8", 1)]
    others += [problem("bf16", "nvfp4", 1, w_contiguous=False)]
    others += [problem("bf16", "nvfp4", 1, 57344, 8192)]  # its scales outgrow shared memory
    assert not any(map(takes, others))
    assert not takes(problem("bf16", "nvfp4", 1), CARDS["RTX 4090"])
