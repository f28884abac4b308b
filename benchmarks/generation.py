"""Tokens per second, time to first token, memory and a profile of examples/generate.py.

python benchmarks/generation.py --format bf16 nvfp4 --attention matmul flex flash
python benchmarks/generation.py --shape gpt-oss-20b --format mxfp4
"""

import argparse
import re
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from timing import kernels
from torch import Tensor

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "examples"))
from generate import SHAPES, Generator, random_model

# Of the logits' norm. Over 32 random layers, rounding to bf16 in other places gives about 0.1 even
# with no packed weight, and unrelated logits would give 1.4.
TOLERANCE = 0.2
ROUNDS = 5


def seconds(call: Callable[[], object], device: str) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    call()
    synchronize()
    return time.perf_counter() - start


@contextmanager
def fixed_routes(model: Any) -> Iterator[None]:
    """Leaves each router no choice. Rounding decides a close one, which would swamp the check."""
    routers = [layer.mlp.router for layer in model.model.layers if hasattr(layer.mlp, "router")]
    biases = [router.bias.clone() for router in routers]
    for router in routers:
        router.bias[torch.randperm(router.num_experts)[router.top_k :]] = -1e4
    yield
    for router, bias in zip(routers, biases, strict=True):
        router.bias.copy_(bias)


def logit_error(generator: Generator, prompt: Tensor) -> float:
    """How far the third token's logits are from those of transformers' own forward."""
    with fixed_routes(generator.model):
        tokens = torch.cat([prompt, generator.generate(prompt, 3)[:2]])
        output = generator.model(tokens[None], use_cache=False, logits_to_keep=1)
    expected = output.logits[0].float()
    return ((generator.logits - expected).norm() / expected.norm()).item()


def steps(generator: Generator, count: int) -> None:
    for _ in range(count):
        generator.step()


def dense_kernels(model: Any, rows: int) -> set[str]:
    """The names of cuBLAS's kernels for the dense weights, which attention's don't share."""
    layers = [each for each in model.model.layers[0].modules() if type(each) is torch.nn.Linear]
    calls = [(each, each.weight.new_zeros(rows, each.in_features)) for each in layers]
    calls.append((model.lm_head, model.lm_head.weight.new_zeros(1, model.lm_head.in_features)))
    return set(kernels(lambda: [layer(x) for layer, x in calls]))


def print_profile(title: str, times: dict[str, list[float]], dense: set[str], repeats: int) -> None:
    totals = {name: sum(each) / repeats for name, each in times.items()}
    matmuls = {name for name in times if name in dense or re.search(r"mxmm::.*_kernel<", name)}
    whole, products = sum(totals.values()), sum(totals[name] for name in matmuls)
    print(f"\n{title}: {whole:.0f} us, of which {whole - products:.0f} us is not weights' matmuls")
    print(f"{'us':>9} {'launches':>8} {'us each':>8}  kernel")
    for name in sorted(totals, key=lambda name: -totals[name]):
        count, each = len(times[name]) / repeats, statistics.mean(times[name])
        label = f"{'[matmul] ' * (name in matmuls)}{name}"
        if totals[name] > whole / 500:
            print(f"{totals[name]:9.1f} {count:8.0f} {each:8.1f}  {label[:80]}")


def profile(format: str, generator: Generator, prompt: Tensor) -> None:
    times = kernels(partial(generator.prefill, prompt))
    print_profile(f"{format}, prefill", times, dense_kernels(generator.model, len(prompt)), 1)
    times = kernels(partial(steps, generator, 2))
    print_profile(f"{format}, one step", times, dense_kernels(generator.model, 1), 2)


def print_speeds(generators: dict[str, Generator], prompt: Tensor, count: int, device: str) -> None:
    """Medians over rounds in which the formats take turns, since the card's clock drifts."""
    first, rest = defaultdict(list), defaultdict(list)
    for _ in range(ROUNDS):
        for format, generator in generators.items():
            first[format].append(seconds(partial(generator.prefill, prompt), device))
            rest[format].append(seconds(partial(steps, generator, count - 1), device) / (count - 1))
    medians = {key: (statistics.median(rest[key]), statistics.median(first[key])) for key in rest}
    base_step, base_wait = next(iter(medians.values()))
    print(f"{'format':10} {'tokens/s':>9} {'ratio':>6} {'first token, ms':>16} {'ratio':>6}")
    for format, (step, wait) in medians.items():
        print(
            f"{format:10} {1 / step:9.1f} {base_step / step:6.2f} {wait * 1e3:16.1f} "
            f"{wait / base_wait:6.2f}"
        )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--format", nargs="+", default=["bf16", "nvfp4"], help="ratios are to the first")
    add("--shape", default="llama-8b", help=f"{', '.join(SHAPES)}, a hub name or a folder")
    add("--prompt-tokens", type=int, default=2048)
    add("--new-tokens", type=int, default=128)
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu has no profile or memory")
    args = parser.parse_args()
    if args.new_tokens < 3 or args.prompt_tokens < 1:
        parser.error("--new-tokens must be at least 3, and --prompt-tokens at least 1")
    config: Any = SHAPES.get(args.shape) or transformers.AutoConfig.from_pretrained(args.shape)
    torch._dynamo.config.recompile_limit += 2 * len(args.format)
    on_gpu = args.device == "cuda"
    print(f"{torch.cuda.get_device_name() if on_gpu else 'CPU'}, torch {torch.__version__}")

    prompt = torch.randint(config.vocab_size, (args.prompt_tokens,), device=args.device)
    generators, wrong = {}, []
    for format in args.format:
        others = torch.cuda.memory_allocated()
        model = random_model(config, format, args.device)
        generator = generators[format] = Generator(model, args.prompt_tokens + args.new_tokens)
        error = logit_error(generator, prompt)
        print(f"{format}: logits within {error:.4f} of transformers'", flush=True)
        if not error < TOLERANCE:
            wrong.append(format)
        if on_gpu:
            torch.cuda.reset_peak_memory_stats()
            generator.generate(prompt, 3)
            peak = torch.cuda.max_memory_allocated() - others
            print(f"{format}: peak memory {peak / 1e9:.2f} GB")
    print_speeds(generators, prompt, args.new_tokens, args.device)
    for format, generator in generators.items() if on_gpu else ():
        profile(format, generator, prompt)
    if wrong:
        sys.exit(f"the logits are wrong for {', '.join(wrong)}")


if __name__ == "__main__":
    main()
