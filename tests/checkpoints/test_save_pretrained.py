"""Saving: the same bits come back, and a folder never holds half a checkpoint."""

import copy
import json
import os
import pickle
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from support.checkpoints import (
    DIALECTS,
    DOWN,
    SIZES,
    TOKENS,
    Checkpoint,
    check_same_bits,
    llama,
    quantized,
    safetensors,
    saved_config,
    transformers,
)
from support.paths import FIXTURES
from support.reference import FORMATS

import mxmm


def round_trip(model, folder, **options):
    """Returns the dialect that `model` was saved in."""
    before = copy.deepcopy(model.state_dict()), model.config.to_dict()
    model.save_pretrained(folder, **options)
    check_same_bits(model.state_dict(), before[0])
    assert model.config.to_dict() == before[1]
    check_same_bits(mxmm.from_pretrained(folder).state_dict(), before[0])
    return saved_config(folder)["quantization_config"]["quant_method"]


@pytest.mark.parametrize("format", FORMATS)
def test_formats(tmp_path, format, device):
    model = llama(hidden_size=160, attention_bias=True, tie_word_embeddings=True).to(device)
    others = {"fp8_e5m2": "quark", "mxfp6_e3m2": "quark", "mxfp8_e5m2": "mxmm"}
    dialect = round_trip(quantized(model, format), tmp_path, max_shard_size="50KB")
    assert dialect == others.get(format, "compressed-tensors")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 1


@pytest.mark.parametrize(
    ("format", "dialect"),
    [("fp8", "compressed-tensors"), ("fp8_e5m2", "quark"), ("nvfp4", "mxmm")],
)
def test_a_global_scale_for_each_row(tmp_path, format, dialect):
    assert round_trip(quantized(llama(), format, global_scale="row"), tmp_path) == dialect


@pytest.mark.parametrize(
    ("formats", "dialect"),
    [
        (["nvfp4", "fp8_block"], "compressed-tensors"),
        (["mxfp6_e2m3", "mxfp6_e3m2"], "quark"),
        (["nvfp4", "fp8_e5m2"], "mxmm"),
    ],
)
def test_two_formats(tmp_path, formats, dialect):
    model = quantized(quantized(llama(), formats[0], skip="mlp"), formats[1], skip="q_proj")
    assert round_trip(model, tmp_path) == dialect


def test_global_scales_that_a_reciprocal_loses(tmp_path):
    model = quantized(llama(), "nvfp4")
    scale = model.get_submodule(DOWN).weight_global_scale
    candidates = torch.rand(100)
    scale.copy_(candidates[1 / (1 / candidates) != candidates][0])
    assert round_trip(model, tmp_path) == "compressed-tensors"

    # Another tool changes the file's scale, and keeps the rest of the config.
    tensors = copy.deepcopy(safetensors.load_file(tmp_path / "model.safetensors"))
    tensors[f"{DOWN}.weight_global_scale"].fill_(4)
    safetensors.save_file(tensors, tmp_path / "model.safetensors")
    assert mxmm.from_pretrained(tmp_path).get_submodule(DOWN).weight_global_scale == 0.25


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_loaded_model_saves_over_its_own_files(tmp_path, dialect):
    Checkpoint(dialect).write(tmp_path, shards=2)
    (tmp_path / "tokenizer.json").write_text("{}")
    if "modelopt" in dialect:
        own = {"quantization": DIALECTS[dialect][1]}
        (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    round_trip(mxmm.from_pretrained(tmp_path), tmp_path)
    files = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert {file.name for file in tmp_path.iterdir()} == files


def test_conv1d(tmp_path):
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, n_positions=16)
    model = quantized(transformers.GPT2LMHeadModel(config).eval(), "mxfp4")
    assert round_trip(model, tmp_path) == "mxmm"
    assert torch.equal(mxmm.from_pretrained(tmp_path)(TOKENS).logits, model(TOKENS).logits)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)  # it knows "mxmm" by now
    assert torch.equal(theirs(TOKENS).logits, model(TOKENS).logits)


def test_layers_that_share_a_weight(tmp_path):
    model = llama()
    model.model.layers[0].mlp.up_proj.weight = model.model.layers[0].mlp.gate_proj.weight
    round_trip(quantized(model, "nvfp4"), tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_the_inherited_method_writes_files_that_load_too(tmp_path, format):
    """As it does for layers that were swapped by hand."""
    model = llama()
    model.set_submodule(DOWN, mxmm.nn.Linear.from_linear(model.get_submodule(DOWN), format))
    model.save_pretrained(tmp_path)
    assert "quantization_config" not in saved_config(tmp_path)
    check_same_bits(mxmm.from_pretrained(tmp_path).state_dict(), model.state_dict())


def test_the_method_follows_copies_and_temporaries(tmp_path):
    model = quantized(llama(), "fp8")
    for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        other.get_submodule(DOWN).weight_global_scale.mul_(2)
        assert round_trip(other, tmp_path) == "compressed-tensors"
    quantized(copy.deepcopy(model), "mxfp4", skip=()).save_pretrained(tmp_path)
    assert mxmm.from_pretrained(tmp_path).lm_head.format == "mxfp4"


def test_the_function_and_a_given_state_dict(tmp_path):
    model = llama()
    model.lm_head = mxmm.nn.Linear.from_linear(model.lm_head, "nvfp4")
    state = copy.deepcopy(model.state_dict())
    state["lm_head.weight_global_scale"] *= 3
    mxmm.save_pretrained(model, tmp_path, state_dict=state)
    check_same_bits(mxmm.from_pretrained(tmp_path).state_dict(), state)


def test_what_cannot_be_saved_leaves_the_folder_alone(tmp_path):
    model = quantized(llama(), "nvfp4")
    with pytest.raises(TypeError, match="PreTrainedModel"):
        mxmm.save_pretrained(model.model.layers, tmp_path)
    with pytest.raises(TypeError, match="variant"):
        mxmm.save_pretrained(model, tmp_path, variant="other")
    with pytest.raises(ValueError, match="meta device"):
        copy.deepcopy(model).to("meta").save_pretrained(tmp_path)
    model.save_pretrained(tmp_path, False)  # not the main process
    model.set_submodule(DOWN, torch.nn.Sequential(model.get_submodule(DOWN)))
    with pytest.raises(ValueError, match=rf"no linear layer {DOWN}\.0"):
        mxmm.save_pretrained(model, tmp_path)
    assert not list(tmp_path.iterdir())


def written(model, folder):
    model.save_pretrained(folder)
    return safetensors.load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("format", "global_scale"),
    [(format, "tensor") for format in FORMATS if "fp6" not in format]
    + [(format, "row") for format in ("fp8", "fp8_e5m2", "nvfp4")],
)
def test_load_state_dict_takes_the_saved_tensors(tmp_path, format, global_scale):
    model, other = (quantized(llama(), format, global_scale=global_scale) for _ in range(2))
    expected = copy.deepcopy(model.state_dict())
    saved = written(model, tmp_path)
    for target, assign in [(other, False), (copy.deepcopy(other).to("meta"), True)]:
        target.load_state_dict(saved, assign=assign)
        ulp = 2**-23 if (format, global_scale) == ("nvfp4", "tensor") else 0
        torch.testing.assert_close(target.state_dict(), expected, rtol=ulp, atol=0)


def test_load_state_dict_keeps_a_global_scale_that_its_reciprocal_loses(tmp_path):
    model, candidates = quantized(llama(), "nvfp4"), torch.rand(100)
    scale = candidates[1 / (1 / candidates) != candidates][0]
    model.get_submodule(DOWN).weight_global_scale.copy_(scale)
    model.load_state_dict(written(model, tmp_path))
    assert model.get_submodule(DOWN).weight_global_scale == scale


@pytest.mark.parametrize(
    ("saved", "format"),
    [
        ("fp8", "fp8_e5m2"),
        ("fp8_block", "fp8"),
        ("mxfp8", "fp8"),
        ("nvfp4", "mxfp4"),
        ("mxfp6_e3m2", "mxfp6_e2m3"),
    ],
)
def test_load_state_dict_refuses_saved_tensors_of_another_format(tmp_path, saved, format):
    tensors = written(quantized(llama(hidden_size=160), saved), tmp_path)
    with pytest.raises(RuntimeError, match=f"cannot load {DOWN}"):
        quantized(llama(hidden_size=160), format).load_state_dict(tensors, strict=False)


def resized(model):
    with pytest.raises((AttributeError, TypeError)):
        model.resize_token_embeddings(80)
    return model


def with_a_packed_head(model):
    model.head = mxmm.nn.Linear.from_linear(torch.nn.Linear(32, 8), "fp8")
    return model


def with_a_nan_scale(model):
    model.lm_head.weight_global_scale.fill_(torch.nan)
    return model


def with_a_renamed_tensor(model):
    del model.model.norm.weight
    model.model.norm.weights = torch.nn.Parameter(torch.ones(128))
    return model


def inside_adapters(model):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])).get_base_model()


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (resized, "embed_tokens.weight has shape"),
        (with_a_packed_head, "no linear layer head"),
        (with_a_nan_scale, "Inf or NaN"),
        (with_a_renamed_tensor, "norm.weights has no place"),
        (inside_adapters, "no linear layer .*base_layer"),
    ],
)
def test_a_save_that_would_not_load_replaces_nothing(tmp_path, spoil, reason):
    model = quantized(llama(), "nvfp4", skip=())
    model.save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    model = spoil(model)
    for save in (model.save_pretrained, partial(mxmm.save_pretrained, model)):
        with pytest.raises(ValueError, match=reason):
            save(tmp_path)
        with pytest.raises(TypeError, match="variant"):
            save(tmp_path, variant="other")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_a_model_without_its_pooler(tmp_path):
    model = transformers.BertModel(transformers.BertConfig(**SIZES), add_pooling_layer=False)
    quantized(model, "fp8", skip=()).save_pretrained(tmp_path)
    loaded = mxmm.from_pretrained(tmp_path, add_pooling_layer=False)
    check_same_bits(loaded.state_dict(), model.state_dict())


def test_pushing_uploads_the_finished_files_under_the_folders_name(tmp_path, monkeypatch):
    hub, uploads = pytest.importorskip("huggingface_hub"), []

    def upload_folder(_, repo_id, folder_path, allow_patterns):
        uploads.append((repo_id, sorted(allow_patterns), saved_config(Path(folder_path))))

    monkeypatch.setattr(
        hub.HfApi, "create_repo", lambda _, name, **__: hub.RepoUrl(f"owner/{name}")
    )
    monkeypatch.setattr(hub.HfApi, "upload_folder", upload_folder)
    quantized(llama(), "mxfp8_e5m2").save_pretrained(tmp_path / "tiny", push_to_hub=True)
    files = ["config.json", "generation_config.json", "model.safetensors"]
    assert uploads == [("owner/tiny", files, saved_config(tmp_path / "tiny"))]


def test_a_full_disk_keeps_the_old_checkpoint(tmp_path, monkeypatch):
    quantized(llama(), "nvfp4").save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}

    def write_half(tensors, file, metadata):
        Path(file).write_bytes(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(transformers.modeling_utils, "safe_save_file", write_half)
    with pytest.raises(OSError, match="No space"):
        quantized(llama(), "fp8").save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize("shard_sizes", [("60KB", "1GB"), ("1GB", "60KB"), ("60KB", "60KB")])
@pytest.mark.parametrize("hard_links", [True, False])
def test_the_folder_is_whole_at_every_step(tmp_path, monkeypatch, shard_sizes, hard_links):
    """A copy of the folder before each change is what killing the process there would leave."""
    folder, models = tmp_path / "model", [quantized(llama(), "nvfp4") for _ in range(2)]
    models[0].save_pretrained(folder, max_shard_size=shard_sizes[0])
    copies = []

    def after_copying(change):
        def changed(path, *args):
            copies.append(shutil.copytree(folder, tmp_path / str(len(copies))))
            return change(path, *args)

        return changed

    def no_link(*_):
        raise PermissionError

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, after_copying(getattr(Path, name)))
        if not hard_links:
            patch.setattr(os, "link", no_link)
        models[1].save_pretrained(folder, max_shard_size=shard_sizes[1])
    assert len(copies) > 4
    for step, left in enumerate([*copies, folder]):
        check_same_bits(mxmm.from_pretrained(left).state_dict(), models[step > 0].state_dict())
    for left in (copies[0], copies[2], folder):  # the second holds its checkpoint in the subfolder
        mxmm.from_pretrained(left).save_pretrained(left)
        assert not list(left.glob(".*"))


@pytest.mark.parametrize("dialect", ["compressed-tensors", "quark", "mxmm"])
@torch.no_grad()
def test_what_an_earlier_release_saved(dialect):
    """These files stand for users' own, so they are never to be written again."""
    folder = FIXTURES / dialect
    assert saved_config(folder / "model")["quantization_config"]["quant_method"] == dialect
    model = mxmm.from_pretrained(folder / "model")
    state = safetensors.load_file(folder / "state_dict.safetensors")
    check_same_bits(model.state_dict(), state)
    for tensor in model.state_dict().values():
        tensor.view(-1).view(torch.uint8).zero_()
    model.load_state_dict(state)
    expected = safetensors.load_file(folder / "logits.safetensors")
    torch.testing.assert_close(
        model(expected["tokens"]).logits, expected["logits"], rtol=0, atol=1e-5
    )
