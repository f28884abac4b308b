"""The rows that a benchmark measures, on the screen and in a CSV."""

import csv
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def record(
    rows: Iterable[Row], columns: list[str], path: Path | None, quiet: bool = False
) -> list[Row]:
    """Prints and saves each row as it comes, so that a run that is cut short keeps them."""
    kept = []
    with (path or Path(os.devnull)).open("w", newline="", buffering=1) as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        for row in rows:
            if not quiet:
                print(*(f"{key}={value}" for key, value in row.items()), flush=True)
            writer.writerow(row)
            kept.append(row)
    return kept
