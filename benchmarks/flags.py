"""The flags that suites share."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Collection, Sequence


def count(text: str) -> int:
    if int(text) < 1:
        raise ArgumentTypeError(f"{text} must be at least 1")
    return int(text)


def shape(text: str) -> tuple[int, int]:
    n, k = map(count, text.split("x"))
    return n, k


def formats(
    parser: ArgumentParser, choices: Collection[str], default: object, flag: str = "--formats"
) -> None:
    text = f"of {', '.join(choices)}"
    parser.add_argument(
        flag, nargs="+", choices=choices, default=default, metavar="NAME", help=text
    )


def tokens(parser: ArgumentParser, default: Sequence[int] | None) -> None:
    parser.add_argument("--tokens", nargs="+", type=count, default=default, metavar="M")


def shapes(parser: ArgumentParser, default: Sequence[tuple[int, int]] | None) -> None:
    parser.add_argument("--shapes", nargs="+", type=shape, default=default, metavar="NxK")
