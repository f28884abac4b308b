"""What a checkpoint holds and mxmm doesn't use comes back out, and so do mxmm's own settings."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from support.checkpoints import (
    DIALECTS,
    DOWN,
    TOKENS,
    Checkpoint,
    check_same_bits,
    llama,
    packed_layers,
    quantized,
    refused,
    safetensors,
    saved_config,
    saved_tensors,
)
from support.moe_checkpoints import EXPERTS, per_expert, qwen

import mxmm

pytestmark = pytest.mark.filterwarnings("ignore:.*only kept for saving")
KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "dynamic": False}
UNUSED = {
    f"{DOWN}.input_scale": torch.tensor(0.3),
    "model.layers.0.self_attn.k_proj.k_scale": torch.tensor([0.7], dtype=torch.bfloat16),
    "model.layers.0.self_attn.rotary_emb.inv_freq": torch.arange(16.0),
    "mtp.fc.weight": torch.arange(2.0**19).reshape(512, -1),  # large enough to stay in the file
    "mtp.up.weight": torch.arange(64, dtype=torch.uint8).reshape(8, 8),
}


def calibrated(checkpoint):
    checkpoint.tensors |= UNUSED
    checkpoint.quantization.update(kv_cache_scheme=KV_CACHE, producer={"name": "someone"})
    checkpoint.config["comment"] = "kept"
    return checkpoint


def attention_only(dialect):
    """Without layers that engines join, whose NVFP4 scales would differ."""
    skip = ["lm_head", "q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"]
    return calibrated(Checkpoint(dialect, skip=skip))


@pytest.mark.parametrize("dialect", DIALECTS)
def test_loading_and_saving_in_place_gives_the_same_checkpoint(tmp_path, dialect):
    checkpoint = attention_only(dialect)
    checkpoint.write(tmp_path, shards=2)
    for _ in range(2):
        mxmm.from_pretrained(tmp_path).save_pretrained(tmp_path)
        check_same_bits(saved_tensors(tmp_path), checkpoint.tensors)
        config = saved_config(tmp_path)
        assert (config["quantization_config"], config["comment"]) == (
            checkpoint.quantization,
            "kept",
        )


@pytest.mark.parametrize(
    ("dialect", "intermediate"), [("modelopt fp8", 32), ("quark mxfp4", 32), ("block fp8", 160)]
)
def test_so_do_experts(tmp_path, dialect, intermediate):
    checkpoint = calibrated(per_expert(dialect, qwen(intermediate)))
    checkpoint.tensors[f"{EXPERTS}.1.up_proj.weight_shape"] = torch.tensor([intermediate, 128])
    mxmm.from_pretrained(checkpoint.write(tmp_path)).save_pretrained(tmp_path)
    check_same_bits(saved_tensors(tmp_path), checkpoint.tensors)


def test_modelopts_own_file_and_narrow_scales(tmp_path):
    checkpoint = attention_only("modelopt fp8")
    own = {"quantization": checkpoint.config.pop("quantization_config")}
    key = f"{DOWN}.weight_scale"
    checkpoint.tensors[key] = checkpoint.tensors[key].bfloat16().reshape(1, 1)
    (checkpoint.write(tmp_path / "in") / "hf_quant_config.json").write_text(json.dumps(own))
    model = mxmm.from_pretrained(tmp_path / "in", disable_mmap=True)
    shutil.rmtree(tmp_path / "in")
    pickle.loads(pickle.dumps(copy.deepcopy(model))).save_pretrained(tmp_path)
    check_same_bits(saved_tensors(tmp_path), checkpoint.tensors)
    assert json.loads((tmp_path / "hf_quant_config.json").read_text()) == own

    model.get_submodule(DOWN).weight.copy_(mxmm.quantize(torch.randn(128, 256), "fp8"))
    model.save_pretrained(tmp_path)  # the new scale doesn't fit bf16
    check_same_bits(mxmm.from_pretrained(tmp_path).state_dict(), model.state_dict())
    assert f"{DOWN}.input_scale" in saved_tensors(tmp_path)


def test_another_dialect_drops_only_what_has_become_false(tmp_path):
    checkpoint = attention_only("modelopt nvfp4")
    model = mxmm.from_pretrained(checkpoint.write(tmp_path))
    weight = mxmm.quantize(model.get_submodule(DOWN).weight.dequantize(), "mxfp4")
    model.set_submodule(DOWN, mxmm.nn.Linear(weight))
    expected = {
        key: t for key, t in checkpoint.tensors.items() if key in UNUSED or "input_s" in key
    }
    del expected[f"{DOWN}.input_scale"]
    for _ in range(2):
        model.save_pretrained(tmp_path)
        saved, config = saved_tensors(tmp_path), saved_config(tmp_path)
        check_same_bits({key: saved[key] for key in expected}, expected)
        assert f"{DOWN}.input_scale" not in saved
        assert config["quantization_config"]["kv_cache_scheme"] == KV_CACHE
        assert config["mxmm"]["source"] == {"quantization_config": checkpoint.quantization}
        loaded = mxmm.from_pretrained(tmp_path)
        check_same_bits(loaded.state_dict(), model.state_dict())
        model = loaded


def test_dropping_the_extras_converts_to_compressed_tensors(tmp_path):
    model = mxmm.from_pretrained(attention_only("modelopt nvfp4").write(tmp_path))
    model.save_pretrained(tmp_path, keep_unused=False)
    assert not saved_tensors(tmp_path).keys() & UNUSED.keys()
    assert saved_config(tmp_path)["quantization_config"]["quant_method"] == "compressed-tensors"
    check_same_bits(mxmm.from_pretrained(tmp_path).state_dict(), model.state_dict())


def settings(model):
    return {name: layer.activations for name, layer in packed_layers(model).items()}


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block", "fp8_e5m2", "mxfp8_e5m2"])
@torch.no_grad()
def test_activations_are_saved(tmp_path, format):
    model = quantized(llama(torch.float32), format, activations="fp8")
    for _ in range(2):  # alike, then by layer
        model.save_pretrained(tmp_path)
        loaded = mxmm.from_pretrained(tmp_path)
        assert settings(loaded) == settings(model)
        assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)
        model.get_submodule(DOWN).activations = None
    assert set(settings(mxmm.from_pretrained(tmp_path, activations="mxfp8")).values()) == {"mxfp8"}
    mxmm.from_pretrained(tmp_path, activations=None).save_pretrained(tmp_path)
    assert set(settings(mxmm.from_pretrained(tmp_path)).values()) == {None}


@pytest.mark.parametrize("activations", ["fp8", "auto"])
def test_activations_reach_experts_and_are_saved(tmp_path, activations):
    def of_experts(model):
        return {each.activations for each in model.modules() if isinstance(each, mxmm.nn.Experts)}

    model = quantized(qwen(), "nvfp4", activations=activations)
    assert of_experts(model) == {activations}
    model.save_pretrained(tmp_path)
    assert of_experts(mxmm.from_pretrained(tmp_path)) == {activations}
    assert of_experts(mxmm.from_pretrained(tmp_path, activations=None)) == {None}


def test_quantising_while_loading_keeps_unused_tensors(tmp_path):
    llama().save_pretrained(tmp_path)
    spare = {"mtp.fc.weight": UNUSED["mtp.fc.weight"]}
    tensors = {key: tensor.clone() for key, tensor in saved_tensors(tmp_path).items()}
    safetensors.save_file(tensors | spare, tmp_path / "model.safetensors")
    model = mxmm.from_pretrained(tmp_path, quantization_config=mxmm.QuantConfig("fp8"))
    model.save_pretrained(tmp_path)
    check_same_bits({key: saved_tensors(tmp_path)[key] for key in spare}, spare)


@pytest.mark.parametrize("is_packed", [False, True])
@torch.no_grad()
def test_a_folder_with_an_adapter_gives_back_both(tmp_path, is_packed):
    peft = pytest.importorskip("peft")
    model = quantized(llama(), "fp8") if is_packed else llama()
    model.save_pretrained(tmp_path / "both")
    lora = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM")
    peft.get_peft_model(model, lora).save_pretrained(tmp_path / "both")
    options = {} if is_packed else {"quantization_config": mxmm.QuantConfig("fp8", skip="lm_head")}
    loaded = mxmm.from_pretrained(tmp_path / "both", **options)
    loaded.save_pretrained(tmp_path / "again")
    again = mxmm.from_pretrained(tmp_path / "again")
    assert any("lora_A" in key for key in again.state_dict())
    assert torch.equal(again(TOKENS).logits, loaded(TOKENS).logits)


def test_a_dequantised_model_replaces_its_packed_files(tmp_path):
    quantized(llama(), "nvfp4").save_pretrained(tmp_path)
    model = mxmm.from_pretrained(tmp_path).dequantize()
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    check_same_bits(saved_tensors(tmp_path), model.state_dict())


@pytest.mark.parametrize("is_loaded", [False, True])
def test_a_config_that_is_saved_alone_stops_transformers(tmp_path, is_loaded):
    model = quantized(llama(), "nvfp4")
    model.save_pretrained(tmp_path)
    model = mxmm.from_pretrained(tmp_path) if is_loaded else model
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="quant_method"):
        type(model).from_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    check_same_bits(mxmm.from_pretrained(tmp_path).state_dict(), model.state_dict())
    loaded = type(model).from_pretrained(tmp_path, config=model.config)
    check_same_bits(loaded.state_dict(), model.state_dict())


def test_a_later_version_is_refused(tmp_path):
    checkpoint = Checkpoint()
    checkpoint.config["mxmm"] = {"version": 3}
    refused(checkpoint.write(tmp_path), "config.json: mxmm.version is 3", "upgrade mxmm")


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_local_experts"])
def test_an_absurd_config_is_refused_before_a_model_is_built(tmp_path, key):
    checkpoint = Checkpoint()
    checkpoint.config["text_config"] = {key: 10**7}
    refused(checkpoint.write(tmp_path), f"config.json: text_config.{key} is 10000000")
