"""`python -m mxmm`."""

import re

import pytest
from harness import run_python
from reference import DTYPES, FORMATS

import mxmm
from mxmm import _C
from mxmm.__main__ import main

SMALL = ["--shape", "3", "130", "256"]


def test_runs_as_a_command():
    result = run_python("-m", "mxmm", *SMALL)
    assert result.returncode == 0, result.stderr
    assert (_C.cuda_targets or "CPU-only") in result.stdout
    assert re.search(r"^kernel +(decode|cpu)", result.stdout, re.MULTILINE)
    assert float(re.search(r"^mxmm +([\d.]+) us", result.stdout, re.MULTILINE)[1]) > 0


@pytest.mark.parametrize(("format", "dtype"), list(zip(FORMATS, 3 * list(DTYPES), strict=False)))
def test_flags_choose_the_problem(format, dtype, device, capsys):
    flags = ["--format", format, "--dtype", dtype, "--device", device, "--shape", "19", "40", "96"]
    assert main(flags) == 0
    out = capsys.readouterr().out
    assert f"{dtype} [19, 96] x {format} [40, 96]" in out
    assert "passed" in out


@pytest.mark.parametrize("error", [0.1, float("nan")])
def test_one_wrong_element_fails_the_run(error, monkeypatch, capsys):
    linear = mxmm.linear

    def faulty(x, w):
        y = linear(x, w)
        y[-1, -1] += error
        return y

    monkeypatch.setattr(mxmm, "linear", faulty)
    assert main(SMALL) == 1
    assert "FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--shape", "1", "8", "24"], "multiple of 16"),
        (["--shape", "0", "8", "32"], "positive"),
        (["--format", "int4"], "nvfp4"),
        (["--device", "cuda:99"], "torch sees cpu"),
    ],
)
def test_bad_flags_say_what_would_work(flags, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(flags)
    assert stop.value.code == 2
    assert message in capsys.readouterr().err
