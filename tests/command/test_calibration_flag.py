"""`mxmm quantize --calibration` writes what `quantize_model(calibration=)` gives."""

import json

import pytest
import torch
from support.checkpoints import (
    SIZES,
    check_same_bits,
    llama,
    quantized,
    safetensors,
    saved_config,
    saved_tensors,
    transformers,
)
from support.command import START, error_of, figures, mxmm_command, saved, slow, words
from support.moe_checkpoints import qwen

import mxmm
from mxmm._command.models.sample import batched, sample
from mxmm._command.models.texts import Text
from mxmm.integrations.transformers.folders.tokens import Tokenizer
from mxmm.integrations.transformers.source import Source

TOKENS = torch.randint(4, 64, (400,), generator=torch.Generator().manual_seed(0))


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(words(TOKENS))
    return tmp_path / "text.txt"


@pytest.mark.parametrize(("make", "format"), [(llama, "nvfp4"), slow(qwen, "mxfp4")])
def test_the_bytes_are_those_of_python(make, format, device, text, tmp_path):
    source, result = saved(make(), tmp_path / "dense"), tmp_path / "command"
    head = {"mtp.0.weight": torch.randn(4, 4)}
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    quantized(model, format, calibration=[TOKENS[None, :-1]], device=device)
    model.save_pretrained(tmp_path / "python")
    safetensors.save_file(saved_tensors(source) | head, source / "model.safetensors")

    flags = "--format", format, "--device", device, "--calibration", text
    report = figures("quantize", source, result, *flags)
    assert (report["loads"], report["calibration_tokens"]) == (True, 399)
    check_same_bits(saved_tensors(result), saved_tensors(tmp_path / "python") | head)
    assert (result / "tokenizer.json").exists()
    figures("quantize", source, tmp_path / "plain", *flags[:-2])
    assert saved_config(result) == saved_config(tmp_path / "plain")


def test_conversations_get_their_template_and_share_a_call(tmp_path):
    source = saved(llama(), tmp_path / "dense", start=True)
    chat = [{"role": "user", "content": "w7 w8"}, {"role": "assistant", "content": "w9 w10"}]
    file = tmp_path / "chats.jsonl"
    file.write_text(
        json.dumps({"messages": chat}) + "\n" + json.dumps({"text": words(TOKENS[:64])})
    )
    result = mxmm_command(
        "quantize", source, tmp_path / "p", "--calibration", file, "--device", "cpu"
    )
    assert (result.status, result.err) == (0, "")
    assert "calibrated on  70 tokens" in result.out

    ids = torch.tensor([[START, *TOKENS[:63]], [START, 2, 7, 8, 3, 9] + [0] * 58])
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    quantized(model, "nvfp4", calibration=[{"input_ids": ids, "attention_mask": (ids > 0).long()}])
    check_same_bits(mxmm.from_pretrained(tmp_path / "p").state_dict(), model.state_dict())


@pytest.mark.slow
def test_an_adapter_comes_along(text, tmp_path):
    peft = pytest.importorskip("peft")
    source = saved(model := llama(), tmp_path / "dense")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(source)
    figures("quantize", source, tmp_path / "packed", "--calibration", text, "--device", "cpu")
    expected = transformers.LlamaForCausalLM.from_pretrained(source)
    quantized(expected, "nvfp4", calibration=[TOKENS[None, :-1]])
    found = mxmm.from_pretrained(tmp_path / "packed")
    assert any("lora_B" in key for key in found.state_dict())
    check_same_bits(found.state_dict(), expected.state_dict())


def test_weights_that_a_forward_rescales_are_saved_as_they_were(text, tmp_path):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 2}
    model = transformers.RwkvForCausalLM(transformers.RwkvConfig(**sizes, rescale_every=1))
    for weight in model.parameters():
        weight.data.normal_(0, 0.1)
    source, result = saved(model, tmp_path / "dense"), tmp_path / "packed"
    figures("quantize", source, result, "--calibration", text, "--tokens", 80)
    for key in ("rwkv.blocks.1.attention.output.weight", "rwkv.blocks.1.feed_forward.value.weight"):
        assert torch.equal(saved_tensors(result)[key], saved_tensors(source)[key])
    assert mxmm.from_pretrained(result)(TOKENS[None, :4]).logits.isfinite().all()


def test_windows_fit_positions_that_begin_after_the_padding_token(text, tmp_path):
    config = transformers.RobertaConfig(**SIZES, max_position_embeddings=130)
    source = saved(transformers.RobertaForMaskedLM(config), tmp_path / "dense")
    report = figures("quantize", source, tmp_path / "packed", "--calibration", text)
    assert report["calibration_tokens"] == len(TOKENS) - 2  # all but the last of two passages


def test_without_a_dtype_in_the_config_both_ways_take_the_commonest(text, tmp_path):
    model = llama().bfloat16()
    model.lm_head.float()  # the first in the file
    source = saved(model, tmp_path / "dense")
    (source / "config.json").write_text(json.dumps(saved_config(source) | {"dtype": None}))
    for name, flags in [("plain", []), ("calibrated", ["--calibration", text])]:
        figures("quantize", source, tmp_path / name, *flags)
        assert saved_config(tmp_path / name)["dtype"] == "bfloat16"


def test_the_sample_comes_from_all_over_the_file(tmp_path):
    tokenizer = Tokenizer(Source(str(saved(llama(), tmp_path)), {}), False)
    texts = [Text("file", words(torch.arange(4, 64).repeat_interleave(100)))]
    inputs = sample(texts, tokenizer, 8, 500)
    drawn = torch.cat(inputs)
    assert (len(drawn), max(map(len, inputs))) == (500, 8)
    assert set((drawn // 16).tolist()) == {0, 1, 2, 3}
    assert drawn.min() >= 4  # half a word would be unknown, which is token 0
    assert torch.equal(drawn, torch.cat(sample(texts, tokenizer, 8, 500)))

    calls = batched(inputs, 16)
    assert len(calls) <= -(-len(inputs) // 2)
    assert all(call["input_ids"].numel() <= 16 for call in calls)
    rows = [row for call in calls for row in zip(*call.values(), strict=True)]
    kept = [ids[mask == 1].tolist() for ids, mask in rows]
    assert sorted(kept) == sorted(each.tolist() for each in inputs)


def test_what_cannot_be_calibrated_leaves_nothing(text, tmp_path):
    def refusal(source, *flags):
        line = error_of("quantize", source, tmp_path / "packed", *flags)
        assert not (tmp_path / "packed").exists()
        return line

    model = llama()
    model.model.layers[0].self_attn.v_proj.weight.data[3] = torch.inf
    source = saved(model, tmp_path / "dense")
    assert "self_attn.o_proj Inf or NaN" in refusal(source, "--calibration", text)
    assert "are for --calibration" in refusal(source, "--tokens", 5)
    assert "No such file" in refusal(source, "--calibration", tmp_path / "absent.txt")
    t5 = transformers.T5Model(transformers.T5Config(**SIZES, d_ff=32, num_decoder_layers=1))
    assert "calibrate it in Python" in refusal(saved(t5, tmp_path / "t5"), "--calibration", text)
    text.write_text("w5")
    assert "no text of 2 tokens" in refusal(source, "--calibration", text)
