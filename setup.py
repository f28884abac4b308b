"""Builds mxmm._C with the host compiler and nvcc.

torch's own extension builder is not used: it refuses CUDA under a CPU-only torch, and an nvcc whose
version differs from torch's. Neither matters to a module on the stable ABI.
"""

import contextlib
import importlib.util
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import ninja
import pybind11
from packaging.version import Version
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("csrc")
# Every kind of build shares these. pip's own folder for `pip install -e` would be temporary.
OBJECTS = "build/objects"
# Orin (8.7) loads no sm_80 code before CUDA 13.2, so it needs that target's PTX.
ALL_ARCHS = "8.0+PTX 8.9 9.0+PTX 10.0 12.0"
OLDEST_ARCH = 80
HOPPER = "sm_90a"
BLACKWELL = {"sm_120a", "sm_120f", "sm_121a", "sm_121f"}
BLACKWELL_SOURCES = SOURCE / "kernels/blackwell"
DISPATCHER = SOURCE / "kernels/linear.cu"
# The planner knows sm_120 and its kin by the PTX that this file's kernel came from.
WITNESS = SOURCE / "kernels/runtime.cu"
# The test build, in which Blackwell's kernels run on any card; see docs/internals/blackwell.md.
MODEL = os.environ.get("MXMM_BLACKWELL_MODEL") == "1"
MODEL_FLAGS = ["-DMXMM_BLACKWELL_MODEL", "-Itests"]
# The names that torch takes in TORCH_CUDA_ARCH_LIST.
ARCH_NAMES = {
    "kepler": "3.5",
    "kepler+tesla": "3.7",
    "maxwell": "5.0",
    "maxwell+tegra": "5.3",
    "pascal": "6.0",
    "volta": "7.0",
    "volta+tegra": "7.2",
    "turing": "7.5",
    "ampere": "8.0 8.6+PTX",
    "ampere+tegra": "8.7",
    "ada": "8.9+PTX",
    "hopper": "9.0+PTX",
    "blackwell": "10.0 12.0+PTX",
    "blackwell+tegra": "11.0",
}
CPU_REMEDY = "or set MXMM_CUDA=0 to build for the CPU only"
# No contraction into fused multiply-adds: the CPU's quantised bytes must equal the GPU's.
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
# Changes no value, and lets GCC vectorise loops that clamp.
HOST_FLAGS += ["-fno-trapping-math"]
COMMON_FLAGS = ["-std=c++17", "-O3", f"-I{SOURCE}"]


def find_nvcc() -> Path | None:
    """The nvcc to use. MXMM_CUDA=0 asks for a CPU-only build."""
    if os.environ.get("MXMM_CUDA") == "0":
        return None
    home = [f"{os.environ['CUDA_HOME']}/bin"] if os.environ.get("CUDA_HOME") else []
    folders = [*home, *os.get_exec_path(), "/usr/local/cuda/bin"]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    return Path(found).resolve() if found else None


def nvcc_release(nvcc: Path) -> Version:
    text = subprocess.check_output([nvcc, "--version"], text=True)
    return Version(re.findall(r"release ([\d.]+)", text)[0])


def cuda_library_flags(nvcc: Path) -> list[str]:
    """Asks nvcc, which may be a script far from its toolkit. PyPI's toolkit uses `lib`."""
    plan = subprocess.check_output([nvcc, "--dryrun", "a.o"], stderr=subprocess.STDOUT, text=True)
    return [*dict.fromkeys(re.findall(r'"(-L[^"]+)"', plan)), f"-L{nvcc.parents[1] / 'lib'}"]


def present_archs(nvcc: Path) -> str:
    """The TORCH_CUDA_ARCH_LIST for this machine's cards that can run the kernels, if it has any.

    nvidia-smi also sees those that CUDA_VISIBLE_DEVICES hides from this shell but not the next.
    """
    query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.check_output(query, stderr=subprocess.DEVNULL, text=True, timeout=60)
    except (OSError, subprocess.SubprocessError):  # there is no driver, or it has no card
        return ""
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    return " ".join(
        # A card that is newer than nvcc gets PTX.
        f"{major}.{minor}" if f"sm_{major}{minor}" in known else f"{min(int(major), 9)}.0+PTX"
        for major, minor in re.findall(r"^(\d+)\.(\d)$", listing, re.MULTILINE)
        if int(major + minor) >= OLDEST_ARCH
    )


def cuda_targets(arch_list: str, release: Version, present: str = "") -> list[str]:
    """The images, as `sm_90a` or `compute_90`, for a TORCH_CUDA_ARCH_LIST and an nvcc release.

    An empty list stands for the cards that are `present`, or for all if none is.
    """
    if release.major < 12:
        raise SystemExit(f"nvcc is from CUDA {release.major}; mxmm needs 12 or later, {CPU_REMEDY}")
    # Hopper's and Blackwell's own instructions need these targets.
    suffixes = {"90": "a"} | dict.fromkeys(
        ["120", "121"], "f" if release >= Version("12.9") else ""
    )
    every = ALL_ARCHS if release >= Version("12.8") else ALL_ARCHS.partition(" 10.0")[0]
    names = ARCH_NAMES | dict.fromkeys(["all", "common"], every)
    names |= dict.fromkeys(["auto", "native"], present or every)
    words = re.findall(r"[^;,\s'\"]+", arch_list.lower()) or ["native"]
    targets = []
    for entry in " ".join(names.get(word, word) for word in words).lower().split():
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+ptx)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write entries as 8.9 or 9.0+PTX")
        arch = match[1] + match[2]
        if int(arch) >= OLDEST_ARCH:
            targets.append(f"sm_{arch}{match[3] or suffixes.get(arch, '')}")
        else:
            print(f"mxmm: skipping {entry}: the kernels need compute capability 8.0")
        if match[4]:
            targets.append(f"compute_{max(int(arch), OLDEST_ARCH)}")
    if not targets:
        raise SystemExit(f"TORCH_CUDA_ARCH_LIST is {arch_list!r}; add 8.0 or later, {CPU_REMEDY}")
    return list(dict.fromkeys(targets))


def targets_of(source: Path, targets: list[str]) -> list[str]:
    """Hopper's and Blackwell's own kernels run on no other card, not even from PTX."""
    if SOURCE / "kernels/hopper" in source.parents:
        return [target for target in targets if target == HOPPER]
    if BLACKWELL_SOURCES in source.parents and not MODEL:
        return [target for target in targets if target in BLACKWELL]
    return targets


def gencode(source: Path, target: str, targets: list[str]) -> str:
    """Making PTX takes most of the time, and portable kernels have none newer than sm_90's."""
    shared = {HOPPER: HOPPER, "sm_100": "sm_100"}
    if source != WITNESS and BLACKWELL_SOURCES not in source.parents:
        shared["sm_120f"] = "sm_120"  # which runs on sm_121 too
    if target in shared and "compute_90" in targets:
        return f"-gencode=arch=compute_90,code={shared[target]}"
    return f"-gencode=arch=compute_{target.partition('_')[2]},code={target}"


def blackwell_flags(targets: list[str]) -> list[str]:
    """For the few files that ask whether those kernels are built, so the rest need no rebuild."""
    return ["-DMXMM_WITH_BLACKWELL"] * bool(targets_of(BLACKWELL_SOURCES / "any.cu", targets))


def device_commands(nvcc: Path, targets: list[str]) -> dict[Path, list[str]]:
    """How to compile each CUDA source that has a target."""
    device = [str(nvcc), *COMMON_FLAGS, "--expt-relaxed-constexpr"]
    device += ["-Xfatbin=-compress-all", f"-Xcompiler={','.join(HOST_FLAGS)}"]
    device += ["-DMXMM_WITH_HOPPER"] * (HOPPER in targets)
    commands = {}
    for source in sorted(SOURCE.rglob("*.cu")):
        if own := targets_of(source, targets):
            native = BLACKWELL_SOURCES in source.parents
            flags = blackwell_flags(targets) * (native or source == DISPATCHER)
            flags += MODEL_FLAGS * (native and MODEL)
            commands[source] = [*device, *flags, *(gencode(source, each, own) for each in own)]
    return commands


def job_count() -> int:
    jobs = os.environ.get("MAX_JOBS") or "0"
    if not jobs.isdecimal():
        raise SystemExit(f"MAX_JOBS is {jobs!r}; it must be a number of files to compile at once")
    return int(jobs) or len(os.sched_getaffinity(0))


def seconds_for(source: Path, command: list[str]) -> int:
    """Roughly what compiling it takes, as measured on one core of a 2-core cloud machine."""
    if SOURCE / "kernels/hopper/instances" in source.parents:
        return 45
    return 2 + 3 * sum(flag.startswith("-gencode") for flag in command)


def opening(commands: dict[Path, list[str]], targets: list[str], present: str) -> str:
    """What is being built, about how long that takes, and how to shorten it."""
    cores = len(os.sched_getaffinity(0))
    jobs = min(job_count(), cores)
    minutes = math.ceil(sum(seconds_for(*each) for each in commands.items()) / jobs / 60)
    images, advice = " ".join(targets), []
    if not targets:
        what = "for the CPU only, since nvcc was not found or is turned off"
    elif os.environ.get("TORCH_CUDA_ARCH_LIST"):
        what = f"kernels for {images}, as TORCH_CUDA_ARCH_LIST says"
    elif present:
        what = f"kernels for {images}, to suit this machine's cards and no others"
    else:
        what = f"kernels for {images}, since this machine shows no card that can run them"
    if sum(target.startswith("sm_") for target in targets) > 1:
        advice.append("set TORCH_CUDA_ARCH_LIST to your card's alone, such as 8.9")
    if targets:
        advice.append("set MXMM_CUDA=0 if you need only the CPU")
    if jobs < cores:
        advice.append(f"raise MAX_JOBS to {cores}")
    lines = [f"building {what}", f"a first build takes about {minutes} min on {jobs} core(s)"]
    lines += [f"to shorten it, {', or '.join(advice)}"] * bool(advice)
    return "\n".join(f"mxmm: {line}" for line in lines)


def announce(message: str) -> None:
    """pip and uv hide what a build prints, so it also goes past them to the terminal, if any."""
    print(message, flush=True)
    if not sys.stdout.isatty():
        with contextlib.suppress(OSError):
            Path("/dev/tty").write_text(f"\n{message}\n")


def compile_all(folder: Path, commands: dict[Path, list[str]]) -> list[str]:
    """The objects. Ninja remakes those whose source, headers or command changed."""
    folder.mkdir(parents=True, exist_ok=True)
    objects = []
    with (folder / "build.ninja").open("w") as file:
        writer = ninja.Writer(file)  # type: ignore[arg-type]  # its stub says str
        writer.variable("builddir", ninja.escape(str(folder)))
        line = "$tool -MD -MF $out.d -c $in -o $out"
        writer.rule("compile", line, description="compiling $in", depfile="$out.d", deps="gcc")
        for source, command in commands.items():
            objects.append(f"{folder / source}{'.model' * (MODEL_FLAGS[0] in command)}.o")
            tool = ninja.escape(shlex.join(command))
            writer.build(objects[-1:], "compile", [str(source)], variables={"tool": tool})
    subprocess.run([sys.executable, "-m", "ninja", "-f", file.name, f"-j{job_count()}"], check=True)
    return objects


class Build(build_ext):
    def run(self) -> None:
        if MODEL:
            if self.editable_mode or not self.inplace:
                raise SystemExit(
                    "MXMM_BLACKWELL_MODEL=1 is for tests and is never installed or packaged; "
                    "unset it, or run: python setup.py build_ext -i"
                )
            self.build_lib += "-model"  # a wheel takes whatever lies in the usual folder
        super().run()

    def build_extension(self, ext: Extension) -> None:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise SystemExit("mxmm needs torch's headers to build; run: pip install 'torch>=2.11'")
        torch = Path(spec.origin).parent
        nvcc = find_nvcc()
        arch_list = os.environ.get("TORCH_CUDA_ARCH_LIST", "")
        present = present_archs(nvcc) if nvcc else ""
        targets = cuda_targets(arch_list, nvcc_release(nvcc), present) if nvcc else []
        cxx = shlex.split(os.environ.get("CXX", "c++"))

        # pybind11 comes first because torch bundles a copy that rejects TORCH_TARGET_VERSION.
        includes = [pybind11.get_include(), str(torch / "include"), *self.include_dirs]
        host = [*cxx, *COMMON_FLAGS, *HOST_FLAGS, "-Wall", "-Wextra"]
        host += shlex.split(os.environ.get("CXXFLAGS", ""))
        # Only the bindings see torch and Python, so the other objects outlast a change of either.
        binding = [*host, *(f"-isystem{path}" for path in includes)]
        binding += ["-DTORCH_TARGET_VERSION=0x020b000000000000", *["-DMXMM_WITH_CUDA"] * bool(nvcc)]
        binding += [f'-DMXMM_CUDA_TARGETS="{" ".join(targets)}"', *blackwell_flags(targets)]
        commands = dict.fromkeys(sorted(SOURCE.rglob("*.cpp")), host)
        commands |= dict.fromkeys([SOURCE / "module.cpp", *SOURCE.glob("ops/*.cpp")], binding)
        libraries = [f"-L{torch / 'lib'}", "-ltorch_cpu", "-ldl"]

        if nvcc:
            print(f"mxmm: using {nvcc}")
            commands = device_commands(nvcc, targets) | commands
            libraries += [*cuda_library_flags(nvcc), "-lcudart_static", "-lrt", "-pthread"]

        announce(opening(commands, targets, present))
        objects = compile_all(Path(OBJECTS if self.editable_mode else self.build_temp), commands)
        module = Path(self.get_ext_fullpath(ext.name))
        module.parent.mkdir(parents=True, exist_ok=True)
        # Hiding the static CUDA runtime keeps it apart from the one that torch loads.
        link = [*cxx, "-shared", "-Wl,--exclude-libs,ALL", *objects, *libraries]
        link += shlex.split(os.environ.get("LDFLAGS", ""))
        subprocess.run([*link, "-o", str(module)], check=True)


if __name__ == "__main__":
    modules, options = [Extension("mxmm._C", sources=[])], {"build": {"build_temp": OBJECTS}}
    setup(ext_modules=modules, cmdclass={"build_ext": Build}, options=options)
