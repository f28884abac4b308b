"""Trains LoRA adapters with peft on a packed model, and on the same model dequantised to bf16.

python examples/lora.py --format nvfp4 --steps 30 --save adapter
"""

import argparse
import codecs
import copy
import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
from quantize_lm import checked_name, megabytes, options
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxmm


def read_text(path: str) -> str:
    """The text of a file in UTF-8, or in UTF-16 with a byte-order mark."""
    try:
        data = Path(path).read_bytes()
        wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if wide else "utf-8-sig")
    except OSError as error:
        raise argparse.ArgumentTypeError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 text: {error}") from error
    if "\0" in text:
        raise argparse.ArgumentTypeError(f"{path} is not UTF-8 text: it holds zero bytes")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def dequantized(model: Any) -> Any:
    """A copy of `model` with each packed layer as a dense bf16 one of the same values."""
    model = copy.deepcopy(model)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, mxmm.nn.Linear):
            dense = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")
            dense.weight = torch.nn.Parameter(layer.weight.dequantize(torch.bfloat16))
            dense.register_parameter("bias", layer.bias)
            model.set_submodule(name, dense)
    return model


def peak_megabytes(call: Callable[[], object], device: torch.device) -> float:
    """The most that torch's allocator holds during `call`, beyond what it held before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        call()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        call()
    assert profile.kineto_results is not None
    events = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    changes = (event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))
    return float(max(itertools.accumulate(changes)) / 1e6)


def train(model: Any, batches: list[Tensor]) -> tuple[Any, list[float], float]:
    """The model with its adapters, the loss of each step, and the peak memory of the last."""
    torch.manual_seed(0)
    model.gradient_checkpointing_enable()
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(model, config).train()
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    losses = []

    def step(tokens: Tensor) -> None:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())

    for tokens in batches[:-1]:
        step(tokens)
    moments = sum(t.nbytes for state in optimizer.state.values() for t in state.values()) / 1e6
    peak = megabytes(model) + moments + peak_megabytes(partial(step, batches[-1]), model.device)
    return model, losses, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--format", type=checked_name, default="nvfp4", help="a format, or format:recipe")
    sample = str(Path(__file__).with_name("sample.txt"))
    add("--text", type=read_text, default=sample, metavar="FILE", help="to train on")
    add("--steps", type=int, default=30)
    add("--tokens", type=int, default=128, help="in each step")
    add("--windows", type=int, help="go round only this many windows of the text")
    add("--save", metavar="FOLDER", help="for the packed model's adapters")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text, return_tensors="pt", verbose=False).input_ids[0].to(args.device)
    if args.steps < 1 or not 2 <= args.tokens <= len(tokens):
        parser.error(f"--steps must be at least 1, and --tokens from 2 to the text's {len(tokens)}")
    windows = tokens.unfold(0, args.tokens, args.tokens)[: args.windows or None]
    batches = [windows[step % len(windows)][None] for step in range(args.steps)]

    packed: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    mxmm.quantize_model(packed.to(args.device), **options(args.format), skip="lm_head")
    _, dense_losses, dense_peak = train(dequantized(packed), batches)
    model, losses, peak = train(packed, batches)
    if args.save:
        model.save_pretrained(args.save)

    print(f"\n{args.model} on {args.device}, {len(windows)} windows of {args.tokens} tokens")
    print(f"{'step':>9} {args.format:>12} {'dequantised':>12}")
    for step, pair in enumerate(zip(losses, dense_losses, strict=True), 1):
        print(f"{step:9} {pair[0]:12.3f} {pair[1]:12.3f}")
    print(f"{'peak (MB)':>9} {peak:12.1f} {dense_peak:12.1f}")


if __name__ == "__main__":
    main()
