"""The benchmarks' command, at tiny sizes, and the docs' figures. Nothing here asserts a speed."""

import itertools
import math
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from benchmarks import checks, expert_layers, machine, rows, timing
from benchmarks.__main__ import main, parser
from benchmarks.contest import Entry, contest
from benchmarks.publish import figures, pages
from benchmarks.suites import SUITES
from support.paths import ROOT

import mxmm

SIZES = "--shapes 128x128 --tokens 1 17"
# The flags of each suite that runs on a CPU, and how many rows they give.
TINY = {
    "linear": (f"{SIZES} --formats nvfp4 bf16 mxfp4_a8 fp8xfp8 fp8_block_backward", 10),
    "sweep": (SIZES, 4),
    "pairs": ("--shapes 128x128 --tokens 2 --x-formats nvfp4 fp8 --w-formats nvfp4 fp8", 14),
    "cliffs": ("--count 30 --largest 160", 30),
    "layer": ("--hidden 64 --inner 32 --tokens 1 9", 6),
    "moe": ("--models tiny --tokens 1 9", 8),
    "invariance": (f"{SIZES} --models tiny", 12),
    "host": ("--size 32 --rounds 1", 9),
    "quantize": ("--shapes 8x128 --formats nvfp4 fp8_block", 7),
    "cpu": ("--shape 2 64 128 --seconds 0", 3),
}


@pytest.fixture(autouse=True)
def _tiny(monkeypatch):
    monkeypatch.setattr(machine, "device", "cpu")
    monkeypatch.setattr("benchmarks.suites.host.CALLS", 2)
    model = expert_layers.Model(4, 2, 64, 32, "gpt_oss", True, "mxfp4")
    monkeypatch.setitem(expert_layers.MODELS, "tiny", model)


def run(suite, flags, path):
    main([suite, *flags.split(), "--device", "cpu", "--quiet", "--csv", str(path)])
    return rows.read(path)


@pytest.mark.parametrize("suite", TINY)
def test_a_suite_checks_times_and_saves(suite, tmp_path, capsys):
    flags, count = TINY[suite]
    saved = run(suite, flags, tmp_path / "rows.csv")
    assert len(saved) == count
    for row in saved:
        assert row.get("shape") in ("mean", "worst") or {"mxmm_us", "mxmm_error"} <= row.keys()
    assert "\n|--" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("suite", "function"),
    [
        *((suite, "linear") for suite in ("linear", "sweep", "invariance", "host", "cpu")),
        *(("cliffs", function) for function in ("linear", "matmul", "scaled_mm")),
        ("pairs", "matmul"),
        ("pairs", "scaled_mm"),
        ("moe", "moe"),
        ("layer", "mlp"),
    ],
)
def test_a_wrong_answer_is_not_timed_and_fails_the_run(suite, function, tmp_path, monkeypatch):
    right = getattr(mxmm, function)

    def wrong(*args, **options):
        y = right(*args, **options)
        return y if isinstance(y, mxmm.QTensor) else y * 1.5

    monkeypatch.setattr(mxmm, function, wrong)
    with pytest.raises(SystemExit, match="wrong answer"):
        run(suite, TINY[suite][0], tmp_path / "rows.csv")
    faulty = rows.where(rows.read(tmp_path / "rows.csv"), fault="mxmm is wrong")
    assert faulty
    assert not any("mxmm_us" in row for row in faulty)


def test_generation(tmp_path, caplog):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
    transformers.LlamaConfig(**sizes, num_attention_heads=2).save_pretrained(tmp_path)
    flags = f"--models {tmp_path} --prompt-tokens 4 --new-tokens 3"
    saved = run("generation", flags, tmp_path / "rows.csv")
    assert [row["format"] for row in saved] == ["nvfp4"] * 6 + ["bf16"] * 3
    assert all({"tokens_per_s", "first_token_ms"} <= row.keys() for row in saved)
    assert "ordinary way" not in caplog.text


def test_generation_finds_a_fault_that_rounded_logits_would_hide(tmp_path, monkeypatch):
    transformers = pytest.importorskip("transformers")
    from benchmarks.suites import generation

    from mxmm._generation.layers import Mlp

    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 50}
    transformers.LlamaConfig(**sizes, num_attention_heads=2).save_pretrained(tmp_path)
    whole = Mlp.__call__

    def skipped_in_the_prompt(mlp, x, *terms):
        return x if len(x) == 20 else whole(mlp, x, *terms)

    monkeypatch.setattr(Mlp, "__call__", skipped_in_the_prompt)
    flags = f"--models {tmp_path} --formats nvfp4 --cases auto --prompt-tokens 20 --new-tokens 2"
    args = parser().parse_args(["generation", *flags.split()])
    args.device = "cpu"
    with torch.no_grad():
        (row,) = generation.measure(args)
    assert row["fault"] == "mxmm is wrong"


def run_lora(folder):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("peft", "0.22")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    transformers.GptOssConfig(**sizes, **heads, num_local_experts=4).save_pretrained(folder)
    return run("lora", f"--model {folder} --tokens 16 --steps 3", folder / "rows.csv")


def test_lora(tmp_path):
    packed, dense = run_lora(tmp_path)
    assert (packed["format"], dense["format"]) == ("mxfp4", "bf16")
    assert packed["trained_millions"] == dense["trained_millions"]
    assert packed["last_loss"] == pytest.approx(dense["last_loss"], abs=0.01)
    assert packed["last_loss"] < packed["first_loss"]
    assert "step_ms" in packed.keys() & dense.keys()


def test_lora_does_not_time_wrong_gradients(tmp_path, monkeypatch):
    from mxmm._ops import factors

    right = factors._outer_sums
    monkeypatch.setattr(factors, "_outer_sums", lambda *args: right(*args) * 1.1)
    with pytest.raises(SystemExit, match="wrong answer"):
        run_lora(tmp_path)
    assert not any("step_ms" in row for row in rows.read(tmp_path / "rows.csv"))


@pytest.mark.slow
def test_diffusion(tmp_path):
    pytest.importorskip("diffusers")
    flags = "--blocks 1 1 --heads 1 --pixels 32 --modes eager --contestants mxmm-auto"
    saved = run("diffusion", flags, tmp_path / "rows.csv")
    assert [row["contestant"] for row in saved] == ["bf16", "mxmm-auto"]
    assert all("step_ms" in row for row in saved)
    assert 0 < saved[1]["error"] < 0.05


def scripted(log):
    """A clock on which a launch takes as many microseconds as the call returns."""

    def clock(call, indices):
        return lambda: log.append((call, [*indices])) or sum(map(call, indices))

    return clock


def test_calls_take_turns_over_their_copies_and_get_medians():
    log, times = [], itertools.cycle([1, 1, 1, 1, 90, 90, 90, 90, 3, 3, 3, 3])
    first, second = lambda _: next(times), lambda _: 5
    found = timing.compare([(first, 2), (second, 3)], scripted(log), samples=1, launches=4)
    assert found == [3, 5]
    assert log == [(first, [0, 1, 0, 1]), (second, [0, 1, 2])] * 3


def test_a_contest_drops_rivals_that_are_wrong_or_refuse():
    ours = {"right": Entry(lambda _: 4, 1, checks.Check(lambda _: 0.0, 0.1))}
    ours["nan"] = Entry(lambda _: 1, 1, checks.Check(lambda _: math.nan, 0.1))
    rivals = {"read 2": Entry(lambda _: 2), "read 4": Entry(lambda _: 3)}
    rivals["off"] = Entry(lambda _: 1, 1, checks.Check(lambda _: 0.5, 0.1))
    rivals["broken"] = Entry(lambda _: 1 / 0)
    found = contest(ours, rivals, clock=scripted([]))
    assert found["nan"]["fault"] == "mxmm is wrong"
    assert "mxmm_us" not in found["nan"]
    assert not rows.is_our_fault(found["right"])
    assert re.fullmatch("broken failed: ZeroDiv.*; off is wrong", found["right"].pop("fault"))
    assert found["right"] == {"mxmm_us": 4, "read_us": 2, "mxmm_error": 0, "off_error": 0.5}


def test_rows_come_back_from_a_csv_even_if_the_run_is_cut_short(tmp_path):
    given = [{"plan": 'a, "b"', "m": 1, "mxmm_us": 2.5}, {"m": 2, "mxmm_us": math.inf}]
    path = tmp_path / "rows.csv"
    saving = rows.saved(itertools.chain(given, [{"m": 3}]), ["plan", "m", "mxmm_us"], path)
    assert [next(saving), next(saving)] == given == rows.read(path)


@pytest.mark.parametrize(
    ("suite", "flags"),
    [
        ("linear", "--tokens 0"),
        ("linear", "--shapes 64"),
        ("pairs", "--sections gemv --x-formats fp8"),
        ("moe", "--sweep"),
        ("plans", ""),
    ],
)
def test_bad_flags_leave_the_csv_alone(suite, flags, tmp_path):
    path = tmp_path / "rows.csv"
    path.write_text("kept")
    with pytest.raises(SystemExit) as stop:
        run(suite, flags, path)
    assert stop.value.code
    assert path.read_text() == "kept"


@pytest.mark.slow
def test_help_lists_the_suites():
    command = [sys.executable, "-m", "benchmarks", "--help"]
    text = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert re.findall(r"^    (\w+)", text, re.MULTILINE) == [*SUITES, "tables"]


def test_only_one_file_uses_private_names():
    private = re.compile(r"mxmm\._[a-zA-Z]|from mxmm import .*\b_")
    sources = (ROOT / "benchmarks").rglob("*.py")
    assert [p.name for p in sources if private.search(p.read_text("utf-8"))] == ["internals.py"]


def test_each_csv_has_a_documented_command_and_that_suite_s_columns():
    text = "".join(page.read_text("utf-8") for page in pages.every_page())
    lines = re.findall(r"python -m benchmarks (\w.* --csv .*)", text)
    commands = [parser().parse_args(shlex.split(line, comments=True)) for line in lines]
    suites = {args.csv.name: args.suite for args in commands}
    for path in figures.RESULTS.iterdir():
        header = path.read_text("utf-8").partition("\n")[0]
        assert header.split(",") == SUITES[suites[path.name]].COLUMNS, path.name


def test_the_docs_have_every_figure_and_none_is_stale():
    assert list(pages.stale()) == [], "run python -m benchmarks tables"
    used = [name for p in pages.every_page() for name in pages.BLOCK.findall(p.read_text("utf-8"))]
    assert sorted(used) == sorted(figures.FIGURES)


PAGE = "Before\n<!-- figures: cpu -->\nold\n<!-- /figures -->\nAfter\n"


@pytest.fixture
def page(tmp_path, monkeypatch):
    """One in a nested folder of a checkout at `tmp_path`, with its own copy of the results."""
    monkeypatch.setattr(figures, "RESULTS", shutil.copytree(figures.RESULTS, tmp_path / "results"))
    (tmp_path / "README.md").touch()
    (tmp_path / "docs/guides").mkdir(parents=True)
    (tmp_path / "docs/guides/page.md").write_text(PAGE)
    return tmp_path / "docs/guides/page.md"


def test_a_rerun_replaces_a_table(page, tmp_path):
    saved = run("cpu", TINY["cpu"][0], figures.RESULTS / "cpu.csv")
    before, _, _, _, line, _, after = pages.stale(tmp_path)[page].splitlines()
    assert (before, after) == ("Before", "After")
    assert line.startswith("| 2 | 64\N{MULTIPLICATION SIGN}128 |")
    assert line.endswith(" | ".join(f"{row['speed']:.1f}" for row in saved) + " |")


def test_publishing_writes_pages_and_plots(page, tmp_path):
    pytest.importorskip("matplotlib")
    pages.publish(tmp_path)
    assert figures.FIGURES["cpu"]() in page.read_text("utf-8")
    drawn, published = ({*(root / "docs/images").glob("*.png")} for root in (tmp_path, ROOT))
    assert {path.name for path in drawn} == {path.name for path in published}


@pytest.mark.parametrize(
    ("text", "message"),
    [(PAGE.replace("cpu", "gpu"), "asks for"), (f"<!-- figures: cpu -->\n{PAGE}", "pair up")],
)
def test_bad_markers_are_refused(text, message, page, tmp_path):
    page.write_text(text)
    with pytest.raises(SystemExit, match=message):
        pages.stale(tmp_path)


def test_a_wrong_answer_is_not_published(page, tmp_path):
    with (figures.RESULTS / "cpu.csv").open("a") as file:
        file.write("nvfp4,8,16,1,,,,inf,mxmm is wrong\n")
    with pytest.raises(SystemExit, match="records a fault"):
        pages.stale(tmp_path)
