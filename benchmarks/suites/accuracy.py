"""KL divergence and perplexity of quantised language models, from the dense ones.

Every linear layer but the output one is quantised, and activations stay in fp32. A method is a
recipe, "calibrated", or another library's calibration, which needs the `producers` extra.
"""

import argparse
import copy
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mxmm
from benchmarks import flags
from benchmarks.internals import PACKED, RECIPES, WINDOW, compare, predict, windows_of
from benchmarks.rivals.calibrators import CALIBRATORS, rounded_by
from benchmarks.rows import Row

COLUMNS = [
    *("model", "format", "method", "text", "tokens", "kl", "kl_error"),
    *("perplexity", "perplexity_error", "dense_perplexity"),
]
OWN_METHODS = [*RECIPES, "calibrated"]


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    models = ["HuggingFaceTB/SmolLM2-135M-Instruct"]
    add("--models", nargs="+", default=models, help="hub names or folders")
    flags.formats(parser, PACKED, list(PACKED))
    flags.formats(parser, [*OWN_METHODS, *CALIBRATORS], OWN_METHODS, "--methods")
    add("--texts", nargs="+", type=Path, required=True, metavar="FILE", help="to measure on")
    add("--calibration", type=Path, required=True, metavar="FILE", help="text to calibrate on")
    add("--windows", type=flags.count, default=16, help="of it, spread evenly over the file")
    add("--window", type=flags.count, default=WINDOW, help="tokens in one call of the model")


def _methods_of(format: str) -> list[str]:
    rivals = [name for name, rival in CALIBRATORS.items() if format in rival.formats]
    return [*PACKED[format].recipes, "calibrated", *rivals]


def quantized(dense: Any, format: str, method: str, inputs: list[Tensor]) -> Any:
    model = copy.deepcopy(dense)
    (head,) = (name for name, m in model.named_modules() if m is model.get_output_embeddings())
    if method in CALIBRATORS:
        return rounded_by(method, model, format, head, inputs)
    options: Any = {"calibration": inputs} if method == "calibrated" else {"recipe": method}
    return mxmm.quantize_model(model, format, skip=head, progress=False, **options)


def _model_rows(name: str, args: argparse.Namespace) -> Iterator[Row]:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name)
    dense: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    dense.to(args.device)

    def tokens_of(path: Path) -> Tensor:
        ids = tokenizer(path.read_text("utf-8-sig"), verbose=False).input_ids
        return torch.tensor(ids, device=args.device)

    pieces = tokens_of(args.calibration).split(args.window)
    count = min(args.windows, len(pieces))
    inputs = [pieces[at * len(pieces) // count][None] for at in range(count)]
    texts = {path.name: windows_of(tokens_of(path), args.window) for path in args.texts}
    references = {text: list(predict(dense, windows)) for text, windows in texts.items()}

    for format, method in itertools.product(args.formats, args.methods):
        if method not in _methods_of(format):
            continue
        model = quantized(dense, format, method, inputs)
        for text, windows in texts.items():
            found = compare(predict(model, windows), references[text], windows)
            figures = {
                "kl": found.kl,
                "kl_error": found.kl_error,
                "perplexity": found.perplexity,
                "perplexity_error": found.perplexity_error,
                "dense_perplexity": found.reference_perplexity,
            }
            row = {"model": name, "format": format, "method": method, "text": text}
            rounded = {key: round(value, 5) for key, value in figures.items() if value is not None}
            yield row | {"tokens": found.tokens} | rounded


def measure(args: argparse.Namespace) -> Iterator[Row]:
    for name in args.models:
        yield from _model_rows(name, args)
