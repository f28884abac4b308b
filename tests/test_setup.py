"""How setup.py reads TORCH_CUDA_ARCH_LIST."""

import runpy
from pathlib import Path

import pytest

DEFAULT = "sm_80 sm_89 sm_90a compute_90 sm_120f"


@pytest.fixture(scope="module")
def cuda_targets():
    return runpy.run_path(str(Path(__file__).parents[1] / "setup.py"))["cuda_targets"]


@pytest.mark.parametrize(
    ("arch_list", "release", "expected"),
    [
        ("", (13, 0), DEFAULT),
        ("All", (13, 0), DEFAULT),
        ("", (12, 8), "sm_80 sm_89 sm_90a compute_90 sm_120"),
        ("", (12, 4), "sm_80 sm_89 sm_90a compute_90"),
        ("9.0", (13, 0), "sm_90a"),
        ("9.0;9.0a;", (13, 0), "sm_90a"),
        ("'8.6, 12.1a'", (13, 0), "sm_86 sm_121a"),
        ("7.5 8.0 8.6 10.0 12.0+PTX", (13, 0), "sm_80 sm_86 sm_100 sm_120f compute_120"),
        ("7.0;7.5+PTX", (13, 0), "compute_80"),
        ("Turing;Ampere;Hopper", (13, 0), "sm_80 sm_86 compute_86 sm_90a compute_90"),
    ],
)
def test_targets(cuda_targets, arch_list, release, expected):
    assert cuda_targets(arch_list, release) == expected.split()


@pytest.mark.parametrize(
    ("arch_list", "release", "message"),
    [
        ("sm_90", (13, 0), "'sm_90'; write entries as 8.9"),
        ("7.5", (13, 0), "add 8.0 or later, or set MXMM_CUDA=0"),
        ("", (11, 8), "CUDA 11; mxmm needs 12 or later"),
    ],
)
def test_refusals(cuda_targets, arch_list, release, message):
    with pytest.raises(SystemExit, match=message):
        cuda_targets(arch_list, release)
