"""The language-model and LoRA examples, on a tiny model made here."""

import argparse
import re
import runpy
import sys

import pytest
import torch
from support.paths import ROOT

EXAMPLE = ROOT / "examples" / "quantize_lm.py"
TEXT = "café au lait\nthe end\n"


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("transformers")
    return runpy.run_path(str(EXAMPLE))


def test_reader_takes_text_as_editors_save_it(tmp_path, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    example = runpy.run_path(str(EXAMPLE.with_name("lora.py")))
    path = tmp_path / "text.txt"
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        path.write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
        assert example["read_text"](str(path)) == TEXT
    for data in (TEXT.encode("cp1252"), "the end".encode("utf-16-le")):
        path.write_bytes(data)
        with pytest.raises(argparse.ArgumentTypeError, match="not UTF-8"):
            example["read_text"](str(path))
    with pytest.raises(argparse.ArgumentTypeError, match="cannot read"):
        example["read_text"](str(tmp_path / "absent.txt"))


def test_a_bad_format_or_recipe_is_named(example, capsys):
    for name, message in [("int4", "format is 'int4'"), ("fp8:mse", "recipe is 'mse'")]:
        with pytest.raises(SystemExit):
            example["parser"]().parse_args(["--format", name])
        assert message in capsys.readouterr().err


@pytest.fixture
def tiny(tmp_path):
    """A model and its tokenizer, which are also in `tmp_path` beside text.txt."""
    transformers = pytest.importorskip("transformers")
    import tokenizers

    words = {word: index for index, word in enumerate(["?", *TEXT.split()])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="?"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="?")
    config = transformers.GPT2Config(vocab_size=len(words), n_embd=128, n_layer=2, n_head=2)
    model = transformers.GPT2LMHeadModel(config).bfloat16().eval()
    tokenizer.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    (tmp_path / "text.txt").write_text(TEXT * 20, encoding="utf-8")
    return model, tokenizer


def test_prints_size_and_perplexity_beside_bf16(example, tiny, tmp_path, monkeypatch, capsys):
    model, tokenizer = tiny
    flags = ["--model", tmp_path, "--text", tmp_path / "text.txt", "--format", "fp8", "nvfp4:mse"]
    monkeypatch.setattr(sys, "argv", [*map(str, [EXAMPLE, *flags]), "--device", "cpu"])
    example["main"]()
    out = capsys.readouterr().out
    sizes = {name: float(size) for name, size in re.findall(r"== (\S+): (\S+) MB", out)}
    assert sizes["bf16"] > sizes["fp8"] > sizes["nvfp4:mse"]
    tokens = tokenizer(TEXT * 20, return_tensors="pt").input_ids
    with torch.no_grad():
        expected = model(tokens, labels=tokens).loss.exp().item()
    own, dense = map(float, re.search(r"perplexity +(\S+) against (\S+):", out).groups())
    assert dense == pytest.approx(expected, abs=0.02)
    assert own == pytest.approx(expected, rel=0.05)
    fp8, nvfp4 = map(float, re.findall(r"KL divergence +(\S+)", out))
    assert 0 <= fp8 < nvfp4 < 0.1


@pytest.mark.usefixtures("tiny")
def test_lora_learns_alike_in_less_memory(tmp_path, monkeypatch, capsys):
    pytest.importorskip("peft")
    flags = ["--model", tmp_path, "--text", tmp_path / "text.txt", "--device", "cpu"]
    flags += ["--tokens", 10, "--windows", 1, "--steps", 4]
    monkeypatch.setattr(sys, "argv", ["lora.py", *map(str, flags)])
    monkeypatch.syspath_prepend(EXAMPLE.parent)
    runpy.run_path(str(EXAMPLE.with_name("lora.py")), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()[-5:]
    first, *_, last, peak = ([*map(float, line.split()[-2:])] for line in lines)
    assert last[0] < first[0]
    assert last[0] == pytest.approx(last[1], abs=0.05)
    assert peak[0] < peak[1]
