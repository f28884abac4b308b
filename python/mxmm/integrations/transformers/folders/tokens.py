"""Turns texts and conversations into a model's tokens."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from mxmm.integrations.transformers.source import Source


class Tokenizer:
    """That of a checkpoint. `start` holds the token that it begins every input with, if any."""

    def __init__(self, source: Source, trust_remote_code: bool) -> None:
        self.name, missing = (
            source.name,
            f"{source.name} has no tokenizer that transformers can load",
        )
        try:
            self.own: Any = AutoTokenizer.from_pretrained(
                source.name, trust_remote_code=trust_remote_code, **source.options
            )
        except (OSError, ValueError) as error:
            raise ValueError(f"{missing}: {error}") from None
        if len(self.own) <= len(self.own.all_special_ids):  # what it makes without any files
            raise ValueError(missing)
        first = self.own("a").input_ids[:1]
        is_start = bool(first) and first[0] == self.own.bos_token_id
        self.start = torch.tensor(first if is_start else [], dtype=torch.int64)

    def __call__(self, text: str | dict[str, Any]) -> Tensor:
        """The tokens without `start`. A dict holds the arguments of a chat template."""
        if isinstance(text, dict):
            if not self.own.chat_template:
                raise ValueError(f"it is a conversation, and {self.name} has no chat template")
            text = str(self.own.apply_chat_template(**text, tokenize=False))
        ids = self.own(text, add_special_tokens=False, verbose=False).input_ids
        tokens = torch.tensor(ids, dtype=torch.int64)
        return tokens[len(self.start) :] if torch.equal(tokens[:1], self.start) else tokens
