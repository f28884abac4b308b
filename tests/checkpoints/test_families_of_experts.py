"""Each family's published layout, against a dense twin that plain transformers runs."""

import copy
import json
import re
import sys
import warnings

import pytest
import torch
from support.checkpoints import (
    DIALECTS,
    TOKENS,
    check_damage_is_refused,
    check_same_bits,
    packed_layers,
    refused,
    saved_tensors,
    transformers,
)
from support.families import FAMILIES, Published, family, logits, model_class, spelt
from support.moe_checkpoints import dequantised, packed_experts
from support.plain_reader import output, read_plainly

import mxmm

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
ONE_EXPERT = r"experts\.\d+\.\w+"
NVFP4, FP8, BLOCKS = (DIALECTS[name][1] for name in ("modelopt nvfp4", "modelopt fp8", "block fp8"))
CLAMPED = mxmm.Activation(limit=2.0)
ACTIVATIONS = {
    "deepseek_v4": CLAMPED,
    "glm5_next": CLAMPED,
    "minimax_m3": mxmm.Activation(slope=1.702, limit=7, up_offset=1),
    "gemma4": "geglu_tanh",
    "nemotron_nano": "relu2",
    "nemotron_super": "relu2",
    "gpt_oss": "gpt_oss",
}


def _deepseek_v4(folder, experts, **config):
    files = Published("deepseek_v4", folder, {**BLOCKS, "scale_fmt": "ue8m0", **config}, "model.")
    files.config["expert_dtype"] = "fp4"
    files.pack(ONE_EXPERT, *experts)
    for key in files.keys(r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|shared_experts\.w\d)\.weight"):
        rows, columns = files.values[key].shape
        scales = 2.0 ** torch.randint(-7, -4, (-(-rows // 128), -(-columns // 128)))
        codes = torch.randn(rows, columns).to(E4M3)
        spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
        files.values[key] = codes.float() * spread
        files.tensors |= {key: codes, key.replace("weight", "scale"): scales.to(E8M0)}
    files.tensors["mtp.0.ffn.experts.0.w1.scale"] = torch.ones(4, 4).to(E8M0)
    return files


def deepseek_v4(folder):
    def spell(w):
        return {"weight": w.codes.view(torch.int8), "scale": w.scales.view(E8M0)}

    return _deepseek_v4(folder, ("mxfp4", spell))


def deepseek_v4_nvfp4(folder):
    layers = {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    mixed = {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "quantized_layers": layers}
    return _deepseek_v4(folder, spelt("modelopt nvfp4"), **mixed)


def glm5_next(folder):
    files = Published("glm5_next", folder, BLOCKS)
    files.pack(rf"{ONE_EXPERT}|shared_experts\.\w+|o_proj", *spelt("block fp8"))
    return files


def minimax_m3(folder):
    files = Published("minimax_m3", folder, {**NVFP4, "quant_algo": "MIXED_PRECISION"})
    layers = files.config["quantization_config"]["quantized_layers"] = {}
    others = r"language_model.*(mlp|shared_experts|self_attn)\.\w+_proj"
    for pattern, algorithm in ((ONE_EXPERT, "NVFP4"), (others, "MXFP8")):
        for key in files.keys(rf"{pattern}\.weight$"):
            layers[key.removesuffix(".weight")] = {"quant_algo": algorithm}
        files.pack(pattern, *spelt(f"modelopt {algorithm.lower()}"))
    return files


def minimax_m3_nvfp4(folder):
    """Gate and up, which transformers joins, have different global scales."""
    files = Published("minimax_m3", folder, NVFP4)
    files.pack(ONE_EXPERT, *spelt("modelopt nvfp4"))
    files.shares = False
    files.pack(r"shared_experts\.\w+", *spelt("modelopt nvfp4"))
    return files


def gemma4(folder):
    files = Published("gemma4", folder, NVFP4)
    files.pack_apart(*spelt("modelopt nvfp4"))
    return files


def nemotron_nano(folder, name="nemotron_nano"):
    files = Published(name, folder, NVFP4)
    files.pack(rf"{ONE_EXPERT}|mixer\.(in|out)_proj|shared_experts\.\w+", *spelt("modelopt nvfp4"))
    return files


def nemotron_super(folder):
    return nemotron_nano(folder, "nemotron_super")


def qwen3_vl(folder):
    files = Published("qwen3_vl", folder, BLOCKS)
    for key in files.keys(r"experts\.\w+_proj$"):  # the twin is as the module holds them
        files.values[key] = files.values[key].reshape(3, 256, -1)
    files.pack_stacked(
        "fp8_block", lambda w: {"": w.codes.view(E4M3).mT, "_scale_inv": w.scales.mT}, False
    )
    return files


def mistral4(folder):
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    files = Published("mistral4", folder, config)

    def spell(w):
        parts = {"": w.codes.view(E4M3), "_scale_inv": w.global_scale.reshape(3, 1, 1)}
        return {**parts, "_activation_scale": torch.ones(3)}

    files.pack_stacked("fp8", spell, False)
    return files


def _modelopt_stacked(name, folder, config, format, global_scale):
    def spell(w):
        if format == "fp8":
            scale = w.global_scale.flatten(1) if global_scale == "row" else global_scale
            return {"": w.codes.view(E4M3).mT, "_weight_scale": scale}
        scales = {"_weight_scale": w.scales.view(E4M3).mT, "_weight_scale_2": global_scale}
        return {"": w.codes.mT, **scales, "_input_scale": torch.tensor(0.5)}

    files = Published(name, folder, config)
    files.pack_stacked(format, spell, True, global_scale)
    return files


def llama4_scout(folder):
    return _modelopt_stacked("llama4", folder, FP8, "fp8", torch.tensor(0.005))


def llama4_by_channel(folder):
    config = {**FP8, "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    return _modelopt_stacked("llama4", folder, config, "fp8", "row")


def llama4_nvfp4(folder):
    return _modelopt_stacked("llama4", folder, NVFP4, "nvfp4", torch.tensor(0.001))


def gpt_oss_modelopt(folder):
    return _modelopt_stacked("gpt_oss", folder, NVFP4, "nvfp4", torch.tensor(0.001))


def llama4_maverick(folder):
    config = copy.deepcopy(DIALECTS["compressed-tensors nvfp4"][1]) | {"format": "float-quantized"}
    config["config_groups"]["group_0"]["weights"].update(num_bits=8, strategy="channel")
    files = Published("llama4", folder, config)

    def spell(w):
        scales = w.global_scale.expand(w.shape[0], 1)
        return {"weight": w.codes.view(E4M3), "weight_scale": scales}

    files.pack_apart("fp8", spell, is_turned=True)
    return files


def kimi(folder):
    files = Published("kimi", folder, NVFP4)
    files.config["architectures"] = ["KimiK25ForConditionalGeneration"]
    files.pack(ONE_EXPERT, *spelt("modelopt nvfp4"))
    return files


QUICK = [deepseek_v4, minimax_m3, nemotron_super, qwen3_vl, mistral4, llama4_nvfp4]
SLOW = [deepseek_v4_nvfp4, glm5_next, minimax_m3_nvfp4, nemotron_nano, gpt_oss_modelopt]
SLOW += [llama4_scout, llama4_by_channel, llama4_maverick, gemma4, kimi]


def slow(cases):
    return [pytest.param(case, marks=pytest.mark.slow) for case in cases]


def check_close(model, twin):
    torch.testing.assert_close(logits(model), logits(twin), rtol=0, atol=2e-4)


def quantize(model, format, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of routers, and towers too narrow for the format
        return mxmm.quantize_model(model, format, progress=False, **options)


@pytest.mark.parametrize("publish", [*QUICK, *slow(SLOW)])
def test_published_layouts_load_and_save(tmp_path, publish):
    files = publish(tmp_path)
    model, twin = mxmm.from_pretrained(files.write()), files.twin()
    (name, experts), *_ = packed_experts(model).items()
    assert not callable(experts.activation)
    check_close(model, twin)

    mxmm.save_pretrained(model, tmp_path / "saved")
    again = mxmm.from_pretrained(tmp_path / "saved")
    assert torch.equal(logits(again), logits(model))
    if any("input_scale" in key or "activation_scale" in key for key in files.tensors):
        check_same_bits(saved_tensors(tmp_path / "saved"), files.tensors)

    down = twin.get_submodule(name).down_proj.data
    down += 0.05 * down.roll(1, 0)  # the comparison sees the experts
    with pytest.raises(AssertionError):
        check_close(model, twin)


@pytest.mark.slow
@pytest.mark.parametrize(
    "publish", [deepseek_v4, minimax_m3, nemotron_nano, qwen3_vl, llama4_nvfp4]
)
def test_transformers_own_loader(tmp_path, publish):
    configs = transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    before, files = dict(configs), publish(tmp_path)
    try:
        mxmm.register()
        model = files.kind.from_pretrained(files.write())
    finally:
        for method in configs.keys() - {"mxmm"}:
            del configs[method]
        configs.update(before)
    assert packed_experts(model)
    check_close(model, files.twin())


NAMES = ["deepseek_v4", "nemotron_super", "llama4"]


@pytest.mark.parametrize("name", [*NAMES, *slow(sorted(FAMILIES.keys() - NAMES))])
def test_quantize_model_packs_them(tmp_path, name):
    dense = family(name)
    model = quantize(copy.deepcopy(dense), "nvfp4", skip="lm_head")
    assert {m.activation for m in packed_experts(model).values()} == {
        ACTIVATIONS.get(name, "swiglu")
    }
    twin = dequantised(model, dense)
    twin.set_experts_implementation("eager")
    check_close(model, twin)
    mxmm.save_pretrained(model, tmp_path)
    check_same_bits(mxmm.from_pretrained(tmp_path).state_dict(), model.state_dict())
    check_close(mxmm.dequantize_model(model), twin)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_quantising_on_loading(tmp_path, name):
    dense = family(name)
    dense.save_pretrained(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = mxmm.from_pretrained(tmp_path, quantization_config=mxmm.QuantConfig("mxfp4"))
    check_same_bits(model.state_dict(), quantize(dense, "mxfp4").state_dict())


@pytest.mark.parametrize("name", NAMES)
def test_gradients_reach_the_embeddings(name):
    dense = family(name)
    model = quantize(copy.deepcopy(dense), "fp8")
    twin, gradients = dequantised(model, dense), []
    twin.set_experts_implementation("eager")
    for each in (model, twin):
        each(TOKENS, use_cache=False).logits.square().sum().backward()
        gradients.append(each.get_input_embeddings().weight.grad)
    torch.testing.assert_close(*gradients, rtol=0, atol=1e-4 * gradients[1].abs().max())


@pytest.mark.parametrize("name", NAMES)
def test_a_state_dict_from_when_they_stayed_dense_names_the_call_that_loads_it(name):
    dense = family(name)
    stayed = ["experts", *["o_a_proj"] * (name == "deepseek_v4")]
    earlier = quantize(copy.deepcopy(dense), "mxfp4", skip=stayed)
    with pytest.raises(RuntimeError, match="is dense") as error:
        quantize(copy.deepcopy(dense), "mxfp4").load_state_dict(earlier.state_dict())
    skip = re.findall(r"quantize_model\(\.\.\., skip='(.+?)'\)", str(error.value))
    model = quantize(family(name), "mxfp4", skip=skip)
    model.load_state_dict(earlier.state_dict())
    assert torch.equal(logits(model), logits(earlier))


@pytest.mark.slow
@pytest.mark.parametrize("publish", [llama4_nvfp4, qwen3_vl, mistral4])
def test_damage_to_stacked_experts(tmp_path, publish):
    files = publish(tmp_path)
    keys = files.keys(r"experts\.(gate_up|down)_proj(_scale_inv|_weight_scale.*)?$")
    check_damage_is_refused(files, keys, tmp_path / "published")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:vLLM and SGLang will refuse")
def test_plain_transformers_is_right_or_raises(tmp_path):
    models = {
        f"{name} {format}": quantize(family(name).to(dtype), format, skip="lm_head")
        for name in ("deepseek_v4", "minimax_m3", "gemma4", "nemotron_nano", "glm5_next", "kimi")
        for format, dtype in (("fp8", torch.float32), ("mxfp4", torch.bfloat16))
    }
    for publish in (deepseek_v4, glm5_next, minimax_m3, qwen3_vl, mistral4):
        models[publish.__name__] = mxmm.from_pretrained(publish(tmp_path / "source").write())
    for name, model in models.items():
        mxmm.save_pretrained(model, tmp_path / name)
    wrong = []
    for name, result in zip(models, read_plainly([tmp_path / n for n in models]), strict=True):
        if not isinstance(result, str):
            expected = output(models[name])
            if not (result - expected).norm() < 0.1 * expected.norm():  # bf16 may change a route
                wrong.append(name)
    assert not wrong


def test_half_of_a_joined_layer(tmp_path):
    files = minimax_m3_nvfp4(tmp_path)
    for key in files.keys(r"shared_experts\.up_proj"):
        del files.tensors[key]
    refused(files.write(), "model.safetensors: ", "shared_experts.gate_proj.", "dense or missing")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "part", "shape"),
    [("deepseek_v4", "o_a_proj", (3, 5, 2, 128)), ("llama4", "feed_forward.experts", (15, 128))],
)
def test_modules_with_a_call_of_their_own_compile(name, part, shape):
    model = quantize(family(name).bfloat16(), "fp8", global_scale="row")
    module = next(each for key, each in model.named_modules() if key.endswith(part))
    x = torch.randn(shape, dtype=torch.bfloat16)
    x[1] = 0
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x), module(x))
    assert not module(x)[1].any()


def test_groups_that_a_block_would_straddle_stay_dense():
    modeling = sys.modules[model_class("DeepseekV4ForCausalLM").__module__]
    layer = modeling.DeepseekV4GroupedLinear(128, 128, 2)
    model = torch.nn.Sequential(layer)
    with pytest.warns(UserWarning, match="two of its 2 groups"):
        assert not packed_layers(mxmm.quantize_model(model, "fp8_block", progress=False))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "deepseek-ai--DeepSeek-V4-Flash",
        "nvidia--DeepSeek-V4-Flash-NVFP4",
        "nvidia--MiniMax-M3-NVFP4",
        "nvidia--Gemma-4-26B-A4B-NVFP4",
        "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-NVFP4",
        "nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-NVFP4",
        "Qwen--Qwen3-VL-235B-A22B-Instruct",
        "meta-llama--Llama-4-Scout-17B-16E-Instruct",
        "meta-llama--Llama-4-Maverick-17B-128E-Instruct",
        "nvidia--Kimi-K2.6-NVFP4",
        "moonshotai--Kimi-K2-Instruct",
        "deepseek-ai--DeepSeek-R1",
        "nvidia--GLM-5.2-NVFP4",
        "zai-org--GLM-5.2-FP8",
        "nvidia--Qwen3.5-397B-A17B-NVFP4",
        "nvidia--Qwen3.6-27B-NVFP4",
        "Qwen--Qwen3-32B-FP8",
        "nvidia--Gemma-4-31B-IT-NVFP4",
        "nvidia--Llama-3.1-70B-Instruct-FP8",
    ],
)
def test_published_configs_get_as_far_as_their_weights(reference_dir, tmp_path, name):
    """The class is found, and the model is built with experts that can be packed."""
    for file in (reference_dir / "configs").glob(f"{name}_*.json"):
        (tmp_path / file.name.removeprefix(f"{name}_")).write_bytes(file.read_bytes())
    index = {"weight_map": {"layers.3.experts.0.w1.weight_scale": "absent.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    refused(tmp_path, "absent.safetensors", error=OSError)


def test_a_class_that_only_the_checkpoint_has(reference_dir, tmp_path):
    config = reference_dir / "configs" / "moonshotai--Kimi-K3_config.json"
    (tmp_path / "config.json").write_bytes(config.read_bytes())
    refused(
        tmp_path, "config.json: architectures[0]", "has no such model", "trust_remote_code=True"
    )
