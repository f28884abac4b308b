"""Each family's published layout, against a dense twin that plain transformers runs."""

import copy
import json
import re
import sys
import warnings

import pytest
import torch
from support.checkpoints import (
    TOKENS,
    check_damage_is_refused,
    check_same_bits,
    packed_layers,
    refused,
    saved_tensors,
    transformers,
)
from support.families import FAMILIES, family, logits, model_class
from support.moe_checkpoints import dequantised, packed_experts
from support.plain_reader import output, read_plainly
from support.published import (
    deepseek_v4,
    deepseek_v4_nvfp4,
    gemma4,
    glm5_next,
    gpt_oss_modelopt,
    kimi,
    llama4_by_channel,
    llama4_maverick,
    llama4_nvfp4,
    llama4_scout,
    minimax_m3,
    minimax_m3_nvfp4,
    mistral4,
    nemotron_nano,
    nemotron_super,
    qwen3_vl,
)

import mxmm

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
