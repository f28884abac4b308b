"""Builds mxmm._C with the host compiler and nvcc.

torch's own extension builder is not used: it refuses CUDA under a CPU-only torch, and an nvcc whose
version differs from torch's. Neither matters to a module on the stable ABI.
"""

import importlib.util
import os
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCE = Path("csrc")
DEFAULT_ARCHS = "8.0 8.9 9.0+PTX 12.0"
# Hopper's and Blackwell's own instructions need these targets.
SUFFIXES = {"90": "a", "120": "f"}
# No contraction into fused multiply-adds: the CPU's quantised bytes must equal the GPU's.
HOST_FLAGS = ["-fPIC", "-fvisibility=hidden", "-ffp-contract=off"]
COMMON_FLAGS = ["-std=c++17", "-O3", f"-I{SOURCE}"]


def find_nvcc() -> Path | None:
    """The nvcc to use. MXMM_CUDA=0 asks for a CPU-only build."""
    if os.environ.get("MXMM_CUDA") == "0":
        return None
    home = os.environ.get("CUDA_HOME")
    found = shutil.which("nvcc", path=f"{home}/bin") if home else shutil.which("nvcc")
    return Path(found).resolve() if found else None


def cuda_targets() -> list[str]:
    """Images to build, as `sm_90a` or `compute_90`, from TORCH_CUDA_ARCH_LIST."""
    targets = []
    for entry in re.split(
        r"[;,\s]+", os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip() or DEFAULT_ARCHS
    ):
        match = re.fullmatch(r"(\d+)\.(\d)([af]?)(\+PTX)?", entry)
        if not match:
            raise SystemExit(f"TORCH_CUDA_ARCH_LIST has {entry!r}; write entries as 8.9 or 9.0+PTX")
        arch = match[1] + match[2]
        if int(arch) < 80:
            print(f"mxmm: skipping {entry}: the kernels need compute capability 8.0")
            continue
        targets.append(f"sm_{arch}{match[3] or SUFFIXES.get(arch, '')}")
        if match[4]:
            targets.append(f"compute_{arch}")
    if not targets:
        raise SystemExit("TORCH_CUDA_ARCH_LIST names no architecture from 8.0 on")
    return list(dict.fromkeys(targets))


def is_current(output: Path, command: list[str]) -> bool:
    """Whether `output` was made by this command from the files as they are now."""
    record, dependencies = output.with_suffix(".cmd"), output.with_suffix(".d")
    if not (output.exists() and record.exists() and record.read_text() == shlex.join(command)):
        return False
    inputs = shlex.split(dependencies.read_text().replace("\\\n", " ").partition(":")[2])
    built = output.stat().st_mtime
    return all(path.exists() and path.stat().st_mtime < built for path in map(Path, inputs))


def compile_source(source: Path, command: list[str], folder: Path) -> Path:
    output = folder / f"{source}.o"
    command = [*command, "-MD", "-MF", str(output.with_suffix(".d"))]
    command += ["-c", str(source), "-o", str(output)]
    if not is_current(output, command):
        print(f"compiling {source}", flush=True)
        output.parent.mkdir(parents=True, exist_ok=True)
        output.with_suffix(".cmd").unlink(missing_ok=True)
        subprocess.run(command, check=True)
        output.with_suffix(".cmd").write_text(shlex.join(command))
    return output


class Build(build_ext):
    """Compiles in parallel, and only what changed."""

    def build_extension(self, ext: Extension) -> None:
        spec = importlib.util.find_spec("torch")
        if spec is None or spec.origin is None:
            raise SystemExit("mxmm needs torch's headers to build; run: pip install 'torch>=2.11'")
        torch = Path(spec.origin).parent
        nvcc = find_nvcc()
        targets = cuda_targets() if nvcc else []
        cxx = shlex.split(os.environ.get("CXX", "c++"))

        # pybind11 comes first because torch bundles a copy that rejects TORCH_TARGET_VERSION.
        includes = [pybind11.get_include(), str(torch / "include"), *self.include_dirs]
        host = [*cxx, *COMMON_FLAGS, *HOST_FLAGS, "-Wall", "-Wextra"]
        host += [f"-isystem{path}" for path in includes]
        host += ["-DTORCH_TARGET_VERSION=0x020b000000000000"]
        host += [f'-DMXMM_CUDA_TARGETS="{" ".join(targets)}"', *["-DMXMM_WITH_CUDA"] * bool(nvcc)]
        host += shlex.split(os.environ.get("CXXFLAGS", ""))
        commands = {source: host for source in sorted(SOURCE.rglob("*.cpp"))}
        libraries = [f"-L{torch / 'lib'}", "-ltorch_cpu", "-ldl"]

        if nvcc:
            device = [
                str(nvcc),
                *COMMON_FLAGS,
                "--expt-relaxed-constexpr",
                "-Xfatbin=-compress-all",
            ]
            device += [f"-Xcompiler={','.join(HOST_FLAGS)}"]
            device += [f"-gencode=arch=compute_{t.partition('_')[2]},code={t}" for t in targets]
            commands = {source: device for source in sorted(SOURCE.rglob("*.cu"))} | commands
            libraries += [f"-L{nvcc.parents[1] / name}" for name in ("lib64", "lib")]
            libraries += ["-lcudart_static", "-lrt", "-pthread"]
        else:
            self.warn("nvcc was not found or is turned off: building mxmm for the CPU only")

        folder = Path(self.build_temp)
        with ThreadPoolExecutor(int(os.environ.get("MAX_JOBS") or os.cpu_count() or 1)) as pool:
            objects = list(pool.map(lambda job: compile_source(*job, folder), commands.items()))
        module = Path(self.get_ext_fullpath(ext.name))
        module.parent.mkdir(parents=True, exist_ok=True)
        # Hiding the static CUDA runtime keeps it apart from the one that torch loads.
        link = [*cxx, "-shared", "-Wl,--exclude-libs,ALL", *map(str, objects), *libraries]
        link += shlex.split(os.environ.get("LDFLAGS", ""))
        subprocess.run([*link, "-o", str(module)], check=True)


setup(ext_modules=[Extension("mxmm._C", sources=[])], cmdclass={"build_ext": Build})
