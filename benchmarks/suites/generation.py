"""Tokens per second, time to first token, memory and a profile of examples/generate.py.

Models get random weights. Without --formats, gpt-oss runs in mxfp4 and others in bf16 and nvfp4.
"""

import argparse
import gc
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from benchmarks import flags, table, timing
from benchmarks.checks import Check
from benchmarks.contest import Entry, contest
from benchmarks.internals import PACKED
from benchmarks.rows import Row

COLUMNS = [
    *("model", "format", "tokens_per_s", "first_token_ms", "step_us", "not_matmul_us", "peak_gb"),
    *("mxmm_error", "fault"),
]
# Of the logits' norm. Over 32 random layers, rounding to bf16 in other places gives about 0.1 even
# with no packed weight, and unrelated logits would give 1.4.
TOLERANCE = 0.2


def add_flags(parser: argparse.ArgumentParser) -> None:
    add, models = parser.add_argument, ["llama-8b", "gpt-oss-20b"]
    add("--models", nargs="+", default=models, help=f"{', '.join(models)}, hub names or folders")
    flags.formats(parser, ["bf16", *PACKED], None)
    add("--prompt-tokens", type=flags.count, default=2048)
    add("--new-tokens", type=flags.count, default=128)


def _logit_check(generator: Any, prompt: Tensor) -> Check:
    """How far the third token's logits are from those of transformers' own forward."""
    # Routers are left no choice, since rounding decides a close one, which would swamp the check.
    layers = generator.model.model.layers
    routers = [layer.mlp.router for layer in layers if hasattr(layer.mlp, "router")]
    biases = [router.bias.clone() for router in routers]
    for router in routers:
        router.bias[torch.randperm(router.num_experts)[router.top_k :]] = -1e4
    tokens = torch.cat([prompt, generator.generate(prompt, 3)[:2]])
    expected = generator.model(tokens[None], use_cache=False, logits_to_keep=1).logits[0].float()
    for router, bias in zip(routers, biases, strict=True):
        router.bias.copy_(bias)
    error = float((generator.logits - expected).norm() / expected.norm())
    return Check(lambda _: error, TOLERANCE)


def _steps(generator: Any, count: int, _: int = 0) -> None:
    for _ in range(count):
        generator.step()


def _prefill(generator: Any, prompt: Tensor, _: int = 0) -> None:
    generator.prefill(prompt)


def _profile(title: str, run: Callable[[], None], repeats: int, model: Any, rows: int) -> Row:
    """Prints the kernels of `run`, and returns its time, with and without the weights' matmuls."""
    kernels = timing.profile(run, repeats)
    # The names of cuBLAS's kernels for the dense weights, which attention's don't share.
    layers = [each for each in model.model.layers[0].modules() if type(each) is torch.nn.Linear]
    calls = [(each, each.weight.new_zeros(rows, each.in_features)) for each in layers]
    calls.append((model.lm_head, model.lm_head.weight.new_zeros(1, model.lm_head.in_features)))
    dense = {row["kernel"] for row in timing.profile(lambda: [layer(x) for layer, x in calls])}
    whole, others = sum(row["us"] for row in kernels), 0
    for row in kernels:
        if row["kernel"] in dense or re.search(r"mxmm::.*_kernel<", row["kernel"]):
            row["kernel"] = f"[matmul] {row['kernel']}"
        else:
            others += row["us"]
    title += f": {whole:.0f} us, of which {others:.0f} us is not weights' matmuls"
    table.show(title, [row for row in kernels if row["us"] > whole / 500])
    return {"step_us": round(whole), "not_matmul_us": round(others)}


def _model_rows(name: str, example: Any, args: argparse.Namespace) -> Iterator[Row]:
    config = example.SHAPES.get(name) or example.transformers.AutoConfig.from_pretrained(name)
    formats = args.formats or (["mxfp4"] if config.model_type == "gpt_oss" else ["bf16", "nvfp4"])
    torch.compiler.reset()
    gc.collect()  # the model before must go now, and not while this one's memory is counted
    torch._dynamo.config.recompile_limit += 2 * len(formats)
    prompt = torch.randint(config.vocab_size, (args.prompt_tokens,), device=args.device)
    generators, peaks, entries, steps = {}, {}, {}, args.new_tokens - 1
    for format in formats:
        others = torch.cuda.memory_allocated()
        model = example.random_model(config, format, args.device)
        generator = generators[format] = example.Generator(model, len(prompt) + args.new_tokens)
        check = _logit_check(generator, prompt)
        # Calls take their turns in this order, so the steps always follow a fresh prompt.
        entries[format, "prompt"] = Entry(partial(_prefill, generator, prompt), 1, check)
        entries[format, "steps"] = Entry(partial(_steps, generator, steps), 1, check)
        if args.device == "cuda":
            torch.cuda.reset_peak_memory_stats()
            generator.generate(prompt, 3)
            peaks[format] = round((torch.cuda.max_memory_allocated() - others) / 1e9, 2)
    found = contest(entries, {}, clock=timing.wall_clock, rounds=5, samples=1, launches=1)
    for format, generator in generators.items():
        row = {"model": name, "format": format} | found[format, "steps"]
        if "mxmm_us" in row:
            row["tokens_per_s"] = round(steps * 1e6 / row.pop("mxmm_us"), 1)
            row["first_token_ms"] = round(found[format, "prompt"]["mxmm_us"] / 1e3, 2)
        if args.device == "cuda":
            first, rest = partial(_prefill, generator, prompt), partial(_steps, generator, 2)
            _profile(f"{format}, prefill", first, 1, generator.model, len(prompt))
            row |= _profile(f"{format}, one step", rest, 2, generator.model, 1)
            row["peak_gb"] = peaks[format]
        yield row


def measure(args: argparse.Namespace) -> Iterator[Row]:
    if args.new_tokens < 3:
        raise SystemExit("--new-tokens must be at least 3")
    sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "examples"))
    example = importlib.import_module("generate")  # only this suite needs transformers
    for name in args.models:
        yield from _model_rows(name, example, args)
