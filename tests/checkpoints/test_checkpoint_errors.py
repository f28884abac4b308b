"""`from_pretrained` on checkpoints that it must refuse, naming the file and the key."""

import json
import shutil
import sys

import pytest
import torch
from support.checkpoints import (
    DIALECTS,
    DOWN,
    Checkpoint,
    check_damage_is_refused,
    check_weights,
    quark_layer,
    refused,
)

import mxmm
from mxmm._checkpoints.dialects import read_rules
from mxmm.integrations.transformers.source import Source


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_missing_misshapen_or_mistyped_part(tmp_path, dialect):
    checkpoint = Checkpoint(dialect)
    good = checkpoint.tensors
    keys = [key for key in good if key.startswith(f"{DOWN}.weight")]
    assert len(keys) >= 2
    check_damage_is_refused(checkpoint, keys, tmp_path)


@pytest.mark.parametrize(
    ("dialect", "key", "tensor", "problem"),
    [
        ("modelopt nvfp4", f"{DOWN}.pre_quant_scale", torch.ones(128), "has shape"),
        ("modelopt nvfp4", f"{DOWN}.pre_quant_scale", torch.ones(256) / 0, "holds Inf"),
        ("modelopt nvfp4", f"{DOWN}.svdquant_lora_a", torch.ones(4, 256), "has no place"),
        ("modelopt nvfp4", f"{DOWN}.bias", torch.ones(128), "has no place"),
        ("modelopt nvfp4", "lm_head.pre_quant_scale", torch.ones(128), "has no place"),
        (
            "modelopt nvfp4",
            "model.layers.1.input_layernorm.weight",
            torch.ones(128),
            "has no place",
        ),
        ("modelopt nvfp4", "model.norm.weight", torch.ones(1), "has shape [1]"),
        ("modelopt nvfp4", "model.norm.weight", None, "is missing"),
        ("modelopt nvfp4", f"{DOWN}.weight_scale_2", torch.tensor(torch.nan), "Inf or NaN"),
        ("modelopt fp8", f"{DOWN}.weight_scale_2", torch.tensor(2.0), "has no place"),
        ("modelopt fp8", f"{DOWN}.weight", torch.ones(128, 256), "is torch.float32"),
        ("modelopt fp8", f"{DOWN}.weight", torch.ones(128, 256).char(), "is torch.int8"),
        ("modelopt fp8", "model.embed_tokens.weight_scale", torch.ones(()), "Embedding"),
        ("block fp8", f"{DOWN}.weight_scale_inv", torch.ones(2, 1), "has shape [2, 1]"),
        ("compressed-tensors nvfp4", f"{DOWN}.weight_global_scale", torch.zeros(1), "Inf or NaN"),
        ("compressed-tensors nvfp4", f"{DOWN}.weight_zero_point", torch.ones(1), "has no place"),
        ("compressed-tensors nvfp4", f"{DOWN}.weight_g_idx", torch.arange(256), "has no place"),
        ("compressed-tensors nvfp4", f"{DOWN}.weight", torch.ones(128, 256), "second weight"),
    ],
    ids=lambda value: value.removeprefix(DOWN) if isinstance(value, str) else "",
)
def test_tensors(tmp_path, dialect, key, tensor, problem):
    checkpoint = Checkpoint(dialect)
    checkpoint.tensors[key] = tensor
    if tensor is None:
        del checkpoint.tensors[key]
    refused(checkpoint.write(tmp_path), f"model.safetensors: {key} ", problem)


WEIGHTS = "config_groups.group_0.weights"


@pytest.mark.parametrize(
    ("dialect", "key", "value"),
    [
        ("modelopt nvfp4", "quant_method", "gptq"),
        ("modelopt nvfp4", "quant_algo", "W4A16_AWQ"),
        ("modelopt nvfp4", "quant_algo", "NVFP4_SVD"),
        ("modelopt nvfp4", "group_size", 32),
        ("block fp8", "weight_block_size", [64, 64]),
        ("block fp8", "fmt", "e5m2"),
        ("compressed-tensors nvfp4", f"{WEIGHTS}.type", "int"),
        ("compressed-tensors nvfp4", f"{WEIGHTS}.symmetric", False),
        ("compressed-tensors nvfp4", f"{WEIGHTS}.group_size", 64),
        ("compressed-tensors nvfp4", "config_groups.group_0.targets", ["re:("]),
        ("compressed-tensors nvfp4", "config_groups", ["Linear"]),
        ("compressed-tensors nvfp4", "format", "dense"),
        ("compressed-tensors nvfp4", "sparsity_config.format", "sparse-24-bitmask"),
        (
            "compressed-tensors nvfp4",
            "transform_config.config_groups.R4.apply",
            [{"location": "input"}],
        ),
        ("quark mxfp4", "global_quant_config.weight.dtype", "uint4"),
        ("quark mxfp4", "global_quant_config.weight.dtype", "mx"),
        ("quark mxfp4", "global_quant_config.weight.scale_format", "e4m3"),
        ("quark mxfp4", "global_quant_config.weight.ch_axis", 0),
        ("quark mxfp4", "global_quant_config.bias", {"dtype": "int8"}),
        ("quark mxfp4", "export.weight_format", "fake_quantized"),
        ("quark mxfp4", "algo_config", [{"name": "rotation", "online_r1_rotation": True}]),
    ],
    ids=str,
)
def test_configs(tmp_path, dialect, key, value):
    """There are no weights, as a config is to be refused before any is downloaded."""
    config = json.loads(json.dumps(DIALECTS[dialect][1]))
    *path, last = key.split(".")
    inner = config
    for name in path:
        inner = inner.setdefault(name, {})
    inner[last] = value
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    refused(tmp_path, f"config.json: quantization_config.{key}")


def test_packed_tensors_without_a_config(tmp_path):
    checkpoint = Checkpoint("modelopt fp8")
    del checkpoint.config["quantization_config"]
    refused(checkpoint.write(tmp_path), "model.safetensors: model.layers.0", "quantization_config")


def test_a_layer_that_two_formats_fit_and_no_rule_names(tmp_path):
    checkpoint = Checkpoint("quark mxfp6_e2m3")
    layers = {"*self_attn*": quark_layer("fp6_e2m3"), "other": quark_layer("fp6_e3m2")}
    checkpoint.quantization.update(global_quant_config=None, layer_quant_config=layers)
    refused(checkpoint.write(tmp_path), DOWN, "could be mxfp6_e2m3 or mxfp6_e3m2")


def test_damaged_files(tmp_path):
    checkpoint = Checkpoint()
    shard = checkpoint.write(tmp_path, shards=2) / "model-00002-of-00002.safetensors"
    whole = shard.read_bytes()
    for content, problem in [
        (whole[:-1], "is truncated in model.layers.0."),
        (whole[:100], "is truncated inside its header"),
        (b"", "is truncated inside its header"),
        (whole[:8] + b"?" + whole[9:], "has a damaged header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "is a Git LFS pointer"),
    ]:
        shard.write_bytes(content)
        refused(tmp_path, f"{shard.name} {problem}")
    shutil.copy(tmp_path / "model-00001-of-00002.safetensors", shard)
    refused(tmp_path, f"is also in {shard.name}")
    shard.unlink()
    refused(tmp_path, "index.json puts model.", shard.name, error=FileNotFoundError)

    index = checkpoint.write(tmp_path, shards=2) / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(f"{DOWN}.weight_scale_2", "gone"))
    refused(tmp_path, ".safetensors: gone is missing")
    index.write_text(index.read_text()[:-1])
    refused(tmp_path, "index.json is not valid JSON")
    index.unlink()
    refused(tmp_path, "has no model.safetensors", error=FileNotFoundError)
    refused(shard, "is a file", error=NotADirectoryError)
    (tmp_path / "config.json").unlink()
    refused(tmp_path, "config.json", error=OSError)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("architectures", None),
        ("architectures", ["NoSuchModel"]),
        ("architectures", ["LlamaConfig"]),
        ("hidden_size", "128"),
    ],
)
def test_the_models_own_config(tmp_path, key, value):
    checkpoint = Checkpoint()
    checkpoint.config[key] = value
    refused(checkpoint.write(tmp_path), "config.json: ", key)


def test_options(tmp_path):
    Checkpoint().write(tmp_path)
    refused(tmp_path, "activations is 'int8'", activations="int8")
    refused(tmp_path, "dtype is torch.float64", error=TypeError, dtype=torch.float64)
    refused(tmp_path, "does not take tp_plan", error=TypeError, tp_plan="auto")
    refused(tmp_path, "devicemap", error=TypeError, devicemap="cpu")


def test_without_transformers(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    refused(tmp_path, "pip install 'mxmm[transformers]'", error=ImportError)


def test_the_checkpoints_own_code_runs_only_if_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(sys, "path", list(sys.path))
    checkpoint = Checkpoint()
    checkpoint.config.update(architectures=["Own"], auto_map={"AutoModelForCausalLM": "own.Own"})
    folder = checkpoint.write(tmp_path / "model")
    code = "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): ...\n"
    (folder / "own.py").write_text(code)
    refused(folder, "architectures[0] is 'Own'", "trust_remote_code=True")
    assert not (tmp_path / "code").exists()
    model = mxmm.from_pretrained(folder, trust_remote_code=True)
    assert type(model).__name__ == "Own"
    check_weights(model, checkpoint.weights)


# The formats that each published config declares, or the key for which it is refused.
PUBLISHED = {
    "MiniMaxAI--MiniMax-M2.7": {"fp8_block"},
    "Qwen--Qwen3-30B-A3B-FP8": {"fp8_block"},
    "deepseek-ai--DeepSeek-V3": {"fp8_block"},
    "deepseek-ai--DeepSeek-V3.2": {"fp8_block"},
    "deepseek-ai--DeepSeek-V4-Flash": {"mxfp4", "fp8_block"},
    "moonshotai--Kimi-K2.5": "type is 'int'.*integer",
    "moonshotai--Kimi-K3": {"mxfp4"},
    "nvidia--DeepSeek-V4-Flash-NVFP4": {"nvfp4", "mxfp4", "fp8_block"},
    "nvidia--Gemma-4-31B-IT-NVFP4": {"nvfp4"},
    "nvidia--Llama-3.1-70B-Instruct-FP8": {"fp8"},
    "nvidia--Qwen3-235B-A22B-NVFP4": {"nvfp4"},
    "nvidia--Qwen3.6-35B-A3B-NVFP4": {"nvfp4", "fp8"},
    "openai--gpt-oss-20b": {"mxfp4"},
}


@pytest.mark.parametrize(("name", "expected"), PUBLISHED.items(), ids=PUBLISHED)
def test_published_configs(tmp_path, reference_dir, name, expected):
    (tmp_path / "config.json").write_text("{}")
    for file in (reference_dir / "configs").glob(f"{name}_*"):
        shutil.copy(file, tmp_path / file.name.removeprefix(f"{name}_"))
    if isinstance(expected, str):
        with pytest.raises(ValueError, match=rf"config\.json: .*{expected}"):
            mxmm.from_pretrained(tmp_path)
    else:
        source = Source(str(tmp_path), {})
        assert {
            s.format for s in read_rules(source.config, source.beside_weights()).schemes
        } == expected
