"""Tokens per second and time to the first token of `model.generate`, after `mxmm.optimize`.

Models get random weights. Without --formats, gpt-oss runs in mxfp4 and others in nvfp4 and bf16.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import mxmm
from benchmarks import flags, table, timing
from benchmarks.internals import PACKED
from benchmarks.rows import Row

COLUMNS = [
    *("model", "format", "case", "tokens_per_s", "first_token_ms", "first_call_extra_s", "peak_gb"),
    *("mxmm_error", "fault"),
]
SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "model_type": "llama",
        "vocab_size": 128256,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "rms_norm_eps": 1e-5,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}
# Of the norm. Over 32 random layers, rounding to bf16 in other places moves logits by about 0.1
# even with no packed weight, rounding to FP8 by several times that, and unrelated ones give 1.4.
# So with FP8 the logits show only gross faults. The second layer's cached values show the rest:
# they have been through each of the prompt's kernels, and through too few layers to drift.
TOLERANCE, FP8_LOGITS_TOLERANCE = 0.2, 0.8
CHECKED_TOKENS = 5  # enough for a graph to be captured
ORDINARY_TOKENS = 12  # they take ten times as long


class Case(NamedTuple):
    """One way to call `generate`."""

    batch: int = 1
    samples: bool = False
    activations: str | None = None
    is_ordinary: bool = False
    packs_output: bool = False


# In the order in which they run: the first is the process's first call, and the last is for good.
CASES = {
    "greedy": Case(),
    "sampling": Case(samples=True),
    "auto": Case(activations="auto"),
    "batch-16": Case(batch=16),
    "ordinary": Case(is_ordinary=True),
    "packed-output": Case(packs_output=True),
}
SAMPLING = {"temperature": 0.6, "top_p": 0.9, "top_k": 50}  # what Llama 3.1 samples with by default


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--models", nargs="+", default=[*SHAPES], help=f"{', '.join(SHAPES)}, hub names or folders")
    flags.formats(parser, ["bf16", *PACKED], None)
    add("--cases", nargs="+", choices=CASES, help="by default, those that bear on each model")
    add("--prompt-tokens", type=flags.count, default=2048)
    add("--new-tokens", type=flags.count, default=128)
    add("--profile", action="store_true", help="print the kernels of the prompt and of a step")


def config_of(name: str) -> Any:
    from transformers import AutoConfig  # only the suites of whole models need transformers

    if name in SHAPES:
        return AutoConfig.for_model(**SHAPES[name])
    return AutoConfig.from_pretrained(name)


def random_dense_model(config: Any, device: str) -> Any:
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(config), dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    body = model.model
    for module in (body.embed_tokens, *body.layers, body.norm, model.lm_head):
        for name, weight in module.to_empty(device=device).named_parameters():
            weight.normal_(1.0 if weight.ndim == 1 and not name.endswith("bias") else 0.0, 0.02)
    body.rotary_emb = type(body.rotary_emb)(config).to(device)
    return model


def random_model(config: Any, format: str, device: str) -> Any:
    """Optimised. Beside experts attention stays dense, as gpt-oss's does."""
    model = random_dense_model(config, device)
    if format != "bf16":
        skip = ["lm_head", *["self_attn"] * hasattr(model.model.layers[-1].mlp, "experts")]
        mxmm.quantize_model(model, format, skip=skip, progress=False)
    # An end token that never comes, so that every step looks for one.
    model.generation_config.update(eos_token_id=config.vocab_size, pad_token_id=0)
    return mxmm.optimize(model.eval())


def _generate(model: Any, case: Case, prompt: Tensor, count: int, _: int = 0, **more: Any) -> Any:
    generate = partial(type(model).generate, model) if case.is_ordinary else model.generate
    options = {"do_sample": case.samples, **(SAMPLING if case.samples else {}), **more}
    return generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count, **options)


def _first_call(model: Any, case: Case, prompt: Tensor) -> tuple[float, float, float]:
    """Its microseconds, and how far its last logits and early values are from a plain forward's."""
    # Routers are left no choice, since rounding decides a close one, which would swamp the check.
    routers = [layer.mlp.router for layer in model.model.layers if hasattr(layer.mlp, "router")]
    biases = [router.bias.clone() for router in routers]
    for router in routers:
        router.bias[torch.randperm(router.num_experts)[router.top_k :]] = -1e4
    call = partial(
        _generate,
        model,
        case,
        prompt,
        CHECKED_TOKENS,
        return_dict_in_generate=True,
        output_logits=True,
    )
    results = []
    us = timing.wall_clock(lambda _: results.append(call()), [0])()
    out = results[0]
    expected = model(out.sequences[-1:, :-1], use_cache=True, logits_to_keep=1)
    for router, bias in zip(routers, biases, strict=True):
        router.bias.copy_(bias)
    logits_error = _error(out.logits[-1][-1], expected.logits[0, 0])
    return us, logits_error, _error(_early_values(out), _early_values(expected))


def _early_values(output: Any) -> Tensor:
    """What the second layer has cached of the last sequence."""
    cache = output["cache" if "cache" in output else "past_key_values"]  # by the release
    values: Tensor = cache.layers[:2][-1].values[-1]
    return values


def _error(found: Tensor, expected: Tensor) -> float:
    return float((found.float() - expected).norm() / expected.float().norm())


def _show_kernels(
    title: str, first: Callable[[], Any], whole: Callable[[], Any], steps: int
) -> None:
    prompt = timing.profile(first)
    before = {row["kernel"]: row for row in prompt}
    step = [
        {
            key: round((row[key] - before.get(row["kernel"], {}).get(key, 0)) / steps, 2)
            for key in ("us", "launches")
        }
        | {"kernel": row["kernel"]}
        for row in timing.profile(whole)
    ]
    for name, rows in ("prompt", prompt), ("step", step):
        total = sum(row["us"] for row in rows)
        shown = [row | {"kernel": row["kernel"][:110]} for row in rows if row["us"] > total / 1000]
        table.show(f"{title}, {name}: {total:.0f} us", sorted(shown, key=lambda row: -row["us"]))


def _measure(model: Any, case: Case, title: str, args: argparse.Namespace) -> Row:
    prompt = torch.randint(model.config.vocab_size, (case.batch, args.prompt_tokens))
    prompt = prompt.to(args.device)
    count = min(args.new_tokens, ORDINARY_TOKENS) if case.is_ordinary else args.new_tokens
    first, whole = (partial(_generate, model, case, prompt, each) for each in (1, count))
    cold_us, logits_error, values_error = _first_call(model, case, prompt)
    row: Row = {"mxmm_error": round(values_error if case.activations else logits_error, 5)}
    logits_limit = FP8_LOGITS_TOLERANCE if case.activations else TOLERANCE
    if not (values_error <= TOLERANCE and logits_error <= logits_limit):
        return row | {"fault": "mxmm is wrong"}
    if args.device == "cuda":
        torch.cuda.reset_peak_memory_stats()
    rounds = 3 if case.batch == 1 else 1  # a large batch takes seconds, and varies little
    first_us, whole_us = timing.compare([(first, 1), (whole, 1)], timing.wall_clock, rounds, 1, 1)
    if args.device == "cuda":
        row["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        if args.profile and not case.is_ordinary:
            _show_kernels(title, first, partial(_generate, model, case, prompt, 17), 16)
    step_us = (whole_us - first_us) / (count - 1)
    extra_us = cold_us - first_us - (CHECKED_TOKENS - 1) * step_us
    return row | {
        "tokens_per_s": round(case.batch * 1e6 / step_us, 1),
        "first_token_ms": round(first_us / 1e3, 2),
        "first_call_extra_s": round(max(0, extra_us) / 1e6, 2),
    }


def _model_rows(name: str, config: Any, format: str, args: argparse.Namespace) -> Iterator[Row]:
    cases = args.cases or [*CASES]
    if not args.cases and format == "bf16":
        cases = ["greedy", "batch-16", "ordinary"]
    elif not args.cases and config.model_type == "gpt_oss":
        cases = ["greedy", "auto", "ordinary"]
    model = random_model(config, format, args.device)
    for label, case in CASES.items():
        if label not in cases or (format == "bf16" and (case.activations or case.packs_output)):
            continue
        if case.packs_output:
            mxmm.quantize_model(model, format, skip="layers", progress=False)
        for module in model.modules():
            if isinstance(module, (mxmm.nn.Linear, mxmm.nn.Experts)):
                module.activations = case.activations
        row = {"model": name, "format": format, "case": label}
        yield row | _measure(model, case, ", ".join(row.values()), args)


def measure(args: argparse.Namespace) -> Iterator[Row]:
    if args.new_tokens < 2:
        raise SystemExit("--new-tokens must be at least 2")
    for name in args.models:
        config = config_of(name)
        usual = ["mxfp4"] if config.model_type == "gpt_oss" else ["nvfp4", "bf16"]
        for format in args.formats or usual:
            yield from _model_rows(name, config, format, args)
