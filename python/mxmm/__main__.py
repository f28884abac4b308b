"""`python -m mxmm`: quantises, multiplies, verifies and times one problem."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map

import mxmm
from mxmm import _C
from mxmm._formats import FORMATS, PACKED

Weight = TypeVar("Weight")

_DTYPES = {format.name: format.code_dtype for format in FORMATS if format.dense}
_COLD_BYTES = 256 << 20  # copies of a weight that add up to this outgrow every cache
_MAX_COPIES = 64
_CHECKED_AT_ONCE = 1 << 24  # elements of the weight, or of the result, held in float64


def _size(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m mxmm",
        description="Quantises a random weight [N, K], multiplies activations [M, K] by it, checks "
        "the result against float64 and times it. Exits with 1 if the result is wrong.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    device = "cuda" if _C.cuda_targets and torch.cuda.is_available() else "cpu"
    parser.add_argument("--format", choices=PACKED, default="nvfp4", help="of the weight")
    parser.add_argument(
        "--shape", type=_size, nargs=3, metavar=("M", "N", "K"), default=[1, 4096, 4096],
        help="rows of x, output features and input features",
    )  # fmt: skip
    parser.add_argument("--dtype", choices=_DTYPES, default="bf16", help="of x and the result")
    parser.add_argument("--device", default=device, help="cpu, cuda or cuda:N")
    return parser


def _device(name: str) -> torch.device:
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if name == "cuda" else name) not in devices:
        raise ValueError(f"--device is {name!r}; torch sees {', '.join(devices)}")
    return torch.device(name)


def _worst_error(y: Tensor, x: Tensor, w: mxmm.QTensor) -> float:
    """The largest error in `y`, as a share of what fp32 sums and one rounding can cause."""
    limits, left = torch.finfo(y.dtype), x.double()
    step = max(_CHECKED_AT_ONCE // max(x.shape), 1)
    worst = []
    for start in range(0, w.shape[0], step):
        right = w[start : start + step].dequantize().double().T
        exact = left @ right
        bound = (x.shape[1] + 8) * 2.0**-23 * (left.abs() @ right.abs())
        bound += (exact.abs() + bound).clamp(min=limits.smallest_normal) * limits.eps / 2
        worst.append(((y[:, start : start + step] - exact).abs() / bound).max())
    return float(torch.stack(worst).max())


def _seconds(call: Callable[[Weight], Tensor], weights: Sequence[Weight], cuda: bool) -> float:
    """The median time of a call. On a GPU the calls are replayed from a graph."""

    def run() -> None:
        for weight in weights:
            call(weight)

    run()
    if cuda:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
    times: list[float] = []
    while len(times) < 50 and sum(times) < 0.5:
        if cuda:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # keeps the GPU busy while the timed replay is launched
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        else:
            began = time.perf_counter()
            run()
            times.append(time.perf_counter() - began)
    return statistics.median(times) / len(weights)


def _report_times(x: Tensor, dense: Tensor, w: mxmm.QTensor) -> None:
    # With many rows the arithmetic hides the reading, and fewer copies save time.
    most = _MAX_COPIES if x.is_cuda or len(x) <= 16 else 1
    copies = [range(min(most, _COLD_BYTES // size + 1)) for size in (w.nbytes, dense.nbytes)]
    packed = [tree_map(torch.clone, w) for _ in copies[0]]
    ours = _seconds(lambda weight: mxmm.linear(x, weight), packed, x.is_cuda)
    theirs = _seconds(
        lambda weight: F.linear(x, weight), [dense.clone() for _ in copies[1]], x.is_cuda
    )
    flops = 2 * len(x) * dense.numel()
    for name, seconds, size in (("mxmm", ours, w.nbytes), ("F.linear", theirs, dense.nbytes)):
        print(
            f"{name:9} {seconds * 1e6:.1f} us, {size / seconds / 1e9:.1f} GB/s of weights, "
            f"{flops / seconds / 1e12:.3g} TFLOP/s"
        )
    print(f"speed     {theirs / ours:.2f} x that of F.linear on the dense weight")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    parser = _parser()
    args = parser.parse_args(argv)
    m, n, k = args.shape
    build = (
        f"CUDA kernels for {_C.cuda_targets}" if _C.cuda_targets else "CPU-only, no CUDA kernels"
    )
    print(f"build     {build}; torch {torch.__version__}")
    try:
        device = _device(args.device)
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
            print(f"device    {torch.cuda.get_device_name()}")
        else:
            print(f"device    cpu, {torch.get_num_threads()} threads")
        torch.manual_seed(0)
        x = torch.randn(m, k, device=device, dtype=_DTYPES[args.dtype])
        dense = torch.randn(n, k, device=device, dtype=x.dtype).mul_(k**-0.5)
        w = mxmm.quantize(dense, args.format)
        y = mxmm.linear(x, w)
    except (ValueError, RuntimeError) as error:
        parser.error(str(error))
    print(f"problem   {args.dtype} [{m}, {k}] x {args.format} [{n}, {k}]")
    print(f"weight    {w.nbytes / 1e6:.3g} MB, from {dense.nbytes / 1e6:.3g} MB")
    print(f"kernel    {mxmm.explain(x, w)}")
    worst = _worst_error(y, x, w)
    passed = worst <= 1  # false for NaN
    verdict = "passed" if passed else "FAILED"
    print(f"check     {verdict}: the largest error against float64 is {worst:.2g} of the bound")
    if passed:
        _report_times(x, dense, w)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
