"""Rows as a Markdown table, for the screen and for the docs."""

import math
import statistics
from collections.abc import Sequence

from benchmarks.rows import Row, grouped, speeds

_WIDEST = 200  # kernels' names run to thousands of characters


def markdown(rows: Sequence[Row], aligned: bool = False) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([str(row.get(column, ""))[:_WIDEST] for column in columns] for row in rows)]
    widths = [max(map(len, cells)) if aligned else 0 for cells in zip(*lines, strict=True)]
    if aligned:
        widths[-1] = 0  # long texts come last
    head, *body = (f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
    rule = "".join(f"|{'-' * max(3, width + 2)}" for width in widths) + "|"
    return "\n".join([head, rule, *body])


def show(title: str, rows: Sequence[Row]) -> None:
    if rows:
        print(f"\n{title}\n{markdown(rows, aligned=True)}", flush=True)


def _speed(rows: list[Row], rival: str) -> str:
    ours = "mxmm_no_overlap" if rival.endswith("_no_overlap") else "mxmm"
    found = [(speed, row) for row in rows for speed in speeds([row], rival, ours)]
    text = f"{statistics.geometric_mean(speed for speed, _ in found):.3f}" if found else ""
    if len(found) > 1:
        text += " ({0:.2f} {1[n]}x{1[k]})".format(*min(found, key=lambda each: each[0]))
    return f"{text} {len(found)}/{len(rows)}" if 0 < len(found) < len(rows) else text


def summary(rows: list[Row], *keys: str) -> dict[str, list[Row]]:
    """A line for the rows that share `keys` and differ in N and K, then the slowest cells."""
    timed = [row for row in rows if "mxmm_us" in row]
    columns = dict.fromkeys(column for row in timed for column in row if column.endswith("_us"))
    rivals = [column.removesuffix("_us") for column in columns if not column.startswith("mxmm")]
    lines = [
        dict(zip(keys, key, strict=True))
        | {"us": f"{statistics.geometric_mean(row['mxmm_us'] for row in group):.1f}"}
        | {rival: _speed(group, rival) for rival in rivals}
        for key, group in sorted(grouped(timed, *keys).items())
    ]
    tables = {"Our time, and our speed over each rival's: geometric mean (worst shape)": lines}
    if rivals and len(timed) > len(lines):
        cells = sorted(timed, key=lambda row: speeds([row], rivals[0]) or [math.inf])
        tables[f"The worst ten beside {rivals[0]}"] = cells[:10]
    return tables
