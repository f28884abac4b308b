"""Whatever is done to a model after `optimize`, `generate` follows it, and nothing else changes."""

import copy
import functools
import gc
import operator
import pickle
import weakref

import pytest
import torch
from support.decoders import assert_same, generate, log_lines, pair, prompts, tiny, transformers

import mxmm
from mxmm.integrations.transformers.generation import checking


@pytest.fixture
def inputs(device):
    return prompts(9, 4, device=device)


def write_unseen(model, other):
    """Through `data`, which no version counter sees."""
    for key, tensor in model.state_dict(keep_vars=True).items():
        tensor.data.copy_(other.state_dict()[key])


def replace_memory(model, other):
    for key, tensor in model.state_dict(keep_vars=True).items():
        tensor.data = other.state_dict()[key].clone()


def replace_a_layer(model, other):
    model.model.layers[1].self_attn.k_proj = copy.deepcopy(other.model.layers[1].self_attn.k_proj)


def swap_keys_and_values(model, _):
    attention = model.model.layers[0].self_attn
    attention.k_proj, attention.v_proj = attention.v_proj, attention.k_proj


def change_settings(model, _):
    model.model.layers[0].self_attn.scaling *= 2
    model.model.rotary_emb.attention_scaling = 1.3
    model.model.norm.variance_epsilon = 5.0


CHANGES = {
    "load": lambda model, other: model.load_state_dict(other.state_dict()),
    "assign": lambda model, other: model.load_state_dict(
        copy.deepcopy(other.state_dict()), assign=True
    ),
    "write unseen": write_unseen,
    "replace memory": replace_memory,
    "replace a layer": replace_a_layer,
    "swap": swap_keys_and_values,
    "settings": change_settings,
    "cast": lambda model, _: model.half().float(),
    "dequantize": lambda model, _: mxmm.dequantize_model(model),
    "pack the rest": lambda model, _: mxmm.quantize_model(model, "fp8", progress=False),
}


@pytest.mark.parametrize("change", CHANGES)
def test_changes_are_followed(change, inputs, device):
    models, other = pair("llama", "nvfp4", device), tiny("llama", "nvfp4", device)
    before, _ = assert_same(*models, inputs)
    for model in models:
        CHANGES[change](model, other)
    after, _ = assert_same(*models, inputs)
    assert "generate" in vars(models[1])
    assert change == "dequantize" or not torch.equal(after.logits[-1], before.logits[-1])


@pytest.mark.parametrize("family", ["gemma3_text", "gpt_oss"])
def test_norms_sinks_and_experts_are_read_anew(family, inputs, device):
    models, other = pair(family, "mxfp4", device), tiny(family, "mxfp4", device)
    assert_same(*models, inputs)
    for model in models:
        write_unseen(model, other)
    assert_same(*models, inputs)


def test_quantising_afterwards_joins_the_new_layers(inputs, device):
    models = pair(device=device)
    assert_same(*models, inputs)
    for model in models:
        mxmm.quantize_model(model, "nvfp4", progress=False)
    assert_same(*models, inputs)
    assert models[1].model.layers[0].mlp.up_proj._joined is not None


def test_moving_between_devices(cuda):
    models = pair("llama", "nvfp4")
    for device in ("cpu", cuda, "cpu", cuda):
        assert_same(*(model.to(device) for model in models), prompts(9, 4, device=device))


def test_copies_are_optimised_and_their_own(inputs, device):
    plain, fast = pair("llama", "nvfp4", device)
    assert_same(plain, fast, inputs)
    copies = [copy.deepcopy(fast), pickle.loads(pickle.dumps(fast))]
    fast.load_state_dict(tiny("llama", "nvfp4", device).state_dict())
    for each in copies:
        assert_same(plain, mxmm.optimize(each) if each is copies[0] else each, inputs)
        assert_same(plain, each, inputs, "beam search", num_beams=2)


def test_nothing_holds_the_weights(inputs, device):
    _, model = pair("llama", "nvfp4", device)
    generate(model, inputs)
    tensors = (model.lm_head.weight, model.model.layers[0].mlp.up_proj.weight_codes)
    memory = [weakref.ref(tensor.untyped_storage()) for tensor in tensors]
    gc.disable()
    try:
        del model, tensors
        assert [each() for each in memory] == [None, None]
    finally:
        gc.enable()


@pytest.mark.parametrize("format", [None, "nvfp4"])
def test_state_saving_and_training_are_as_before(format, tmp_path):
    models, ids, results = pair("llama", format), prompts(9)["input_ids"], []
    generate(models[1], prompts(5))
    for name, model in zip(("plain", "fast"), models, strict=True):
        model.save_pretrained(tmp_path / name)
        files = {path.name: path.read_bytes() for path in (tmp_path / name).iterdir()}
        model.train()(ids, labels=ids).loss.backward()
        gradient = model.get_input_embeddings().weight.grad.tolist()
        results.append((list(model.state_dict()), files, gradient))
    assert results[0] == results[1]
    assert_same(*models, prompts(5))  # there is no dropout


def test_adapters_that_come_switch_and_go(inputs, device):
    peft = pytest.importorskip("peft")

    def lora(*targets, **more):
        return peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **more)

    def each(change, because=None):
        for model in models:
            torch.manual_seed(1)
            change(model)
        logits = assert_same(*models, inputs, because)[0].logits[0]
        assert not torch.equal(logits, seen[-1])
        seen.append(logits)

    models = []
    for model in pair("llama", "nvfp4", device):
        seen = [generate(model, inputs).logits[0]]
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, lora("q_proj", "down_proj")))
    each(lambda _: None)
    each(lambda model: (model.add_adapter("b", lora("v_proj", "q_proj")), model.set_adapter("b")))
    each(lambda model: model.base_model.set_adapter(["default", "b"]))
    each(lambda model: model.base_model.model.model.layers[0].mlp.down_proj.set_scale("default", 3))
    each(lambda model: model.base_model.disable_adapter_layers())
    each(lambda model: model.base_model.enable_adapter_layers())
    for model in models:
        model.eval().set_adapter("b")
    assert_same(*models, inputs, "has hooks", adapter_names=["default", "__base__"])
    dropping = lora("o_proj", lora_dropout=0.5)
    each(lambda m: (m.add_adapter("c", dropping), m.set_adapter("c"), m.train()), "dropout")
    each(lambda model: model.eval())


@pytest.mark.parametrize(("kind", "because"), [("dora", "LoRA"), ("prompt", "been replaced")])
def test_other_adapters(kind, because):
    peft = pytest.importorskip("peft")
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    if kind == "dora":
        config = peft.LoraConfig(target_modules=["q_proj"], use_dora=True, init_lora_weights=False)
    plain = peft.get_peft_model(tiny(), config).eval()
    assert_same(plain, mxmm.optimize(copy.deepcopy(plain)), prompts(5), because)


@pytest.mark.parametrize("path", ["", "model.layers.1", "model.layers.0.mlp.act_fn", "lm_head"])
def test_hooks_run_for_as_long_as_they_are_there(path, inputs, device):
    models, calls = pair("llama", "nvfp4", device), []
    assert_same(*models, inputs)
    with models[1].get_submodule(path).register_forward_hook(lambda *_: calls.append(0)):
        assert_same(*models, inputs, "has hooks")
    assert len(calls) == 10
    assert_same(*models, inputs)


def test_modes_and_replaced_code():
    models, inputs = pair("llama", "nvfp4"), prompts(5)
    with torch.autocast("cpu"):
        assert_same(*models, inputs, "autocast")
    with mxmm.batch_invariant():
        assert_same(*models, inputs, "batch_invariant")
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert_same(*models, inputs, "hooks for all")
    for model in models:
        model.model.norm.forward = torch.tanh
    assert_same(*models, inputs, "forward replaced")
    for model in models:
        model.model.norm = torch.nn.LayerNorm(64)
    assert_same(*models, inputs, "LayerNorm")


@pytest.mark.parametrize(
    "name",
    [
        "LlamaMLP.forward",
        "LlamaDecoderLayer.__call__",
        "LlamaForCausalLM.prepare_inputs_for_generation",
        "LlamaForCausalLM._sample",
        "apply_rotary_pos_emb",
        "eager_attention_forward",
    ],
)
def test_a_patch_runs_even_if_a_few_tokens_would_not_show_it(name, monkeypatch):
    (_, model), inputs, calls = pair(attn_implementation="eager"), prompts(5), []
    expected = generate(model, inputs).sequences
    function = operator.attrgetter(name)(transformers.models.llama.modeling_llama)

    @functools.wraps(function)
    def patch(*args, **kwargs):
        calls.append(0)
        return function(*args, **kwargs)

    monkeypatch.setattr(f"transformers.models.llama.modeling_llama.{name}", patch)
    with log_lines() as lines:
        assert torch.equal(generate(model, inputs).sequences, expected)
    assert "patched" in lines[0]
    calls.clear()
    monkeypatch.setattr("mxmm._generation.sequences.Sequences.prefill", pytest.fail)
    generate(model, inputs)  # and the prompt no longer runs twice
    assert calls


def test_layers_that_were_reordered_keep_their_places_in_the_cache():
    models = pair()
    for model in models:
        model.model.layers = model.model.layers[::-1]
    assert_same(*models, prompts(5), "layer_idx")


def test_settings_of_other_families_that_a_config_holds():
    inputs = prompts(9)
    assert_same(*pair(final_logit_softcapping=200.0), inputs)
    options = {"cache_implementation": "static", "return_dict_in_generate": False}
    results = [generate(model, inputs, **options) for model in pair(sliding_window=4)]
    assert torch.equal(*results)


@pytest.fixture
def _as_a_new_release(monkeypatch):
    """This file's patches pass for transformers' own code, so that only running them can tell."""
    monkeypatch.setattr(checking, "_MAKERS", (*checking._MAKERS, __name__.partition(".")[0]))


@pytest.mark.usefixtures("_as_a_new_release")
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["fp32", "bf16"])
@pytest.mark.parametrize(
    ("name", "part"),
    [("LlamaMLP", "layer 0"), ("LlamaRMSNorm", "layer 0"), ("LlamaDecoderLayer", "layer 0")],
)
def test_the_check_finds_a_class_that_was_patched(name, part, dtype, monkeypatch):
    models, inputs = pair(dtype=dtype), prompts(5)
    generate(models[1], inputs)
    kind = getattr(transformers.models.llama.modeling_llama, name)
    forward = kind.forward
    monkeypatch.setattr(kind, "forward", lambda *args, **more: forward(*args, **more) * 1.25)
    assert_same(*models, inputs, f"{part} computes something else")


def test_the_check_allows_for_layers_that_magnify_rounding():
    """Large biases make large scores, of which bf16 keeps too few bits."""
    model = tiny("qwen2", dtype=torch.bfloat16, head_dim=64, attn_implementation="eager")
    attention = model.model.layers[0].self_attn
    for layer, size in (attention.q_proj, 3), (attention.k_proj, 200):
        layer.bias.data.view(-1, 32)[:, 26:].normal_(0, size)
    with log_lines() as lines:
        generate(mxmm.optimize(model), prompts(5))
    assert not lines


@pytest.mark.usefixtures("_as_a_new_release")
def test_the_check_finds_another_rotary_embedding(monkeypatch):
    module = transformers.models.llama.modeling_llama
    monkeypatch.setattr(module, "rotate_half", lambda x: x.flip(-1))
    assert_same(*pair(), prompts(5), "layer 0 computes something else")
