"""Times mxmm.linear on the CPU beside F.linear in bf16, after checking each answer."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F

import mxmm
from mxmm import _C

# Decoding, on matrices too large for the cache; then a prompt on a layer of a small model.
SHAPES = [(1, 8192, 8192), (1, 28672, 4096), (4, 8192, 8192), (512, 1536, 576)]


def median_seconds(calls: dict[str, Callable[[], object]], budget: float) -> dict[str, float]:
    """Takes turns, so that all calls meet the same noise and evict each other's weights."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    deadline = time.perf_counter() + budget
    while True:
        for name, call in calls.items():
            start = time.perf_counter()
            call()
            times[name].append(time.perf_counter() - start)
        if time.perf_counter() > deadline:
            return {name: statistics.median(samples) for name, samples in times.items()}


def check(x: torch.Tensor, w: mxmm.QTensor) -> None:
    """Compares the first and last outputs of each row with float64."""
    actual = mxmm.linear(x, w)
    for rows in (slice(0, 128), slice(-128, None)):
        expected = x.double() @ w[rows].dequantize().double().T
        noise = 1e-4 * expected.abs().max().item()
        torch.testing.assert_close(actual[:, rows].double(), expected, rtol=2**-8, atol=noise)


def random_weight(n: int, k: int) -> torch.Tensor:
    """Windows on one random vector, since drawing every element takes longer than the timing."""
    return torch.randn(n + k - 1).bfloat16().unfold(0, k, 1).contiguous()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["nvfp4", "mxfp4", "fp8"])
    parser.add_argument("--shape", nargs=3, type=int, action="append", metavar=("M", "N", "K"))
    parser.add_argument("--seconds", type=float, default=0.5, help="spent timing each shape")
    args = parser.parse_args()

    torch.manual_seed(0)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads, {_C.cpu_instruction_set}")
    print("median ms (speed relative to F.linear in bf16)")
    print(f"{'M':>5}{'N':>7}{'K':>7}{'F.linear':>10}", *(f"{name:>17}" for name in args.formats))
    for m, n, k in args.shape or SHAPES:
        x, dense = torch.randn(m, k).bfloat16(), random_weight(n, k)
        calls: dict[str, Callable[[], object]] = {"F.linear": partial(F.linear, x, dense)}
        calls["F.linear"]()
        for name in args.formats:
            w = mxmm.quantize(dense, name)
            check(x, w)
            calls[name] = partial(mxmm.linear, x, w)
        seconds = median_seconds(calls, args.seconds)
        rival = seconds.pop("F.linear")
        cells = (f"{ours * 1e3:9.3f} ({rival / ours:4.1f}x)" for ours in seconds.values())
        print(f"{m:5}{n:7}{k:7}{rival * 1e3:10.3f}", *cells, flush=True)


if __name__ == "__main__":
    main()
