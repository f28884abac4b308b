"""`QuantConfig`: quantising while transformers loads gives the bytes that `quantize_model` does."""

import shutil
import subprocess
import sys

import pytest
import torch
from support.checkpoints import (
    SIZES,
    TOKENS,
    Checkpoint,
    check_same_bits,
    llama,
    packed_layers,
    quantized,
    safetensors,
    transformers,
)
from support.moe_checkpoints import build, gpt_oss, qwen

import mxmm

AUTO = transformers.AutoModelForCausalLM
MODELS = {
    "llama": lambda: llama(attention_bias=True, num_hidden_layers=2),
    "tied": lambda: llama(tie_word_embeddings=True),
    "fp32": lambda: llama(torch.float32),
    "qwen": lambda: qwen().bfloat16(),
    "mixtral": lambda: build("Mixtral", num_local_experts=3).bfloat16(),
    "gpt-oss": lambda: gpt_oss().bfloat16(),
    "gpt-2": lambda: transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, n_positions=16)
    ),
}


@pytest.mark.filterwarnings("ignore:quantize_model leaves")
@pytest.mark.parametrize(
    ("model", "format", "options"),
    [
        *((model, "nvfp4", {}) for model in MODELS),
        ("llama", "fp8_e5m2", {"global_scale": "row", "skip": "layers.1"}),
        ("qwen", "mxfp6_e3m2", {"recipe": "mse", "activations": "fp8"}),
        ("qwen", "fp8_block", {"skip": ["experts", "k_proj"]}),
    ],
)
@torch.no_grad()
def test_the_bytes_are_those_of_quantize_model(tmp_path, model, format, options, device):
    MODELS[model]().save_pretrained(tmp_path, max_shard_size="40KB")  # parts q, k and v
    loading = {"dtype": torch.bfloat16, "device_map": device}
    expected = quantized(
        AUTO.from_pretrained(tmp_path, **loading), format, **{"skip": (), **options}
    )
    config = mxmm.QuantConfig(format, **options)
    for load in (AUTO.from_pretrained, mxmm.from_pretrained):
        found, report = load(
            tmp_path, quantization_config=config, output_loading_info=True, **loading
        )
        assert not any(report.values())
        check_same_bits(found.state_dict(), expected.state_dict())
        assert torch.equal(found(TOKENS.to(device)).logits, expected(TOKENS.to(device)).logits)
    found.save_pretrained(tmp_path / "packed")
    check_same_bits(mxmm.from_pretrained(tmp_path / "packed").state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("model", "place"), [("llama", "cpu"), ("llama", "disk"), ("gpt-oss", "disk"), ("qwen", "cpu")]
)
@torch.no_grad()
def test_offloading_and_saving_what_is_offloaded(tmp_path, model, place, device):
    MODELS[model]().save_pretrained(tmp_path / "dense")
    expected = quantized(AUTO.from_pretrained(tmp_path / "dense", device_map=device), "nvfp4")
    names = ["model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]
    places = {**dict.fromkeys(names, 0 if device == "cuda" else "cpu"), "model.layers.0": place}
    if model != "llama":
        del places["model.layers.1"]
    found = AUTO.from_pretrained(
        tmp_path / "dense",
        quantization_config=mxmm.QuantConfig("nvfp4", skip="lm_head"),
        device_map=places,
        offload_folder=tmp_path / "offload",
    )
    assert found.model.layers[0].self_attn.q_proj.weight_codes.is_meta == (place != device)
    assert torch.equal(found(TOKENS.to(device)).logits, expected(TOKENS.to(device)).logits)
    found.save_pretrained(tmp_path / "packed")
    check_same_bits(mxmm.from_pretrained(tmp_path / "packed").state_dict(), expected.state_dict())


def test_an_automatic_device_map_counts_packed_sizes(tmp_path):
    llama(num_hidden_layers=8).save_pretrained(tmp_path)
    memory = {"cpu": (tmp_path / "model.safetensors").stat().st_size // 2}
    config = mxmm.QuantConfig("nvfp4")
    model = AUTO.from_pretrained(
        tmp_path, quantization_config=config, device_map="auto", max_memory=memory
    )
    assert not any(parameter.is_meta for parameter in model.parameters())


def test_a_layer_whose_partner_is_not_in_the_files_keeps_its_values(tmp_path):
    dense = llama()
    dense.save_pretrained(tmp_path)
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    tensors = {key: t.clone() for key, t in tensors.items() if "up_proj" not in key}
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    model = AUTO.from_pretrained(tmp_path, quantization_config=mxmm.QuantConfig("mxfp8"))
    found = AUTO.from_pretrained(tmp_path, quantization_config=mxmm.QuantConfig("fp8"))
    assert len(packed_layers(model)) == len(packed_layers(found)) == 8
    gate, values = found.model.layers[0].mlp.gate_proj, dense.model.layers[0].mlp.gate_proj.weight
    torch.testing.assert_close(gate.weight.dequantize(), values.float(), rtol=2**-4, atol=1e-5)


def test_experts_of_which_the_files_have_one_projection_keep_its_values(tmp_path):
    dense = qwen()
    dense.save_pretrained(tmp_path)
    tensors = safetensors.load_file(tmp_path / "model.safetensors")
    tensors = {k: t.clone() for k, t in tensors.items() if "expert" not in k or "down" in k}
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    found = AUTO.from_pretrained(tmp_path, quantization_config=mxmm.QuantConfig("mxfp8"))
    expected = mxmm.quantize(dense.model.layers[0].mlp.experts.down_proj.detach(), "mxfp8")
    assert torch.equal(found.model.layers[0].mlp.experts.down.dequantize(), expected.dequantize())


def test_bad_settings_and_packed_checkpoints_are_refused(tmp_path):
    for options, text in [
        ({"format": "int4"}, "format"),
        ({"format": "fp8", "recipe": "mse"}, "recipe"),
        ({"format": "fp8", "global_scale": "column"}, "global_scale"),
        ({"format": "fp8", "activations": "int8"}, "activations"),
    ]:
        with pytest.raises(ValueError, match=text):
            mxmm.QuantConfig(**options)
    Checkpoint("modelopt fp8").write(tmp_path)
    with pytest.raises(ValueError, match="quantised already"):
        AUTO.from_pretrained(tmp_path, quantization_config=mxmm.QuantConfig("nvfp4"))
    llama().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="matches no module"):
        AUTO.from_pretrained(tmp_path, quantization_config=mxmm.QuantConfig("fp8", skip="head"))


# Loads a small model for the imports' sake, then a large one. It never calls register().
PEAK = """
import re, sys, transformers, mxmm
def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
config = mxmm.QuantConfig("nvfp4")
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], quantization_config=config)
before = status("VmRSS")
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[2], quantization_config=config)
print(status("VmHWM") - before, sum(t.nbytes for t in model.state_dict().values()))
"""


@pytest.fixture(params=["dense", "experts"])
def large(request, tmp_path):
    """A folder with 288 MB of dense weights, and the size of the largest."""
    sizes = {"num_hidden_layers": 4, "intermediate_size": 98304, "moe_intermediate_size": 12288}
    kept_dense = [0, 1, 2, 3] if request.param == "dense" else []
    config = transformers.Qwen3MoeConfig(**SIZES | sizes, num_experts=8, mlp_only_layers=kept_dense)
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(config).bfloat16()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.data.fill_(0.01)
    model.save_pretrained(tmp_path / "large")
    yield tmp_path / "large", max(parameter.nbytes for parameter in model.parameters())
    shutil.rmtree(tmp_path / "large")


@pytest.mark.slow
def test_peak_memory_on_the_cpu(tmp_path, large):
    qwen(num_hidden_layers=2, mlp_only_layers=[0]).save_pretrained(tmp_path / "small")
    output = subprocess.check_output([sys.executable, "-c", PEAK, tmp_path / "small", large[0]])
    peak, packed = map(int, output.split())
    assert 0.9 * packed < peak <= packed + 2 * large[1]


def test_peak_memory_on_the_gpu(large, cuda):
    torch.cuda.reset_peak_memory_stats()
    before, config = torch.cuda.memory_allocated(), mxmm.QuantConfig("nvfp4")
    model = AUTO.from_pretrained(large[0], quantization_config=config, device_map=cuda)
    packed = sum(tensor.nbytes for tensor in model.state_dict().values())
    assert packed <= torch.cuda.max_memory_allocated() - before <= packed + 2 * large[1]
