"""Compiles samples of the targets that CI doesn't build whole, into build/samples.so.

The library cannot run. It is for tests/backends/test_binary.py, through MXMM_KERNEL_SAMPLES.
"""

import os
import runpy
import subprocess
from pathlib import Path

# A file with each use of FP8 instructions and conversions, all that sm_89 adds to sm_80.
FP8 = ["tile/fp8_tile", "instances/fp8_group", "quantize/rows", "detours/fold"]
# Blackwell's own kernels whole, and a file of each other family.
BLACKWELL = ["blackwell/**/*", "linear", "general/*", "tile/*", "instances/nvfp4"]
SAMPLES = {
    "sm_89": FP8,
    "sm_100": ["instances/bf16", "detours/finish"],  # it has no code of its own
    "sm_120f": [*BLACKWELL, "layer/pointwise", "layer/norm", "quantize/rows"],
}
# With the software model, as PTX: two formats, which between them use each instruction.
MODELLED = ["blackwell/trial", "blackwell/instances/nvfp4", "blackwell/instances/mxfp4"]


def compile_samples(target: str, patterns: list[str], model: bool = False) -> list[str]:
    os.environ["MXMM_BLACKWELL_MODEL"] = str(int(model))
    setup = runpy.run_path("setup.py")
    # As in a build for all cards, where later targets' portable kernels come from sm_90's PTX.
    targets = [target, "compute_90"] if target in ("sm_100", "sm_120f") else [target]
    commands = setup["device_commands"](setup["find_nvcc"](), targets)
    chosen = {}
    for pattern in patterns:
        sources = sorted(Path("csrc/kernels").glob(f"{pattern}.cu"))
        assert sources, f"no kernels in {pattern}"
        chosen |= {source: commands[source] for source in sources}
    return setup["compile_all"](Path("build/samples", target), chosen)


objects = [name for sample in SAMPLES.items() for name in compile_samples(*sample)]
# The targets share their host code.
link = ["c++", "-shared", "-Wl,--allow-multiple-definition", "-o", "build/samples.so"]
subprocess.run([*link, *objects], check=True)
compile_samples("compute_90", MODELLED, model=True)
