"""The README's example runs as written, and the manual's links and paths lead somewhere."""

import re

import pytest
from support.paths import ROOT
from support.reference import Product

import mxmm

README = ROOT / "README.md"
PAGES = sorted((ROOT / "docs").rglob("*.md"))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """Of the headings, as GitHub spells them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def examples():
    return re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.slow
def test_the_first_example_goes_from_a_hub_name_to_tokens(capsys):
    hub = pytest.importorskip("huggingface_hub")
    code, names = examples()[0], {}
    try:
        hub.hf_hub_download(re.search(r'name = "(.*?)"', code)[1], "config.json")
    except (OSError, hub.errors.HfHubHTTPError):
        pytest.skip("the hub cannot be reached")
    exec(code, names)
    assert isinstance(names["model"].model.layers[0].mlp.up_proj, mxmm.nn.Linear)
    assert "Paris" in capsys.readouterr().out


def test_the_second_example_runs():
    names = {}
    exec(examples()[1], names)
    layer = names["model"][0]
    assert isinstance(layer, mxmm.nn.Linear)
    Product(names["x"], layer.weight, layer.bias).check(names["y"])


def test_the_table_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((docs/\w+/\w+\.md)\)", prose(README), re.MULTILINE)
    assert sorted(listed) == [str(page.relative_to(ROOT)) for page in PAGES]


def test_the_api_page_names_everything_public():
    text = prose(ROOT / "docs/reference/api.md")
    assert [name for name in mxmm.__all__ if not re.search(rf"`{name}[`.]", text)] == []


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.name)
def test_links_and_paths_lead_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors(target), link
    text = page.read_text(encoding="utf-8")
    for path in re.findall(r"(?<![\w/])(?:benchmarks|csrc|examples|tests)/[\w./]*\w", text):
        assert (ROOT / path).exists(), path
