"""The command's flags."""

import argparse
import math

import torch

from mxmm import _C
from mxmm._command.problem import DTYPES
from mxmm._tensor.formats import PACKED


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive integer")
    return int(text)


def _factor(text: str) -> float:
    value = float(text)
    if not math.isfinite(value):
        raise argparse.ArgumentTypeError(f"{text!r} is not a finite number")
    return value


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "mxmm",
        description="Quantises a random weight [N, K], multiplies activations [M, K] by it, checks "
        "the result against float64 and times it. Exits with 1 if the result is wrong. On sm_120 "
        "and sm_121 it also checks the native kernels, and times them against the portable ones.",
        epilog="A batched NVFP4 GEMV with NVFP4 output: --left-format nvfp4 --out-format nvfp4 "
        "--batch 8 --shape 1 4096 7168. For whole models there are `mxmm quantize`, `mxmm inspect` "
        "and `mxmm compare`, each with its own --help.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    formats = [*PACKED, *DTYPES]
    parser.add_argument("--format", choices=formats, default="nvfp4", help="of the weight")
    parser.add_argument("--left-format", choices=formats, help="of x, in place of --dtype")
    parser.add_argument("--out-format", choices=PACKED, help="of the result, in place of --dtype")
    parser.add_argument(
        "--shape", type=positive, nargs=3, metavar=("M", "N", "K"), default=[1, 4096, 4096],
        help="rows of x, output features and input features",
    )  # fmt: skip
    parser.add_argument("--batch", type=positive, default=1, help="pairs of x and weight")
    parser.add_argument("--alpha", type=_factor, default=1.0, help="the product's factor")
    parser.add_argument("--beta", type=_factor, default=0.0, help="that of a random addend, c")
    parser.add_argument("--dtype", choices=DTYPES, default="bf16", help="of x and the result")
    parser.add_argument("--device", default=default_device(), help="cpu, cuda or cuda:N")
    return parser


def default_device() -> str:
    return "cuda" if _C.cuda_targets and torch.cuda.is_available() else "cpu"


def checked_device(name: str) -> torch.device:
    devices = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if name == "cuda" else name) not in devices:
        raise ValueError(f"--device is {name!r}; torch sees {', '.join(devices)}")
    return torch.device(name)
