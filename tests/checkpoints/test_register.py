"""After `register()`, other libraries' own loaders keep checkpoints packed."""

import pytest
import torch
from support.checkpoints import (
    DIALECTS,
    SIZES,
    TOKENS,
    Checkpoint,
    check_same_bits,
    llama,
    packed_layers,
    quantized,
    saved_tensors,
    transformers,
)
from support.moe_checkpoints import blocks, build, gpt_oss, per_expert, qwen

import mxmm

AUTO = transformers.AutoModelForCausalLM


@pytest.fixture(autouse=True)
def _registered():
    """Other tests need transformers as it was."""
    configs = transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING
    before = dict(configs)
    mxmm.register()
    mxmm.register()
    yield
    for method in configs.keys() - {"mxmm"}:
        del configs[method]
    configs.update(before)


@torch.no_grad()
def check_as_ours(folder, **options):
    ours = mxmm.from_pretrained(folder, **options)
    theirs, report = AUTO.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values())
    if "offload_folder" not in options:
        check_same_bits(theirs.state_dict(), ours.state_dict())
    tokens = TOKENS.to(ours.device)
    assert torch.equal(theirs(tokens).logits, ours(tokens).logits)
    return theirs


def test_input_scales_reach_their_layer(tmp_path):
    checkpoint, name = Checkpoint(), "model.layers.0.mlp.down_proj"
    scales = checkpoint.tensors[f"{name}.pre_quant_scale"] = 0.5 + torch.rand(256)
    model = check_as_ours(checkpoint.write(tmp_path))
    assert torch.equal(model.get_submodule(name).pre_quant_scale, scales)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_dialect(tmp_path, dialect, device):
    checkpoint = Checkpoint(dialect, llama(attention_bias=True))
    model = check_as_ours(checkpoint.write(tmp_path, shards=2), device_map=device)
    assert packed_layers(model).keys() == checkpoint.weights.keys()


@pytest.mark.parametrize(
    "make",
    [
        lambda: quantized(qwen(), "nvfp4"),  # which transformers alone is made to refuse
        lambda: quantized(qwen(), "fp8", activations="fp8"),
        lambda: quantized(qwen(), "mxfp4", skip="experts"),
        lambda: quantized(qwen(), "mxfp8_e5m2"),
        lambda: quantized(build("Mixtral", num_local_experts=3), "mxfp4"),
        lambda: quantized(gpt_oss(), "nvfp4"),
        lambda: quantized(llama(tie_word_embeddings=True), "nvfp4"),
    ],
)
def test_our_own_folders(tmp_path, make):
    make().save_pretrained(tmp_path)
    check_as_ours(tmp_path, dtype=torch.float32)
    expected = saved_tensors(tmp_path)
    check_as_ours(tmp_path).save_pretrained(tmp_path / "again")
    check_same_bits(saved_tensors(tmp_path / "again"), expected)


def test_published_experts_and_offloading(tmp_path):
    names = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    places = {**dict.fromkeys(names, "cpu"), "model.layers.0": "disk"}
    for checkpoint in (blocks(gpt_oss()), per_expert("block fp8", qwen())):
        check_as_ours(checkpoint.write(tmp_path / "model"))
        check_as_ours(tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload")


def test_a_checkpoint_that_mxmm_cannot_read_is_left_to_its_own_class():
    pytest.importorskip("compressed_tensors")
    weights = {"type": "int", "num_bits": 8, "strategy": "channel"}
    config = {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"targets": ["Linear"], "weights": weights}},
    }
    found = transformers.quantizers.auto.AutoQuantizationConfig.from_dict(config)
    assert type(found) is transformers.CompressedTensorsConfig


def with_tokenizer(folder):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{i}": i for i in range(64)}, "w0"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0")
    tokenizer.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def test_pipeline_and_other_heads(tmp_path):
    model = quantized(llama(), "nvfp4", activations="fp8")
    model.save_pretrained(tmp_path)
    pipe = transformers.pipeline("text-generation", model=with_tokenizer(tmp_path), device="cpu")
    check_same_bits(pipe.model.state_dict(), model.state_dict())
    options = {"max_new_tokens": 3, "do_sample": False}
    expected = model.generate(torch.tensor([[5, 6]]), **options)[0].tolist()
    assert pipe("w5 w6", return_tensors=True, **options)[0]["generated_token_ids"] == expected

    base = transformers.AutoModel.from_pretrained(tmp_path)
    check_same_bits(base.state_dict(), model.model.state_dict())
    assert {layer.activations for layer in packed_layers(base).values()} == {"fp8"}
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    check_same_bits(classifier.model.state_dict(), model.model.state_dict())
    assert type(classifier.score) is torch.nn.Linear


@torch.no_grad()
def test_peft_auto_classes(tmp_path):
    peft = pytest.importorskip("peft")
    quantized(llama(), "nvfp4").save_pretrained(tmp_path / "base")
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False
    )
    model = peft.get_peft_model(mxmm.from_pretrained(tmp_path / "base"), config)
    model.save_pretrained(tmp_path / "adapter")
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert len(packed_layers(loaded)) == 7
    assert torch.equal(loaded(TOKENS).logits, model(TOKENS).logits)


def test_sentence_transformers(tmp_path):
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    transformers.BertModel(transformers.BertConfig(**SIZES)).save_pretrained(tmp_path / "dense")
    parts = [modules.Transformer(with_tokenizer(tmp_path / "dense")), modules.Pooling(128)]
    model = library.SentenceTransformer(modules=[*parts, modules.Dense(128, 16)], device="cpu")
    expected = quantized(model, "nvfp4", skip=()).encode(["w3 w4 w5"], convert_to_tensor=True)
    model.save(str(tmp_path / "packed"), create_model_card=False)
    loaded = library.SentenceTransformer(str(tmp_path / "packed"), device="cpu")
    assert len(packed_layers(loaded)) == 7
    assert torch.equal(loaded.encode(["w3 w4 w5"], convert_to_tensor=True), expected)
