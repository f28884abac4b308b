"""Draws a figure from the CSV that linear.py saves, or with `--figure sweep` that of sweep.py."""

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.figure import Figure

FORMATS = ["nvfp4", "mxfp4", "mxfp8", "fp8"]

Rows = list[dict[str, str]]


def grouped(rows: Rows, *columns: str) -> dict[tuple[str, ...], Rows]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row[column] for column in columns)].append(row)
    return groups


def speeds(rows: Rows, rival: str) -> dict[int, list[float]]:
    """For each M in rising order, our speed over the rival's on every shape that it has."""
    ratios = defaultdict(list)
    for row in rows:
        if row.get(rival):
            ratios[int(row["m"])].append(float(row[rival]) / float(row["mxmm_us"]))
    return dict(sorted(ratios.items()))


def draw_mean(axes: Axes, ratios: dict[int, list[float]], label: str) -> None:
    means = [statistics.geometric_mean(values) for values in ratios.values()]
    axes.plot(list(ratios), means, marker="o", markersize=3, label=label)


def label_tokens(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set_xlabel("rows of x (M)")
    axes.grid(alpha=0.3)


def label_speed(axes: Axes, title: str) -> None:
    axes.axhline(1, color="black", linewidth=1, linestyle="--")
    label_tokens(axes)
    axes.set_title(title)


def overview(rows: Rows) -> Figure:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
    for axes, rival, title in (
        (left, "cublas_us", "Speed over cuBLAS in bf16"),
        (right, "read_us", "Speed over only reading the weight"),
    ):
        for format in FORMATS:
            draw_mean(axes, speeds([row for row in rows if row["format"] == format], rival), format)
        label_speed(axes, title)
        axes.set_ylim(0, None)
    left.set_ylabel("geometric mean over the shapes")
    left.legend(title="weights")
    return figure


def humming(rows: Rows) -> Figure:
    formats = grouped([row for row in rows if row.get("humming_us")], "format")
    if not formats:
        raise SystemExit("this CSV has no times of Humming; install it and run linear.py again")
    figure = plt.figure(figsize=(10, 5.6), layout="constrained")
    figure.suptitle("Speed over Humming: under the dashed line, mxmm is slower")
    columns = -(-len(formats) // 2)
    for index, ((format,), cells) in enumerate(formats.items()):
        axes = figure.add_subplot(2, columns, index + 1, sharey=figure.axes[0] if index else None)
        ratios = speeds(cells, "humming_us")
        draw_mean(axes, ratios, "geometric mean")
        points = [(m, ratio) for m, values in ratios.items() for ratio in values]
        axes.scatter(*zip(*points, strict=True), s=8, color="grey", alpha=0.6, label="one shape")
        label_speed(axes, format)
    figure.axes[0].legend()
    return figure


def sweep(rows: Rows) -> Figure:
    def draw_times(axes: Axes, cells: Rows, column: str, **style: str) -> None:
        tokens, times = ([float(row[name]) for row in cells] for name in ("m", column))
        axes.plot(tokens, times, marker="o", markersize=2, linewidth=1, **style)

    shapes = grouped(rows, "n", "k")
    figure, grid = plt.subplots(
        2, len(shapes), figsize=(10, 6), layout="constrained", squeeze=False, sharey="row"
    )
    for ((n, k), of_shape), (top, bottom) in zip(shapes.items(), grid.T, strict=True):
        for (format,), cells in grouped(of_shape, "format").items():
            draw_times(top, cells, "mxmm_us", label=format)
            draw_mean(bottom, speeds(cells, "cublas_us"), format)
        draw_times(top, cells, "cublas_us", label="cuBLAS in bf16", color="black")
        label_tokens(top)
        top.set(title=f"N = {n}, K = {k}", yscale="log")
        label_speed(bottom, "")
    grid[0, 0].set_ylabel("microseconds")
    grid[1, 0].set(ylabel="speed over cuBLAS", ylim=(0, None))
    grid[0, 0].legend()
    return figure


FIGURES = {"overview": overview, "humming": humming, "sweep": sweep}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", type=Path)
    parser.add_argument("image", type=Path)
    parser.add_argument("--figure", choices=FIGURES, default="overview")
    args = parser.parse_args()
    with args.csv.open(newline="") as file:
        rows = list(csv.DictReader(file))
    FIGURES[args.figure](rows).savefig(args.image, dpi=110)


if __name__ == "__main__":
    main()
