"""The device that a run measures."""

import torch

from benchmarks.internals import native

device = "cuda"  # the command sets this before a suite starts


def describe() -> str:
    cpu = f"CPU with {native.cpu_instruction_set}, {torch.get_num_threads()} threads"
    return f"{torch.cuda.get_device_name() if device == 'cuda' else cpu}, torch {torch.__version__}"


def normal(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.randn(shape, device=device, dtype=dtype)
