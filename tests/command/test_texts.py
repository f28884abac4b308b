"""Files of text, as people save them."""

import json
import re

import pytest
from support.command import tokenizer

from mxmm._command.models.texts import read_texts, windows_in
from mxmm.integrations.transformers.folders.tokens import Tokenizer
from mxmm.integrations.transformers.source import Source

TEXT = "café au lait\nthe\u2028end\n"
CHAT = [{"role": "user", "content": "w5"}, {"role": "assistant", "content": "w6"}]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(encoding, newline, tmp_path):
    turns = [{"from": "human", "value": "w5"}, {"from": "gpt", "value": "w6"}]
    records = [{"text": TEXT, "id": 7}, {"messages": CHAT, "text": "w"}, {"conversations": turns}]
    lines = "\n\n".join(json.dumps(each, ensure_ascii=False) for each in records)
    chat = {"conversation": CHAT, "tools": None}
    for name, content, expected in [
        ("a.txt", TEXT, [TEXT]),
        ("a.JSONL", lines, [TEXT, chat, chat]),
    ]:
        (tmp_path / name).write_text(content, encoding, newline=newline)
        assert [text.content for text in read_texts(tmp_path / name)] == expected


def test_a_system_prompt_and_tools_beside_the_turns(tmp_path):
    tools = [{"name": "search"}]
    records = [{"system": "w4", "tools": json.dumps(tools)}, {"system": "", "tools": ""}]
    lines = [json.dumps({"messages": CHAT, **each}) for each in records]
    (tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert [text.content for text in read_texts(tmp_path / "a.jsonl")] == [
        {"conversation": [{"role": "system", "content": "w4"}, *CHAT], "tools": tools},
        {"conversation": CHAT, "tools": None},
    ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", TEXT[:9].encode("cp1252"), "is not UTF-8 text"),
        ("a.txt", TEXT.encode("utf-16"), "is not UTF-8 text"),
        ("a.txt", b"the end\0\0", "holds zero bytes"),
        ("a.txt", b" \n", "holds no text"),
        ("a.jsonl.gz", b"", "is a .gz file"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b', "line 3: Unterminated string"),
        ("a.jsonl", b'{"body": "a"}', "line 1 has the keys ['body']"),
        ("a.jsonl", b'{"text": null}', 'needs a string "text"'),
        ("a.jsonl", b'{"messages": ["a"]}', 'each message needs a "role"'),
        ("a.jsonl", b'{"messages": [{"role": "user", "content": null}]}', 'and a "content"'),
        ("a.json", b'[\n{"text": "a"}\n]', "one whole object a line"),
    ],
)
def test_errors_name_the_cause(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=re.escape(message)):
        read_texts(tmp_path / name)


def test_a_conversation_that_the_model_cannot_take(tmp_path):
    file = tmp_path / "chat.jsonl"
    file.write_text(json.dumps({"messages": [{"role": "narrator", "content": "w5"}]}))
    (text,) = read_texts(file)
    for name, options in {"no such role": {}, "no chat template": {"template": None}}.items():
        tokenizer(**options).save_pretrained(tmp_path / name)
        (tmp_path / name / "config.json").write_text('{"model_type": "llama"}')
        with pytest.raises(ValueError, match=rf"chat.jsonl, line 1: .*{name}$"):
            list(windows_in(text, Tokenizer(Source(str(tmp_path / name), {}), False), 8))
