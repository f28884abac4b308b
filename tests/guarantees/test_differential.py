"""A short run of the differential test, and proof that each of its checks can fail."""

import dataclasses
import random

import pytest
import torch
from differential import run_seeds
from support.forced_plans import random_plans, variant
from support.guards import Guards
from support.harness import run_python
from support.random_cases import Case, draw_case
from support.reference import exact_operand

import mxmm
from mxmm import _C
from mxmm._tensor.formats import DENSE_IDS, PACKED_IDS


@pytest.mark.parametrize("first", range(0, 400, 50))
def test_random_cases(first, device):
    counts, failures = run_seeds(range(first, first + 50), device)
    assert not failures, "\n".join(f"seed {seed}: {text}" for seed, text in failures)
    assert counts["total", "calls"] >= (50 if device == "cpu" else 100)


def test_a_lost_term_is_caught(monkeypatch):
    """Whether the data is exact or random, and whatever the result is rounded to."""
    call = Case.call

    def without_a_term(case, plan):
        x = case.operands[0].clone()
        x[..., x.shape[-1] // 2] = 0
        return call(dataclasses.replace(case, operands=[x, *case.operands[1:]]), plan)

    def has_many_terms_to_lose(case):
        x = case.operands[0]
        plain = isinstance(x, torch.Tensor) and "out_format" not in case.options
        return plain and x.ndim > 1 and x.numel() and (case.expected()[1] != 0).any(-1).sum() > 8

    seeds = [seed for seed in range(120) if has_many_terms_to_lose(draw_case(seed))]
    assert len(seeds) > 30
    monkeypatch.setattr(Case, "call", without_a_term)
    assert [seed for seed, _ in run_seeds(seeds, "cpu")[1]] == seeds


@pytest.mark.parametrize(("offset", "side"), [(-1, "before"), (3 * 40, "after")])
def test_a_write_beside_an_output_is_caught(offset, side, device):
    x, w = exact_operand("bf16", (3, 64), device), exact_operand("nvfp4", (40, 64), device)
    with Guards(device).allocating() as guards:
        y = mxmm.linear(x, w)
        assert x.new_empty(5).isnan().all()
    assert not guards.damaged()
    y.as_strided((), (), y.storage_offset() + offset).fill_(torch.nan)
    assert guards.damaged() == {None: [f"wrote {side} its torch.bfloat16 [3, 40]"]}


def test_a_write_to_an_operand_is_caught(monkeypatch):
    call = Case.call

    def scribbling(case, plan):
        result = call(case, plan)
        x = getattr(case.operands[0], "codes", case.operands[0])
        x.as_strided((), (), x.storage_offset() - 1).zero_()
        return result

    monkeypatch.setattr(Case, "call", scribbling)
    assert "wrote to an operand" in run_seeds([0], "cpu")[1][0][1]


def test_forced_plans_go_beyond_the_listed_ones():
    h100 = _C.Device(90, 132, 232448, 233472, True)
    found = _C.Problem(DENSE_IDS[torch.bfloat16], PACKED_IDS["nvfp4"], 1, 100, 500, 2048), h100
    listed, drawn = _C.every_plan(*found), random_plans(random.Random(0), found, 300)
    assert {variant(plan) for plan in drawn} >= {variant(plan) for plan in listed}
    assert len({tuple(plan.integers()) for plan in drawn}) > 2 * len(listed)
    assert not any(_C.obstacle(*found, plan) for plan in drawn)


CRASH = """
import os, sys, differential
draw = differential.draw_case
differential.draw_case = lambda seed: os._exit(3) if seed == 2 else draw(seed)
sys.exit(differential.main("--device cpu --workers 2 --count 7".split()))
"""


@pytest.mark.slow
def test_the_command_outlives_a_crash_and_names_its_seed():
    result = run_python("-c", CRASH)
    assert result.returncode == 1, result.stderr
    assert "FAILED seed 2: crashed with status 3" in result.stdout
    assert "6 of 7 cases" in result.stdout
