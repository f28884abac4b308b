"""Times products of two packed operands, packed outputs and scaled_mm, each beside its rival.

  activations  a packed x, against the same weights with x in bf16
  output       out_format, against the same product written in bf16
  gemv         a batch of NVFP4 x NVFP4 GEMVs, against a kernel that only reads the weights
  pairs        every pair of formats, against dequantising both to bf16 and calling cuBLAS
  scaled_mm    against F.scaled_mm
  blocked      scaled_mm on scales in the 128x4 layout, against linear on row-major ones

An answer that is wrong is not timed. If it is mxmm's, the exit status is 1.
"""

import argparse
import itertools
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import torch
from linear import speed
from pair_sections import FORMATS, SECTIONS, Cell
from table import Row, record
from timing import shape

COLUMNS = [
    *("section", "x", "w", "variant", "n", "k", "m", "kernel"),
    *("mxmm_us", "rival_us", "mxmm_error", "fault"),
]
PAIR_TARGET = 0.85
LISTED = 12


def chosen_cells(args: argparse.Namespace) -> list[Cell]:
    """In order of M, since a large product lowers the card's clock; a weight's cells adjoin."""
    cells = [
        Cell(m, n, k, w, x, name)
        for name in args.sections
        for x, w in SECTIONS[name].operands
        if x in args.x_formats and w in args.w_formats
        for m in args.tokens or SECTIONS[name].tokens
        for n, k in args.shapes or SECTIONS[name].shapes
    ]
    return sorted(set(cells))


def measure(cells: list[Cell]) -> Iterator[Row]:
    for cell in cells:
        try:
            for row in SECTIONS[cell.section].measure(cell):
                yield cell._asdict() | row
        except (RuntimeError, ValueError) as failure:  # noqa: PERF203  (the other cells still count)
            yield cell._asdict() | {"fault": f"mxmm failed: {failure!r:.200}"}


def grouped(rows: Iterable[Row], *columns: str) -> dict[tuple, list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row.get(column, "") for column in columns)].append(row)
    return groups


def ratio(row: Row) -> float:
    return row["rival_us"] / row["mxmm_us"]


def name(row: Row) -> str:
    return "{x} x {w}, {n}x{k}, M = {m}".format(**row)


def summarise_section(rows: list[Row]) -> None:
    line = "{:34} {:>4}  {:28} {}"
    print(line.format("x, w", "M", "speed: mean (worst shape)", "extra us: mean (worst)"))
    for (x, w, variant, m), group in sorted(grouped(rows, "x", "w", "variant", "m").items()):
        extra = [row["mxmm_us"] - row["rival_us"] for row in group if "rival_us" in row]
        if extra:
            lost = f"{statistics.mean(extra):+.1f} ({max(extra):+.1f})"
            print(line.format(f"{x}, {w} {variant}", m, speed(group, "rival_us"), lost))


def summarise_pairs(rows: list[Row]) -> None:
    fast = [row for row in rows if "rival_us" in row and row["kernel"] != "general"]
    labels = [format.replace("mxfp", "mx").replace("fp8_", "")[:8] for format in FORMATS]
    for (m,), of_m in grouped(fast, "m").items():
        print(f"{f'M = {m}':10}", *(f"{label:>8}" for label in labels))
        cells = grouped(of_m, "x", "w")
        for x in FORMATS:
            means = [
                f"{statistics.geometric_mean(map(ratio, cells[x, w])):.2f}" if cells[x, w] else "-"
                for w in FORMATS
            ]
            if set(means) != {"-"}:
                print(f"{x:10}", *(f"{mean:>8}" for mean in means))
    under = sum(ratio(row) < PAIR_TARGET for row in fast)
    print(
        f"Rows are x, columns w. {under} of {len(fast)} cells are under {PAIR_TARGET}. The worst:"
    )
    for row in sorted(fast, key=ratio)[:LISTED]:
        print(f"  {ratio(row):.2f} {name(row)}, {row['kernel']}")

    general = [row for row in rows if row.get("kernel") == "general"]
    print(f"On the general path: {len(general)} cells")
    for (x,), of_x in grouped(general, "x").items():
        timed = speed([row for row in of_x if "rival_us" in row], "rival_us")
        print(f"  {x} x", *(w for (w,) in grouped(of_x, "w")), timed)


def summarise(rows: list[Row]) -> None:
    for (section,), group in sorted(grouped(rows, "section").items()):
        print(f"\n{section}: speed over {SECTIONS[section].rival}, as geometric means")
        (summarise_pairs if section == "pairs" else summarise_section)(group)
    faults = grouped((row for row in rows if "fault" in row), "section", "fault")
    for (section, fault), group in itertools.islice(faults.items(), LISTED):
        print(f"{section}, {len(group)} cells from {name(group[0])}: {fault}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    own = "by default each section has its own"
    parser.add_argument("--sections", nargs="+", choices=SECTIONS, default=list(SECTIONS))
    for flag in ("--x-formats", "--w-formats"):
        parser.add_argument(
            flag, nargs="+", choices=FORMATS, default=FORMATS, metavar="NAME", help="only these"
        )
    parser.add_argument("--tokens", nargs="+", type=int, metavar="M", help=own)
    parser.add_argument("--shapes", nargs="+", type=shape, metavar="NxK", help=own)
    parser.add_argument("--csv", type=Path, help="save every cell here")
    parser.add_argument("--verbose", action="store_true", help="print every cell")
    args = parser.parse_args()
    cells = chosen_cells(args)
    if not cells:
        parser.error("those sections time none of those formats")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    began = time.perf_counter()
    rows = record(measure(cells), COLUMNS, args.csv, quiet=not args.verbose)
    summarise(rows)
    print(f"\n{len(rows)} cells in {time.perf_counter() - began:.0f} s")
    if any(row.get("fault", "").startswith("mxmm") for row in rows):
        raise SystemExit("mxmm failed or gave a wrong answer")


if __name__ == "__main__":
    main()
