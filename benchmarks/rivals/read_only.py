"""Builds read_only.cu for this card and offers it as a rival."""

import ctypes
import functools
import subprocess
import tempfile
from pathlib import Path

import torch

from benchmarks import machine
from benchmarks.contest import Entry
from benchmarks.timing import copies_needed


@functools.cache
def _library() -> ctypes.CDLL:
    major, minor = torch.cuda.get_device_capability()
    with tempfile.TemporaryDirectory() as folder:
        path = f"{folder}/read_only.so"
        flags = ["-O3", f"-arch=sm_{major}{minor}", "-shared", "-Xcompiler=-fPIC"]
        subprocess.run(["nvcc", *flags, Path(__file__).with_suffix(".cu"), "-o", path], check=True)
        return ctypes.CDLL(path)


def readers(nbytes: int, name: str = "read", overlap: bool = True) -> dict[str, Entry]:
    """Calls that read `nbytes`, one for each grid size; the limit is the fastest of them."""
    if machine.device != "cuda":
        return {}
    card = torch.cuda.get_device_properties()
    copies = copies_needed(nbytes)
    blobs = [torch.randint(256, (nbytes,), dtype=torch.uint8, device="cuda") for _ in range(copies)]
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")

    def read(blocks_per_sm: int, i: int) -> None:
        status = _library().launch_read_only(
            ctypes.c_void_p(blobs[i].data_ptr()),
            ctypes.c_size_t(nbytes),
            ctypes.c_void_p(sink.data_ptr()),
            blocks_per_sm * card.multi_processor_count,
            overlap and card.major >= 9,
            ctypes.c_void_p(torch.cuda.current_stream().cuda_stream),
        )
        if status != 0:
            raise RuntimeError(f"the read-only kernel failed with CUDA error {status}")

    return {f"{name} {grid}": Entry(functools.partial(read, grid), copies) for grid in (2, 4)}
