"""Tiny models of each family that `optimize` covers, with weights under which every part counts."""

import contextlib
import copy
import logging

import pytest
import torch

import mxmm

transformers = pytest.importorskip("transformers")

VOCABULARY, PAD = 96, 0
CACHE = (
    "cache"
    if "cache" in transformers.generation.GenerateDecoderOnlyOutput.__annotations__
    else "past_key_values"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "pad_token_id": PAD,
    "bos_token_id": None,
    "eos_token_id": None,
}
MIXED = {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
ROUTED = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
PARTLY_TURNED = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 6, "num_key_value_heads": 1},
    "ministral": MIXED,
    "mixtral": {"num_local_experts": 6},
    "qwen2": {**MIXED, "use_sliding_window": True, "tie_word_embeddings": True},
    "qwen2_moe": {**ROUTED, "shared_expert_intermediate_size": 64},
    "qwen3": {"head_dim": 48},
    "qwen3_moe": {**ROUTED, "norm_topk_prob": True, "mlp_only_layers": [0]},
    "gemma": {"num_key_value_heads": 4},
    "gemma2": {
        **MIXED,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
        "query_pre_attn_scalar": 20,
    },
    "gemma3_text": {**MIXED, "query_pre_attn_scalar": 20},
    "phi3": {"head_dim": 32, "rope_parameters": PARTLY_TURNED, "sliding_window": 9},
    "gpt_oss": {**MIXED, "num_local_experts": 6, "num_experts_per_tok": 2},
}


def randomized(model):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if weight.ndim > 1:
                weight.normal_(0, 0.125)
            else:
                weight.add_(torch.randn_like(weight) * (1 if "sinks" in name else 0.2))
    return model.eval()


def config_of(family, **settings):
    settings = copy.deepcopy(SIZES | FAMILIES.get(family, {}) | settings)
    return transformers.AutoConfig.for_model(family, **settings)


def tiny(family="llama", format=None, device="cpu", dtype=torch.float32, **settings):
    model = randomized(transformers.AutoModelForCausalLM.from_config(config_of(family, **settings)))
    model.to(device, dtype)
    if format is not None:
        mxmm.quantize_model(model, format, skip="lm_head", progress=False)
    return model


def pair(*args, **kwargs):
    """A model, and an optimised copy of it."""
    model = tiny(*args, **kwargs)
    return model, mxmm.optimize(copy.deepcopy(model))


def prompts(*lengths, device="cpu"):
    """The inputs for sequences of these lengths, padded on the left."""
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    ids = torch.randint(1, VOCABULARY, mask.shape) * mask
    return {"input_ids": ids.to(device), "attention_mask": mask.long().to(device)}


def generate(model, inputs, seed=0, **options):
    torch.manual_seed(seed)
    options = {
        "max_new_tokens": 10,
        "return_dict_in_generate": True,
        "output_logits": True,
    } | options
    return model.generate(**inputs, **options)


@contextlib.contextmanager
def log_lines():
    """What mxmm logs meanwhile."""
    lines, handler, logger = [], logging.Handler(), logging.getLogger("mxmm")
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    try:
        yield lines
    finally:
        logger.removeHandler(handler)


def assert_same(plain, fast, inputs, because=None, **options):
    """For fp32 models. `because` is in the one log line, if the call is to run the ordinary way."""
    expected = generate(plain, copy.deepcopy(inputs), **options)
    with log_lines() as lines:
        found = generate(fast, copy.deepcopy(inputs), **options)
    assert len(lines) == (because is not None), lines
    assert because is None or because in lines[0]
    assert torch.equal(found.sequences, expected.sequences)
    assert found.keys() == expected.keys()
    for name in {"logits", "scores"} & found.keys():
        torch.testing.assert_close(found[name], expected[name], atol=2e-4, rtol=1e-4)
    return expected, found


def word_tokenizer():
    """Token i is the word "w{i}"."""
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = {f"w{at}": at for at in range(VOCABULARY - 6)} | {
        c: VOCABULARY - 6 + at for at, c in enumerate("abcdef")
    }
    words["abcdef"] = words.pop("a")  # transformers spells this to learn how tokens join
    core = Tokenizer(models.WordLevel(words, "w1"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="w0", padding_side="left"
    )
