"""The generation example, at a tiny size, against transformers' own forward."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mxmm

transformers = pytest.importorskip("transformers")
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "vocab_size": 50}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.2}


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(str(Path(__file__).resolve().parents[1] / "examples" / "generate.py"))


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
@torch.no_grad()
def test_logits_are_those_of_transformers(format, example, device):
    torch.compiler.reset()
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, **HEADS))
    model = copy.deepcopy(plain.to(device).eval())  # in fp32, so that a small fault shows
    for layer in model.model.layers:
        example["prepare"](layer, format)
    if format != "bf16":
        mxmm.quantize_model(plain, format, skip="lm_head", progress=False)
    counter = CompileCounterWithBackend("eager")
    generator = example["Generator"](model, 140, backend=counter)
    for count in (6, 1):  # the second starts on a cache that holds later tokens
        prompt = torch.randint(50, (125,), device=device)
        tokens = torch.cat([prompt, generator.generate(prompt, count)])
        expected = plain(tokens[None, :-1]).logits[0, -count:]
        assert torch.equal(tokens[-count:], expected.argmax(-1))
        torch.testing.assert_close(generator.logits[0], expected[-1], atol=1e-3, rtol=0)
    if format != "bf16":  # the compiled and captured step follows new weights
        plain = transformers.LlamaForCausalLM(plain.config).to(device).eval()
        mxmm.quantize_model(plain, format, skip="lm_head", progress=False)
        model.load_state_dict(plain.state_dict())
        tokens = torch.cat([prompt, generator.generate(prompt, 3)])
        expected = plain(tokens[None, :-1]).logits[0, -1]
        torch.testing.assert_close(generator.logits[0], expected, atol=1e-3, rtol=0)
    assert counter.frame_count == 3  # a block for the prompt, one for a token, and the head
    with pytest.raises(ValueError, match="at most 140"):
        generator.generate(prompt, 16)
