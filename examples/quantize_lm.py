"""Quantises a pretrained language model, and compares its size, predictions and text with bf16's.

python examples/quantize_lm.py --format nvfp4 nvfp4:mse fp8
python examples/quantize_lm.py --model openai-community/gpt2 --text book.txt
"""

import argparse
import codecs
import copy
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import mxmm

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
WINDOW = 512  # tokens in one forward pass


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


def options(name: str) -> dict[str, Any]:
    """The arguments of `mxmm.quantize` that FORMAT or FORMAT:RECIPE stands for."""
    format, _, recipe = name.partition(":")
    return {"format": format, "recipe": recipe or None}


def checked_name(name: str) -> str:
    try:
        mxmm.quantize(torch.ones(32), **options(name))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return name


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--format", nargs="+", type=checked_name, default=["nvfp4"], help="each FORMAT[:RECIPE]")
    add("--activations", choices=["fp8", "auto"], help="round the layers' inputs too")
    add("--dtype", choices=DTYPES, default="bf16", help="of activations and unquantised weights")
    add("--prompt", default="Why do rivers bend?")
    add("--new-tokens", type=int, default=48, help="how many to generate; 0 for none")
    sample = str(Path(__file__).with_name("sample.txt"))
    add("--text", type=read_text, default=sample, metavar="FILE", help="to measure perplexity on")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def megabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def predictions(model: Any, tokens: torch.Tensor) -> Iterator[torch.Tensor]:
    """Log-probabilities for every token but the first, from what precedes it in its window."""
    for inputs in tokens[:-1].split(WINDOW):
        yield model(inputs[None], use_cache=False).logits[0].float().log_softmax(-1)


def score(model: Any, dense: Any, tokens: torch.Tensor) -> str:
    """Perplexity, the standard error of its distance from the dense model's, and KL divergence."""
    windows = predictions(model, tokens), predictions(dense, tokens), tokens[1:].split(WINDOW)
    parts = []
    for own, right, targets in zip(*windows, strict=True):
        both = [-each.gather(1, targets[:, None])[:, 0] for each in (own, right)]
        parts.append(torch.stack([*both, (right.exp() * (right - own)).sum(1)]))
    losses, dense_losses, divergences = torch.cat(parts, 1).double()
    perplexity = losses.mean().exp().item()
    error = perplexity * (losses - dense_losses).std(correction=0).item() / math.sqrt(len(losses))
    return f"{perplexity:11.2f} {error:6.2f} {divergences.mean():7.4f}"


def generate(model: Any, tokenizer: Any, prompt: str, new_tokens: int) -> str:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
    inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=not tokenizer.chat_template)
    output = model.generate(
        **inputs.to(model.device),
        max_new_tokens=new_tokens,
        do_sample=False,
        pad_token_id=tokenizer.eos_token_id,
    )
    return str(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


@torch.no_grad()
def main() -> None:
    args = parser().parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text, return_tensors="pt", verbose=False).input_ids[0].to(args.device)
    if len(tokens) < 2:
        parser().error(f"--text holds {len(tokens)} tokens; perplexity needs at least 2")
    dtype = DTYPES[args.dtype]
    dense = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    for module in dense.modules():
        if isinstance(module, Conv1D):  # on a CPU, torch is many times faster with K contiguous
            module.weight.data = module.weight.T.contiguous().T

    rows = []
    for format in [args.dtype, *args.format]:
        model = dense
        if format != args.dtype:
            # The output layer is the most sensitive one, and often shares the embedding's weight.
            head = [name for name, m in dense.named_modules() if m is dense.get_output_embeddings()]
            model = mxmm.quantize_model(
                copy.deepcopy(dense), skip=head, activations=args.activations, **options(format)
            )
        if args.new_tokens > 0:
            print(f"{format}: {generate(model, tokenizer, args.prompt, args.new_tokens)!r}")
        rows.append(f"{format:16} {megabytes(model):9.1f} {score(model, dense, tokens)}")
    print(f"\n{args.model} on {args.device}, {len(tokens)} tokens")
    print(
        f"{'format':16} {'size (MB)':>9} {'perplexity':>11} {'+/-':>6} {'KL':>7}", *rows, sep="\n"
    )


if __name__ == "__main__":
    main()
