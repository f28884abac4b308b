"""`nn.Experts`, and what `quantize_model` does with transformers' experts."""

import copy
import pickle
import warnings
import weakref

import pytest
import torch
from support.checkpoints import TOKENS, check_same_bits, quantized
from support.moe_checkpoints import (
    EXPERTS,
    build,
    check_same_logits,
    dequantised,
    gpt_oss,
    packed_experts,
    qwen,
)
from support.reference import decode

import mxmm
from mxmm._tensor.formats import PACKED


def as_in_a_model(weight, format):
    return mxmm.quantize(weight, format, recipe="mse" if format == "nvfp4" else None)


def experts(format="nvfp4", device="cpu"):
    shapes = {"gate_up": (3, 64, 256), "down": (3, 256, 32)}
    weights = [mxmm.quantize(torch.randn(s, device=device) / 8, format) for s in shapes.values()]
    biases = {f"{name}_bias": torch.randn(s[:2], device=device) for name, s in shapes.items()}
    return mxmm.nn.Experts(*weights, **biases, activation="gpt_oss")


def inputs(device="cpu"):
    ids = torch.randint(3, (5, 2), device=device)
    return torch.randn(5, 256, device=device).bfloat16(), ids, torch.rand(5, 2, device=device)


@pytest.mark.parametrize(
    ("make", "format"),
    [
        (gpt_oss, "mxfp4"),
        (lambda: gpt_oss(hidden_size=2880, intermediate_size=32), "nvfp4"),
        (qwen, "nvfp4"),
        (lambda: qwen(96), "fp8_block"),
        (lambda: build("Olmoe", num_experts=3, num_experts_per_tok=2, eos_token_id=1), "mxfp8"),
    ],
)
def test_quantize_model(make, format, device):
    dense = make().float()
    model = copy.deepcopy(dense).to(device)
    weight = weakref.ref(model.get_submodule(EXPERTS).down_proj)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantized(model, format)
    assert weight() is None
    source, packed = dense.get_submodule(EXPERTS), model.get_submodule(EXPERTS)
    down = source.down_proj.mT if source.is_transposed else source.down_proj
    assert torch.equal(packed.down.dequantize().cpu(), as_in_a_model(down, format).dequantize())
    check_same_logits(model, dequantised(model, dense))


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "mxfp4", "fp8_block"])
def test_refreshing_from_dense_weights_equals_quantize_model(format):
    target, trained = quantized(qwen(), format).get_submodule(EXPERTS), qwen()
    dense = trained.get_submodule(EXPERTS)
    target.gate_up.copy_(as_in_a_model(dense.gate_up_proj, format))
    target.down.copy_(as_in_a_model(dense.down_proj, format))
    expected = quantized(trained, format).get_submodule(EXPERTS)
    check_same_bits(target.state_dict(), expected.state_dict())


def _hooked():
    model = qwen()
    model.get_submodule(EXPERTS).register_forward_hook(lambda *_: None)
    return model


def _other_limit():
    model = gpt_oss()
    model.get_submodule(EXPERTS).limit = 10.0
    return model


def _outside_the_interface():
    experts = type("OwnExperts", (torch.nn.Module,), {})()
    experts.weight = torch.nn.Parameter(torch.ones(2, 32, 32))
    return torch.nn.ModuleDict({"experts": experts, "lm_head": torch.nn.Identity()})


@pytest.mark.parametrize(
    ("make", "activation"),
    [
        (lambda: qwen(hidden_act="gelu"), "geglu"),
        (lambda: qwen(hidden_act="relu"), mxmm.Activation("relu")),
        (_other_limit, mxmm.Activation(gates="even", slope=1.702, limit=10, up_offset=1)),
    ],
)
def test_the_activation_is_found_by_running_it(make, activation):
    assert quantized(make(), "mxfp4").get_submodule(EXPERTS).activation == activation


def test_any_function_runs_between_the_products():
    gate_up, down = (mxmm.quantize(torch.randn(3, *n) / 8, "mxfp4") for n in ((64, 96), (96, 64)))
    x, ids, weights = torch.randn(5, 96), torch.randint(3, (5, 2)), torch.rand(5, 2)
    ours, theirs = x.clone().requires_grad_(), x.double().requires_grad_()
    actual = mxmm.nn.Experts(gate_up, down, activation=torch.cos)(ours, ids, weights)
    inner = torch.einsum("tjnk,tk->tjn", decode(gate_up)[ids], theirs).cos()
    expected = torch.einsum("tjnk,tjk,tj->tn", decode(down)[ids], inner, weights.double())
    for result in (actual, expected):
        result.square().sum().backward()
    torch.testing.assert_close(actual, expected.float(), rtol=0, atol=1e-5)
    torch.testing.assert_close(ours.grad, theirs.grad.float(), rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match=r"turned \[10, 64\] into \[10, 32\]"):
        mxmm.moe(x, gate_up, down, ids, weights, activation=lambda rows: rows[:, :32])


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: qwen(hidden_act="prelu"), "more than two projections"),
        (lambda: qwen(48), "48 input features"),
        (_hooked, "hooks"),
        (_outside_the_interface, "experts interface"),
    ],
)
def test_experts_that_stay_dense_are_named(make, reason):
    with pytest.warns(UserWarning, match=f"experts: .*{reason}"):
        assert not packed_experts(quantized(make(), "mxfp4"))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        quantized(make(), "mxfp4", skip="experts")


@pytest.mark.parametrize("make", [qwen, gpt_oss])
@torch.no_grad()
def test_a_state_dict_with_dense_experts_names_the_call_that_loads_it(make):
    earlier = quantized(make(), "nvfp4", skip=["lm_head", "experts"]).float()
    model = pickle.loads(pickle.dumps(quantized(make(), "nvfp4"))).float()
    before = copy.deepcopy(model.get_submodule(EXPERTS).state_dict())
    with pytest.raises(RuntimeError, match=r"is dense.*quantize_model\(\.\.\., skip='experts'\)"):
        model.load_state_dict(earlier.state_dict(), strict=False)
    check_same_bits(model.get_submodule(EXPERTS).state_dict(), before)
    model = quantized(make(), "nvfp4", skip=["lm_head", "experts"]).float()
    model.load_state_dict(earlier.state_dict())
    assert torch.equal(model(TOKENS).logits, earlier(TOKENS).logits)


def test_state_dicts_load_only_into_their_own_format():
    modules = {format: experts(format) for format in PACKED}
    for format, target in modules.items():
        before = copy.deepcopy(target.state_dict())
        for other in modules.keys() - {format}:
            with pytest.raises(RuntimeError, match="cannot load"):
                target.load_state_dict(modules[other].state_dict(), strict=False)
        check_same_bits(target.state_dict(), before)
        source = experts(format).state_dict()
        target.load_state_dict(source)
        check_same_bits(target.state_dict(), source)


def test_weights_load_whole_or_not_at_all():
    target, good = experts(), experts().state_dict()
    before = copy.deepcopy(target.state_dict())
    parts = ("codes", "scales", "global_scale", "bias")
    assert good.keys() == {f"{name}_{part}" for name in ("gate_up", "down") for part in parts}
    for state in (
        {key: good[key] for key in good if key != "down_global_scale"},
        {key: good[key] for key in good if key.startswith("gate_up")},
        {**good, "down_global_scale": torch.ones(3, 256, 1)},
        {**good, "down_bias": torch.ones(256)},
    ):
        with pytest.raises(RuntimeError, match="cannot load"):
            target.load_state_dict(state, strict=False)
        check_same_bits(target.state_dict(), before)


def test_loading_on_the_meta_device_and_changing_dtype():
    source = quantized(gpt_oss(), "nvfp4")
    with torch.device("meta"):
        model = quantized(type(source)(source.config), "nvfp4")
    with pytest.raises(RuntimeError, match="assign=True"):
        model.get_submodule(EXPERTS).load_state_dict(source.get_submodule(EXPERTS).state_dict())
    model.load_state_dict(source.state_dict(), assign=True)
    check_same_bits(model.state_dict(), source.state_dict())
    half = model.get_submodule(EXPERTS).half()
    assert (half.down_bias.dtype, half.down_global_scale.dtype) == (torch.float16, torch.float32)


@torch.no_grad()
def test_compiled_and_captured_code_follows_new_weights(device):
    module, args = experts(device=device), inputs(device)
    places = [tensor.data_ptr() for tensor in module.state_dict().values()]
    compiled = torch.compile(module, fullgraph=True, backend="aot_eager")
    out = compiled(*args)
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            out = compiled(*args)
    new = experts(device=device)
    module.load_state_dict(new.state_dict())
    new.down.copy_(experts().down)
    module.down.copy_(new.down)
    if device == "cuda":
        graph.replay()
    assert torch.equal(out if device == "cuda" else compiled(*args), new(*args))
    assert places == [tensor.data_ptr() for tensor in module.state_dict().values()]


def test_bad_arguments():
    good = experts()
    for arguments, options, error, message in [
        ((torch.ones(3, 64, 256), good.down), {}, TypeError, "gate_up is a Tensor"),
        ((good.gate_up, good.down[0]), {}, ValueError, "down is .*E, N, K"),
        ((good.gate_up[:2], good.down), {}, ValueError, r"must be \[3, 64, 256\]"),
        ((good.gate_up, good.down), {"down_bias": torch.ones(3)}, ValueError, "down_bias has"),
        ((good.gate_up, good.down), {"activation": "mish"}, ValueError, "activation is 'mish'"),
    ]:
        with pytest.raises(error, match=message):
            mxmm.nn.Experts(*arguments, **options)


@pytest.mark.parametrize(
    ("make", "format", "skip", "autocast"),
    [(gpt_oss, "mxfp4", ["lm_head", "self_attn"], False), (qwen, "nvfp4", "lm_head", True)],
)
def test_lora_on_attention(make, format, skip, autocast, device):
    peft = pytest.importorskip("peft")
    dense = make(num_experts_per_tok=3).float()  # all, so that rounding changes no route
    packed = quantized(copy.deepcopy(dense), format, skip=skip)
    dense = dequantised(packed, dense)
    dense.set_experts_implementation("eager")
    tokens, gradients = TOKENS.to(device), []
    for base in (packed, dense):
        base.gradient_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(1)
        config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
        model = peft.get_peft_model(base, config).to(device).train()
        with torch.autocast(device, torch.bfloat16, autocast):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        gradients.append({n: p.grad for n, p in model.named_parameters() if p.requires_grad})
    assert len(gradients[0]) == len(gradients[1]) == 4
    for name, expected in gradients[1].items():
        bound = expected.abs().max().item() * (0.08 if autocast else 1e-3)
        torch.testing.assert_close(gradients[0][name], expected, atol=bound, rtol=0)
