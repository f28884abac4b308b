"""peft's LoRA on packed layers, against the same adapters on dequantised ones."""

import copy
import shutil
import warnings

import pytest
import torch
from support.reference import decode

import mxmm

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 50}
PLACES = {f"model.{name}": "cpu" for name in ("embed_tokens", "rotary_emb", "layers.0", "norm")}
PLACES |= {"model.layers.1": "disk", "lm_head": "cpu"}


def models(format="nvfp4", device="cpu"):
    """A packed model, and a dense one with its values."""
    config = transformers.LlamaConfig(**SIZES, num_attention_heads=4, attention_bias=True)
    dense = transformers.LlamaForCausalLM(config).to(device)
    packed = mxmm.quantize_model(copy.deepcopy(dense), format, skip="lm_head", progress=False)
    for name, layer in packed.named_modules():
        if isinstance(layer, mxmm.nn.Linear):
            assert isinstance(layer, torch.nn.Linear)
            dense.get_submodule(name).weight.data = decode(layer.weight).float()
    return packed, dense


def adapted(model, targets="all-linear"):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.mark.parametrize(
    ("format", "autocast", "reentrant"),
    [("nvfp4", False, None), ("mxfp4", True, False), ("fp8_block", True, True)],
)
def test_gradients_are_those_of_the_dequantised_model(format, autocast, reentrant, device):
    packed, dense = models(format, device)
    tokens, gradients = torch.randint(50, (2, 9), device=device), []
    for base in (packed, dense):
        if format != "fp8_block":
            mxmm.fuse_projections(base)
        if reentrant is not None:
            base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        model = adapted(base).train()
        with torch.autocast(device, torch.bfloat16, autocast):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert gradients[0].keys() == gradients[1].keys()
    assert len(gradients[0]) == 2 * 7 * 2
    for name, expected in gradients[1].items():
        bound = expected.abs().max().item() * (0.08 if autocast else 1e-4)
        torch.testing.assert_close(gradients[0][name], expected, atol=bound, rtol=0)


@torch.no_grad()
def test_adapters_save_load_and_unload(tmp_path):
    (packed, dense), tokens = models(), torch.randint(50, (2, 9))
    fresh, plain = mxmm.fuse_projections(copy.deepcopy(packed)), packed(tokens).logits
    model = adapted(packed, ["q_proj", "v_proj", "down_proj"])
    expected = model(tokens).logits
    assert not torch.allclose(expected, plain, atol=1e-2)
    model.save_pretrained(tmp_path)
    through_transformers = copy.deepcopy(fresh)
    through_transformers.load_adapter(str(tmp_path))
    merged = peft.PeftModel.from_pretrained(dense, tmp_path).merge_and_unload()
    for other in (peft.PeftModel.from_pretrained(fresh, tmp_path), through_transformers, merged):
        torch.testing.assert_close(other(tokens).logits, expected)
    assert torch.equal(model.unload()(tokens).logits, plain)


@torch.no_grad()
def test_an_adapter_on_offloaded_layers_is_right_or_refused(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    packed, tokens = models()[0], torch.randint(50, (2, 9))
    base, adapter = str(tmp_path / "base"), str(tmp_path / "adapter")
    packed.save_pretrained(base)
    model = adapted(packed)
    model.save_pretrained(adapter)
    options = {"device_map": PLACES, "offload_folder": tmp_path / "offload"}
    lost = r"model\.layers\.1\.self_attn\.q_proj has no values.*dispatch_model"

    loaded = mxmm.from_pretrained(base, **options)
    loaded.load_adapter(adapter)
    for late in (loaded, adapted(mxmm.from_pretrained(base, **options))):
        with pytest.raises(ValueError, match=lost):
            late(tokens)

    shutil.copytree(adapter, base, dirs_exist_ok=True)
    with pytest.raises(ValueError, match=lost):
        mxmm.from_pretrained(base, **options)

    whole = mxmm.from_pretrained(base)
    accelerate.dispatch_model(whole, PLACES, offload_dir=tmp_path / "dispatched")
    assert whole.model.layers[1].self_attn.q_proj.lora_A["default"].weight.is_meta
    torch.testing.assert_close(whole(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("kind", ["LoHaConfig", "LoKrConfig", "HRAConfig"])
@torch.no_grad()
def test_an_adapter_that_offloading_never_brings_back_is_refused(tmp_path, kind):
    accelerate = pytest.importorskip("accelerate")
    config = getattr(peft, kind)(target_modules=["v_proj"], init_weights=False)
    model, tokens = peft.get_peft_model(models()[0], config), torch.randint(50, (2, 9))
    preloaded, expected = copy.deepcopy(model), model(tokens).logits
    accelerate.dispatch_model(model.get_base_model(), PLACES, offload_dir=tmp_path / "parts")
    with pytest.raises(ValueError, match=r"layers\.1\.self_attn\.v_proj is offloaded"):
        model(tokens)

    options = {"offload_dir": tmp_path / "blocks", "preload_module_classes": ["LlamaDecoderLayer"]}
    accelerate.dispatch_model(preloaded.get_base_model(), PLACES, **options)
    torch.testing.assert_close(preloaded(tokens).logits, expected)


@torch.no_grad()
def test_a_trained_copy_of_an_offloaded_layer_is_right_or_refused(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    packed, tokens = models()[0], torch.randint(50, (2, 9))
    packed.save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"])
    model = peft.get_peft_model(packed, config)
    packed.lm_head.modules_to_save["default"].weight.normal_()
    model.save_pretrained(tmp_path / "adapter")
    places, expected = {"model": "cpu", "lm_head": "disk"}, model(tokens).logits

    late = mxmm.from_pretrained(tmp_path / "base", device_map=places, offload_folder=tmp_path / "a")
    late.load_adapter(str(tmp_path / "adapter"))
    with pytest.raises(ValueError, match="lm_head has no values"):
        late(tokens)

    accelerate.dispatch_model(packed, places, offload_dir=tmp_path / "b")
    assert packed.lm_head.modules_to_save["default"].weight.is_meta
    torch.testing.assert_close(model(tokens).logits, expected)


@pytest.mark.parametrize("safe", [False, True])
@torch.no_grad()
def test_merging_is_refused_and_changes_nothing(safe):
    model, tokens = adapted(models()[0]), torch.randint(50, (2, 9))
    expected = model(tokens).logits
    with pytest.raises(TypeError, match="adapter cannot be merged"):
        model.merge_and_unload(safe_merge=safe)
    assert torch.equal(model(tokens).logits, expected)


def test_adapted_layer_compiles():
    torch.compiler.reset()
    layer = mxmm.nn.Linear.from_linear(torch.nn.Linear(64, 8), "nvfp4")
    model, x = adapted(torch.nn.Sequential(layer)), torch.randn(3, 64)
    trained = [p for p in model.parameters() if p.requires_grad]
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    ours, eager = (torch.autograd.grad(call(x).sum(), trained) for call in (compiled, model))
    torch.testing.assert_close(ours, eager)


def test_a_state_dict_whose_adapters_were_packed_loads():
    earlier = peft.get_peft_model(models()[1], peft.LoraConfig(r=16, target_modules=["q_proj"]))
    model = mxmm.quantize_model(copy.deepcopy(earlier), "fp8", skip="lm_head", progress=False)
    state, key = (
        model.state_dict(),
        "base_model.model.model.layers.0.self_attn.q_proj.lora_A.default",
    )
    packed = mxmm.nn.Linear(mxmm.quantize(torch.randn_like(state.pop(f"{key}.weight")), "fp8"))
    model.load_state_dict(state | packed.state_dict(prefix=f"{key}."))
    assert torch.equal(model.get_submodule(key).weight, decode(packed.weight).float())


METHODS = {
    "dora": lambda **o: peft.LoraConfig(use_dora=True, **o),
    "pissa": lambda **o: peft.LoraConfig(init_lora_weights="pissa", **o),
    "ia3": lambda **o: peft.IA3Config(feedforward_modules=[], init_ia3_weights=False, **o),
    "loha": lambda **o: peft.LoHaConfig(init_weights=False, **o),
    "lokr": lambda **o: peft.LoKrConfig(init_weights=False, **o),
    "vera": lambda **o: peft.VeraConfig(init_weights=False, **o),
    "oft": lambda **o: peft.OFTConfig(oft_block_size=8, init_weights=False, **o),
    "hra": lambda **o: peft.HRAConfig(init_weights=False, **o),
    "prompt": lambda **_: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
    "whole": lambda **o: peft.LoraConfig(modules_to_save=["o_proj"], **o),
}


@pytest.mark.parametrize("method", METHODS)
def test_other_methods_work_or_name_a_remedy(method):
    def logits(base):
        torch.manual_seed(1)
        return peft.get_peft_model(base, METHODS[method](target_modules=["q_proj"]))(tokens).logits

    (packed, dense), tokens = models(), torch.randint(50, (2, 9))
    if method in ("dora", "pissa", "whole"):
        with pytest.raises((TypeError, ValueError), match=r"dequantize_model|skip="):
            logits(packed)
    else:
        torch.testing.assert_close(logits(packed), logits(dense), rtol=0, atol=1e-5)


def test_class_of_a_layer_can_still_be_changed():
    layer = mxmm.nn.Linear.from_linear(torch.nn.Linear(32, 8), "fp8")
    torch.nn.utils.parametrize.register_parametrization(layer, "bias", torch.nn.Tanh())
    assert layer.__class__ is type(layer) is not mxmm.nn.Linear


def test_quantize_model_leaves_adapters_dense():
    dense = adapted(models()[1])
    expected = {name: p.clone() for name, p in dense.named_parameters() if p.requires_grad}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model = mxmm.quantize_model(dense, "fp8", skip="lm_head", progress=False)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    torch.testing.assert_close(trained, expected, rtol=0, atol=0)
    attention = model.get_base_model().model.layers[0].self_attn
    scales = [getattr(attention, f"{x}_proj").base_layer.weight_global_scale for x in "qkv"]
    assert scales[0] == scales[1] == scales[2]


@torch.no_grad()
def test_an_adapter_beside_a_checkpoint_is_applied(tmp_path):
    packed, tokens = models()[0], torch.randint(50, (2, 9))
    packed.save_pretrained(tmp_path)
    model = adapted(packed)
    model.save_pretrained(tmp_path)
    torch.testing.assert_close(mxmm.from_pretrained(tmp_path)(tokens).logits, model(tokens).logits)


def test_trainer_needs_an_adapter(tmp_path):
    arguments = transformers.TrainingArguments(str(tmp_path), use_cpu=True)
    model = models()[0].half().float()
    with pytest.raises(ValueError, match="purely quantized"):
        transformers.Trainer(model, arguments)
    assert transformers.Trainer(adapted(model), arguments).get_num_trainable_parameters()
