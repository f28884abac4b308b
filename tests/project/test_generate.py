"""The generation example, from a dense folder and from a packed one."""

import runpy
import sys

import pytest
from support.decoders import log_lines, tiny, word_tokenizer
from support.paths import ROOT


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_it_prints_what_transformers_generates(format, device, tmp_path, monkeypatch, capsys):
    tokenizer = word_tokenizer()
    for part in (tiny("llama", format), tokenizer):
        part.save_pretrained(tmp_path)
    flags = ["--model", str(tmp_path), "--prompt", "w3 w4", "--new-tokens", "6", "--device", device]
    monkeypatch.setattr(sys, "argv", ["generate.py", *flags])
    texts = []
    for _ in range(2):
        with log_lines() as lines:
            runpy.run_path(str(ROOT / "examples" / "generate.py"), run_name="__main__")
        assert not lines
        text, summary = capsys.readouterr().out.splitlines()
        assert summary.startswith("6 new tokens")
        texts.append(text)
        monkeypatch.setattr("mxmm.optimize", lambda model: model)
    assert texts[0] == texts[1]
    assert len(texts[0].split()) == 8
