"""Fixtures shared by all tests. Whatever needs a GPU or outside data skips, and says why."""

import gc
import os
from pathlib import Path

# Workers share the cores, so threads that spin while idle would slow the tests severalfold.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from mxmm import _C

pytest.register_assert_rewrite("support")

from support.pairwise import beyond_pairs  # noqa: E402

# Under pytest-xdist the workers already fill the cores. Two threads still exercise threading.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(2)


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="run slow tests too, as with a GPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --slow, or where there is a GPU")
    config.addinivalue_line("markers", "gpu: needs a GPU; select with -m gpu")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if "cuda" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
        if item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))
            item.add_marker(pytest.mark.skipif(not _C.cuda_targets, reason="CPU-only build"))
    for item in beyond_pairs(item for item in items if not item.get_closest_marker("gpu")):
        item.add_marker(pytest.mark.slow)
    if not (config.getoption("--slow") or torch.cuda.is_available()):
        for item in items:
            if item.get_closest_marker("slow"):
                item.add_marker(pytest.mark.skip(reason="slow; pass --slow to run it"))


def pytest_collection_finish():
    """Spares each later walk over Python's heap the millions of objects that imports made."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton's bindings report them as leaks on exit


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """Runs a test once with "cpu" and once with "cuda"."""
    return request.param


@pytest.fixture
def cuda():
    """The device string "cuda", for tests that only make sense on a GPU."""
    return "cuda"


@pytest.fixture
def roomy_cuda(cuda):
    """A GPU with room for tensors past 4 GiB, which go back to the driver afterwards."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 7 * 2**30:
        pytest.skip("needs 7 GiB of free GPU memory")
    yield cuda
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def _seed():
    """Makes each test's random data the same whichever tests ran before it."""
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def reference_dir():
    """The folder with other libraries' outputs."""
    default = Path(__file__).resolve().parents[2] / "shared" / "real"
    folder = Path(os.environ.get("MXMM_REFERENCE_DATA", default))
    if not (folder / "reference_outputs.safetensors").is_file():
        pytest.skip("no reference data; set MXMM_REFERENCE_DATA to its folder")
    return folder


@pytest.fixture(scope="session")
def reference_data(reference_dir):
    """Inputs, and the bytes that torchao, ModelOpt and compressed-tensors give them, by key."""
    from safetensors.torch import load_file

    return load_file(reference_dir / "reference_outputs.safetensors")
