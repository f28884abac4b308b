"""Reads a file of plain text or JSON Lines, and cuts it into a model's inputs."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxmm._convert.compare import windows_of
from mxmm.integrations.transformers.folders.tokens import Tokenizer

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PACKED_SUFFIXES = (".gz", ".zst", ".zip", ".parquet", ".arrow")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Text(NamedTuple):
    place: str  # for errors
    content: str | dict[str, Any]  # a conversation is the arguments of a chat template


def read_texts(file: Path) -> list[Text]:
    """A plain file is one text, and JSON Lines have one on each line."""
    if file.suffix.lower() in _PACKED_SUFFIXES:
        raise ValueError(f"{file} is a {file.suffix} file; give plain text or JSON Lines")
    try:
        whole = file.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file} is not UTF-8 text: {error}") from None
    if "\0" in whole:
        raise ValueError(f"{file} is not UTF-8 text: it holds zero bytes")
    if not whole.strip():
        raise ValueError(f"{file} holds no text")
    if file.suffix.lower() not in _JSON_SUFFIXES:
        return [Text(str(file), whole)]
    # splitlines would also cut at separators that JSON allows inside strings.
    lines = enumerate(whole.split("\n"), 1)
    return [_text(f"{file}, line {number}", line) for number, line in lines if line.strip()]


def _text(place: str, line: str) -> Text:
    try:
        record = json.loads(line)
    except ValueError as error:
        reason = getattr(error, "msg", error)
        raise ValueError(f"{place}: {reason}; JSON Lines have one whole object a line") from None
    match record:
        case {"messages": [_, *_] as messages} | {"conversations": [_, *_] as messages}:
            turns = [_turn(place, message) for message in messages]
            if (system := record.get("system")) and turns[0]["role"] != "system":
                turns.insert(0, _turn(place, {"role": "system", "content": system}))
            return Text(place, {"conversation": turns, "tools": _tools(place, record.get("tools"))})
        case {"text": str(text)}:
            return Text(place, text)
    found = f"has the keys {list(record)}" if isinstance(record, dict) else "is no object"
    raise ValueError(f'{place} {found}; it needs a string "text" or a list of "messages"')


def _tools(place: str, tools: Any) -> Any:
    """LLaMA-Factory and many datasets hold them as JSON in a string."""
    try:
        return json.loads(tools or "null") if isinstance(tools, str) else tools
    except ValueError:
        raise ValueError(f'{place}: "tools" must be a list, or a string with one in JSON') from None


def _turn(place: str, message: Any) -> dict[str, Any]:
    match message:
        case {"role": str(), "content": str() | list()} | {"role": str(), "tool_calls": list()}:
            return dict(message)
        case {"from": str(speaker), "value": str(content)}:
            return {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": content}
    raise ValueError(f'{place}: each message needs a "role" and a "content"')


def windows_in(text: Text, tokenizer: Tokenizer, length: int) -> Iterator[Tensor]:
    """As `windows_of`. Models such as Gemma need their start token in every one."""
    try:
        tokens = tokenizer(text.content)
    except Exception as error:  # a chat template may raise anything
        raise ValueError(f"{text.place}: {error}") from error
    if not len(tokenizer.start):
        yield from windows_of(tokens, length)
    elif len(tokens):
        yield from (torch.cat([tokenizer.start, part]) for part in tokens.split(length))


def longest_input(model: Any, wanted: int) -> int:
    """`wanted`, or as many positions as the model has."""
    positions = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not isinstance(positions, int) or positions <= 0:
        return wanted
    for name, table in model.named_modules():  # RoBERTa's begin after the padding token's
        if name.endswith(".position_embeddings") and getattr(table, "padding_idx", None):
            positions = min(positions, table.num_embeddings - table.padding_idx - 1)
    return min(wanted, positions)
