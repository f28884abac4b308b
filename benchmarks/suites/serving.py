"""Tokens per second and time to the first token in vLLM: the plug-in, and vLLM's own kernels.

Both get the same random NVFP4 weights. All engines start at once, and then take turns. With both
models that takes an 80 GB card. The rival's log probabilities are the reference for ours.
"""

import argparse
import itertools
import json
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from benchmarks import flags, table
from benchmarks.rows import Row, grouped, where
from benchmarks.serving import weights
from benchmarks.serving.process import Remote

COLUMNS = [
    *("model", "engine", "batch", "prompt", "tokens_per_s", "first_token_ms", "mxmm_error"),
    *("kernels", "fault"),
]
DEVICES = ("cuda",)
_DENSE = {"model_type": "qwen3", "architectures": ["Qwen3ForCausalLM"]}
_SPARSE = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
_SHARED = {"head_dim": 128, "num_attention_heads": 32, "dtype": "bfloat16"}
SHAPES: dict[str, dict[str, Any]] = {
    # Qwen3's layers in Llama's sizes, since vLLM has no code of its own for Llama.
    "llama-8b": {
        **_DENSE,
        **_SHARED,
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        **_SPARSE,
        **_SHARED,
        "vocab_size": 151936,
        "hidden_size": 2048,
        "intermediate_size": 6144,
        "num_hidden_layers": 48,
        "num_key_value_heads": 4,
        "norm_topk_prob": True,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
    },
}
RIVAL, AUTO = "vllm", "mxmm-auto"
ENGINES: dict[str, dict[str, Any]] = {
    RIVAL: {},
    "mxmm": {"quantization": "mxmm"},
    AUTO: {"quantization": "mxmm", "additional_config": {"mxmm": {"activations": "auto"}}},
}
LOADS = ((1, 2048), (16, 64), (64, 64))  # requests, and the tokens in each one's prompt
# Of the logits' norm. Unrelated ones give 1.4, and leaving out all experts about 0.55. The looser
# one is for FP8 activations, and for experts, since rounding decides a router's close choices.
TOLERANCE, LOOSE_TOLERANCE = 0.1, 0.3
ROUNDS = 3


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", nargs="+", choices=SHAPES, default=[*SHAPES])
    add("--new-tokens", type=flags.count, default=128, help="after the first")
    add("--options", type=json.loads, default={}, help="for each engine's `LLM`, as JSON")
    add(
        "--start-seconds", type=flags.count, default=1800, help="leave out engines that take longer"
    )
    add("--profile", action="store_true", help="print the kernels of each load")


def _options(config: dict[str, Any], args: argparse.Namespace) -> dict[str, Any]:
    lengths = [(batch, prompt + args.new_tokens + 32) for batch, prompt in LOADS]
    heads = 2 * config["num_hidden_layers"] * config["num_key_value_heads"]
    return {
        "max_model_len": max(length for _, length in lengths),
        "max_num_seqs": max(batch for batch, _ in LOADS),
        "max_num_batched_tokens": max(batch * prompt for batch, prompt in LOADS),
        "kv_cache_memory_bytes": max(b * n for b, n in lengths) * heads * config["head_dim"] * 2,
        "gpu_memory_utilization": 0.05,  # only what must be free at the start
        "enable_prefix_caching": False,
        "max_logprobs": 64,
        **args.options,
    }


def _error(found: list[list[float]], expected: list[list[float]]) -> float:
    ours, theirs = (t - t.mean(1, keepdim=True) for t in map(torch.tensor, (found, expected)))
    return float((ours - theirs).norm() / theirs.norm())


def _checked(model: str, engines: dict[str, Remote], deadline: float) -> dict[str, list[Row]]:
    """Each engine's row for each load, with a fault if it is not to be timed."""
    rows: dict[str, list[Row]] = {}
    answers = {}
    for name, engine in engines.items():
        rows[name] = [{"model": model, "engine": name, "batch": b, "prompt": n} for b, n in LOADS]
        try:
            kernels, *answers[name] = (
                engine.answer(max(0, deadline - time.monotonic())) for _ in range(1 + len(LOADS))
            )
        except (EOFError, OSError):
            engine.close()
            rows[name] = [row | {"fault": f"{name} did not start"} for row in rows[name]]
            continue
        for place, row in enumerate(rows[name]):
            row["kernels"] = kernels
            if RIVAL not in answers:
                row["fault"] = "no reference"
            elif name != RIVAL:
                row["mxmm_error"] = round(_error(answers[name][place], answers[RIVAL][place]), 5)
                is_loose = name == AUTO or "num_experts" in SHAPES[model]
                if not row["mxmm_error"] <= (LOOSE_TOLERANCE if is_loose else TOLERANCE):
                    row["fault"] = "mxmm is wrong"
    return rows


def _timed(engines: dict[str, Remote], rows: dict[str, Row], steps: int) -> Iterator[Row]:
    """The rows of one load. A step's time is what more tokens add to that of the first."""
    times: dict[tuple[str, int], list[float]] = {
        (name, new): [] for new in (1, 1 + steps) for name in rows if "fault" not in rows[name]
    }
    for (name, new), samples in [*times.items()] * ROUNDS:
        load = rows[name]["batch"], rows[name]["prompt"]
        samples.append(engines[name].call("microseconds", *load, new))
    for name, row in rows.items():
        if "fault" not in row:
            first, whole = (statistics.median(times[name, new]) for new in (1, 1 + steps))
            row["tokens_per_s"] = round(row["batch"] * steps * 1e6 / (whole - first), 1)
            row["first_token_ms"] = round(first / 1e3, 2)
        yield row


def _start(model: str, args: argparse.Namespace, stack: ExitStack) -> dict[str, Remote]:
    config, engines = SHAPES[model], {}
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    weights.write_outline(config, folder)
    for name, options in ENGINES.items():
        if name != AUTO or "num_experts" not in config:  # a third such model would not fit
            engine = engines[name] = Remote(folder, _options(config, args) | options)
            stack.callback(engine.close)
            engine.ask("kernels")
            for load in LOADS:
                engine.ask("answers", *load)
    return engines


def measure(args: argparse.Namespace) -> Iterator[Row]:
    deadline = time.monotonic() + args.start_seconds
    with ExitStack() as stack:
        engines = {model: _start(model, args, stack) for model in args.models}
        rows = {model: _checked(model, engines[model], deadline) for model in engines}
        for model, own in rows.items():
            for load in zip(*own.values(), strict=True):
                yield from _timed(
                    engines[model], dict(zip(own, load, strict=True)), args.new_tokens
                )
        for model, own in rows.items() if args.profile else ():
            for row in (row for each in own.values() for row in each if "fault" not in row):
                load = row["batch"], row["prompt"]
                kernels = engines[model][row["engine"]].call("profile", *load, 9)
                table.show(f"{model}, {row['engine']}, {load}: prompt and 8 steps", kernels[:16])


def gains(rows: list[Row]) -> list[Row]:
    """Our speed over the rival's, for each engine and load in which both were timed."""
    found = []
    timed = (row for row in rows if "fault" not in row)
    for (model, batch, prompt), group in grouped(timed, "model", "batch", "prompt").items():
        for theirs, ours in itertools.product(where(group, engine=RIVAL), group):
            if ours is not theirs:
                found.append(
                    {"model": model, "engine": ours["engine"], "batch": batch, "prompt": prompt}
                    | {"decode": round(ours["tokens_per_s"] / theirs["tokens_per_s"], 4)}
                    | {"first_token": round(theirs["first_token_ms"] / ours["first_token_ms"], 4)}
                )
    return found


def summary(rows: list[Row]) -> dict[str, list[Row]]:
    return {"Every row": rows, "Our speed over that of vLLM's own kernels": gains(rows)}
