"""Families for which vLLM has code of its own that renames, joins or reorders weights."""

import json

import pytest
from support import published
from support.checkpoints import SIZES, quantized, safetensors, saved_tensors, transformers
from support.engines import ON_GPU, check_serves, engine, needs_vllm, refused
from support.families import spelt
from support.moe_checkpoints import build

pytestmark = needs_vllm

ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
ATTENTION = r"language_model.*self_attn\.[qkvo]_proj"


def saved(model, folder, format="nvfp4", skip="lm_head", **config):
    """`config` has what the published models' files say, and transformers doesn't write."""
    quantized(model, format, skip=skip).save_pretrained(folder)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


@pytest.mark.parametrize(
    ("family", "sizes", "config", "count"),
    [
        ("Mistral", {}, {}, 4),
        ("Glm4Moe", {**ROUTED, "first_k_dense_replace": 0}, {}, 6),
        (
            "MiniMaxM2",
            {"num_local_experts": 4, "num_experts_per_tok": 2},
            {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
            4,
        ),
        (
            "NemotronH",  # whose experts have no gate
            {**ROUTED, "moe_shared_expert_intermediate_size": 64, "num_hidden_layers": 2}
            | {"layers_block_type": ["moe", "attention"]},
            {},
            6,
        ),
    ],
    ids=["Mistral", "Glm4Moe", "MiniMaxM2", "NemotronH"],
)
def test_saved_models(tmp_path, family, sizes, config, count):
    folder = saved(build(family, head_dim=32, **sizes), tmp_path, **config)
    assert len(check_serves(folder)) == count


def absorbed(model):
    """The part of `kv_b_proj` that latent attention multiplies its results by."""
    return next(each.W_UV for each in model.modules() if hasattr(each, "W_UV")).float().cpu()


def test_latent_attention(tmp_path):
    sizes = {"kv_lora_rank": 512, "q_lora_rank": 64, "qk_rope_head_dim": 64, "n_group": 1}
    sizes |= {"num_key_value_heads": 4, "topk_group": 1, "first_k_dense_replace": 0}
    model = build("DeepseekV3", **ROUTED, **sizes)
    folder = saved(model, tmp_path, topk_method="noaux_tc", scoring_func="sigmoid")
    options = {"attention_backend": "TRITON_MLA" if ON_GPU else "CPU_MLA"}
    assert len(check_serves(folder, **options)) == 8

    weight = model.get_submodule("model.layers.0.self_attn.kv_b_proj").weight.dequantize()
    values = weight.float().cpu().view(4, 256, 512)[:, 128:].mT
    with engine(folder, additional_config={"mxmm": {"activations": "fp8"}}, **options) as llm:
        (found,) = llm.apply_model(absorbed)
    assert ((found - values).abs() <= values.abs() / 128).all()  # and so not through FP8


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_gpt2(tmp_path, format):
    sizes = {"n_embd": 128, "n_layer": 1, "n_head": 4, "vocab_size": 64, "n_positions": 128}
    config = transformers.GPT2Config(**sizes, initializer_range=0.1, activation_function="relu")
    assert (
        len(check_serves(saved(transformers.GPT2LMHeadModel(config).eval(), tmp_path, format))) == 4
    )


@pytest.mark.parametrize(
    "name", ["gpt_oss_modelopt", "gemma4", "qwen3_vl", "llama4_by_channel", "llama4_maverick"]
)
def test_published_layouts_of_experts(tmp_path, name):
    files = getattr(published, name)(tmp_path)
    if name == "qwen3_vl":
        files.config["text_config"]["norm_topk_prob"] = True
    assert len(check_serves(files.write(), language_model_only="text_config" in files.config)) == 2


def test_a_buffer_that_one_layer_lacks_is_named(tmp_path):
    """vLLM alone would scale that layer's output by 1."""
    sizes = {"num_hidden_layers": 2, "head_dim": 32, "global_head_dim": 32}
    config = transformers.Gemma4TextConfig(**SIZES | sizes, hidden_size_per_layer_input=0)
    model = transformers.Gemma4ForCausalLM(config)
    for layer in model.model.layers:
        layer.layer_scalar.fill_(0.5)
    check_serves(saved(model, tmp_path))
    tensors = {key: tensor.clone() for key, tensor in saved_tensors(tmp_path).items()}
    del tensors["model.layers.1.layer_scalar"]
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    refused(tmp_path, r"has no tensor for vLLM's model\.layers\.1\.layer_scalar;")


def test_llama4s_queries_and_keys_are_reordered_or_refused(tmp_path):
    files = published.llama4_nvfp4(tmp_path)
    files.pack(ATTENTION, *spelt("modelopt nvfp4"))
    assert len(check_serves(files.write(), language_model_only=True)) == 4

    files = published.Published("llama4", tmp_path, published.BLOCKS)
    files.pack(ATTENTION, *spelt("block fp8"))
    refused(
        files.write(), "_proj is in a form whose rows vLLM would mix up", language_model_only=True
    )


def test_codes_that_vllm_renames_are_refused(tmp_path):
    """Its GPT-2 adds a prefix to the keys, and would then take the codes for values."""
    sizes = {"n_embd": 128, "n_layer": 1, "n_head": 4, "vocab_size": 64, "n_positions": 128}
    model = transformers.GPT2Model(transformers.GPT2Config(**sizes, activation_function="relu"))
    folder = saved(model.eval(), tmp_path, "fp8", skip=(), architectures=["GPT2LMHeadModel"])
    refused(folder, "vLLM has renamed it")
