"""The plots of the docs."""

import statistics
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.publish.figures import results
from benchmarks.rows import Row, grouped, speeds, where


def _draw_mean(axes: Axes, rows: list[Row], rival: str, label: str) -> None:
    ratios = {m: speeds(cells, rival) for (m,), cells in sorted(grouped(rows, "m").items())}
    means = {m: statistics.geometric_mean(values) for m, values in ratios.items() if values}
    axes.plot(list(means), list(means.values()), marker="o", markersize=3, label=label)


def _label_tokens(axes: Axes) -> None:
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.0f}")
    axes.set_xlabel("rows of x (M)")
    axes.grid(alpha=0.3)


def _label_speed(axes: Axes, title: str) -> None:
    axes.axhline(1, color="black", linewidth=1, linestyle="--")
    _label_tokens(axes)
    axes.set_title(title)


def _overview(rows: list[Row]) -> Figure:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    left, right = figure.subplots(1, 2)
    for axes, rival, title in (
        (left, "cublas", "Speed over cuBLAS in bf16"),
        (right, "read", "Speed over only reading the weight"),
    ):
        for format in ("nvfp4", "mxfp4", "mxfp8", "fp8"):
            _draw_mean(axes, where(rows, format=format), rival, format)
        _label_speed(axes, title)
        axes.set_ylim(0, None)
    left.set_ylabel("geometric mean over the shapes")
    left.legend(title="weights")
    return figure


def _humming(rows: list[Row]) -> Figure:
    formats = grouped((row for row in rows if "humming_us" in row), "format")
    if not formats:
        raise SystemExit("linear_h100.csv has no times of Humming; install it and measure again")
    figure = Figure(figsize=(10, 5.6), layout="constrained")
    figure.suptitle("Speed over Humming: under the dashed line, mxmm is slower")
    columns = -(-len(formats) // 2)
    for index, ((format,), cells) in enumerate(formats.items()):
        axes = figure.add_subplot(2, columns, index + 1, sharey=figure.axes[0] if index else None)
        _draw_mean(axes, cells, "humming", "geometric mean")
        points = [row["m"] for row in cells], speeds(cells, "humming")
        axes.scatter(*points, s=8, color="grey", alpha=0.6, label="one shape")
        _label_speed(axes, format)
    figure.axes[0].legend()
    return figure


def _sweep(rows: list[Row]) -> Figure:
    def draw_times(
        axes: Axes, cells: list[Row], column: str, label: str, color: str | None
    ) -> None:
        tokens, times = ([row[name] for row in cells] for name in ("m", column))
        axes.plot(tokens, times, marker="o", markersize=2, linewidth=1, label=label, color=color)

    shapes, figure = grouped(rows, "n", "k"), Figure(figsize=(10, 6), layout="constrained")
    grid = figure.subplots(2, len(shapes), squeeze=False, sharey="row")
    for ((n, k), of_shape), (top, bottom) in zip(shapes.items(), grid.T, strict=True):
        for (format,), cells in grouped(of_shape, "format").items():
            draw_times(top, cells, "mxmm_us", format, None)
            _draw_mean(bottom, cells, "cublas", format)
        draw_times(top, cells, "cublas_us", "cuBLAS in bf16", "black")
        _label_tokens(top)
        top.set(title=f"N = {n}, K = {k}", yscale="log")
        _label_speed(bottom, "")
    grid[0, 0].set_ylabel("microseconds")
    grid[1, 0].set(ylabel="speed over cuBLAS", ylim=(0, None))
    grid[0, 0].legend()
    return figure


def draw_all(folder: Path) -> None:
    linear = results("linear_h100")
    plots = {
        "h100": _overview(linear),
        "humming": _humming(linear),
        "sweep": _sweep(results("sweep")),
    }
    folder.mkdir(exist_ok=True)
    for name, figure in plots.items():
        figure.savefig(folder / f"{name}.png", dpi=110)
