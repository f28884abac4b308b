"""The GPU kernels where they lack something: their machine code, the whole card, roomy operands."""

import contextlib

import pytest
import torch
from support.cards import HOPPER, problem
from support.harness import check_linear, map_parts, run_python
from support.matmul_harness import check_matmul
from support.reference import exact_operand, random_operand

import mxmm
from mxmm import _C
from mxmm._functional.plans import planner_input

# Only copies reach the GPU from torch, whose own kernels have no PTX for most cards.
FROM_PTX = """
import mxmm, torch
from support.harness import map_parts
from support.reference import Product, exact_operand

x, w = exact_operand("bf16", (200, 256)), exact_operand("bf16", (136, 256))
try:
    y = mxmm.linear(x.cuda(), w.cuda())
except RuntimeError as error:
    print(error)
else:
    Product(x, w, exact=True).check(y.cpu())
    print(mxmm.explain(x.cuda(), w.cuda()))
"""


def test_with_no_machine_code_for_the_card(cuda, monkeypatch):
    """As on a B200, where the Hopper kernel is in the build and cannot load."""
    monkeypatch.setenv("CUDA_FORCE_PTX_JIT", "1")
    result = run_python("-c", FROM_PTX)
    assert result.returncode == 0, result.stderr
    major, minor = torch.cuda.get_device_capability()
    ptx = [int(t[8:]) for t in _C.cuda_targets.split() if t.startswith("compute_")]
    if usable := [arch for arch in ptx if arch <= 10 * major + minor]:
        assert result.stdout.startswith(("decode: mma.sync", "tile: mma.sync"))
        assert f" sm_{max(usable)})" in result.stdout
    else:
        assert f"reinstall mxmm with TORCH_CUDA_ARCH_LIST={major}.{minor}" in result.stdout


@pytest.mark.parametrize(
    ("arch", "is_fast"),
    [(89, True), (90, False), (100, False), (103, False), (110, False), (120, True)],
)
def test_the_fp8_tile_is_chosen_only_where_its_instruction_is_real(arch, is_fast):
    card = _C.Device(arch, 128, 101_376, 102_400)
    assert (_C.choose(problem("fp8", "fp8", 4096), card).kernel.name == "fp8_tile") == is_fast


def share(sms, largest_cluster=8):
    sizes = HOPPER.shared_bytes, HOPPER.shared_bytes_per_sm
    return _C.Device(90, sms, *sizes, True, False, HOPPER.sms - sms, largest_cluster)


@pytest.mark.parametrize(("sms", "largest_cluster"), [(1, 1), (4, 2), (8, 8), (60, 2), (120, 8)])
@pytest.mark.parametrize("shape", [(256, 16384), (4096, 4096), (28672, 4096)])
def test_plans_for_part_of_a_card(shape, sms, largest_cluster):
    card = share(sms, largest_cluster)
    for m in (1, 16, 64, 4096):
        case = problem("bf16", "nvfp4", m, *shape)
        plan = _C.choose(case, card)
        assert _C.obstacle(case, card, plan) is None
        assert max(plan.split, plan.deal.cluster * plan.deal.pair) <= largest_cluster
        assert plan.deal.workers * plan.deal.pair <= sms
        case.invariant = True
        assert _C.choose(case, card).deal.cluster == _C.choose(case, HOPPER).deal.cluster


@contextlib.contextmanager
def in_green_context(sms):
    try:
        context = torch.cuda.green_contexts.GreenContext.create(sms, torch.cuda.current_device())
    except (AttributeError, RuntimeError) as error:
        pytest.skip(f"no green contexts: {error}")
    torch.cuda.synchronize()
    context.set_context()
    try:
        yield
        torch.cuda.synchronize()
    finally:
        context.pop_context()


@pytest.mark.parametrize("sms", [8, 32])
def test_a_green_context_is_planned_for_and_runs_every_kernel(sms, cuda):
    x, w = exact_operand("bf16", (200, 2304), cuda), exact_operand("nvfp4", (1100, 2304), cuda)
    whole = torch.cuda.get_device_properties().multi_processor_count
    with in_green_context(sms):
        card = planner_input(x, w)[1]
        assert (card.sms, card.idle_sms) == (sms, whole - sms)
        check_linear(x, w, exact=True)
    assert planner_input(x, w)[1].sms == whole


@mxmm.batch_invariant()
def test_invariant_bits_are_the_same_in_a_green_context(cuda):
    x, w = random_operand("bf16", (200, 8192), cuda), random_operand("nvfp4", (1024, 8192), cuda)
    expected = mxmm.linear(x, w, out_dtype=torch.float32)
    with in_green_context(8):
        assert torch.equal(mxmm.linear(x, w, out_dtype=torch.float32), expected)


def rows_overlap(tensor):
    return tensor.as_strided(tensor.shape, (*tensor.stride()[:-2], 16, 1))


@pytest.mark.parametrize(
    "layout",
    [
        lambda t: t[:1].expand_as(t),
        lambda t: t[:, :1].expand_as(t),
        lambda t: t[:1, :1].expand_as(t),
        rows_overlap,
    ],
    ids=["one matrix", "one row each", "one row", "overlapping rows"],
)
@pytest.mark.parametrize(
    ("x_format", "w_format", "across"),
    [("bf16", "nvfp4", False), ("fp16", "mxfp4", True), ("fp8", "fp8", False)],
)
def test_operands_that_repeat_their_memory(x_format, w_format, across, layout, cuda):
    """The Hopper kernel refuses to describe such strides to the copy engine."""
    x, w = exact_operand(x_format, (3, 70, 512), cuda), exact_operand(w_format, (3, 512, 512), cuda)
    for left, right in [(map_parts(layout, x), w), (x, map_parts(layout, w))]:
        check_matmul(left, right if across else right.mT)
