"""Runs the `mxmm` command in this process, on tiny models with a real tokenizer."""

import contextlib
import gc
import io
import json
from typing import NamedTuple

import pytest
import torch

from mxmm.__main__ import main
from support.checkpoints import SIZES, transformers

START = 1
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{{ {'user': 'w2', 'assistant': 'w3'}[m.role] or raise_exception('no such role') }} "
    "{{ m.content }} {% endfor %}"
)


class Result(NamedTuple):
    status: int
    out: str
    err: str


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def mxmm_command(*argv):
    gc.freeze()  # the command collects garbage, which would walk all that earlier tests imported
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            status = main([*map(str, argv)])
        except SystemExit as exit:
            status = exit.code
    return Result(status, out.getvalue(), err.getvalue())


def figures(*argv):
    result = mxmm_command(*argv, "--json", "--traceback")
    assert result.status == 0, result
    return json.loads(result.out)


def error_of(*argv):
    """The one line of a call that fails."""
    result = mxmm_command(*argv)
    assert result.status != 0
    assert not result.out
    (line,) = result.err.splitlines()
    assert line.startswith("mxmm")
    assert ": error: " in line
    return line


def tokenizer(start=False, template=TEMPLATE):
    """Token i is the word "w{i}". With `start`, every input begins with token START."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    names = {"<s>" if i == START else f"w{i}": i for i in range(SIZES["vocab_size"])}
    core = Tokenizer(models.WordLevel(names, "w0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if start:
        core.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", START)])
    special = {"bos_token": "<s>"} if start else {}
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=template, **special
    )


def saved(model, folder, start=False, **options):
    model.save_pretrained(folder, **options)
    tokenizer(start).save_pretrained(folder)
    return folder


def words(tokens):
    return " ".join(f"w{token}" for token in torch.as_tensor(tokens).tolist())
