"""Each dialect, format and layout through a real vLLM engine, against transformers with mxmm."""

import json

import pytest
import torch
from support.checkpoints import DIALECTS, DOWN, Checkpoint, llama, quantized, safetensors
from support.command import figures
from support.engines import (
    check_same,
    check_serves,
    engine,
    formats,
    generate,
    loaded,
    needs_vllm,
    refused,
)
from support.moe_checkpoints import EXPERTS, blocks, build, gpt_oss, per_expert, qwen

pytestmark = [needs_vllm, pytest.mark.filterwarnings("ignore:vLLM and SGLang will refuse")]

LAYER = "model.layers.0"
QKV, OUT, GATE_UP = (
    f"{LAYER}.{name}" for name in ("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj")
)
DOWNS = f"{EXPERTS}.routed_experts.w2_"


def uneven(**options):
    """The parts of its joined layers get different global scales, and its vocabulary is padded."""
    model = llama(attention_bias=True, mlp_bias=True, vocab_size=70, **options)
    model.get_submodule(f"{LAYER}.self_attn.k_proj").weight.data *= 8
    model.get_submodule(f"{LAYER}.mlp.up_proj").weight.data *= 5
    return model


@pytest.mark.parametrize("dialect", DIALECTS)
def test_each_dialect(tmp_path, dialect):
    found = check_serves(Checkpoint(dialect, uneven(), skip=()).write(tmp_path, shards=3))
    format = DIALECTS[dialect][0]
    cut = format.replace("block", "group")
    assert found == {QKV: cut, OUT: format, GATE_UP: format, DOWN: f"{format}+gate", "lm_head": cut}


@pytest.mark.parametrize(
    ("format", "scale"),
    [("nvfp4", "tensor"), ("nvfp4", "row"), ("fp8_e5m2", "row"), ("fp8_group", "tensor")],
)
def test_saved_folders_with_packed_routers_and_experts(tmp_path, format, scale):
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64}
    model = build("Qwen2Moe", num_experts=4, **sizes)
    quantized(model, format, global_scale=scale, skip=()).save_pretrained(tmp_path)
    found = check_serves(tmp_path)
    assert found[DOWNS] == found[QKV] == found["lm_head"] == format


@pytest.mark.parametrize(
    ("dialect", "size"),
    [("modelopt nvfp4", 64), ("block fp8", 256), ("block fp8", 192), ("quark mxfp6_e3m2", 32)],
)
def test_experts_with_a_matrix_each(tmp_path, dialect, size):
    found = check_serves(per_expert(dialect, qwen(size)).write(tmp_path, shards=2))
    assert found[DOWNS] == DIALECTS[dialect][0]


def test_modelopts_own_config_and_a_file_that_the_index_leaves_out(tmp_path):
    checkpoint = Checkpoint(model=uneven())
    del checkpoint.config["quantization_config"]
    checkpoint.write(tmp_path, shards=2)
    own = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": "NVFP4"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    stray = {"layers.0.attention.wq.weight": torch.ones(4, 4).to(torch.float8_e4m3fn)}
    safetensors.save_file(stray, tmp_path / "consolidated.safetensors")
    refused(tmp_path, "wq.weight is packed, but .* --load-format hf")
    assert len(check_serves(tmp_path, load_format="hf")) == 4


def test_mixtrals_names(tmp_path):
    quantized(build("Mixtral", num_local_experts=3), "nvfp4").save_pretrained(tmp_path)
    assert len(check_serves(tmp_path)) == 4


def test_gpt_oss_as_published(tmp_path):
    assert check_serves(blocks(gpt_oss(head_dim=32)).write(tmp_path))[DOWNS] == "mxfp4"


def test_gpt_oss_with_everything_packed(tmp_path):
    """vLLM builds its output layer dense."""
    quantized(gpt_oss(head_dim=32), "nvfp4", skip=()).save_pretrained(tmp_path)
    found = check_serves(tmp_path)
    assert found[DOWNS] == found[f"{LAYER}.attn.qkv_proj"] == "nvfp4"


def test_weights_that_the_files_join(tmp_path):
    quantized(build("Phi3", pad_token_id=0), "fp8_block").save_pretrained(tmp_path)
    found = check_serves(tmp_path)
    assert (found[QKV], found[GATE_UP]) == ("fp8_group", "fp8_block")


def test_a_gelu_gate(tmp_path):
    model = build("Gemma2", head_dim=32, initializer_range=0.1)
    assert check_serves(Checkpoint(model=model).write(tmp_path))[DOWN] == "nvfp4+gate"


@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_a_packed_copy_of_tied_embeddings(tmp_path, family):
    model = build(family, head_dim=32, tie_word_embeddings=True)
    found = check_serves(Checkpoint("compressed-tensors nvfp4", model, skip=()).write(tmp_path))
    assert (found[DOWN], found["lm_head"]) == ("nvfp4+gate", "nvfp4")


def test_joined_weights_of_different_formats_are_expanded(tmp_path, caplog):
    model = quantized(
        quantized(uneven(), "fp8", skip=["k_proj", "up_proj"]), "mxfp8", skip="up_proj"
    )
    model.save_pretrained(tmp_path)
    assert check_serves(tmp_path) == {OUT: "fp8", DOWN: "fp8", "lm_head": "fp8"}
    assert "expanded 4 packed weights" in caplog.text


def test_awqs_input_scales(tmp_path):
    checkpoint = Checkpoint(model=uneven())
    for name in (DOWN, f"{LAYER}.self_attn.v_proj"):
        scales = 0.5 + torch.rand(checkpoint.weights[name].shape[1])
        checkpoint.tensors[f"{name}.pre_quant_scale"] = scales.bfloat16()
    assert check_serves(checkpoint.write(tmp_path)) == dict.fromkeys([OUT, GATE_UP, DOWN], "nvfp4")


def cache_scales(model):
    layers = [each for each in model.modules() if hasattr(each, "_k_scale")]
    return [(float(each._k_scale), float(each._v_scale)) for each in layers]


def test_each_producers_cache_scales_reach_an_fp8_cache(tmp_path):
    checkpoint = Checkpoint(model=llama(num_hidden_layers=3))
    for i, key in enumerate(["{0}_proj.{0}_scale", "{0}_proj.output_scale", "{0}_scale"]):
        for name, scale in ("k", 0.5), ("v", 0.25):
            value = torch.tensor([[[scale / 2]], [[scale]]] if i == 2 else scale)  # for each head
            checkpoint.tensors[f"model.layers.{i}.self_attn.{key.format(name)}"] = value
    with engine(checkpoint.write(tmp_path), kv_cache_dtype="fp8", dtype="bfloat16") as llm:
        assert llm.apply_model(cache_scales) == [[(0.5, 0.25)] * 3]
    with engine(tmp_path) as llm:
        assert len(llm.apply_model(formats)[0]) == 12
        check_same(generate(llm), loaded(tmp_path))


def test_a_folder_that_the_command_wrote(tmp_path):
    uneven().save_pretrained(tmp_path / "dense")
    figures("quantize", tmp_path / "dense", tmp_path / "packed", "--format", "nvfp4")
    found = check_serves(tmp_path / "packed")
    assert (found[QKV], found[DOWN]) == ("nvfp4", "nvfp4+gate")
