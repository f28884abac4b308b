"""Not a suite: rewrites the docs' figures and plots from the CSVs in benchmarks/results.

In README.md and any page under docs, the lines between `<!-- figures: NAME -->` and
`<!-- /figures -->` become what benchmarks/publish/figures.py gives for NAME.
"""

import re
from pathlib import Path

from benchmarks.publish.figures import FIGURES

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(r"^<!-- figures: (\S+) -->\n.*?^<!-- /figures -->$", re.MULTILINE | re.DOTALL)


def every_page(root: Path = ROOT) -> list[Path]:
    return [root / "README.md", *sorted((root / "docs").rglob("*.md"))]


def _block(match: re.Match[str]) -> str:
    return f"<!-- figures: {match[1]} -->\n{FIGURES[match[1]]()}\n<!-- /figures -->"


def stale(root: Path = ROOT) -> dict[Path, str]:
    """The new text of each page whose figures are not those of the CSVs."""
    texts = {}
    for page in every_page(root):
        text = page.read_text(encoding="utf-8")
        names = BLOCK.findall(text)
        # A lost end would make the next block's stand in for it, and the prose between would go.
        if not len(names) == text.count("<!-- figures:") == text.count("<!-- /figures"):
            raise SystemExit(f"{page}: the markers of figures don't pair up, each on its own line")
        if unknown := [name for name in names if name not in FIGURES]:
            raise SystemExit(f"{page} asks for {unknown}, but the figures are {list(FIGURES)}")
        if (new := BLOCK.sub(_block, text)) != text:
            texts[page] = new
    return texts


def publish(root: Path = ROOT) -> None:
    from benchmarks.publish import plots  # only this needs matplotlib

    texts = stale(root)
    plots.draw_all(root / "docs/images")
    for page, text in texts.items():
        page.write_text(text, encoding="utf-8")
        print(f"rewrote {page}")
