"""Loading and saving packed experts, against transformers' own dense models."""

import copy
import json
import pickle

import pytest
import torch
from support.checkpoints import (
    TOKENS,
    Checkpoint,
    check_damage_is_refused,
    check_same_bits,
    quantized,
    refused,
    safetensors,
    transformers,
)
from support.moe_checkpoints import (
    EXPERTS,
    blocks,
    build,
    check_same_logits,
    dequantised,
    gpt_oss,
    packed_experts,
    per_expert,
    qwen,
)
from support.paths import FIXTURES
from support.reference import decode

import mxmm

FIXTURE = FIXTURES / "experts"
ATTENTION = ["lm_head", "self_attn"]


def load(folder, **options):
    return mxmm.from_pretrained(folder, dtype=torch.float32, **options)


def saved_method(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"]


def check_round_trip(model, folder, method):
    mxmm.save_pretrained(model, folder)
    assert saved_method(folder) == method
    check_same_bits(mxmm.from_pretrained(folder).state_dict(), model.state_dict())
    return safetensors.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(("hidden", "intermediate"), [(96, 96), (2880, 32)])
def test_gpt_oss_against_transformers_own_dequantisation(tmp_path, hidden, intermediate, device):
    checkpoint = blocks(gpt_oss(hidden_size=hidden, intermediate_size=intermediate))
    folder = checkpoint.write(tmp_path / "published")
    model = load(folder, device_map=device)
    config = transformers.Mxfp4Config(dequantize=True)
    dense = transformers.GptOssForCausalLM.from_pretrained(folder, quantization_config=config)
    experts = model.get_submodule(EXPERTS)
    assert type(experts) is mxmm.nn.Experts
    assert torch.equal(
        decode(experts.down).mT.cpu(), dense.get_submodule(EXPERTS).down_proj.double()
    )
    check_same_logits(model, torch.nn.Module.float(dense))
    saved = check_round_trip(mxmm.from_pretrained(folder), tmp_path / "saved", "mxfp4")
    check_same_bits(saved, checkpoint.tensors)


@pytest.mark.parametrize(
    ("dialect", "sizes", "format"),
    [
        ("modelopt nvfp4", {}, "nvfp4"),
        ("modelopt nvfp4", {"hidden_size": 2880, "head_dim": 16, "intermediate": 16}, "nvfp4"),
        ("compressed-tensors nvfp4", {"intermediate": 48}, "nvfp4"),
        ("modelopt fp8", {}, "fp8"),
        ("quark mxfp4", {}, "mxfp4"),
        ("block fp8", {}, "fp8_block"),
        ("block fp8", {"intermediate": 160}, "fp8_group"),
    ],
)
def test_a_matrix_for_each_expert(tmp_path, dialect, sizes, format, device):
    checkpoint = per_expert(dialect, qwen(**sizes))
    model = load(checkpoint.write(tmp_path / "published", shards=2), device_map=device)
    assert model.get_submodule(EXPERTS).gate_up.format == format
    check_same_logits(model, checkpoint.model)
    # Other dialects stay only where transformers reads them, or engines could use their extras.
    method = "fp8" if dialect == "block fp8" else "compressed-tensors"
    saved = check_round_trip(model, tmp_path / "saved", method)
    assert f"{EXPERTS}.2.up_proj.weight_scale" + "_inv" * (method == "fp8") in saved


def test_block_fp8_against_transformers_own_dequantisation(tmp_path):
    folder = per_expert("block fp8", qwen()).write(tmp_path)
    config = transformers.FineGrainedFP8Config(dequantize=True)
    dense = transformers.Qwen3MoeForCausalLM.from_pretrained(
        folder, quantization_config=config, dtype=torch.float32
    )
    check_same_logits(load(folder, disable_mmap=True), torch.nn.Module.float(dense))


def test_files_keep_mixtrals_names(tmp_path):
    model = build("Mixtral", num_local_experts=3, intermediate_size=32)
    prefix = EXPERTS.replace("mlp", "block_sparse_moe")
    checkpoint = per_expert("modelopt nvfp4", model, prefix, ("w1", "w3", "w2"))
    tensors = checkpoint.tensors.items()
    checkpoint.tensors = {key.replace(".mlp.", ".block_sparse_moe."): t for key, t in tensors}
    loaded = load(checkpoint.write(tmp_path / "published"))
    check_same_logits(loaded, checkpoint.model)
    saved = check_round_trip(loaded, tmp_path / "saved", "compressed-tensors")
    assert f"{prefix}.1.w3.weight_packed" in saved


def test_offloading(tmp_path):
    checkpoint = per_expert("modelopt nvfp4", qwen())
    names = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    places = {**dict.fromkeys(names, "cpu"), "model.layers.0": "disk"}
    folder = checkpoint.write(tmp_path / "model")
    model = load(folder, device_map=places, offload_folder=tmp_path / "offload")
    assert model.get_submodule(EXPERTS).down_codes.is_meta
    check_same_logits(model, checkpoint.model)


@pytest.mark.parametrize(
    ("make", "format", "options", "method"),
    [
        (qwen, "nvfp4", {}, "compressed-tensors"),
        (qwen, "mxfp4", {"skip": ATTENTION}, "compressed-tensors"),
        (qwen, "fp8", {"global_scale": "row"}, "compressed-tensors"),
        (qwen, "nvfp4", {"global_scale": "row"}, "mxmm"),
        (qwen, "mxfp6_e3m2", {}, "mxmm"),
        (lambda: qwen(96), "fp8_block", {}, "mxmm"),  # a block covers rows of both gate and up
        (gpt_oss, "mxfp4", {"skip": ATTENTION}, "mxfp4"),
        (gpt_oss, "mxfp4", {}, "mxmm"),
        (gpt_oss, "nvfp4", {"skip": ATTENTION}, "mxmm"),
    ],
)
def test_quantised_models_load_back_bit_for_bit(tmp_path, make, format, options, method):
    model = quantized(make(), format, **options)
    assert list(packed_experts(model)) == [EXPERTS]
    check_round_trip(model, tmp_path, method)


def test_a_plain_state_dict_is_a_checkpoint(tmp_path):
    model = quantized(qwen(), "nvfp4")
    model.save_pretrained(tmp_path, save_original_format=False)
    check_same_bits(safetensors.load_file(tmp_path / "model.safetensors"), model.state_dict())
    config = json.loads((tmp_path / "config.json").read_text())
    del config["quantization_config"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    check_same_bits(mxmm.from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("format", ["mxfp4", "fp8", "fp8_block"])
def test_compressed_tensors_reads_ours(tmp_path, format):
    pytest.importorskip("compressed_tensors")
    dense = qwen()
    model = quantized(qwen(), format)
    model.save_pretrained(tmp_path)
    config = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = type(dense).from_pretrained(tmp_path, quantization_config=config)
    for key in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        expected = dequantised(model, dense).get_parameter(key)
        torch.testing.assert_close(theirs.get_parameter(key).float(), expected, rtol=2**-6, atol=0)


@torch.no_grad()
def test_files_of_earlier_releases():
    state = safetensors.load_file(FIXTURE / "model.safetensors")
    loaded = load(FIXTURE)
    fresh = quantized(transformers.GptOssForCausalLM(loaded.config).eval(), "nvfp4")
    fresh.load_state_dict(state)
    expected = safetensors.load_file(FIXTURE / "logits.safetensors")["logits"]
    for model in (loaded, fresh):
        torch.testing.assert_close(model(TOKENS[:1, :4]).logits, expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("layout", ["blocks", "per expert"])
def test_each_missing_misshapen_or_mistyped_part(tmp_path, layout):
    checkpoint = blocks(gpt_oss()) if layout == "blocks" else per_expert("modelopt nvfp4", qwen())
    good = checkpoint.tensors
    stem = f"{EXPERTS}.down_proj_" if layout == "blocks" else f"{EXPERTS}.1.up_proj.weight"
    keys = [key for key in good if key.startswith(stem)]
    assert len(keys) == 3
    check_damage_is_refused(checkpoint, keys, tmp_path)


def test_too_few_too_many_and_unknown_tensors(tmp_path):
    checkpoint = per_expert("compressed-tensors nvfp4", qwen())
    good, last = checkpoint.tensors, f"{EXPERTS}.2."
    without = {key: good[key] for key in good if not key.startswith(last)}
    extra = {k.replace(last, f"{EXPERTS}.3."): good[k].clone() for k in good if k.startswith(last)}
    matrix, vector = torch.ones(128, 128), torch.ones(128)
    for tensors, problem in [
        (without, "2.gate_proj.weight_packed is missing"),
        ({**without, f"{last}gate_proj.weight": matrix}, "2.gate_proj.weight is dense"),
        ({**good, **extra}, "3.down_proj.weight_global_scale has no place"),
        ({**good, f"{last}up_proj.weight": matrix}, "2.up_proj.weight has no place"),
        ({**good, f"{last}up_proj.bias": vector}, "2.up_proj.bias has no place"),
        ({**good, f"{last}up_proj.pre_quant_scale": vector}, "2.up_proj.pre_quant_scale has no"),
    ]:
        checkpoint.tensors = tensors
        refused(checkpoint.write(tmp_path), f"model.safetensors: {EXPERTS}.{problem}")


def test_experts_of_two_formats(tmp_path):
    checkpoint = per_expert("modelopt nvfp4", qwen())
    odd = f"{EXPERTS}.1.up_proj"
    layers = {EXPERTS: {"quant_algo": "NVFP4"}, odd: {"quant_algo": "FP8"}}
    checkpoint.quantization.update(quant_algo="MIXED_PRECISION", quantized_layers=layers)
    del checkpoint.tensors[f"{odd}.weight_scale_2"]
    checkpoint.tensors[f"{odd}.weight"] = torch.ones(128, 128).to(torch.float8_e4m3fn)
    checkpoint.tensors[f"{odd}.weight_scale"] = torch.ones(())
    refused(checkpoint.write(tmp_path), f"{odd}.weight is fp8", "is nvfp4")


def test_stacked_codes_in_a_dialect_that_has_none_are_refused(tmp_path):
    checkpoint = Checkpoint("compressed-tensors nvfp4", gpt_oss(), skip=[""])
    key = f"{EXPERTS}.down_proj_weight_scale"
    checkpoint.tensors[key] = torch.ones(1)
    refused(checkpoint.write(tmp_path), f"model.safetensors: {key} is in a layout")


def test_experts_with_weights_in_their_activation_are_refused_from_the_index_alone(tmp_path):
    checkpoint = per_expert("block fp8", qwen(hidden_act="prelu"))
    reason = "more than two projections"
    refused(checkpoint.write(tmp_path / "whole"), f"model.safetensors: {EXPERTS}", reason)
    for shard in checkpoint.write(tmp_path, shards=2).glob("*.safetensors"):
        shard.unlink()
    refused(tmp_path, f"index.json: {EXPERTS}", reason)


def test_an_activation_that_no_kernel_knows(tmp_path, device):
    checkpoint = per_expert("block fp8", qwen(hidden_act="mish"))
    model = load(checkpoint.write(tmp_path / "published"), device_map=device)
    assert "activation=that of Qwen3MoeExperts" in repr(model)
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        check_same_logits(each, checkpoint.model)
    check_round_trip(model, tmp_path / "saved", "fp8")


@pytest.mark.parametrize("head", ["model.layers.1", "model.mtp.layers.0"])
def test_a_speculative_head_is_kept_for_saving(tmp_path, head):
    checkpoint = per_expert("block fp8", qwen())
    tensors = checkpoint.tensors.items()
    extra = {k.replace("model.layers.0", head): t.clone() for k, t in tensors if "layers" in k}
    checkpoint.tensors |= extra
    if head == "model.layers.1":
        refused(checkpoint.write(tmp_path / "undeclared"), f"{head}.", "has no place")
        checkpoint.config["num_nextn_predict_layers"] = 1
    with pytest.warns(UserWarning, match=f"such as {head}"):
        model = load(checkpoint.write(tmp_path / "published"))
    check_same_logits(model, checkpoint.model)
    mxmm.save_pretrained(model, tmp_path / "saved")
    saved = safetensors.load_file(tmp_path / "saved" / "model.safetensors")
    check_same_bits({key: saved[key] for key in extra}, extra)


@pytest.mark.parametrize(
    "name",
    [
        "MiniMaxAI--MiniMax-M2.7",
        "Qwen--Qwen3-30B-A3B-FP8",
        "deepseek-ai--DeepSeek-V3",
        "deepseek-ai--DeepSeek-V3.2",
        "nvidia--Qwen3.6-35B-A3B-NVFP4",
        "openai--gpt-oss-20b",
    ],
)
def test_published_models_have_experts_that_can_be_packed(reference_dir, name):
    config = transformers.AutoConfig.from_pretrained(
        reference_dir / "configs" / f"{name}_config.json", trust_remote_code=False
    )
    config.get_text_config().num_hidden_layers = 4
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
        last = quantized(model.get_decoder().layers[-1].mlp, "mxfp4", skip=())
    assert list(packed_experts(last)) == ["experts"]
