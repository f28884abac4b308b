"""peft's LoRA on packed experts, against the same adapters on dequantised ones."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from support.checkpoints import TOKENS, quantized, safetensors
from support.decoders import assert_same, prompts, tiny, transformers
from support.families import FAMILIES, family
from support.moe_checkpoints import EXPERTS, ROLES, dequantised, gpt_oss, packed_experts, qwen
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import mxmm

peft = pytest.importorskip("peft", "0.22")
BOTH = ["experts.gate_up_proj", "experts.down_proj"]
each_layout = pytest.mark.parametrize("make", [qwen, gpt_oss])  # [E, N, K], and its transpose


def twins(make, format="mxfp4", device="cpu"):
    """A packed model, and a dense one with its values, in fp32."""
    model = make().float()
    packed = quantized(copy.deepcopy(model), format)
    dense = dequantised(packed, model)
    dense.set_experts_implementation("eager")
    return packed.to(device), dense.to(device)


def lora(parameters=BOTH, modules=("q_proj",), **options):
    modules = modules if isinstance(modules, str) else list(modules)
    options = {"r": 4, "lora_alpha": 6, "init_lora_weights": False} | options
    return peft.LoraConfig(target_modules=modules, target_parameters=parameters, **options)


def adapted(model, *args, **options):
    torch.manual_seed(1)
    return peft.get_peft_model(model, lora(*args, **options))


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.device), use_cache=False).logits


def check_same(model, expected):
    expected = expected if isinstance(expected, torch.Tensor) else logits(expected)
    torch.testing.assert_close(logits(model), expected, rtol=0, atol=2e-4)


def gradients(model, autocast=False):
    tokens = TOKENS.to(model.device)
    with torch.autocast(model.device.type, torch.bfloat16, autocast):
        loss = model.train()(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def check_gradients(found, expected, share=2e-4):
    assert list(found) == list(expected)
    assert any(".experts." in name and grad.any() for name, grad in found.items())
    for name, right in expected.items():
        if right is None:  # a vision tower's
            assert found[name] is None
        else:
            bound = right.abs().max().item() * share
            torch.testing.assert_close(found[name], right, atol=bound, rtol=0)


@each_layout
@pytest.mark.parametrize(
    ("format", "parameters", "reentrant"),
    [("nvfp4", BOTH, None), ("mxfp4", BOTH[:1], False), ("fp8_block", BOTH[1:], True)],
)
def test_gradients_are_the_dense_twins(make, format, parameters, reentrant, device):
    results = []
    for base in twins(make, format, device):
        if reentrant is not None:
            base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        results.append(gradients(adapted(base, parameters, use_rslora=True)))
    check_gradients(*results)


@each_layout
@pytest.mark.parametrize("autocast", [False, True])
def test_gradients_in_bf16(make, autocast, device):
    """Every token goes to every expert, so that rounding tips no route."""
    packed, dense = twins(lambda: make(num_experts_per_tok=3), device=device)
    packed, dense = adapted(packed if autocast else packed.bfloat16()), adapted(dense)
    check_gradients(gradients(packed, autocast), gradients(dense), 0.1)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[] if name in ("nemotron_nano", "llama4") else pytest.mark.slow)
        for name in FAMILIES
    ],
)
@pytest.mark.filterwarnings("ignore:quantize_model leaves")
def test_each_family(name):
    parameters = ["experts.up_proj", BOTH[1]] if "nemotron" in name else BOTH
    results = [
        gradients(adapted(base, parameters, [])) for base in twins(lambda: family(name), "fp8")
    ]
    check_gradients(*results)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("qwen3_moe", "all-linear"),
        ("qwen2_moe", "all-linear"),
        ("mixtral", "all-linear"),
        ("mixtral", ["w1", "w2", "w3"]),
        ("qwen3_moe", r".*\.(q|gate|up|down)_proj"),
    ],
)
def test_target_modules_reach_the_experts_as_in_a_dense_model(name, targets):
    models = [adapted(base, None, targets) for base in twins(lambda: tiny(name))]
    assert models[0].peft_config == models[1].peft_config
    assert models[0].targeted_parameter_names == models[1].targeted_parameter_names
    check_gradients(*map(gradients, models))


@each_layout
@pytest.mark.parametrize("source", ["packed", "dense"])
def test_adapters_move_between_bases(make, source, tmp_path):
    bases = dict(zip(("packed", "dense"), twins(make), strict=True))
    plain = logits(bases["dense"])
    model = adapted(copy.deepcopy(bases[source]), rank_pattern={"down_proj": 2})
    model.save_pretrained(tmp_path)
    expected = logits(model)
    assert not torch.allclose(expected, plain, atol=1e-2)
    for base in bases.values():
        for lazily in (False, True):
            load = peft.PeftModel.from_pretrained
            check_same(load(copy.deepcopy(base), tmp_path, low_cpu_mem_usage=lazily), expected)
        base.load_adapter(str(tmp_path))
        check_same(base, expected)
    check_same(model.unload(), plain)


def test_an_adapter_with_a_matrix_for_each_expert_loads(tmp_path):
    """As peft wrote them before transformers stacked its experts."""
    (packed, dense), state = twins(qwen), {}
    experts = dense.get_submodule(EXPERTS)
    for expert in range(3):
        weights = [*experts.gate_up_proj.data[expert].chunk(2), experts.down_proj.data[expert]]
        for role, weight in zip(ROLES, weights, strict=True):
            a, b = torch.randn(4, weight.shape[1]) / 8, torch.randn(len(weight), 4) / 8
            stem = f"base_model.model.{EXPERTS}.{expert}.{role}"
            state |= {f"{stem}.lora_A.weight": a, f"{stem}.lora_B.weight": b}
            weight.addmm_(b, a, alpha=6 / 4)
    lora(None, ROLES).save_pretrained(tmp_path)
    safetensors.save_file(state, tmp_path / "adapter_model.safetensors")
    check_same(peft.PeftModel.from_pretrained(copy.deepcopy(packed), tmp_path), dense)
    packed.save_pretrained(tmp_path / "base")
    loaded = mxmm.from_pretrained(tmp_path / "base")
    loaded.load_adapter(str(tmp_path))
    check_same(loaded, dense)


def test_an_adapter_beside_a_checkpoint_is_applied_and_saved_again(tmp_path):
    packed = twins(gpt_oss)[0]
    packed.save_pretrained(tmp_path / "first")
    model = adapted(packed)
    model.save_pretrained(tmp_path / "first")
    mxmm.from_pretrained(tmp_path / "first").save_pretrained(tmp_path / "second")
    for folder in ("first", "second"):
        loaded = mxmm.from_pretrained(tmp_path / folder)
        assert packed_experts(loaded)
        check_same(loaded, model)


@each_layout
def test_several_adapters(make):
    models = [adapted(base) for base in twins(make)]
    seen = [logits(models[1])]
    for step in (
        lambda m: (m.add_adapter("b", lora(r=2)), m.set_adapter("b")),
        lambda m: m.base_model.set_adapter(["default", "b"]),
        lambda m: (m.add_adapter("c", lora(None, ["v_proj"])), m.set_adapter("c")),
        lambda m: m.base_model.disable_adapter_layers(),
        lambda m: (m.base_model.enable_adapter_layers(), m.base_model.set_adapter(["b", "c"])),
    ):
        for model in models:
            torch.manual_seed(len(seen))
            step(model)
        check_same(*models)
        assert not any(torch.allclose(logits(models[0]), each, atol=1e-3) for each in seen)
        seen.append(logits(models[1]))
    for model in models:
        model.delete_adapter("c")
        model.base_model.set_adapter(["default", "b"])
    check_gradients(*map(gradients, models))


class Largest(TorchDispatchMode):
    """Notes the most floating-point values that any op's result has memory for."""

    values = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if isinstance(each, torch.Tensor) and each.itemsize > 1:
                self.values = max(self.values, each.untyped_storage().nbytes() // each.itemsize)
        return result


def test_no_dense_weight_is_made():
    sizes = {"hidden_size": 512, "num_experts": 4, "vocab_size": TOKENS.max().item() + 1}
    largest = []
    for base in twins(lambda: qwen(512, **sizes)):
        with Largest() as watch:
            model = adapted(base, layer_replication=[(0, 1), (0, 1)])  # which copies modules
            model.add_adapter("b", lora())
            model.base_model.set_adapter(["default", "b"])
            gradients(model)
        largest.append(watch.values)
    assert largest[0] < 4 * 512 * 512 <= largest[1]


def test_the_base_keeps_its_parameters_even_if_peft_raises():
    packed = twins(qwen)[0]
    names, expected = [name for name, _ in packed.named_parameters()], logits(packed)
    for options, message in (({"lora_dropout": 0.1}, "dropout"), ({"use_dora": True}, "dora")):
        with pytest.raises(ValueError, match=message):
            adapted(packed, BOTH, [], **options)
        assert [name for name, _ in packed.named_parameters()] == names
    assert [name for name, _ in adapted(packed).unload().named_parameters()] == names
    assert torch.equal(logits(packed), expected)


@pytest.mark.parametrize("method", ["merge_adapter", "merge_and_unload"])
@pytest.mark.parametrize("safe", [False, True])
def test_merging_is_refused_before_it_changes_the_dense_attention(method, safe):
    model = adapted(mxmm.quantize_model(gpt_oss().float(), "mxfp4", skip=["lm_head", "self_attn"]))
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(TypeError, match=r"cannot be merged into.*dequantize_model"):
        getattr(model, method)(safe_merge=safe)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    model.add_adapter("b", lora(None))
    layer = model.get_base_model().model.layers[0].self_attn.q_proj.base_layer
    getattr(model, method)(safe_merge=safe, adapter_names=["b"])
    key = next(key for key in state if key.endswith("q_proj.base_layer.weight"))
    assert not torch.equal(layer.weight, state[key])


@each_layout
def test_dequantize_model_then_merge(make):
    model = adapted(twins(make)[0])
    expected = logits(model)
    mxmm.dequantize_model(model)
    assert not any(type(each).__module__.startswith("mxmm") for each in model.modules())
    assert all(("lora_" in name) == p.requires_grad for name, p in model.named_parameters())
    check_same(model, expected)
    check_same(model.merge_and_unload(), expected)


@each_layout
@pytest.mark.parametrize("part", [lambda model: model, peft.PeftModel.get_base_model])
def test_quantize_model_packs_experts_under_an_adapter(make, part):
    model, twin = (adapted(twins(make)[1]) for _ in range(2))
    twin.load_state_dict(model.state_dict())
    quantized(part(model), "mxfp4")  # which holds these values exactly
    assert packed_experts(model)
    for each in (model, twin):
        torch.manual_seed(2)
        each.add_adapter("b", lora())
        each.base_model.set_adapter(["default", "b"])
    check_gradients(gradients(model), gradients(twin))


def test_an_adapter_that_was_merged_before_packing_stays_merged():
    model = adapted(twins(qwen)[1], BOTH, [])
    model.merge_adapter()
    expected = logits(quantized(copy.deepcopy(model).unload(), "fp8"))
    quantized(model, "fp8")
    with pytest.raises(TypeError, match="cannot be taken out"):
        model.unmerge_adapter()
    assert torch.equal(logits(model), expected)


@pytest.mark.parametrize("target", ["o_proj.weight", "experts.down_proj_bias"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_target_that_peft_cannot_find_raises(target):
    model = adapted(twins(gpt_oss)[0], [*BOTH, target])
    with pytest.raises(ValueError, match=rf"{target}, which peft has passed over.*skip="):
        logits(model)


def test_offloading_adapted_experts_raises():
    model = pytest.importorskip("accelerate").cpu_offload(adapted(twins(qwen)[0]), "cpu")
    with pytest.raises(ValueError, match="experts is offloaded"):
        model(TOKENS)
    block = model.get_base_model().model.layers[0].mlp  # which has no check before its call
    with pytest.raises(ValueError, match="experts cannot be offloaded"):
        block(torch.ones(1, 1, model.config.hidden_size))


def test_experts_cannot_be_trained_whole():
    model = adapted(twins(gpt_oss)[0], None, modules_to_save=["experts"])
    with pytest.raises(ValueError, match=r"train .*experts whole"):
        logits(model)


def test_the_base_is_not_saved_from_inside_its_adapters(tmp_path):
    with pytest.raises(ValueError, match="could not load"):
        adapted(twins(gpt_oss)[0], BOTH, []).get_base_model().save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def test_experts_whose_bias_has_an_adapter_stay_dense():
    model = adapted(twins(gpt_oss)[1], [*BOTH, "experts.gate_up_proj_bias"])
    with pytest.warns(UserWarning, match="an adapter wraps them"):
        assert not packed_experts(quantized(model, "mxfp4"))


def test_copies_have_adapters_of_their_own():
    model = adapted(twins(qwen)[0])
    expected = logits(model)
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(other), expected)
        other.add_adapter("b", lora())
        assert any(".experts.lora_A.b." in key for key in other.state_dict())
    assert not any(".b." in key for key in model.state_dict())


@pytest.mark.slow
def test_a_model_that_is_unpickled_before_peft_is_imported(tmp_path):
    torch.save(twins(qwen)[0], tmp_path / "model.pt")
    program = f"""if True:
        import torch
        model = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
        import peft
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear"))
        assert "{EXPERTS}.down_proj" in model.targeted_parameter_names"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_experts_that_were_built_by_hand():
    from mxmm.integrations.peft.adoption import watch_tuners

    watch_tuners()  # the part of register() that counts here; the rest would outlast the test
    dense = twins(qwen)[1].get_submodule(EXPERTS)
    weights = (mxmm.quantize(each.data, "mxfp4") for each in (dense.gate_up_proj, dense.down_proj))
    inputs = (torch.randn(5, 128), torch.randint(3, (5, 2)), torch.rand(5, 2))
    ours, twin = (
        adapted(torch.nn.ModuleDict({"experts": each}), BOTH, []).experts
        for each in (mxmm.nn.Experts(*weights), dense)
    )
    torch.testing.assert_close(ours(*inputs), twin(*inputs))


@pytest.mark.slow
def test_adapted_experts_compile():
    torch.compiler.reset()
    layer = adapted(twins(gpt_oss)[0]).get_base_model().model.layers[0].mlp
    trained = [p for p in layer.parameters() if p.requires_grad]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for tokens in (5, 70):
        x = torch.randn(1, tokens, 128)
        ours, eager = (torch.autograd.grad(call(x)[0].sum(), trained) for call in (compiled, layer))
        torch.testing.assert_close(ours, eager)


def test_trainer_trains_and_resumes_as_on_the_dense_twin(tmp_path):
    def train(base, folder, resume=None):
        options = {"max_steps": 3, "save_steps": 2, "learning_rate": 0.5, "optim": "sgd"}
        options |= {"gradient_checkpointing": True, "use_cpu": True, "disable_tqdm": True}
        model, data = adapted(copy.deepcopy(base)), [{"input_ids": TOKENS[0], "labels": TOKENS[0]}]
        settings = transformers.TrainingArguments(str(tmp_path / folder), **options)
        transformers.Trainer(model, settings, train_dataset=data).train(resume)
        return model.eval()

    packed, dense = twins(gpt_oss)
    expected = logits(train(dense, "dense"))
    assert not torch.allclose(expected, logits(adapted(dense)), atol=1e-2)
    check_same(train(packed, "packed"), expected)
    check_same(train(packed, "resumed", str(tmp_path / "packed/checkpoint-2")), expected)


@pytest.mark.parametrize(
    ("name", "format"), [("gpt_oss", "mxfp4"), ("qwen2_moe", "nvfp4"), ("mixtral", None)]
)
def test_optimize_follows_the_adapters(name, format, device):
    """The last two get adapters on their routers too."""
    options = (BOTH if name == "gpt_oss" else None, "all-linear")
    plain = adapted(tiny(name, format, device), *options).eval()
    models, inputs = (plain, mxmm.optimize(copy.deepcopy(plain))), prompts(9, 4, device=device)
    seen = []
    for step in (
        lambda m: None,
        lambda m: (m.add_adapter("b", lora(*options)), m.base_model.set_adapter(["default", "b"])),
        lambda m: [p.data.mul_(2) for n, p in m.named_parameters() if "experts.lora_B" in n],
        lambda m: m.base_model.disable_adapter_layers(),
    ):
        for model in models:
            torch.manual_seed(2)
            step(model)
        first = assert_same(*models, inputs, max_new_tokens=6)[1].logits[0]
        assert not any(torch.allclose(first, each, atol=1e-2) for each in seen)
        seen.append(first)
