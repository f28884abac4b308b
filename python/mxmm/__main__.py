"""`mxmm`. Without a subcommand it quantises, multiplies, verifies and times one problem."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mxmm
from mxmm import _C
from mxmm._command.arguments import checked_device, make_parser
from mxmm._command.models.run import run
from mxmm._command.native import report_native
from mxmm._command.problem import (
    DTYPES,
    Problem,
    convert,
    multiply,
    verdict,
    worst_error,
    wrong_bytes,
)
from mxmm._command.timing import MAX_COPIES, cold_copies
from mxmm._command.timing import seconds as _seconds


def _report_times(problem: Problem, output: dict[str, Any], x: Tensor, dense: Tensor) -> None:
    """Beside torch on `x` and `dense`, from which the problem's operands were made."""
    w, c = problem.w, problem.c
    # With many rows the arithmetic hides the reading, and fewer copies save time.
    most = MAX_COPIES if x.is_cuda or x.shape[-2] <= 16 else 1
    packed = cold_copies(w, w.nbytes, most)
    ours = _seconds(lambda weight: multiply(problem, weight, output), packed, x.is_cuda)
    if x.ndim == 2 and problem.alpha == 1 and c is None:
        rival, call = "F.linear", lambda weight: F.linear(x, weight)
    else:
        rival, addend = "addmm" if x.ndim == 2 else "baddbmm", x.new_zeros(()) if c is None else c
        function, factors = getattr(torch, rival), {"alpha": problem.alpha, "beta": problem.beta}
        call = lambda weight: function(addend, x, weight.mT, **factors)  # noqa: E731
    theirs = _seconds(call, cold_copies(dense, dense.nbytes, most), x.is_cuda)
    flops = 2 * x.shape[-2] * dense.numel()
    for name, seconds, size in (("mxmm", ours, w.nbytes), (rival, theirs, dense.nbytes)):
        print(
            f"{name:9} {seconds * 1e6:.1f} us, {size / seconds / 1e9:.1f} GB/s of weights, "
            f"{flops / seconds / 1e12:.3g} TFLOP/s"
        )
    print(f"speed     {theirs / ours:.2f} x that of {rival} on the dense weight")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    if argv and not argv[0].startswith("-"):
        return run(argv)
    parser = make_parser()
    args = parser.parse_args(argv)
    m, n, k = args.shape
    build = (
        f"CUDA kernels for {_C.cuda_targets}" if _C.cuda_targets else "CPU-only, no CUDA kernels"
    )
    print(f"build     {build}; torch {torch.__version__}")
    if _C.blackwell_model:
        print("build     FOR TESTS: Blackwell's instructions are a software model, and very slow")
    try:
        device = checked_device(args.device)
        if device.type == "cuda":
            torch.cuda.set_device(device.index or 0)
            major, minor = torch.cuda.get_device_capability()
            print(f"device    {torch.cuda.get_device_name()}, compute capability {major}.{minor}")
        else:
            print(f"device    cpu, {torch.get_num_threads()} threads")
            if _C.cpu_finding:
                print(f"cpu       faster code is NOT IN USE: {_C.cpu_finding}")
        torch.manual_seed(0)
        dtype, batch = DTYPES[args.dtype], [args.batch] if args.batch > 1 else []
        x = torch.randn(*batch, m, k, device=device, dtype=dtype)
        dense = torch.randn(*batch, n, k, device=device, dtype=dtype).mul_(k**-0.5)
        c = torch.randn(*batch, m, n, device=device, dtype=dtype) if args.beta else None
        left_format = args.left_format or args.dtype
        w = convert(dense, args.format)
        problem = Problem(convert(x, left_format), w, args.alpha, args.beta, c, dtype)
        kernel = mxmm.explain(problem.x, w.mT, op="matmul", out_format=args.out_format)
        # A packed result is checked in two steps: the fp32 one, then its bytes.
        output: dict[str, Any] = {"out_dtype": torch.float32 if args.out_format else dtype}
        y = multiply(problem, w, output)
        if args.out_format:
            expected = mxmm.quantize(y, args.out_format)
            output = {"out_format": args.out_format, "out_global_scale": expected.global_scale}
            wrong = wrong_bytes(multiply(problem, w, output), expected)
    except (TypeError, ValueError, RuntimeError) as error:
        parser.error(str(error))
    print(
        f"problem   {left_format} {list(x.shape)} x {args.format} {list(dense.shape)} -> "
        f"{args.out_format or args.dtype}, alpha {args.alpha:g}, beta {args.beta:g}"
    )
    print(f"weight    {w.nbytes / 1e6:.3g} MB, from {dense.nbytes / 1e6:.3g} MB")
    print(f"kernel    {kernel}")
    worst = worst_error(y, problem, "fp8 tensor cores" in kernel)
    # The comparison is false for NaN.
    passed = verdict(worst <= 1, f"the largest error against float64 is {worst:.2g} of the bound")
    if args.out_format:
        finding = f"{wrong} codes and scales differ from what quantize makes of the fp32 result"
        passed &= verdict(wrong == 0, finding)
    if passed:
        _report_times(problem, output, x, dense)
    if x.is_cuda and (_C.blackwell_model or torch.cuda.get_device_capability()[0] == 12):
        passed &= report_native(n, k, _seconds)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
