"""`dequantize_model`, and merging adapters through it."""

import copy

import pytest
import torch
from support.checkpoints import TOKENS, check_same_bits, llama, quantized, transformers
from support.moe_checkpoints import dequantised, gpt_oss, qwen
from support.reference import decode

import mxmm

peft = pytest.importorskip("peft")


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, n_positions=16)
    return transformers.GPT2LMHeadModel(config).eval()


def kinds(model):
    return {name: type(module) for name, module in model.named_modules()}


@pytest.mark.parametrize("make", [llama, qwen, gpt_oss])
@pytest.mark.parametrize("loaded", [False, True])
@torch.no_grad()
def test_the_dense_model_comes_back_with_the_packed_values(tmp_path, make, loaded, device):
    dense = make()
    model = quantized(copy.deepcopy(dense), "nvfp4").to(device)
    expected = dequantised(model, dense)
    if loaded:
        model.save_pretrained(tmp_path)
        model = mxmm.from_pretrained(tmp_path, device_map=device)
    model = mxmm.fuse_projections(model.float())
    assert (model.dequantize() if loaded else mxmm.dequantize_model(model)) is model
    assert kinds(model) == kinds(dense)
    torch.testing.assert_close(model.cpu().state_dict(), expected.state_dict(), rtol=2**-23, atol=0)
    assert all(parameter.requires_grad for parameter in model.parameters())
    assert not any(module._forward_pre_hooks for module in model.modules())

    assert not hasattr(model, "is_quantized")
    model.save_pretrained(tmp_path / "dense")
    check_same_bits(
        type(dense).from_pretrained(tmp_path / "dense").state_dict(), model.state_dict()
    )


@pytest.mark.parametrize("make", [llama, gpt2])
@torch.no_grad()
def test_an_adapter_merges_exactly(make):
    config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(quantized(make().float(), "nvfp4"), config).eval()
    expected = model(TOKENS).logits
    mxmm.dequantize_model(model)
    assert all(("lora_" in name) == p.requires_grad for name, p in model.named_parameters())
    torch.testing.assert_close(model.merge_and_unload()(TOKENS).logits, expected, rtol=0, atol=1e-4)


def test_ties_dtypes_and_refusals():
    model = torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(3)))
    model[1].weight = model[0].weight
    values = decode(mxmm.quantize_model(model, "mxfp4", progress=False)[0].weight)
    hook = model[0].register_forward_hook(lambda *_: None)
    with pytest.raises(ValueError, match="0: it has hooks"):
        mxmm.dequantize_model(model)
    hook.remove()
    with pytest.raises(TypeError, match="dtype"):
        mxmm.dequantize_model(model, torch.int8)
    assert {type(layer) for layer in model} == {mxmm.nn.Linear}
    mxmm.dequantize_model(model, torch.bfloat16)
    assert model[0].weight is model[1].weight is not model[2].weight
    assert model[0].weight.dtype == model[0].bias.dtype == torch.bfloat16
    assert torch.equal(model[0].weight.double(), values)
