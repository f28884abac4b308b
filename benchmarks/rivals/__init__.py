"""What mxmm is timed against."""

import argparse
import importlib
from collections.abc import Iterable
from typing import Any


def load_humming(args: argparse.Namespace, cells: Iterable[tuple[Any, ...]]) -> Any:
    """The module `humming` beside this one, with the kernels of `cells` compiled, or None."""
    if args.no_humming or args.device != "cuda":
        return None
    try:
        rival = importlib.import_module("benchmarks.rivals.humming")
    except Exception as failure:  # it loads libraries of its own
        print(f"Humming is skipped; the `rivals` extra has it: {failure!r:.300}")
        return None
    rival.compile_all(cells)
    print(f"Humming {rival.VERSION}")
    return rival
