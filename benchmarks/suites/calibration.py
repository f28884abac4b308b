"""Seconds and peak GPU memory of `quantize_model(..., calibration=)`.

Models get random weights, and random tokens to calibrate on. `error_ratio` is the squared error in
the outputs of the last packed layer, on other tokens, over that of rounding without calibration.
"""

import argparse
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import mxmm
from benchmarks import flags, timing
from benchmarks.internals import PACKED
from benchmarks.rows import Row
from benchmarks.suites.generation import config_of, random_dense_model

COLUMNS = [
    *("model", "format", "weights_on", "sequences", "tokens", "seconds", "peak_gb"),
    *("error_ratio", "fault"),
]
PLACES = ("host", "device")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", nargs="+", default=["llama-8b"], help="as in the generation suite")
    flags.formats(parser, PACKED, ["nvfp4"])
    add("--weights-on", nargs="+", choices=PLACES, default=["host"], help="where the model lies")
    add("--sequences", type=flags.count, default=128)
    add("--tokens", type=flags.count, default=2048, help="in each sequence")


def _error_ratio(model: Any, name: str, dense: Tensor, tokens: Tensor) -> float:
    layer, inputs = model.get_submodule(name), []
    with layer.register_forward_pre_hook(lambda _, args: inputs.append(args[0].float())):
        model.model(tokens, use_cache=False)
    ours, plain = (
        (inputs[0] @ (weight.dequantize(torch.float32) - dense).T).square().sum()
        for weight in (layer.weight, mxmm.quantize(dense, layer.format))
    )
    return float(ours / plain)


def _measure(config: Any, format: str, place: str, args: argparse.Namespace) -> Row:
    model = random_dense_model(config, args.device)
    if place == "host":
        for each in model.parameters():  # every core maps pages for zeros, and only one for a copy
            each.data = torch.zeros_like(each, device="cpu").copy_(each)
        model.cpu()
    names = [name for name, each in model.named_modules() if isinstance(each, torch.nn.Linear)]
    name = [name for name in names if name != "lm_head"][-1]
    dense = model.get_submodule(name).weight.to("cpu", copy=True)
    unseen, *inputs = torch.randint(config.vocab_size, (args.sequences + 1, 1, args.tokens))

    def calibrate(_: int) -> None:
        options = {"calibration": inputs, "device": args.device, "progress": not args.quiet}
        mxmm.quantize_model(model, format, skip="lm_head", **options)

    if args.device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    row: Row = {"seconds": round(timing.wall_clock(calibrate, [0])() / 1e6, 1)}
    if args.device == "cuda":  # all that torch's allocator took from the card, in use or not
        row["peak_gb"] = round(torch.cuda.max_memory_reserved() / 1e9, 1)
    model, dense, unseen = (each.to(args.device) for each in (model, dense, unseen))
    ratio = round(_error_ratio(model, name, dense, unseen), 3)
    return {"error_ratio": ratio} | (row if ratio < 1 else {"fault": "mxmm is wrong"})


def measure(args: argparse.Namespace) -> Iterator[Row]:
    for name, format, place in itertools.product(args.models, args.formats, args.weights_on):
        row = {"model": name, "format": format, "weights_on": place}
        row |= {"sequences": args.sequences, "tokens": args.tokens}
        yield row | _measure(config_of(name), format, place, args)
