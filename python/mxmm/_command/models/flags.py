"""The subcommands' flags. `--help` works without transformers."""

import argparse
from pathlib import Path
from typing import NoReturn

from mxmm._command.arguments import default_device, positive
from mxmm._command.models.kinds import DENSE_UNLESS_ASKED
from mxmm._command.problem import DTYPES
from mxmm._convert.compare import WINDOW
from mxmm._tensor.formats import ACTIVATIONS, PACKED

CALIBRATION_WINDOW = 2048
CALIBRATION_TOKENS = 128 * CALIBRATION_WINDOW

_WHERE = "a folder, or a name on the Hugging Face hub"
_TEXT = 'plain text, or JSON Lines (.jsonl) with "text" or "messages" on each line'


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def make_parser() -> argparse.ArgumentParser:
    root = _Parser("mxmm")
    commands = root.add_subparsers(dest="command", required=True)

    def command(name: str, description: str, *examples: str) -> argparse.ArgumentParser:
        return commands.add_parser(
            name,
            description=description,
            epilog="\n  ".join(["examples:", *(f"mxmm {name} {each}" for each in examples)]),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )

    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    _quantize(
        command(
            "quantize",
            "Writes a packed copy of a dense transformers model, with its tokenizer.",
            f"{model} smol-nvfp4 --format nvfp4",
            f"{model} smol-closer --calibration chats.jsonl",
        )
    )
    command(
        "inspect",
        "Prints a checkpoint's formats and sizes by kind of layer, without reading its\n"
        "weights. Exits with 1 if mxmm cannot load it, and says why.",
        "smol-nvfp4",
    ).add_argument("checkpoint", metavar="CHECKPOINT", help=_WHERE)
    _compare(
        command(
            "compare",
            "Measures how far a packed language model's predictions lie from the dense one's,\n"
            "and finds the layers that lose most.",
            f"{model} smol-nvfp4 --text book.txt --plot layers.png",
        )
    )
    for parser in commands.choices.values():
        add = parser.add_argument
        add("--revision", help="a branch, tag or commit of the first model, if it is on the hub")
        add("--trust-remote-code", action="store_true", help="run a checkpoint's own Python code")
        add("--json", action="store_true", help="print the figures as one JSON object")
        add("--traceback", action="store_true", help="show where an error comes from")
    return root


def _quantize(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="SOURCE", help=_WHERE)
    add("destination", metavar="DESTINATION", type=Path, help="a folder that is new or empty")
    formats = f"{', '.join(PACKED)} (default: %(default)s)"
    add("--format", choices=PACKED, default="nvfp4", metavar="FORMAT", help=formats)
    add("--calibration", type=Path, metavar="FILE", help=f"round for these inputs: {_TEXT}")
    add(
        "--tokens", type=positive, metavar="N",
        help=f"how many to calibrate on (default: {CALIBRATION_TOKENS})",
    )  # fmt: skip
    add(
        "--window", type=positive, metavar="N",
        help=f"the most tokens in one pass of calibration (default: {CALIBRATION_WINDOW})",
    )  # fmt: skip
    add("--recipe", help="how block scales are chosen, as in mxmm.quantize_model")
    add("--global-scale", choices=["tensor", "row"], default="tensor", help="one for each of these")
    add(
        "--activations",
        choices=ACTIVATIONS,
        metavar="FORMAT",
        help="auto, or one to round inputs to",
    )
    add(
        "--skip", nargs="+", action="extend", default=[], metavar="PATTERN",
        help="more layers to leave dense, such as layers.0 or 'mlp.*_proj'",
    )  # fmt: skip
    add(
        "--include", nargs="+", action="extend", default=[], choices=DENSE_UNLESS_ASKED,
        metavar="KIND", help=f"also pack these kinds of layer: {', '.join(DENSE_UNLESS_ASKED)}",
    )  # fmt: skip
    add(
        "--shard-mb", type=positive, default=1000, metavar="N", help="a file's size (default: 1000)"
    )
    add("--device", default=default_device(), help="cpu, cuda or cuda:N (default: %(default)s)")


def _compare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dense", metavar="DENSE", help=f"{_WHERE}; its tokenizer is used")
    add("packed", metavar="PACKED", help="likewise")
    add("--text", type=Path, required=True, metavar="FILE", help=_TEXT)
    add("--tokens", type=positive, metavar="N", help="predict only the first N (default: all)")
    add(
        "--window", type=positive, default=WINDOW, metavar="N",
        help="the most tokens in one pass (default: %(default)s)",
    )  # fmt: skip
    add("--layers", type=positive, default=10, metavar="N", help="how many to print (default: 10)")
    add("--plot", type=Path, metavar="FILE", help="draw every layer's error, as .png, .svg or .pdf")
    add("--dtype", choices=DTYPES, help="of activations and dense weights (default: DENSE's)")
    add(
        "--device", default=default_device(),
        help="cpu, cuda, cuda:N, or auto to spread the models (default: %(default)s)",
    )  # fmt: skip
