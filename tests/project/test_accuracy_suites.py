"""The `accuracy` and `calibration` suites, and through the first a real model's KL divergence."""

import pytest
import torch
from benchmarks import machine, rows
from benchmarks.__main__ import main
from support.checkpoints import llama
from support.command import saved, words

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "device", "cpu")

    def run(*arguments):
        main([*map(str, arguments), "--device", "cpu", "--quiet", "--csv", f"{tmp_path}/rows.csv"])
        return rows.read(tmp_path / "rows.csv")

    return run


def test_accuracy_ranks_the_methods(run, tmp_path):
    model, text = saved(llama(), tmp_path / "model"), tmp_path / "text.txt"
    text.write_text(words(torch.randint(4, 12, (300,))))
    found = run(
        "accuracy", "--models", model, "--calibration", text, "--texts", text, "--formats", "nvfp4"
    )
    assert [row["method"] for row in found] == ["amax", "mse", "calibrated"]
    assert found[0]["kl"] > found[1]["kl"] > 2 * found[2]["kl"] > 0


def test_calibration_checks_what_it_times(run, tmp_path):
    llama().config.save_pretrained(tmp_path)
    flags = "--weights-on", "host", "--sequences", 2, "--tokens", 200
    (row,) = run("calibration", "--models", tmp_path, *flags)
    assert row["error_ratio"] < 0.8
    assert "seconds" in row


@pytest.mark.slow
@pytest.mark.parametrize(("format", "most"), [("nvfp4", 0.052), ("mxfp4", 0.125)])
def test_a_real_model_stays_close(format, most, run, reference_dir):
    hub = pytest.importorskip("huggingface_hub")
    try:
        hub.hf_hub_download(MODEL, "model.safetensors")
    except (OSError, hub.errors.HfHubHTTPError):
        pytest.skip("the hub cannot be reached")
    texts = reference_dir / "wikitext2"
    if not texts.is_dir():
        pytest.skip(f"there is no {texts}")
    flags = "--calibration", texts / "calibration.txt", "--texts", texts / "evaluation.txt"
    (row,) = run(
        "accuracy", "--models", MODEL, *flags, "--formats", format, "--methods", "calibrated"
    )
    assert row["kl"] < most
