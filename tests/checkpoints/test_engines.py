"""What vLLM makes of saved folders. The tests that ask vLLM itself skip without it."""

import os
from types import SimpleNamespace

import pytest
import torch
from support.checkpoints import llama, packed_layers, quantized, saved_config, saved_tensors
from support.moe_checkpoints import EXPERTS, build, qwen
from support.reference import FORMATS, decode

import mxmm

ATTENTION, MLP = "model.layers.0.self_attn", "model.layers.0.mlp"
JOINED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}
GUARD = "refused_by_vllm_and_sglang"


def uneven():
    model = llama()
    model.get_submodule(ATTENTION).k_proj.weight.data *= 8
    model.get_submodule(MLP).up_proj.weight.data /= 100
    return model


def deepseek():
    sizes = {"q_lora_rank": 32, "kv_lora_rank": 32, "num_key_value_heads": 4, "v_head_dim": 16}
    return build("DeepseekV3", **sizes, qk_rope_head_dim=16, qk_nope_head_dim=16)


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "fp8_e5m2"])
def test_joined_layers_share_the_scale_of_their_rows_together(format):
    for make, parent, names in [
        (uneven, ATTENTION, JOINED["qkv_proj"]),
        (uneven, MLP, JOINED["gate_up_proj"]),
        (deepseek, ATTENTION, ["q_a_proj", "kv_a_proj_with_mqa"]),
    ]:
        model = make()
        rows = torch.cat([model.get_submodule(f"{parent}.{name}").weight for name in names])
        recipe = "mse" if format == "nvfp4" else None
        alone = mxmm.quantize(model.get_submodule(ATTENTION).o_proj.weight, format, recipe=recipe)
        layers = packed_layers(quantized(model, format))
        weights = [layers[f"{parent}.{name}"].weight for name in names]
        expected = mxmm.quantize(rows, format, recipe=recipe)
        assert torch.equal(torch.cat(list(map(decode, weights))), decode(expected))
        assert torch.equal(decode(layers[f"{ATTENTION}.o_proj"].weight), decode(alone))
        weights[0].copy_(mxmm.quantize(torch.ones(weights[0].shape), format))
        assert weights[1].global_scale == expected.global_scale


def test_a_shared_scale_drowns_no_layer(tmp_path):
    model = llama()
    small = model.get_submodule(MLP).up_proj.weight.data.mul_(1e-5).double()
    model.get_submodule(ATTENTION).v_proj.weight.data.zero_()
    layers = packed_layers(quantized(model, "nvfp4"))
    assert (decode(layers[f"{MLP}.up_proj"].weight) - small).norm() < 0.11 * small.norm()
    with pytest.warns(UserWarning, match=r"will refuse .* join \S*gate_proj"):
        model.save_pretrained(tmp_path)


def refreshed():
    model = quantized(llama(), "nvfp4")
    model.get_submodule(ATTENTION).k_proj.weight.copy_(mxmm.quantize(torch.ones(64, 128), "nvfp4"))
    return model


def refreshed_experts():
    model = quantized(qwen(), "nvfp4")
    model.get_submodule(EXPERTS).gate_up_global_scale[1, 128:] *= 2
    return model


def packed_router():
    sizes = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32}
    return quantized(build("Qwen2Moe", num_experts=4, **sizes), "fp8")


MISREAD = {
    "under one global scale": refreshed,
    r"experts\.1\.gate_proj": refreshed_experts,
    "under one format": lambda: quantized(quantized(llama(), "fp8", skip="k_proj"), "mxfp8"),
    "skip='shared_expert_gate'": packed_router,
    "own files": lambda: quantized(build("GraniteMoe", num_local_experts=2), "mxfp4"),
}


@pytest.mark.parametrize("reason", MISREAD)
def test_each_save_checks_what_engines_would_misread(tmp_path, reason):
    model = MISREAD[reason]()
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"will refuse .*{reason}"):
            model.save_pretrained(tmp_path)
        assert GUARD in saved_config(tmp_path)["quantization_config"]["config_groups"]
        model = mxmm.from_pretrained(tmp_path)


def test_the_guard_goes_with_its_cause(tmp_path):
    with pytest.warns(UserWarning, match="will refuse"):
        refreshed().save_pretrained(tmp_path)
    model = mxmm.from_pretrained(tmp_path)
    model.load_state_dict(quantized(llama(), "nvfp4").state_dict())
    model.save_pretrained(tmp_path)
    assert GUARD not in saved_config(tmp_path)["quantization_config"]["config_groups"]


def test_a_packed_output_layer_is_named(tmp_path):
    quantized(llama(), "nvfp4", skip=()).save_pretrained(tmp_path)
    (group,) = saved_config(tmp_path)["quantization_config"]["config_groups"].values()
    assert group["targets"][:2] == ["Linear", "lm_head"]


@pytest.fixture
def vllm_config(tmp_path):
    """Saves a model, and gives vLLM's reading of its config."""
    os.environ.setdefault("VLLM_TARGET_DEVICE", "cpu")
    path = "vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors"
    module = pytest.importorskip(path)

    def read(model):
        model.save_pretrained(tmp_path)
        described = saved_config(tmp_path)["quantization_config"]
        config = module.CompressedTensorsConfig.from_config(described)
        config.packed_modules_mapping = JOINED
        return config

    return read


def test_vllms_rule_for_joined_layers_gives_our_values(vllm_config, tmp_path):
    model = quantized(uneven(), "nvfp4")
    vllm_config(model)
    from vllm.model_executor.layers.quantization.compressed_tensors import schemes

    saved = saved_tensors(tmp_path)
    # The scheme as it is once it has picked a kernel, which takes a GPU.
    scheme = SimpleNamespace(use_a16=True, kernel=SimpleNamespace(process_weights_after_loading=id))
    for parent, names in zip((ATTENTION, MLP), JOINED.values(), strict=True):
        layer = torch.nn.Module()
        for part in ("weight_packed", "weight_scale", "weight_global_scale"):
            joined = torch.cat([saved[f"{parent}.{name}.{part}"] for name in names])
            layer.register_parameter(part, torch.nn.Parameter(joined, requires_grad=False))
        schemes.CompressedTensorsW4A4Fp4.process_weights_after_loading(scheme, layer)
        theirs = mxmm.QTensor("nvfp4", layer.weight, layer.weight_scale, layer.weight_global_scale)
        ours = [decode(model.get_submodule(f"{parent}.{name}").weight) for name in names]
        torch.testing.assert_close(decode(theirs), torch.cat(ours), rtol=2**-22, atol=0)


@pytest.mark.filterwarnings("ignore:vLLM and SGLang will refuse")
@pytest.mark.parametrize("reason", MISREAD)
def test_vllm_raises_at_the_guard(vllm_config, reason):
    with pytest.raises(ValueError, match="QuantizationArgs"):
        vllm_config(MISREAD[reason]())


@pytest.mark.parametrize("format", [f for f in FORMATS if "e5m2" not in f and "e3m2" not in f])
def test_vllm_finds_each_layers_scheme(vllm_config, format):
    config = vllm_config(quantized(qwen(), format, skip=()))
    found = {
        name: config.get_scheme_dict(
            torch.nn.Linear(1, 1) if "qkv" in name else torch.nn.Module(), name
        )
        for name in (f"{ATTENTION}.qkv_proj", "lm_head", f"{EXPERTS}.0.up_proj", f"{EXPERTS}.0.w2")
    }
    assert all(found.values())
    experts = found[f"{EXPERTS}.0.w2"]
    accepted = config._is_fp8_w8a8(experts["weights"], experts["input_activations"])
    assert accepted == (format in ("fp8", "fp8_block"))
    assert found["lm_head"]["input_activations"] is None
    assert config.get_scheme_dict(torch.nn.Linear(1, 1), f"{MLP}.gate") is None


def test_vllm_leaves_dense_experts_dense(vllm_config):
    config = vllm_config(quantized(qwen(), "nvfp4", skip="experts"))
    assert config.get_scheme_dict(torch.nn.Linear(1, 1), f"{ATTENTION}.qkv_proj")
    assert config.get_scheme_dict(torch.nn.Linear(1, 1), f"{EXPERTS}.0.up_proj") is None
