"""Quantises a pretrained language model in Python, generates text, and runs `mxmm compare`.

python examples/quantize_lm.py --format nvfp4 nvfp4:amax fp8
python examples/quantize_lm.py --model openai-community/gpt2 --text book.txt
"""

import argparse
import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import mxmm
from mxmm.__main__ import main as command

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}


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
    add("--text", default=sample, metavar="FILE", help="for mxmm compare")
    add("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    return parser


def megabytes(model: torch.nn.Module) -> float:
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 1e6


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
    dtype = DTYPES[args.dtype]
    dense = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    # The output layer is the most sensitive one, and often shares the embedding's weight.
    head = [name for name, m in dense.named_modules() if m is dense.get_output_embeddings()]

    def describe(name: str, model: Any) -> None:
        print(f"\n== {name}: {megabytes(model):.1f} MB")
        if args.new_tokens > 0:
            print(repr(generate(model, tokenizer, args.prompt, args.new_tokens)))

    describe(args.dtype, dense)
    for format in args.format:
        model = mxmm.quantize_model(
            copy.deepcopy(dense), skip=head, activations=args.activations, **options(format)
        )
        describe(format, model)
        with tempfile.TemporaryDirectory() as folder:
            model.save_pretrained(folder)
            flags = ["--text", args.text, "--dtype", args.dtype, "--device", args.device]
            if status := command(["compare", args.model, folder, *flags, "--layers", "3"]):
                raise SystemExit(status)


if __name__ == "__main__":
    main()
