"""Prints figures for people."""

from collections.abc import Sequence


def print_facts(facts: dict[str, str]) -> None:
    width = max(map(len, facts))
    for label, text in facts.items():
        print(f"{label:{width}}  {text}")


def print_table(rows: Sequence[Sequence[str]], labels: int) -> None:
    """After an empty line. The first `labels` columns are set left, and the others right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    print()
    for row in rows:
        cells = enumerate(zip(row, widths, strict=True))
        print("  ".join(f"{c:{'<' if at < labels else '>'}{w}}" for at, (c, w) in cells).rstrip())
