"""`from_pretrained` on good checkpoints: every dialect, and the ways that people call it."""

import json
import shutil
import subprocess
import sys
import weakref

import pytest
import torch
from support.checkpoints import (
    DIALECTS,
    DOWN,
    SIZES,
    TOKENS,
    Checkpoint,
    check_logits,
    check_same_bits,
    check_weights,
    llama,
    packed_layers,
    quantized,
    quark_layer,
    safetensors,
    transformers,
)
from torch.utils._python_dispatch import TorchDispatchMode

import mxmm

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def check(checkpoint, folder, **options):
    model = mxmm.from_pretrained(folder, dtype=torch.float32, **options)
    check_weights(model, checkpoint.weights)
    check_logits(model, checkpoint.model, checkpoint.weights)
    return model


@pytest.mark.parametrize("dialect", DIALECTS)
def test_dialects(tmp_path, dialect, device):
    # Neither size is a multiple of 128, so edge blocks are short.
    model = llama(hidden_size=160, intermediate_size=288, attention_bias=True)
    checkpoint = Checkpoint(dialect, model)
    model = check(checkpoint, checkpoint.write(tmp_path, shards=3), device_map=device)
    assert {tensor.device.type for tensor in model.state_dict().values()} == {device}


def test_defaults(tmp_path):
    Checkpoint().write(tmp_path)
    (tmp_path / "generation_config.json").write_text('{"max_new_tokens": 3, "min_new_tokens": 3}')
    model = mxmm.from_pretrained(tmp_path)
    assert type(model) is transformers.LlamaForCausalLM
    assert (model.dtype, model.training) == (torch.bfloat16, False)
    assert model.name_or_path == model.config.name_or_path == str(tmp_path)
    assert {layer.activations for layer in packed_layers(model).values()} == {None}
    assert model.generate(TOKENS).shape == (2, 19)


def test_options(tmp_path):
    Checkpoint().write(tmp_path / "inner")
    model, report = mxmm.from_pretrained(
        str(tmp_path),
        subfolder="inner",
        activations="fp8",
        dtype="float16",
        attn_implementation="eager",
        max_position_embeddings=99,
        disable_mmap=True,
        output_loading_info=True,
    )
    assert not any(report.values())
    assert {layer.activations for layer in packed_layers(model).values()} == {"fp8"}
    assert {parameter.dtype for parameter in model.parameters()} == {torch.float16, torch.uint8}
    assert (model.config._attn_implementation, model.config.max_position_embeddings) == (
        "eager",
        99,
    )


@pytest.mark.parametrize("disable_mmap", [False, True])
def test_another_16_bit_dtype_leaves_the_file_alone(tmp_path, disable_mmap):
    checkpoint = Checkpoint(model=llama(vocab_size=9000))  # more than is cast at a time
    before = (checkpoint.write(tmp_path) / "model.safetensors").read_bytes()
    model = mxmm.from_pretrained(tmp_path, dtype="float16", disable_mmap=disable_mmap)
    for key, parameter in model.named_parameters():
        if parameter.is_floating_point():
            assert torch.equal(parameter, checkpoint.tensors[key].half())
    assert (tmp_path / "model.safetensors").read_bytes() == before


def test_a_config_of_the_callers(tmp_path):
    checkpoint = Checkpoint()
    config = transformers.AutoConfig.from_pretrained(checkpoint.write(tmp_path), use_cache=False)
    assert not check(checkpoint, tmp_path, config=config).config.use_cache
    assert config.quantization_config == checkpoint.quantization


def test_without_a_dtype_in_the_config_that_of_the_dense_weights_is_used(tmp_path):
    checkpoint = Checkpoint("block fp8", llama(torch.float16))
    del checkpoint.config["dtype"]
    assert mxmm.from_pretrained(checkpoint.write(tmp_path)).dtype == torch.float16


def test_fusing(tmp_path, device):
    checkpoint = Checkpoint()
    model = check(checkpoint, checkpoint.write(tmp_path), fuse=True, device_map=device)
    fused = [name for name, layer in packed_layers(model).items() if layer._joined]
    assert len(fused) == 5
    with pytest.warns(UserWarning, match="under one global scale"):
        model.save_pretrained(tmp_path)
    assert not any(m._joined for m in packed_layers(check(checkpoint, tmp_path)).values())


def test_hub_name(tmp_path):
    """From a cache laid out as the hub's client does it, so that no server is needed."""
    checkpoint, repository, commit = Checkpoint(), tmp_path / "models--owner--tiny", "1" * 40
    (repository / "snapshots").mkdir(parents=True)
    checkpoint.write(repository / "snapshots" / commit, shards=2)
    (repository / "refs").mkdir()
    (repository / "refs" / "v2").write_text(commit)
    check(checkpoint, "owner/tiny", cache_dir=tmp_path, revision="v2", local_files_only=True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_modelopt_config_in_its_own_file(tmp_path, encoding):
    checkpoint = Checkpoint()
    checkpoint.pack(DOWN, "modelopt fp8")
    del checkpoint.config["quantization_config"]
    checkpoint.tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(2.0)
    layers = {"model.layers.0": {"quant_algo": "NVFP4"}, DOWN: {"quant_algo": "FP8"}}
    own = {
        "quant_algo": "MIXED_PRECISION",
        "kv_cache_quant_algo": "FP8",
        "quantized_layers": layers,
    }
    checkpoint.write(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(checkpoint.config), encoding)
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": own}), encoding)
    check(checkpoint, tmp_path)


def test_the_config_tells_formats_of_one_shape_apart(tmp_path):
    checkpoint = Checkpoint("quark mxfp6_e2m3")
    checkpoint.pack(DOWN, "quark mxfp6_e3m2")
    checkpoint.quantization["layer_quant_config"] = {"*.down_proj": quark_layer("fp6_e3m2")}
    check(checkpoint, checkpoint.write(tmp_path))


def test_an_ignore_list_that_catches_too_much(tmp_path):
    checkpoint = Checkpoint("block fp8", skip=["lm_head", "self_attn"])
    ignored = ["lm_head", "model.layers.0.self_attn", "model.layers.0.mlp.gate"]
    checkpoint.quantization["modules_to_not_convert"] = ignored
    assert len(packed_layers(check(checkpoint, checkpoint.write(tmp_path)))) == 3


def test_tensors_that_change_nothing_are_passed_over(tmp_path):
    checkpoint = Checkpoint("compressed-tensors nvfp4")
    checkpoint.tensors[f"{DOWN}.weight_zero_point"] = torch.zeros(128, 16).to(torch.float8_e4m3fn)
    checkpoint.tensors[f"{DOWN}.weight_shape"] = torch.tensor([128, 256])
    checkpoint.tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(16)
    checkpoint.tensors["model.layers.0.self_attn.v_scale"] = torch.ones(1)
    check(checkpoint, checkpoint.write(tmp_path))
    checkpoint.tensors["mtp.fc.weight"] = torch.ones(4, 4)
    with pytest.warns(UserWarning, match=r"such as mtp\.fc\.weight"):
        check(checkpoint, checkpoint.write(tmp_path))


def test_tied_embeddings(tmp_path):
    checkpoint = Checkpoint(model=llama(tie_word_embeddings=True))
    model = check(checkpoint, checkpoint.write(tmp_path))
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_a_packed_output_layer_outranks_the_tie(tmp_path):
    checkpoint = Checkpoint(model=llama(tie_word_embeddings=True), skip=())
    model = check(checkpoint, checkpoint.write(tmp_path))
    model.tie_weights()  # as Trainer and peft do
    assert isinstance(model.lm_head, mxmm.nn.Linear)
    assert not model.config.tie_word_embeddings


def test_nested_text_config_and_renamed_modules(tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision.update(num_attention_heads=2, image_size=8, patch_size=4, model_type="clip_vision_model")
    config = transformers.LlavaConfig(
        vision_config=vision, text_config={"model_type": "llama", **SIZES}, image_token_index=63
    )
    model = transformers.LlavaForConditionalGeneration(config).bfloat16().eval()
    checkpoint = Checkpoint(model=model, skip=["lm_head", "vision_tower"])
    checkpoint.config["text_config"]["quantization_config"] = checkpoint.quantization
    del checkpoint.config["quantization_config"]
    checkpoint.tensors = {  # as published
        key.replace("model.language_model", "language_model.model")
        .replace("lm_head", "language_model.lm_head")
        .removeprefix("model."): tensor
        for key, tensor in checkpoint.tensors.items()
    }
    loaded = check(checkpoint, checkpoint.write(tmp_path / "published"))
    assert {parameter.dtype for parameter in loaded.parameters()} == {torch.float32, torch.uint8}

    with pytest.warns(UserWarning, match="under one global scale"):
        loaded.save_pretrained(tmp_path / "saved")
    saved = safetensors.load_file(tmp_path / "saved" / "model.safetensors")
    assert f"language_model.{DOWN}.weight_packed" in saved
    check_same_bits(mxmm.from_pretrained(tmp_path / "saved").state_dict(), loaded.state_dict())


def test_dense_experts_beside_packed_attention(tmp_path):
    config = transformers.Qwen3MoeConfig(
        **SIZES, moe_intermediate_size=32, num_experts=2, num_experts_per_tok=1
    )
    model = transformers.Qwen3MoeForCausalLM(config).bfloat16().eval()
    quantized(model, "nvfp4", skip=["lm_head", "experts"]).save_pretrained(tmp_path)
    keys = safetensors.load_file(tmp_path / "model.safetensors")
    assert "model.layers.0.mlp.experts.1.up_proj.weight" in keys
    for unmapped in (False, True):
        loaded = mxmm.from_pretrained(tmp_path, dtype=torch.float32, disable_mmap=unmapped)
        check_same_bits(loaded.state_dict(), model.float().state_dict())


@pytest.mark.parametrize("place", ["disk", "cpu"])
def test_offloading(tmp_path, place, device):
    checkpoint = Checkpoint(model=llama(num_hidden_layers=2))
    names = ["model.embed_tokens", "model.layers.1", "model.norm", "model.rotary_emb", "lm_head"]
    model = mxmm.from_pretrained(
        checkpoint.write(tmp_path / "model"),
        dtype=torch.float32,
        device_map={
            **dict.fromkeys(names, 0 if device == "cuda" else "cpu"),
            "model.layers.0": place,
        },
        offload_folder=tmp_path / "offload",
        fuse=True,
    )
    check_logits(model, checkpoint.model, checkpoint.weights)
    assert model.get_submodule(DOWN).weight_codes.is_meta == (place != device)


def test_automatic_device_map_counts_packed_sizes(tmp_path):
    checkpoint = Checkpoint(model=llama(num_hidden_layers=4))
    size = (checkpoint.write(tmp_path) / "model.safetensors").stat().st_size
    model = mxmm.from_pretrained(tmp_path, device_map="auto", max_memory={"cpu": 2 * size})
    check_weights(model, checkpoint.weights)  # 3.4 times the size in bf16, and nothing is offloaded


def test_no_weight_is_ever_dense(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the mode sees only its own thread
    Checkpoint().write(tmp_path)
    shapes = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            if isinstance(out, torch.Tensor) and not out.is_meta and out.element_size() > 1:
                shapes.add(tuple(out.shape))
            return out

    with Watch():
        mxmm.from_pretrained(tmp_path)
    assert (64, 128) in shapes  # the embedding
    assert not shapes & {(128, 128), (128, 256), (256, 128)}


# Loads a small model for the imports' sake, then a large one, and reads all of that.
PEAK = """
import re, sys, torch, mxmm
assert "transformers" not in sys.modules
def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", open("/proc/self/status").read())[1])
mxmm.from_pretrained(sys.argv[1])
before = status("VmRSS")
model = mxmm.from_pretrained(sys.argv[2])
for tensor in model.state_dict().values():
    tensor.reshape(-1).view(torch.uint8)[::64].max()
print(status("VmHWM") - before)
"""


@pytest.fixture
def large(tmp_path):
    """A folder with 72 MB of NVFP4 weights, and their size."""
    checkpoint = Checkpoint(model=llama(num_hidden_layers=4))
    checkpoint.config["intermediate_size"] *= 320
    for key, tensor in checkpoint.tensors.items():
        if ".mlp." in key and tensor.ndim == 2:
            checkpoint.tensors[key] = tensor.repeat((1, 320) if "down" in key else (320, 1))
    folder = checkpoint.write(tmp_path / "large", shards=2)
    yield folder, sum(file.stat().st_size for file in folder.iterdir())
    shutil.rmtree(folder)


def test_peak_memory_on_the_cpu_and_no_transformers_on_import(tmp_path, large):
    small = Checkpoint().write(tmp_path / "small")
    peak = int(subprocess.check_output([sys.executable, "-c", PEAK, small, large[0]]))
    assert 0.9 < peak / large[1] < 1.15


def test_peak_memory_on_the_gpu(large, cuda):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    mxmm.from_pretrained(large[0], device_map=cuda)
    assert 0.9 < (torch.cuda.max_memory_allocated() - before) / large[1] < 1.15


def test_other_methods_in_transformers_are_left_alone(tmp_path):
    mxmm.from_pretrained(Checkpoint("block fp8").write(tmp_path))
    auto = transformers.quantizers.auto
    for mapping in (auto.AUTO_QUANTIZER_MAPPING, auto.AUTO_QUANTIZATION_CONFIG_MAPPING):
        assert [name for name, value in mapping.items() if "mxmm" in value.__module__] == ["mxmm"]


def test_deleting_the_model_frees_it_at_once(tmp_path):
    model = quantized(llama(), "nvfp4")
    codes = weakref.ref(model.get_submodule(DOWN).weight_codes)
    del model
    assert codes() is None


def test_writing_to_a_weight_leaves_the_file_alone(tmp_path):
    checkpoint = Checkpoint()
    model = mxmm.from_pretrained(checkpoint.write(tmp_path))
    model.get_submodule(DOWN).weight.copy_(mxmm.quantize(torch.ones(128, 256), "nvfp4"))
    check(checkpoint, tmp_path)


def test_a_dense_checkpoint_loads_with_a_warning(tmp_path):
    dense = llama()
    dense.save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="no packed weights"):
        check_same_bits(mxmm.from_pretrained(tmp_path).state_dict(), dense.state_dict())
