"""What setup.py builds for and says, what it recompiles, and what it makes of test builds."""

import ctypes
import os
import pty
import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.version import Version
from support.paths import ROOT

import mxmm

DEFAULT = "sm_80 compute_80 sm_89 sm_90a compute_90 sm_100 sm_120f"


@pytest.fixture(scope="module")
def cuda_targets():
    return runpy.run_path(str(ROOT / "setup.py"))["cuda_targets"]


@pytest.mark.parametrize(
    ("arch_list", "release", "expected"),
    [
        ("", "13.0", DEFAULT),
        ("All", "13.0", DEFAULT),
        ("", "12.8", "sm_80 compute_80 sm_89 sm_90a compute_90 sm_100 sm_120"),
        ("", "12.4", "sm_80 compute_80 sm_89 sm_90a compute_90"),
        ("12.0", "12.10", "sm_120f"),
        ("9.0", "13.0", "sm_90a"),
        ("9.0;9.0a;", "13.0", "sm_90a"),
        ("'8.6, 12.1a'", "13.0", "sm_86 sm_121a"),
        ("7.5 8.0 8.6 10.0 12.0+PTX", "13.0", "sm_80 sm_86 sm_100 sm_120f compute_120"),
        ("12.1", "13.0", "sm_121f"),
        ("7.0;7.5+PTX", "13.0", "compute_80"),
        ("Turing;Ampere;Hopper", "13.0", "sm_80 sm_86 compute_86 sm_90a compute_90"),
    ],
)
def test_targets(cuda_targets, arch_list, release, expected):
    assert cuda_targets(arch_list, Version(release)) == expected.split()


@pytest.mark.parametrize(
    ("arch_list", "release", "message"),
    [
        ("sm_90", "13.0", "'sm_90'; write entries as 8.9"),
        ("7.5", "13.0", "add 8.0 or later, or set MXMM_CUDA=0"),
        ("", "11.8", "CUDA 11; mxmm needs 12 or later"),
    ],
)
def test_refusals(cuda_targets, arch_list, release, message):
    with pytest.raises(SystemExit, match=message):
        cuda_targets(arch_list, Version(release))


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return path


@pytest.mark.parametrize(
    ("smi", "arch_list", "expected"),
    [
        ("echo 9.0; echo 9.0", "", "sm_90a"),
        ("echo 7.5; echo 8.6; echo 12.0", "", "sm_86 sm_120f"),
        ("echo 8.9", "native", "sm_89"),
        ("echo 8.9", "All", DEFAULT),
        ("echo 8.9", "8.0", "sm_80"),
        ("echo 8.8", "", "sm_80 compute_80"),  # this nvcc doesn't know these two
        ("echo 13.0", "", "sm_90a compute_90"),
        ("echo 7.5", "", DEFAULT),
        ("echo '[N/A]'", "", DEFAULT),
        ("echo No devices were found; exit 6", "", DEFAULT),
        (None, "", DEFAULT),
    ],
)
def test_the_cards_that_are_present_are_the_default(
    smi, arch_list, expected, tmp_path, monkeypatch
):
    setup = runpy.run_path(str(ROOT / "setup.py"))
    nvcc = program(tmp_path / "nvcc", "echo sm_75 sm_80 sm_86 sm_89 sm_90 sm_100 sm_120")
    if smi:
        program(tmp_path / "nvidia-smi", smi)
    monkeypatch.setenv("PATH", str(tmp_path))
    present = setup["present_archs"](nvcc)
    assert setup["cuda_targets"](arch_list, Version("13.0"), present) == expected.split()


def test_the_opening_says_what_how_long_and_how_to_shorten_it(monkeypatch):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("MAX_JOBS", "1")
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    setup = runpy.run_path("setup.py")

    def opening(targets, present):
        commands = setup["device_commands"](Path("nvcc"), targets.split())
        text = setup["opening"](commands, targets.split(), present)
        return text, int(re.search(r"about (\d+) min on 1 core", text)[1])

    (every, long), (one, short) = opening(DEFAULT, ""), opening("sm_89", "8.9")
    assert f"{DEFAULT}, since this machine shows no card" in every
    assert "to shorten it, set TORCH_CUDA_ARCH_LIST" in every
    assert "sm_89, to suit this machine's cards" in one
    assert "TORCH_CUDA_ARCH_LIST" not in one
    assert long > 3 * short


def commands_for(targets, monkeypatch, model):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("MXMM_BLACKWELL_MODEL", str(int(model)))
    commands = runpy.run_path("setup.py")["device_commands"](Path("nvcc"), targets.split())
    return {str(source): " ".join(command) for source, command in commands.items()}


def test_blackwells_kernels_are_built_only_for_its_own_targets(monkeypatch):
    native = "csrc/kernels/blackwell/instances/nvfp4.cu"
    command = commands_for(DEFAULT, monkeypatch, False)[native]
    assert command.partition("-gencode=")[2] == "arch=compute_120f,code=sm_120f"
    others = commands_for("sm_90a sm_100 sm_120 compute_120", monkeypatch, False)
    assert "blackwell" not in str(others).lower()


def test_portable_kernels_share_the_ptx_of_sm_90(monkeypatch):
    commands = commands_for(DEFAULT, monkeypatch, False)
    portable, own = (commands[f"csrc/kernels/{at}instances/nvfp4.cu"] for at in ("", "hopper/"))
    shared = ["sm_90a", "compute_90", "sm_100", "sm_120"]
    assert re.findall(r"compute_90,code=(\w+)", portable) == shared
    assert "arch=compute_120f,code=sm_120f" in commands["csrc/kernels/runtime.cu"]
    assert own.partition("-gencode=")[2] == "arch=compute_90a,code=sm_90a"


def test_the_model_reaches_only_blackwells_kernels(monkeypatch):
    real, modelled = (commands_for(DEFAULT, monkeypatch, model) for model in (False, True))
    assert "MODEL" not in str(real)
    changed = {source for source in modelled if modelled[source] != real[source]}
    assert changed == {source for source in real if "/blackwell/" in source}
    assert all("-DMXMM_BLACKWELL_MODEL" in modelled[source] for source in changed)


@pytest.fixture
def project(tmp_path, monkeypatch):
    """This project with three lines for its C++, under a name that shells and ninja would split."""
    folder = tmp_path / "a b$c"
    (folder / "python/mxmm").mkdir(parents=True)
    (folder / "csrc").mkdir()
    for name in ("setup.py", "pyproject.toml", "README.md", "python/mxmm/__init__.py"):
        shutil.copy(ROOT / name, folder / name)
    (folder / "csrc/module.cpp").write_text("int bound;")
    (folder / "csrc/the value.h").write_text("#define VALUE 1")
    exported = '[[gnu::visibility("default")]] int value = VALUE;'
    (folder / "csrc/plain.cpp").write_text(f'#include "the value.h"\n{exported}')
    monkeypatch.setenv("MXMM_CUDA", "0")
    monkeypatch.delenv("MXMM_BLACKWELL_MODEL", raising=False)
    return folder


def python(project, *arguments):
    command = [sys.executable, *arguments]
    # A session of its own keeps the opening message off the terminal that runs the tests.
    return subprocess.run(
        command, cwd=project, capture_output=True, text=True, check=False, start_new_session=True
    )


def call_hook(project, hook):
    return python(project, "-c", f"from setuptools import build_meta; build_meta.{hook}('.')")


def compiled(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return set(re.findall(r"compiling csrc/(\w+)", result.stdout))


def test_only_what_changed_is_recompiled(project):
    in_place = ["setup.py", "build_ext", "-i"]
    assert compiled(call_hook(project, "build_editable")) == {"module", "plain"}
    assert compiled(python(project, *in_place)) == set()

    (project / "csrc/the value.h").write_text("#define VALUE 2")
    assert compiled(call_hook(project, "build_editable")) == {"plain"}
    (module,) = project.glob("python/mxmm/_C*.so")
    assert ctypes.c_int.in_dll(ctypes.CDLL(module), "value").value == 2

    # Each of pip's isolated environments has its headers in a new place.
    assert compiled(python(project, *in_place, f"-I{project}")) == {"module"}


def test_pip_installs_from_a_git_url_and_the_terminal_sees_the_opening(project, tmp_path):
    repository = project.rename(tmp_path / "repository")
    git = ["git", "-C", repository, "-c", "user.name=a", "-c", "user.email=a@example.com"]
    for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
        subprocess.run([*git, *arguments], check=True, capture_output=True)
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    command = [sys.executable, "-m", "pip", "install", *options, f"git+{repository.as_uri()}"]
    screen, terminal = pty.openpty()
    subprocess.run(["setsid", "--ctty", "--wait", *command], stdin=terminal, check=True)
    os.write(terminal, b"end")  # so that there is something to read in any case
    shown = os.read(screen, 4096).decode()
    os.close(screen)
    os.close(terminal)
    assert "mxmm: building for the CPU only" in shown
    assert (tmp_path / f"site/mxmm-{mxmm.__version__}.dist-info").exists()
    (module,) = tmp_path.glob("site/mxmm/_C*.so")
    assert ctypes.c_int.in_dll(ctypes.CDLL(module), "value").value == 1


def test_a_compilers_error_is_shown_and_fails_the_build(project):
    (project / "csrc/the value.h").write_text("#error spoilt")
    result = python(project, "setup.py", "build_ext", "-i")
    assert result.returncode != 0
    assert "#error spoilt" in result.stdout
    assert list(project.rglob("*.so")) == []


@pytest.mark.parametrize("hook", ["build_wheel", "build_editable"])
def test_no_wheel_is_made_with_the_model(hook, project, monkeypatch):
    monkeypatch.setenv("MXMM_BLACKWELL_MODEL", "1")
    result = call_hook(project, hook)
    assert result.returncode != 0
    assert "is for tests and is never installed" in result.stderr
    assert list(project.rglob("*.whl")) == []
