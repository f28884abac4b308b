"""Draws the README's plot from the CSV that linear.py saves."""

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8"]


def draw(axes: Axes, rows: list[dict[str, str]], rival: str, title: str) -> None:
    for format in FORMATS:
        ratios = defaultdict(list)
        for row in rows:
            if row["format"] == format and row.get(rival):
                ratios[int(row["m"])].append(float(row[rival]) / float(row["mxmm_us"]))
        tokens = sorted(ratios)
        means = [statistics.geometric_mean(ratios[m]) for m in tokens]
        axes.plot(tokens, means, marker="o", markersize=4, label=format)
    axes.axhline(1, color="black", linewidth=1, linestyle="--")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set(title=title, xlabel="rows of x (M)", ylim=(0, None))
    axes.grid(alpha=0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("image", type=Path)
    args = parser.parse_args()
    with args.csv.open(newline="") as file:
        rows = list(csv.DictReader(file))

    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    draw(left, rows, "cublas_us", "Speed over cuBLAS in bf16")
    draw(right, rows, "read_us", "Speed over only reading the weight")
    left.set_ylabel("geometric mean over the shapes")
    left.legend(title="weights")
    figure.savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
