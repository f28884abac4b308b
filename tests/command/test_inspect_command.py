"""`mxmm inspect`."""

import io
import json

import pytest
import torch
from support.checkpoints import DIALECTS, DOWN, Checkpoint, llama, quantized, saved_tensors
from support.command import figures, mxmm_command, slow
from support.moe_checkpoints import gpt_oss, qwen

from mxmm._command.models.kinds import kind_of
from mxmm.integrations.transformers.folders.outline import copy_outline

ATTENTION, MLP = 128 * (128 + 64 + 64 + 128), 3 * 128 * 256


def by_kind(report):
    return {(row["kind"], row["format"]): row for row in report["layers"]}


@pytest.mark.parametrize("dialect", [d if "nvfp4" in d else slow(d) for d in DIALECTS])
def test_formats_and_sizes(dialect, tmp_path):
    checkpoint, format = Checkpoint(dialect), DIALECTS[dialect][0]
    report = figures("inspect", checkpoint.write(tmp_path, shards=2))
    assert (report["loads"], report["dialect"]) == (True, checkpoint.quantization["quant_method"])
    rows = by_kind(report)
    assert {key: row["parameters"] for key, row in rows.items() if key[0] != "unused"} == {
        ("embedding", "bf16"): 64 * 128,
        ("attention", format): ATTENTION,
        ("mlp", format): MLP,
        ("norm", "bf16"): 3 * 128,
        ("output", "bf16"): 64 * 128,
    }
    sizes = {key: tensor.nbytes for key, tensor in checkpoint.tensors.items()}
    assert rows["mlp", format]["bytes"] == sum(
        size for key, size in sizes.items() if "mlp" in key and "input_scale" not in key
    )
    assert report["bytes"] == sum(row["bytes"] for row in rows.values()) == sum(sizes.values())
    assert (("unused", "fp32") in rows) == (dialect == "modelopt nvfp4")


@pytest.mark.parametrize(
    ("make", "skip"), [(qwen, []), slow(gpt_oss, []), slow(gpt_oss, ["self_attn"])]
)
def test_experts_in_each_layout(make, skip, tmp_path):
    model = make()
    counts = {key: p.numel() for key, p in model.named_parameters()}
    quantized(model, "mxfp4", skip=["lm_head", *skip]).save_pretrained(tmp_path)
    rows = by_kind(figures("inspect", tmp_path))
    experts = rows["experts", "mxfp4"]
    expected = sum(n for key, n in counts.items() if "experts" in key and "bias" not in key)
    assert (experts["parameters"], experts["bytes"] * 8) == (expected, expected * 4.25)
    assert sum(row["parameters"] for row in rows.values()) == sum(counts.values())
    assert any(kind == "router" for kind, _ in rows)


def test_prints_a_table(tmp_path):
    llama().save_pretrained(tmp_path / "dense")
    assert "every weight is dense" in mxmm_command("inspect", tmp_path / "dense").out
    quantized(llama(), "mxfp8").save_pretrained(tmp_path / "packed")
    result = mxmm_command("inspect", tmp_path / "packed")
    lines = [line.split() for line in result.out.splitlines()]
    assert (result.status, result.err) == (0, "")
    assert ["mxmm", "loads", "it"] in lines
    assert ["mlp", "mxfp8", "6", f"{MLP:,}", "0.1", "8.25"] in lines


def test_says_why_a_checkpoint_does_not_load(tmp_path):
    def failure():
        result = mxmm_command("inspect", tmp_path, "--json")
        report = json.loads(result.out)
        assert (result.status, report["loads"]) == (1, False)
        assert f"cannot load it: {report['problem']}\n" in mxmm_command("inspect", tmp_path).out
        return report

    checkpoint = Checkpoint()
    checkpoint.write(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "but no adapter_model.safetensors" in failure()["problem"]
    (tmp_path / "adapter_model.safetensors").write_bytes(b"\xff" + bytes(20))
    assert "adapter_model.safetensors is truncated" in failure()["problem"]
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"hidden_act": "unheard_of"}))
    assert "KeyError('unheard_of')" in failure()["problem"]
    del checkpoint.tensors[f"{DOWN}.weight_scale"]
    checkpoint.write(tmp_path)
    assert f"{DOWN}.weight_scale is missing" in failure()["problem"]
    checkpoint.quantization["quant_method"] = "gptq"
    checkpoint.write(tmp_path)
    assert "no integer format" in failure()["problem"]
    assert by_kind(failure())["mlp", "uint8"]["bytes"] == MLP // 2
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-9])
    assert "is truncated" in failure()["problem"]


def test_an_outline_tells_as_much_as_the_whole_file(tmp_path):
    """This dialect's global scales are divisors, so zeros in their place would be refused."""
    folder = Checkpoint("compressed-tensors nvfp4").write(tmp_path)
    file, expected = folder / "model.safetensors", figures("inspect", folder)
    data = file.read_bytes()
    copy_outline(io.BytesIO(data), len(data), file)
    assert figures("inspect", folder) == expected
    assert not any(t.view(torch.uint8).any() for t in saved_tensors(folder).values() if t.ndim > 1)


@pytest.mark.parametrize(
    ("kind", "names"),
    {
        "tower": "visual.blocks.0.attn.qkv multi_modal_projector.linear_1 model.embed_vision.proj "
        "audio_tower.layers.0.fc1 model.connector.proj",
        "router": "layers.0.mlp.gate layers.0.block_sparse_moe.router.layer mlp.shared_expert_gate",
        "mlp": "layers.0.mlp.gate_proj layers.0.mlp.shared_experts.up_proj h.0.mlp.c_fc",
        "experts": "layers.0.mlp.experts layers.0.mlp.experts.7.gate_proj",
        "attention": "h.0.attn.c_attn layer.0.attention.output.dense block.0.SelfAttention.q",
        "norm": "layers.0.self_attn.q_norm layers.0.post_attention_layernorm transformer.ln_f",
        "output": "lm_head embed_out cls.predictions.decoder score",
    }.items(),
)
def test_kinds(kind, names):
    assert {name: kind_of(name) for name in names.split()} == dict.fromkeys(names.split(), kind)
