"""The rows that suites measure: saving, reading, choosing and averaging them."""

import contextlib
import csv
import itertools
import os
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

Row = dict[str, Any]  # has no key for what was not measured


def saved(rows: Iterator[Row], columns: Sequence[str], path: Path | None) -> Iterator[Row]:
    """Writes each row as it comes, so that a run that is cut short keeps them."""
    first = next(rows, None)  # a run that cannot start leaves the old file alone
    if first is None:
        raise SystemExit("these flags leave nothing to time")
    with (path or Path(os.devnull)).open("w", 1, "utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for row in itertools.chain([first], rows):
            writer.writerow(row)
            yield row


def _parsed(text: str) -> Any:
    for kind in (int, float):
        with contextlib.suppress(ValueError):
            return kind(text)
    return text


def read(path: Path) -> list[Row]:
    with path.open(encoding="utf-8", newline="") as file:
        return [
            {k: _parsed(text) for k, text in row.items() if text} for row in csv.DictReader(file)
        ]


def is_our_fault(row: Row) -> bool:
    return any(fault.startswith("mxmm") for fault in row.get("fault", "").split("; "))


def where(rows: Iterable[Row], **wanted: object) -> list[Row]:
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]


def grouped(rows: Iterable[Row], *columns: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row.get(column, "") for column in columns)].append(row)
    return dict(groups)


def speeds(rows: Iterable[Row], rival: str, ours: str = "mxmm") -> list[float]:
    """Our speed over the rival's, in each row that has both."""
    theirs, own = f"{rival}_us", f"{ours}_us"
    return [row[theirs] / row[own] for row in rows if theirs in row and own in row]


def with_slowdown(row: Row, rival: str, least: float = 0) -> Row:
    """The row with our time over the rival's as `ratio`, if it has both."""
    found = speeds([row], rival)
    return row | {"ratio": round(max(1 / found[0], least), 4)} if found else row


def over_shapes(rows: list[Row], *columns: str) -> Iterator[Row]:
    """For rows that differ only in `shape`, two more: the "mean" `ratio` and the "worst"."""
    for key, group in grouped(rows, *columns).items():
        row = dict(zip(columns, key, strict=True))
        if missing := [each["shape"] for each in group if "ratio" not in each]:
            row["fault"] = f"leaves out {' and '.join(missing)}"
        if ratios := [each["ratio"] for each in group if "ratio" in each]:
            yield row | {"shape": "mean", "ratio": round(statistics.geometric_mean(ratios), 4)}
            yield row | {"shape": "worst", "ratio": max(ratios)}
