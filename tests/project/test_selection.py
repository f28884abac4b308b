"""Which tests run by default, and which need --slow or a GPU."""

import itertools

import pytest
import torch
from support.pairwise import remainder
from support.paths import ROOT

pytest_plugins = ["pytester"]

SUITE = """
import pytest

@pytest.mark.slow
def test_marked(): pass

@pytest.mark.parametrize("a", [0, 1])
@pytest.mark.parametrize("b", [[], [1]])
@pytest.mark.parametrize("c", [1, True])
def test_product(a, b, c): pass

@pytest.mark.parametrize("a, b, c", [(0, 0, 0), (0, 1, 1), (1, 0, 1), (1, 1, 0), (1, 1, 1)])
def test_listed(a, b, c): pass
"""


@pytest.mark.parametrize("sizes", [(2, 2, 2), (1, 3, 4), (5, 3, 2), (3, 3, 3, 3)], ids=str)
def test_every_pair_of_values_stays(sizes):
    rows = list(itertools.product(*map(range, sizes)))
    left_out = remainder(rows)
    kept = [row for index, row in enumerate(rows) if index not in left_out]
    for a, b in itertools.combinations(range(len(sizes)), 2):
        assert len({(row[a], row[b]) for row in kept}) == sizes[a] * sizes[b]
    assert bool(left_out) == (min(sizes) > 1)


@pytest.mark.parametrize(
    ("flags", "has_gpu", "skipped"), [([], False, 5), (["--slow"], False, 0), ([], True, 0)]
)
def test_slow_tests_are_skipped_only_without_the_flag_and_a_gpu(
    pytester, monkeypatch, flags, has_gpu, skipped
):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    for name in ("gc.freeze", "gc.unfreeze"):  # this process goes on to other tests
        monkeypatch.setattr(name, lambda: None)
    pytester.makeconftest((ROOT / "tests/conftest.py").read_text())
    pytester.makepyfile(SUITE)
    pytester.runpytest(*flags).assert_outcomes(passed=14 - skipped, skipped=skipped)
