"""What the compiled module needs from its surroundings, and what it holds for each GPU."""

import os
import re
import runpy
import shutil
import site
import subprocess
from collections import defaultdict
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
from support.paths import ROOT

from mxmm import _C

# NVIDIA's PyPI package puts cuobjdump here; not every CUDA Toolkit has it.
PACKAGED_TOOLS = [f"{folder}/nvidia/cu13/bin" for folder in site.getsitepackages()]
# CI builds only some kernels of some targets, into a library that it names here.
SAMPLES = os.environ.get("MXMM_KERNEL_SAMPLES")
KERNELS = Path(SAMPLES or _C.__file__).resolve()
BLACKWELL = {"sm_120a", "sm_120f", "sm_121a", "sm_121f"}
# Blackwell's matmul kernels, whose templates name the formats of x and w.
NATIVE = re.compile(
    r"(native_tile_kernel|decode_kernel)<(?:mxmm::cuda::BlockScaled<)?mxmm::(\w+)>?, mxmm::(\w+)"
)
# The element type that the instruction must be told, for each format.
ELEMENTS = {
    "Nvfp4": "E2M1",
    "Mxfp4": "E2M1",
    "Mxfp6E2m3": "E2M3",
    "Mxfp6E3m2": "E3M2",
    "Mxfp8": "E4M3",
    "Mxfp8E5m2": "E5M2",
}


def is_native(name):
    return any(part in name for part in ("9blackwell", "native_tile_kernel", "11BlockScaled"))


def run(tool, *arguments, stdin=None, cwd=None):
    program = shutil.which(tool, path=os.pathsep.join([*PACKAGED_TOOLS, *os.get_exec_path()]))
    if program is None:
        pytest.skip(f"{tool} is not installed")
    return subprocess.check_output([program, *arguments], input=stdin, text=True, cwd=cwd)


@pytest.fixture(scope="module")
def imports():
    """The demangled symbols that other libraries must supply."""
    return [line.split(maxsplit=1)[1] for line in run("nm", "-DCu", _C.__file__).splitlines()]


@pytest.fixture(scope="module")
def images():
    """For each kernel, its targets, each with the bytes of local memory that a thread uses."""
    if not _C.cuda_targets:
        pytest.skip("CPU-only build")
    found = defaultdict(dict)
    for section in run("cuobjdump", "-res-usage", "-ptx", KERNELS).split("Fatbin ")[1:]:
        arch = re.search(r"arch = sm_(\w+)", section)[1]
        for name, stack in re.findall(r"Function (\S+):\s+REG:\d+ STACK:(\d+)", section):
            found[name][f"sm_{arch}"] = int(stack)
        for name in re.findall(r"\.entry ([^\s(]+)", section):
            found[name][f"compute_{arch}"] = None
    assert found
    return found


def machine_code(target, names):
    """Of the kernels with these names, by name. That is slow, so other files' code is left out."""
    listing = ""
    with TemporaryDirectory() as folder:
        run("cuobjdump", "-xelf", "all", "-arch", target, KERNELS, cwd=folder)
        for cubin in Path(folder).iterdir():
            contents = cubin.read_bytes()
            if any(name.encode() in contents for name in names):
                listing += run("cuobjdump", "-sass", cubin)
    code = {text.partition("\n")[0].strip(): text for text in listing.split("Function : ")[1:]}
    return {name: code[name] for name in names}


@pytest.fixture(scope="module")
def hopper_code(images):
    """The machine code of each of Hopper's matmul kernels."""
    if "sm_90a" not in _C.cuda_targets:
        pytest.skip("not built for Hopper")
    return machine_code("sm_90a", [name for name in images if "hopper_kernel" in name])


@pytest.fixture(scope="module")
def native_code(images):
    """The machine code of each of Blackwell's matmul kernels, by its demangled name."""
    targets = sorted(BLACKWELL & set().union(*images.values()))
    if not SAMPLES and (not targets or _C.blackwell_model):
        pytest.skip("not built with Blackwell's instructions")
    names = [name for name in images if is_native(name) and "9blackwell" not in name]
    code = machine_code(targets[0], names)
    readable = run("c++filt", stdin="\n".join(names)).splitlines()
    return {title: code[name] for title, name in zip(readable, names, strict=True)}


def test_needs_none_of_torchs_cpp_symbols(imports):
    assert [name for name in imports if re.search(r"\b(at|c10|torch|caffe2)::", name)] == []


def test_needs_no_shim_newer_than_torch_2_11(imports):
    """torch's headers hide the functions that came after the target version."""
    headers = ["stable/c/shim.h", "inductor/aoti_torch/generated/c_shim_aten.h"]
    source = "".join(f"#include <torch/csrc/{header}>\n" for header in headers)
    flags = [
        f"-I{Path(torch.__file__).parent}/include",
        "-DTORCH_TARGET_VERSION=0x020b000000000000",
    ]
    declared = set(re.findall(r"\w+", run("c++", "-E", "-xc++", *flags, "-", stdin=source)))
    needed = {name for name in imports if re.match(r"(aoti_)?torch_", name)}
    assert "torch_library_impl" in needed
    assert needed - declared == set()


def test_links_only_torch_cpu_and_the_system(imports):
    """The module must import without a driver, and under a torch without CUDA."""
    dynamic = run("readelf", "--dynamic", _C.__file__)
    libraries = set(re.findall(r"\(NEEDED\).*\[([\w+]+)", dynamic))
    system = {"ld", "libc", "libdl", "libgcc_s", "libm", "libpthread", "librt", "libstdc++"}
    assert libraries - system == {"libtorch_cpu"}
    assert [name for name in imports if re.match(r"_*cu[A-Za-z]|.*torch.*cuda_", name)] == []


def test_every_kernel_has_an_image_for_every_target(images):
    """But Hopper's and Blackwell's own kernels are there for those cards, and for nothing else."""
    targets = set(_C.cuda_targets.split())
    own = {name for name in images if "6hopper" in name}
    assert bool(own) == ("sm_90a" in targets)
    native_targets = targets if _C.blackwell_model else targets & BLACKWELL
    assert any(map(is_native, images)) == bool(native_targets)
    wanted = {name: native_targets if is_native(name) else targets for name in images}
    wanted |= {name: {"sm_90a"} for name in own}

    def plain(targets):  # portable kernels may be built for sm_120 in place of sm_120f
        return {target.removesuffix("f") for target in targets}

    assert [name for name, found in images.items() if plain(found) != plain(wanted[name])] == []


def test_hopper_kernels_keep_their_wgmmas_in_flight(hopper_code):
    """Where ptxas fears for a register it waits after every wgmma, and only warns."""
    counts = {
        name: (code.count("GMMA."), code.count("WARPGROUP.DEPBAR"))
        for name, code in hopper_code.items()
    }
    assert counts
    assert [name for name, (wgmmas, waits) in counts.items() if not 0 < waits < wgmmas] == []


def test_hopper_kernels_describe_x_from_uniform_registers(hopper_code):
    """If ptxas doubts that a warp's lanes agree, it copies two registers for every wgmma."""
    loops = {
        name: code[code.index("GMMA.") : code.rindex("GMMA.")] for name, code in hopper_code.items()
    }
    assert [name for name, loop in loops.items() if loop.count("R2UR") > loop.count("GMMA.")] == []


def test_hopper_kernels_that_move_registers_start_with_all_of_them(hopper_code):
    """With fewer, the consumers would wait for ever for what the producers cannot give up."""
    usage = run("cuobjdump", "-res-usage", "-arch", "sm_90a", KERNELS)
    registers = dict(re.findall(r"Function (\S+):\s+REG:(\d+)", usage))
    moving = [name for name, code in hopper_code.items() if "USETMAXREG" in code]
    # Those that follow the reordering kernel leave room for one of its blocks.
    assert {registers[name] for name in moving} == {"152", "168"}


def test_native_kernels_multiply_with_the_instruction_for_their_formats(native_code):
    """And with no other. The weight is the instruction's first operand."""
    seen = defaultdict(set)
    for name, code in native_code.items():
        family, x, w = NATIVE.search(name).groups()
        shape = "OMMA.SF.16864" if ELEMENTS[x] == "E2M1" else "QMMA.SF.16832"
        scales = "UE4M3.4X" if x == "Nvfp4" else "E8"
        opcodes = set(re.findall(r"\b[A-Z]+MMA[.\w]*", code))
        assert opcodes == {f"{shape}.F32.{ELEMENTS[w]}.{ELEMENTS[x]}.{scales}"}, name
        seen[family].add((shape, scales))
    kinds = {("QMMA.SF.16832", "E8"), ("OMMA.SF.16864", "E8"), ("OMMA.SF.16864", "UE4M3.4X")}
    assert seen == {"native_tile_kernel": kinds, "decode_kernel": kinds}


def test_native_kernels_spill_nothing(native_code):
    assert [name for name, code in native_code.items() if re.search(r"\b(LDL|STL)\b", code)] == []


def test_native_kernels_are_there_for_every_format_that_is_launched(native_code):
    """One that is missing would still link, and fail the import."""
    assert "launch_for<" in run("nm", "-C", "--defined-only", KERNELS)
    assert "launch_for<" not in run("nm", "-C", "--undefined-only", KERNELS)


def test_only_the_test_build_holds_the_model():
    """Every file that includes the model exports this."""
    assert ("mxmm_sabotage_model" in run("nm", "-D", _C.__file__)) == _C.blackwell_model


def test_kernels_keep_their_data_in_registers(images):
    """Kernels at the register limit may spill a few addresses, but no tile of sums would fit in
    this allowance. Those for up to 8 tokens, where every cycle shows, spill nothing."""
    strict = re.compile(r"decode_kernel.*Li8E|decode_row.*sm_90")
    spills = [
        f"{name} uses {size} bytes of stack on {target}"
        for name, found in images.items()
        for target, size in found.items()
        if size and (size >= 128 or strict.search(name + target))
        if not (_C.blackwell_model and is_native(name))  # calls to the model take a stack
    ]
    assert not spills, run("c++filt", "--no-params", stdin="\n".join(spills))


def test_a_hardened_compiler_keeps_arrays_in_registers_too(tmp_path, monkeypatch):
    """Ubuntu's sets _FORTIFY_SOURCE, which changes what memcpy means to nvcc."""
    monkeypatch.chdir(ROOT)
    setup = runpy.run_path("setup.py")
    if not _C.cuda_targets or not (nvcc := setup["find_nvcc"]()):
        pytest.skip("needs nvcc")
    source, ptx = Path("csrc/kernels/quantize/search.cu"), tmp_path / "search.ptx"
    command = setup["device_commands"](nvcc, ["compute_90"])[source]
    hardened = ["-U_FORTIFY_SOURCE", "-D_FORTIFY_SOURCE=2"]
    subprocess.run([*command, *hardened, "-ptx", source, "-o", ptx], check=True)
    assert "search_blocks" in ptx.read_text()
    assert ".local" not in ptx.read_text()
