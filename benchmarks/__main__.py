"""Times mxmm beside its rivals. `python -m benchmarks SUITE --help` describes a suite.

An answer that is wrong is not timed. If it is mxmm's, the exit status is 1.
"""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import torch

from benchmarks import machine, rows, table
from benchmarks.publish import pages
from benchmarks.suites import SUITES


def parser() -> argparse.ArgumentParser:
    raw = argparse.RawDescriptionHelpFormatter
    root = argparse.ArgumentParser("python -m benchmarks", description=__doc__, formatter_class=raw)
    commands = root.add_subparsers(dest="suite", metavar="SUITE", required=True)

    def command(name: str, module: ModuleType) -> argparse.ArgumentParser:
        text = module.__doc__ or ""
        line = text.partition("\n")[0]
        return commands.add_parser(name, help=line, description=text, formatter_class=raw)

    for name, suite in SUITES.items():
        flags = command(name, suite)
        suite.add_flags(flags)
        devices = getattr(suite, "DEVICES", ("cuda", "cpu"))
        flags.add_argument("--device", choices=devices, default=devices[0])
        flags.add_argument("--csv", type=Path, help="save every row here")
        flags.add_argument("--quiet", action="store_true", help="don't print rows as they come")
    command("tables", pages)
    return root


@torch.no_grad()
def run(suite: ModuleType, args: argparse.Namespace) -> None:
    if args.device == "cuda" and not torch.cuda.is_available():
        raise SystemExit("this needs a GPU; the `cpu` suite times the CPU back end")
    machine.device = args.device
    print(machine.describe())
    torch.manual_seed(0)
    measured = []
    for row in rows.saved(suite.measure(args), suite.COLUMNS, args.csv):
        measured.append(row)
        if not args.quiet:
            print(*(f"{key}={value}" for key, value in row.items()), file=sys.stderr)
    faulty = [row for row in measured if "fault" in row]
    summary = suite.summary(measured) if hasattr(suite, "summary") else {"Every row": measured}
    for title, lines in {**summary, "Faults": faulty}.items():
        table.show(title, lines)
    if any(map(rows.is_our_fault, faulty)):
        raise SystemExit("mxmm failed or gave a wrong answer")


def main(arguments: Sequence[str] | None = None) -> None:
    args = parser().parse_args(arguments)
    if args.suite == "tables":
        pages.publish()
    else:
        run(SUITES[args.suite], args)


if __name__ == "__main__":
    main()
