"""A step of transformers' `Trainer` with LoRA on attention and on packed experts, beside bf16.

The model gets random weights. The bf16 run has the same values, adapters and tokens.
"""

import argparse
import copy
import gc
import itertools
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import torch

import mxmm
from benchmarks import flags, machine
from benchmarks.internals import PACKED
from benchmarks.rows import Row
from benchmarks.suites.generation import SHAPES

COLUMNS = [
    *("model", "format", "tokens", "rank", "trained_millions", "step_ms", "peak_gb", "reserved_gb"),
    *("first_loss", "last_loss", "mxmm_error", "fault"),
]
TOLERANCE = 0.05  # of a gradient's norm; rounding to bf16 in other places gives about 0.01
WARM_UP_STEPS = 2


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--model", default="gpt-oss-20b", help="that shape, or a hub name or folder, with experts")
    add("--format", choices=PACKED, default="mxfp4")
    add("--tokens", type=flags.count, default=2048, help="in the one sequence of a step")
    add("--rank", type=flags.count, default=8)
    add("--steps", type=flags.count, default=10, help=f"of which {WARM_UP_STEPS} are not timed")


def _random_model(args: argparse.Namespace) -> Any:
    """Only its experts are packed, as gpt-oss's are. It is never dense as a whole."""
    from transformers import AutoConfig, AutoModelForCausalLM

    if args.model in SHAPES:
        config = AutoConfig.for_model(**SHAPES[args.model])
    else:
        config = AutoConfig.from_pretrained(args.model)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    mxmm.quantize_model(model, args.format, skip=["lm_head", "self_attn"], progress=False)
    for name, weight in model.to_empty(device=args.device).named_parameters():
        if weight.itemsize > 1:
            weight.normal_(1.0 if weight.ndim == 1 and not name.endswith("bias") else 0.0, 0.02)
    for module in model.modules():
        names = {mxmm.nn.Experts: ["gate_up", "down"], mxmm.nn.Linear: ["weight"]}
        for weight in (getattr(module, name) for name in names.get(type(module), ())):
            weight.copy_(mxmm.quantize(machine.normal(*weight.shape).mul_(0.02), args.format))
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(args.device)
    return model


def _adapted(model: Any, rank: int, targets: str | list[str], **more: Any) -> Any:
    import peft

    torch.manual_seed(0)
    experts = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(r=rank, target_modules=targets, target_parameters=experts, **more)
    return peft.get_peft_model(model, config)


@torch.enable_grad()  # type: ignore[no-untyped-call, unused-ignore]
def _gradient_error(model: Any, args: argparse.Namespace) -> float:
    """The worst of one layer's, against peft's on dense experts.

    Whole models would differ by the routes that rounding tips.
    """
    packed = model.model.layers[-1].mlp.experts
    experts, hidden, _ = packed.down.shape
    x, grad = machine.normal(args.tokens, hidden), machine.normal(args.tokens, hidden)
    weights, ids = machine.normal(args.tokens, experts).topk(model.config.num_experts_per_tok)
    results = []
    for is_dense in (False, True):
        holder = torch.nn.ModuleDict({"experts": copy.deepcopy(packed)})
        if is_dense:
            mxmm.dequantize_model(holder)
        _adapted(holder, args.rank, [], init_lora_weights=False)
        trained = [x.requires_grad_(), *(p for p in holder.parameters() if p.requires_grad)]
        y = holder["experts"](x, ids, weights.softmax(-1))
        results.append([y.detach(), *torch.autograd.grad(y, trained, grad)])
    errors = [(a.float() - b).norm() / b.float().norm() for a, b in zip(*results, strict=True)]
    return float(torch.stack(errors).max())


@torch.enable_grad()  # type: ignore[no-untyped-call, unused-ignore]
def _train(base: Any, args: argparse.Namespace) -> Row:
    """Leaves `base` as it was."""
    import transformers

    model = _adapted(
        base, args.rank, ["q_proj", "k_proj", "v_proj", "o_proj"], task_type="CAUSAL_LM"
    )
    tokens = torch.randint(base.config.vocab_size, (args.tokens,))
    device, ends = torch.get_device_module(args.device), []

    class Clock(transformers.TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            device.synchronize()
            ends.append(time.perf_counter())

    if args.device == "cuda":
        gc.collect()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    with tempfile.TemporaryDirectory() as folder:
        settings = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=1,
            max_steps=args.steps,
            learning_rate=2e-4,
            bf16=True,
            gradient_checkpointing=True,
            logging_steps=1,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=args.device == "cpu",
        )
        data: Any = [{"input_ids": tokens, "labels": tokens}] * args.steps
        trainer = transformers.Trainer(model, settings, train_dataset=data, callbacks=[Clock()])
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    seconds = [b - a for a, b in itertools.pairwise(ends[WARM_UP_STEPS - 1 :])]
    losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
    row: Row = {
        "trained_millions": round(model.get_nb_trainable_parameters()[0] / 1e6, 3),
        "step_ms": round(statistics.median(seconds) * 1e3, 1),
        "first_loss": round(losses[0], 4),
        "last_loss": round(losses[-1], 4),
    }
    if args.device == "cuda":
        row["peak_gb"] = round(torch.cuda.max_memory_allocated() / 1e9, 2)
        row["reserved_gb"] = round(torch.cuda.max_memory_reserved() / 1e9, 2)
    model.unload()
    return row


def measure(args: argparse.Namespace) -> Iterator[Row]:
    if args.steps <= WARM_UP_STEPS:
        raise SystemExit(f"--steps must be more than {WARM_UP_STEPS}")
    model = _random_model(args)
    row = {"model": args.model, "format": args.format, "tokens": args.tokens, "rank": args.rank}
    error = _gradient_error(model, args)
    if not error <= TOLERANCE:
        yield row | {"mxmm_error": error, "fault": "mxmm is wrong"}
        return
    yield row | _train(model, args) | {"mxmm_error": round(error, 5)}
    yield row | {"format": "bf16"} | _train(mxmm.dequantize_model(model), args)
