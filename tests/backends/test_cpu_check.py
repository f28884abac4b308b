"""The check that an instruction set passes before its first use, on binaries made wrong for it."""

import os
import shutil
import struct
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.harness import run_python

import mxmm
from mxmm import _C

# For each set: the next narrower one, a format, and the start of the table with which the set
# decodes that format.
TABLES = {
    "avx2": ("portable", "mxfp4", struct.pack("<2I", 0xC0800000, 0xC0804000)),
    "avx512": ("avx2", "mxfp6_e2m3", struct.pack("<4H", 0, 0x3E00, 0x3E80, 0x3EC0)),
}
PROGRAM = """
import sys, warnings
import torch

warnings.simplefilter("error")
import mxmm
from mxmm.__main__ import main

x, w = torch.full((1, 128), 2.0), mxmm.quantize(torch.full((1, 128), 1.5), sys.argv[1])
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    print("results", [mxmm.linear(x, w).item() for _ in range(2)])
    print("explain", mxmm.explain(x, w))
    print("status", main(["--device", "cpu", "--format", sys.argv[1], "--shape", "1", "8", "128"]))
for warning in caught:
    print("warning", warning.category.__name__, warning.message)
"""


def test_the_widest_set_passes():
    assert _C.cpu_finding == ""


@pytest.mark.parametrize("format", ["mxfp6_e2m3", "mxfp6_e3m2"])
def test_one_row_of_fp6(format):
    """GCC once gave this instance alone a table of zeros."""
    ones = torch.ones(1, 64)
    assert mxmm.linear(ones, mxmm.quantize(ones, format)).item() == 64


def test_flushing_subnormals_neither_fails_it_nor_is_undone():
    program = """
import torch
from mxmm import _C
flushes = torch.set_flush_denormal(True)
assert _C.cpu_finding == ""
assert ((torch.tensor(1e-30) * 1e-10).item() == 0) == flushes
"""
    result = run_python("-c", program)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", TABLES)
def test_a_set_with_one_wrong_bit_gives_way(name, tmp_path):
    if _C.cpu_instruction_set not in (name, "avx512"):
        pytest.skip(f"{name} is not available")
    narrower, format, table = TABLES[name]
    package = tmp_path / "mxmm"
    shutil.copytree(Path(mxmm.__file__).parent, package)
    binary = package / Path(_C.__file__).name
    right = binary.read_bytes()
    assert table in right
    binary.write_bytes(right.replace(table, table[:6] + bytes([table[6] ^ 0x40]) + table[7:]))

    environment = os.environ | {"PYTHONPATH": str(tmp_path), "ATEN_CPU_CAPABILITY": name}
    command = [sys.executable, "-c", PROGRAM, format]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    lines = [line.split(maxsplit=1) for line in result.stdout.splitlines()]
    printed = dict(lines)
    assert printed["results"] == "[384.0, 384.0]"
    assert printed["explain"].startswith(f"cpu: {narrower}, ")
    assert printed["kernel"].startswith(f"cpu: {narrower}, ")
    assert f"{name} is wrong for" in printed["cpu"]
    assert printed["status"] == "0"
    (warning,) = [text for word, text in lines if word == "warning"]
    assert warning.startswith(f"RuntimeWarning mxmm uses its {narrower} code")
    assert f"{name} is wrong for bf16 x " in warning
