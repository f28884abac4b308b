"""Runs a subcommand: figures go to stdout, and each warning or error to one line of stderr."""

import importlib
import json
import re
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from mxmm._command.models.flags import make_parser
from mxmm.integrations.libraries import integration

# The library's messages name Python's arguments.
_IN_FLAGS = {
    r"`?trust_remote_code=True`?": "--trust-remote-code",
    r"\bskip=(?=')": "--skip ",
    r"\bskip=": "--skip",
    r"^skip pattern": "--skip pattern",
    r"; the model is unchanged$": "",
    r"^quantize_model leaves these layers": "these layers stay",
}


def run(argv: Sequence[str]) -> int:
    """Returns the exit status."""
    args = make_parser().parse_args(argv)

    def say(kind: str, message: object) -> None:
        print(f"mxmm {args.command}: {kind}: {_one_line(message)}", file=sys.stderr)

    def show_warning(message: object, *_: Any, **__: Any) -> None:
        say("warning", message)

    # A scheduler's request to stop then cleans up as Ctrl-C does.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings(), integration("transformers", "folders.quiet").quiet():
            warnings.showwarning = show_warning
            command = importlib.import_module(f"{__package__}.{args.command}")
            figures = command.main(args)
    except KeyboardInterrupt:
        say("error", "interrupted")
        return 130
    except Exception as error:
        if args.traceback:
            raise
        is_meant = isinstance(error, OSError | ValueError | ImportError)
        say("error", error if is_meant else f"{type(error).__name__}: {error}")
        return 1
    finally:
        signal.signal(signal.SIGTERM, handler)
    if figures.get("problem"):
        figures["problem"] = _one_line(figures["problem"])
    if args.json:
        print(json.dumps(figures, indent=2))
    else:
        command.show(figures, args)
    return 1 if figures.get("problem") else 0


def _one_line(message: object) -> str:
    text = re.sub(r"(?<![:.])\n +", "; ", str(message).strip())  # the items of a list
    text = " ".join(text.split())
    for pattern, flag in _IN_FLAGS.items():
        text = re.sub(pattern, flag, text)
    return text
