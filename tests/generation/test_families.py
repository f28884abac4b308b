"""After `optimize`, each family generates what transformers' own code does."""

import copy

import pytest
import torch
from support.decoders import (
    CACHE,
    FAMILIES,
    assert_same,
    config_of,
    generate,
    log_lines,
    pair,
    prompts,
    randomized,
    tiny,
    transformers,
)

import mxmm
from mxmm._generation import attention, prefixes, sequences


@pytest.fixture(autouse=True)
def _short_stretches(monkeypatch):
    """So that a few tokens move the caches, and on the CPU too are cut into spans."""
    monkeypatch.setattr(sequences, "STRETCH", 4)
    count = attention.span_count
    monkeypatch.setattr(attention, "span_count", lambda *args: max(count(*args), 3))


def assert_same_caches(found, expected, mask):
    for ours, theirs in zip(found.layers, expected.layers, strict=True):
        assert ours.get_seq_length() == theirs.get_seq_length()
        real = mask[:, None, -theirs.keys.shape[2] :, None]
        for name in ("keys", "values"):
            tensors = (getattr(layer, name) * real for layer in (ours, theirs))
            torch.testing.assert_close(*tensors, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("format", [None, "nvfp4"])
@pytest.mark.parametrize("family", FAMILIES)
def test_padded_batches_and_their_next_turn(family, format, device):
    plain, fast = pair(family, format, device)
    inputs = prompts(11, 1, 7, device=device)
    expected, found = assert_same(plain, fast, inputs)
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 9), value=1)
    assert_same_caches(found[CACHE], expected[CACHE], mask)

    ids = torch.cat([found.sequences, prompts(8, 8, 8, device=device)["input_ids"]], 1)
    mask = torch.nn.functional.pad(mask, (0, 9), value=1)
    turn = {"input_ids": ids, "attention_mask": mask, CACHE: found[CACHE]}
    expected, found = assert_same(plain, fast, turn, max_new_tokens=3)
    assert_same_caches(
        found[CACHE], expected[CACHE], torch.nn.functional.pad(mask, (0, 2), value=1)
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_sixteen_bits_are_as_close_to_fp32_as_before(family, dtype, device, monkeypatch):
    """On a GPU this is the test of the flash kernel, since fp32 takes another way."""
    monkeypatch.setattr(sequences, "STRETCH", 7)
    plain, fast = pair(family, "mxfp4", device, dtype)
    inputs = prompts(*((300, 2, 131) if device == "cuda" else (20, 2)), device=device)
    with log_lines() as lines:
        found = generate(fast, inputs, max_new_tokens=17)
    assert not lines
    mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 16), value=1)
    whole = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    with torch.no_grad():
        narrow = plain(found.sequences[:, :-1], **whole).logits[:, -17:]
        exact = plain.float()(found.sequences[:, :-1], **whole).logits[:, -17:]
    ours, theirs = (
        (each - exact).norm(dim=-1) / exact.norm(dim=-1)
        for each in (torch.stack(found.logits, 1), narrow)
    )
    # Rounding tips a router's choice for a few tokens.
    share = 0.7 if any("experts" in name for name, _ in plain.named_modules()) else 1.0
    assert (ours.quantile(share, 1) < 2 * theirs.quantile(share)).all()


@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_long_prompt_whole_and_in_chunks(family, device):
    plain, fast = pair(family, None, device)
    inputs = prompts(300, 40, device=device)
    assert_same(plain, fast, inputs, max_new_tokens=2)
    assert_same(plain, fast, inputs, max_new_tokens=2, prefill_chunk_size=128)


@pytest.mark.parametrize("length", [2047, 2048, 2049, 4500])
def test_prompts_whose_start_goes_to_cudnn(length, cuda, monkeypatch):
    sizes = {
        "head_dim": 64,
        "num_hidden_layers": 3,
        "sliding_window": 3000,
        "max_position_embeddings": 8192,
    }
    types = ["sliding_attention", "full_attention", "full_attention"]
    plain, fast = pair("gemma3_text", None, cuda, torch.float16, **sizes, layer_types=types)
    generate(fast, prompts(3, device=cuda))
    taken, attend = [], prefixes.attend_prefix
    monkeypatch.setattr(
        prefixes, "attend_prefix", lambda n, *rest: taken.append(n) or attend(n, *rest)
    )
    with log_lines() as lines:
        found = generate(fast, prompts(length, device=cuda), max_new_tokens=2)
    assert not lines
    if torch.cuda.get_device_capability()[0] == 9:
        assert taken == {2047: [], 4500: [2048, 4096]}.get(length, [2048, 2048])
    with torch.no_grad():
        expected = plain.float()(found.sequences[:, :-1])
    torch.testing.assert_close(found.logits[1], expected.logits[:, -1], atol=0.03, rtol=0)
    values = (cache.layers[2].values.float() for cache in (found[CACHE], expected[CACHE]))
    torch.testing.assert_close(*values, atol=0.05, rtol=0)


@pytest.mark.parametrize("family", ["llama", "phi3", "qwen2_moe", "gemma3_text", "gpt_oss"])
def test_lora(family, device):
    peft = pytest.importorskip("peft")
    names = "|".join(f"{name}_proj" for name in ("q", "v", "qkv", "o", "up", "down"))
    if family == "qwen2_moe":  # peft takes "up_proj" for the experts' too, and wants their gates
        names += "|gate_proj"
    targets = rf".*(attn|mlp|expert)\.({names}|gate_up_proj)|lm_head"
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    plain = peft.get_peft_model(tiny(family, "nvfp4", device), config).eval()
    assert_same(plain, mxmm.optimize(copy.deepcopy(plain)), prompts(9, 4, device=device))


@pytest.mark.parametrize("name", ["eager", "sdpa"])
def test_gemma_2_is_capped_where_it_was(name):
    if name == "sdpa" and not transformers.Gemma2ForCausalLM._supports_sdpa:
        pytest.skip("this transformers refuses SDPA for it")
    assert_same(*pair("gemma2", attn_implementation=name), prompts(9))


@pytest.mark.parametrize("kind", ["Gemma3", "Mistral3"])
def test_models_with_vision_given_text(kind):
    vision = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
    }
    vision |= {
        "image_size": 28,
        "patch_size": 14,
        "model_type": "pixtral" if kind == "Mistral3" else "siglip_vision_model",
    }
    text = config_of("mistral" if kind == "Mistral3" else "gemma3_text")
    extra = {"mm_tokens_per_image": 4} if kind == "Gemma3" else {}
    config = getattr(transformers, f"{kind}Config")(
        text_config=text, vision_config=vision, image_token_index=95, **extra
    )
    plain = randomized(getattr(transformers, f"{kind}ForConditionalGeneration")(config))
    inputs = prompts(9, 5)
    if kind == "Gemma3":
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    assert_same(plain, mxmm.optimize(copy.deepcopy(plain)), inputs)


@pytest.mark.parametrize(
    ("kind", "length", "because"),
    [
        ("longrope", 6, None),
        ("longrope", 12, "may change, at 16"),
        ("longrope", 17, None),
        ("dynamic", 6, None),
        ("dynamic", 17, "may change, at 16"),
    ],
)
def test_angles_that_depend_on_the_length(kind, length, because):
    rope = {"rope_type": kind, "rope_theta": 1e4, "factor": 4.0}
    if kind == "longrope":
        rope |= {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
        sizes = {"original_max_position_embeddings": 16, "max_position_embeddings": 64}
        models = pair("phi3", head_dim=16, rope_parameters=rope, **sizes)
    else:
        models = pair(rope_parameters=rope, max_position_embeddings=16)
    assert_same(*models, prompts(length), because)


def test_rounded_activations(device):
    plain = mxmm.quantize_model(
        tiny(device=device, dtype=torch.bfloat16), "fp8", activations="fp8", progress=False
    )
    inputs = prompts(40, device=device)
    with log_lines() as lines:
        found = generate(mxmm.optimize(copy.deepcopy(plain)), inputs)
    assert not lines
    expected = plain(found.sequences[:, :-1]).logits[:, -10:].float()
    assert (torch.stack(found.logits, 1) - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize("family", ["gpt2", "granite"])
def test_other_models_still_generate(family):
    plain = tiny(family)
    with log_lines() as lines:
        fast = mxmm.optimize(copy.deepcopy(plain))
    assert [f"type {family!r} are not covered" in line for line in lines] == [True]
    assert_same(plain, fast, prompts(5))
