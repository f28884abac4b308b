"""Quantises a pretrained language model, and compares its size, perplexity and text with bf16's.

python examples/quantize_lm.py --format nvfp4 fp8
python examples/quantize_lm.py --model openai-community/gpt2 --text book.txt
"""

import argparse
import codecs
import copy
import math
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

import mxmm

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8", "fp8_e5m2", "fp8_block", "fp8_group"]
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


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--format", nargs="+", choices=FORMATS, default=["nvfp4"], help="one or more to compare")
    add("--prompt", default="Why do rivers bend?")
    add("--new-tokens", type=int, default=48, help="how many to generate; 0 for none")
    sample = str(Path(__file__).with_name("sample.txt"))
    add("--text", type=read_text, default=sample, metavar="FILE", help="to measure perplexity on")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def megabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


def perplexity(model: Any, tokens: torch.Tensor) -> float:
    """Predicts every token but the first once, from what precedes it in its window."""
    total = 0.0
    for inputs, targets in zip(tokens[:-1].split(WINDOW), tokens[1:].split(WINDOW), strict=True):
        logits = model(inputs[None], use_cache=False).logits[0].float()
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum").item()
    return math.exp(total / (len(tokens) - 1))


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
    dense = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16).to(args.device)
    for module in dense.modules():
        if isinstance(module, Conv1D):  # on a CPU, torch is many times faster with K contiguous
            module.weight.data = module.weight.T.contiguous().T

    rows = []
    for format in ["bf16", *args.format]:
        model = dense
        if format != "bf16":
            # The output layer is the most sensitive one, and often shares the embedding's weight.
            head = [name for name, m in dense.named_modules() if m is dense.get_output_embeddings()]
            model = mxmm.quantize_model(copy.deepcopy(dense), format, skip=head)
        if args.new_tokens > 0:
            print(f"{format}: {generate(model, tokenizer, args.prompt, args.new_tokens)!r}")
        rows.append(f"{format:10} {megabytes(model):9.1f} {perplexity(model, tokens):11.2f}")
    print(f"\n{args.model} on {args.device}, {len(tokens)} tokens")
    print(f"{'format':10} {'size (MB)':>9} {'perplexity':>11}", *rows, sep="\n")


if __name__ == "__main__":
    main()
