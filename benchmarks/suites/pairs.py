"""Products of two packed operands, packed outputs and scaled_mm, each beside its rival.

  activations  a packed x, against the same weights with x in bf16
  output       out_format in one launch, against the same product written in bf16
  gemv         a batch of NVFP4 x NVFP4 GEMVs, against a kernel that only reads the weights
  pairs        every pair of formats, against dequantising both to bf16 and calling cuBLAS
  scaled_mm    against F.scaled_mm
  blocked      scaled_mm on scales in the 128x4 layout, against linear on row-major ones

Without --tokens and --shapes, each of these sections has its own.
"""

import argparse
from collections.abc import Iterator

from benchmarks import flags, table
from benchmarks.pair_sections import FORMATS, SECTIONS, Cell, forget_operands
from benchmarks.rows import Row

COLUMNS = [
    *("section", "x", "w", "variant", "n", "k", "m", "kernel"),
    *("mxmm_us", "rival_us", "mxmm_error", "rival_error", "fault"),
]


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.formats(parser, SECTIONS, list(SECTIONS), "--sections")
    flags.formats(parser, FORMATS, FORMATS, "--x-formats")
    flags.formats(parser, FORMATS, FORMATS, "--w-formats")
    flags.tokens(parser, None)
    flags.shapes(parser, None)


def measure(args: argparse.Namespace) -> Iterator[Row]:
    """In order of M, since a large product lowers the card's clock."""
    cells = {
        Cell(m, n, k, w, x, name)
        for name in args.sections
        for x, w in SECTIONS[name].operands
        if x in args.x_formats and w in args.w_formats
        for m in args.tokens or SECTIONS[name].tokens
        for n, k in args.shapes or SECTIONS[name].shapes
    }
    forget_operands()
    for cell in sorted(cells):
        try:
            yield from (cell._asdict() | row for row in SECTIONS[cell.section].measure(cell))
        except (RuntimeError, ValueError) as failure:  # noqa: PERF203  (the other cells still count)
            yield cell._asdict() | {"fault": f"mxmm failed: {failure!r:.200}"}


def summary(rows: list[Row]) -> dict[str, list[Row]]:
    return table.summary(rows, "section", "x", "w", "variant", "m")
