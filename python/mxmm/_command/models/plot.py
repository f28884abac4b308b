"""Draws each layer's error against its depth."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

try:
    from matplotlib.backend_bases import FigureCanvasBase
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("--plot needs matplotlib: pip install matplotlib") from error

_MARKERS = "osD^vP"


def check_can_write(file: Path) -> None:
    if file.suffix.lower()[1:] not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"--plot is {file}; its name must end in .png, .svg or .pdf")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"--plot is {file}, but there is no folder {file.parent}")


def draw(figures: dict[str, Any], file: Path) -> None:
    """One line for each role, such as `mlp.down_proj`. Layers in no block come after the last."""
    lines: dict[str, dict[int | None, float]] = defaultdict(dict)
    for layer in figures["layers"]:
        parts = re.fullmatch(r".*?\.(\d+)\.(.+)", layer["name"])
        role, depth = (parts[2], int(parts[1])) if parts else (layer["name"], None)
        role = re.sub(r"\.\d+\.", ".*.", role)  # of a list of experts, the worst is drawn
        lines[role][depth] = max(100 * layer["error"], lines[role].get(depth, 0))
    end = 1 + max((depth or 0 for line in lines.values() for depth in line), default=0)

    figure = Figure(figsize=(10, 5), layout="constrained")
    axes = figure.subplots()
    for index, (role, line) in enumerate(sorted(lines.items())):
        points = sorted((end if depth is None else depth, error) for depth, error in line.items())
        marker = _MARKERS[index % len(_MARKERS)]
        axes.plot(*zip(*points, strict=True), marker=marker, markersize=4, label=role)
    title = f"{figures['packed']}: KL divergence {figures['kl']:.3g}"
    axes.set(title=title, xlabel="block", ylabel="error of the layer's output, %", ylim=(0, None))
    axes.locator_params("x", integer=True)
    axes.grid(alpha=0.3)
    if lines:
        figure.legend(loc="outside right upper")
    figure.savefig(file, dpi=150)
