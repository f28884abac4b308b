"""The check that a GPU passes before it gets Blackwell's native kernels.

It runs once in a process, so each test starts one.
"""

import subprocess

import pytest
import torch
from support.harness import run_python
from support.modelled import FAULTS, KINDS
from support.paths import ROOT

from mxmm import _C

PRELUDE = """
import faulthandler, threading, warnings
faulthandler.dump_traceback_later(60, exit=True)  # a deadlock fails, and shows where
import pytest, torch, mxmm
from support.harness import capture
from support.modelled import sabotaged
from mxmm import _C
from mxmm._functional.plans import planner_input
from mxmm._functional.plans import linear_with_plan
from support.reference import Product, exact_operand

warnings.filterwarnings("error", "mxmm")
x, w = (exact_operand("nvfp4", (rows, 512), "cuda", "tensor") for rows in (70, 136))

def status():
    return _C.native_status(0)[0].name

def multiply():
    return mxmm.linear(x, w, out_dtype=torch.float32)

def verify(y):
    Product(x, w, exact=True).check(y)

def is_native():
    return "block-scaled" in mxmm.explain(x, w)

def force_native():
    problem, card = planner_input(x, w)
    card = _C.Device(120, card.sms, card.shared_bytes, card.shared_bytes_per_sm, False, True)
    return linear_with_plan(x, w, out_dtype=torch.float32, plan=_C.choose(problem, card).integers())

def verify_portable():
    verify(multiply())
    assert not is_native()
    with pytest.raises(RuntimeError, match="plan cannot run.*block-scaled"):
        force_native()
"""

UNTIL_NEEDED = """
from torch._subclasses.fake_tensor import FakeTensorMode

mxmm.linear(x.dequantize(torch.bfloat16), w)
with FakeTensorMode():
    fake = mxmm.quantize(torch.empty(64, 512, device="cuda"), "nvfp4")
    assert mxmm.linear(fake, fake).shape == (64, 64)
traced = []
def backend(graph, inputs):
    traced.append(status())
    return graph
compiled = torch.compile(multiply, backend=backend, fullgraph=True)
verify(compiled())
assert (status(), traced) == ("agreed", ["unchecked"]), (_C.native_status(0), traced)
verify(compiled())
assert len(traced) == 1 and is_native()
verify(force_native())
"""

IN_A_CAPTURE = """
graph, (y, native) = capture(lambda: (multiply(), is_native()))
assert (status(), native) == ("unchecked", False)
graph.replay()
verify(y)
verify(multiply())
assert status() == "agreed", _C.native_status(0)
graph, (y, native) = capture(lambda: (multiply(), is_native()))
graph.replay()
verify(y)
assert native
"""

BESIDE_A_CAPTURE = """
from concurrent.futures import ThreadPoolExecutor

# explain allocates nothing, so the check alone could harm the capture.
together = threading.Barrier(4)
def ask(_):
    together.wait()
    return is_native()

def captured():
    first = multiply()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(ask, range(4))) == [True] * 4, _C.native_status(0)
    return first, multiply()

graph, results = capture(captured)
graph.replay()
for y in results:
    verify(y)
"""

TURNED_OFF = """
verify_portable()
assert status() == "off"
"""

FAILING = """
from mxmm.__main__ import main

with sabotaged("scale_lane_a", ["mxf4"]):
    with pytest.warns(RuntimeWarning, match="mxfp4 x mxfp4.*portable kernels are used") as caught:
        y = multiply()
assert sum("mxmm" in str(warning.message) for warning in caught) == 1
verify(y)
verify_portable()  # a second warning would raise
assert status() == "disagreed"
assert main(["--shape", "1", "128", "256"]) == 0
"""


@pytest.fixture
def run(cuda, monkeypatch):
    if not (_C.blackwell_model or torch.cuda.get_device_capability()[0] == 12):
        pytest.skip("needs an sm_120 card, or the test build with its model")
    monkeypatch.delenv("MXMM_BLACKWELL", raising=False)

    def run(*arguments):
        result = run_python(*arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_only_a_real_product_of_packed_operands_starts_the_check(run):
    run("-c", PRELUDE + UNTIL_NEEDED)


def test_a_first_call_in_a_capture_stays_portable(run):
    run("-c", PRELUDE + IN_A_CAPTURE)


def test_threads_share_one_check_beside_a_capture(run):
    run("-c", PRELUDE + BESIDE_A_CAPTURE)


def test_the_setting_turns_native_kernels_off(run, monkeypatch):
    monkeypatch.setenv("MXMM_BLACKWELL", "0")
    run("-c", PRELUDE + TURNED_OFF)


@pytest.mark.skipif(not _C.blackwell_model, reason="needs the test build")
def test_a_failed_check_warns_once_and_stays_portable(run):
    assert "NOT IN USE, having disagreed" in run("-c", PRELUDE + FAILING)


def test_the_command_reports_the_check_and_timings(run):
    out = run("-m", "mxmm", "--shape", "1", "128", "256")
    assert "in use, having agreed" in out
    assert out.count(" us, portable ") >= 3
    assert ("software model" in out) == _C.blackwell_model


@pytest.fixture(scope="module")
def check_on_host(tmp_path_factory):
    """The check's own code with the real planner, and the model in place of a GPU."""
    root, program = ROOT, tmp_path_factory.mktemp("check") / "check"
    sources = [*root.glob("csrc/plan/*.cpp"), *root.glob("csrc/ops/native_*.cpp")]
    card, optimised = root / "tests/blackwell_model/host_card.cpp", program.with_suffix(".o")
    compile = ["c++", "-std=c++17", f"-I{root}/csrc", f"-I{root}/tests", "-DMXMM_WITH_BLACKWELL"]
    subprocess.run([*compile, "-O2", "-c", card, "-o", optimised], check=True)
    subprocess.run([*compile, *sources, optimised, "-o", program], check=True)

    def run(fault="none", kind="f8f6f4"):
        arguments = [str(FAULTS.index(fault)), str(KINDS.index(kind))]
        return subprocess.check_output([program, *arguments], text=True)

    return run


def test_right_kernels_agree_in_every_element(check_on_host):
    assert check_on_host().startswith("agreed")


@pytest.mark.parametrize(
    ("fault", "kind"),
    [(f, k) for f in FAULTS[1:] for k in KINDS[1:] if f != "fp4_shift" or k == "mxf8f6f4"],
)
def test_each_fault_of_each_instruction_is_found(check_on_host, fault, kind):
    assert "where the general kernel gives" in check_on_host(fault, kind)
