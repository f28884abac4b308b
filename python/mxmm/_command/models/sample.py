"""Draws the inputs for calibration from a file's texts."""

import random
import re
from collections.abc import Iterator

from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mxmm._command.models.texts import Text, windows_in
from mxmm.integrations.transformers.folders.tokens import Tokenizer

_CHARACTERS = 8  # of a passage, for each token of a window. A token has about four.


def sample(texts: list[Text], tokenizer: Tokenizer, length: int, tokens: int) -> list[Tensor]:
    """Inputs of up to `length` tokens from all over the texts, and up to `tokens` in all.

    Only what is drawn is tokenised, so the file may be a whole corpus.
    """
    passages = [each for text in texts for each in _passages(text, _CHARACTERS * length)]
    random.Random(0).shuffle(passages)
    inputs = []
    for window in (each for text in passages for each in windows_in(text, tokenizer, length)):
        inputs.append(window[:-1][:tokens])
        tokens -= len(inputs[-1])
        if not tokens:
            break
    return inputs


def batched(inputs: list[Tensor], length: int) -> list[dict[str, Tensor]]:
    """Short inputs share a call of up to `length` tokens, since each call costs a thread."""
    rest, calls = sorted(inputs, key=len), []
    while rest:
        rows = [rest.pop() for _ in range(min(length // len(rest[-1]), len(rest)))]
        ids = pad_sequence(rows, batch_first=True)
        mask = pad_sequence([row.new_ones(len(row)) for row in rows], batch_first=True)
        calls.append({"input_ids": ids, "attention_mask": mask})
    return calls


def _passages(text: Text, characters: int) -> Iterator[Text]:
    """A long text in pieces that end with whole words. A conversation stays whole."""
    if isinstance(text.content, str):
        for passage in re.findall(rf"(?s).{{1,{characters}}}\S{{0,64}}", text.content):
            yield Text(text.place, passage)
    else:
        yield text
