"""Times the host's share of an eager call on the GPU, beside F.linear's."""

import statistics
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F

import mxmm

# Small enough that the GPU keeps up, and few enough that the launch queue never fills.
N = K = 1024
CALLS = 200
ROUNDS = 51


def host_microseconds(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def report(name: str, ours: Callable[[], object], theirs: Callable[[], object]) -> None:
    rounds = [(host_microseconds(ours), host_microseconds(theirs)) for _ in range(ROUNDS)]
    mine, rival = map(statistics.median, zip(*rounds, strict=True))
    print(f"{name:16} mxmm {mine:5.1f} us, torch {rival:5.1f} us, {mine / rival:.2f} x")


@torch.no_grad()
def main() -> None:
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, nvfp4 [{N}, {K}]")
    dense = torch.nn.Linear(K, N, device="cuda", dtype=torch.bfloat16)
    layer = mxmm.nn.Linear.from_linear(dense, "nvfp4")
    w, dense_w, bias = layer.weight, dense.weight, dense.bias
    for shape in [(1, K), (1, 1, K), (16, K), (128, K)]:
        x = torch.randn(shape, device="cuda", dtype=torch.bfloat16)
        report(f"x {list(shape)}", lambda x=x: mxmm.linear(x, w), lambda x=x: F.linear(x, dense_w))
    x = x[:1]
    report("with bias", lambda: mxmm.linear(x, w, bias), lambda: F.linear(x, dense_w, bias))
    report("nn.Linear", lambda: layer(x), lambda: dense(x))

    a, b = (t.to(torch.float8_e4m3fn) for t in (dense_w[:16], dense_w.T))
    scaling = (torch.ones((), device="cuda"), F.ScalingType.TensorWise)
    fp8 = (a, b, *scaling, *scaling)
    report("scaled_mm, FP8", lambda: mxmm.scaled_mm(*fp8), lambda: F.scaled_mm(*fp8))
    scales = [mxmm.to_blocked(mxmm.quantize(t, "mxfp8").scales) for t in (dense_w[:16], dense_w)]
    recipe, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4
    mx = (a, b, scales[0], recipe, scales[1], recipe, swizzle, swizzle)
    # Few cards run that recipe in torch, so its time is again that of plain FP8.
    report("MXFP8 beside FP8", lambda: mxmm.scaled_mm(*mx), lambda: F.scaled_mm(*fp8))


if __name__ == "__main__":
    main()
