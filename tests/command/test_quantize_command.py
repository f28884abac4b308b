"""`mxmm quantize` writes what `quantize_model` and `save_pretrained` would, and no less."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support import families
from support.checkpoints import (
    DOWN,
    SIZES,
    Checkpoint,
    check_same_bits,
    llama,
    packed_layers,
    quantized,
    safetensors,
    saved_config,
    saved_tensors,
    transformers,
)
from support.command import error_of, figures, mxmm_command, saved, slow, tokenizer
from support.moe_checkpoints import build, gpt_oss, qwen
from support.plain_reader import output, read_plainly
from support.reference import FORMATS, decode

import mxmm
from mxmm._command.models.kinds import kind_of

STREAMING = "mxmm.integrations.transformers.folders.streaming"


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Its q, k and v lie in different shards."""
    torch.manual_seed(0)
    model = llama(num_hidden_layers=2, attention_bias=True)
    return saved(model, tmp_path_factory.mktemp("dense"), max_shard_size=40_000)


def check_as_in_python(source, tmp_path, flags, format="nvfp4", **options):
    kind = getattr(transformers, saved_config(source)["architectures"][0])
    quantized(kind.from_pretrained(source), format, **options).save_pretrained(tmp_path / "python")
    figures("quantize", source, tmp_path / "command", "--format", format, *flags)
    check_same_bits(saved_tensors(tmp_path / "command"), saved_tensors(tmp_path / "python"))
    assert saved_config(tmp_path / "command") == saved_config(tmp_path / "python")


@pytest.mark.parametrize("format", [f if f in ("nvfp4", "fp8") else slow(f) for f in FORMATS])
def test_every_format(format, dense, device, tmp_path):
    check_as_in_python(dense, tmp_path, ["--device", device], format)


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        slow("--recipe mse --activations auto", {"recipe": "mse", "activations": "auto"}),
        ("--recipe amax --global-scale row", {"recipe": "amax", "global_scale": "row"}),
        slow("--include output", {"skip": ()}),
        ("--skip layers.0 --skip o_proj", {"skip": ["layers.0", "o_proj", "lm_head"]}),
    ],
)
def test_flags(flags, options, dense, tmp_path):
    check_as_in_python(dense, tmp_path, flags.split(), **options)


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, n_positions=16)
    return transformers.GPT2LMHeadModel(config)


def neox():
    return transformers.GPTNeoXForCausalLM(transformers.GPTNeoXConfig(**SIZES))


def shared_expert():
    sizes = {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64}
    return build("Qwen2Moe", num_experts=3, num_experts_per_tok=2, **sizes)


@pytest.mark.parametrize(
    ("make", "format", "flags", "skip"),
    [
        (lambda: llama(tie_word_embeddings=True), "nvfp4", [], "lm_head"),
        slow(gpt2, "nvfp4", [], "lm_head"),
        slow(neox, "mxfp8", [], None),
        (qwen, "nvfp4", [], "lm_head"),
        slow(qwen, "fp8_block", [], "lm_head"),
        slow(qwen, "fp8", ["--skip", "experts"], ["lm_head", "experts"]),
        slow(gpt_oss, "mxfp4", ["--skip", "self_attn"], ["lm_head", "self_attn"]),
        slow(shared_expert, "fp8", [], ["lm_head", "shared_expert_gate"]),
    ],
)
def test_kinds_of_model(make, format, flags, skip, device, tmp_path):
    model = make().bfloat16()
    skip = skip or [n for n, m in model.named_modules() if m is model.get_output_embeddings()]
    source = saved(model, tmp_path / "dense")
    check_as_in_python(source, tmp_path, [*flags, "--device", device], format, skip=skip)


@pytest.mark.parametrize("name", [n if n == "llama4" else slow(n) for n in families.FAMILIES])
@pytest.mark.filterwarnings("ignore:.*(dense|will refuse)")
def test_towers_and_routers_stay_dense(name, tmp_path):
    model = families.family(name)
    text = model.get_decoder()
    inner = set(getattr(text, "model", text).modules())
    skip = [
        key
        for key, module in model.named_modules()
        if isinstance(module, torch.nn.Linear) and (module not in inner or "router" in key)
    ]
    check_as_in_python(saved(model, tmp_path / "dense"), tmp_path, [], "mxfp4", skip=skip)


def test_a_tower_is_known_by_its_place_too(tmp_path):
    ears = {"num_layers": 1, "hidden_dim": 64, "num_heads": 2, "dim_head": 32, "output_dim": 32}
    projector = {"model_type": "blip_2_qformer", "hidden_size": 64, "encoder_hidden_size": 64}
    projector |= {"num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 64}
    config = transformers.GraniteSpeechConfig(
        text_config=SIZES | {"model_type": "granite"},
        encoder_config=ears,
        projector_config=projector,
    )
    source = saved(transformers.GraniteSpeechForConditionalGeneration(config), tmp_path / "dense")
    check_as_in_python(source, tmp_path, [], skip=["encoder", "projector", "lm_head"])


def test_falcon(tmp_path):
    config = transformers.FalconConfig(**SIZES, bias=True)
    dense = transformers.FalconForCausalLM(config).eval()
    figures("quantize", saved(dense, tmp_path / "dense"), tmp_path / "packed")
    packed = mxmm.from_pretrained(tmp_path / "packed")
    assert len(packed_layers(packed)) == 4
    for name, layer in packed_layers(packed).items():
        dense.get_submodule(name).weight.data = decode(layer.weight).float()
    torch.testing.assert_close(families.logits(packed), families.logits(dense))


@pytest.mark.slow
def test_towers_and_routers_are_packed_if_asked_for(tmp_path):
    def packed_kinds(model, name, *flags):
        source = saved(model, tmp_path / name)
        result = mxmm_command("quantize", source, tmp_path / f"{name} packed", *flags)
        return result, set(map(kind_of, packed_layers(mxmm.from_pretrained(f"{source} packed"))))

    result, kinds = packed_kinds(shared_expert(), "router", "--include", "router")
    assert kinds == {"attention", "mlp", "router"}
    assert "warning: vLLM and SGLang will refuse" in result.err
    assert "will refuse it: engines never quantise" in result.out
    _, kinds = packed_kinds(families.family("qwen3_vl"), "tower", "--include", "tower")
    assert kinds == {"attention", "tower"}


@pytest.mark.slow
def test_transformers_reads_the_result_or_raises(dense, tmp_path):
    pytest.importorskip("compressed_tensors")
    experts = saved(qwen(num_experts_per_tok=3), tmp_path / "experts")
    cases = [(dense, "nvfp4"), (dense, "fp8"), (experts, "mxfp4"), (experts, "nvfp4")]
    folders = [tmp_path / str(index) for index in range(len(cases))]
    reports = [
        figures("quantize", source, folder, "--format", format)
        for (source, format), folder in zip(cases, folders, strict=True)
    ]
    *outputs, error = read_plainly(folders)
    for folder, found in zip(folders, outputs, strict=False):
        torch.testing.assert_close(found, output(mxmm.from_pretrained(folder)), rtol=0, atol=0.03)
    assert [bool(report["refused_by"]) for report in reports] == [False, False, False, True]
    assert reports[-1]["refused_by"]["transformers"] in error


def test_shards(tmp_path):
    source = saved(llama(intermediate_size=4096), tmp_path / "dense")
    check_as_in_python(source, tmp_path, ["--shard-mb", 1], "fp8")
    folder = tmp_path / "command"
    index = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    files = list(folder.glob("*.safetensors"))
    assert len(files) > 1
    assert index == {key: file.name for file in files for key in safetensors.load_file(file)}
    assert {file.stat().st_mode for file in files} == {(folder / "config.json").stat().st_mode}


def test_other_files_and_unused_tensors_come_along(tmp_path):
    source = saved(llama(), tmp_path / "dense")
    head = {"mtp.0.weight": torch.randn(4, 4)}
    safetensors.save_file(saved_tensors(source) | head, source / "model.safetensors")
    # transformers loads this, and refuses to save it.
    (source / "generation_config.json").write_text('{"temperature": 0.6, "do_sample": false}')
    wanted = ["LICENSE", "preprocessor_config.json", "2_Dense/model.safetensors", "head.pt"]
    others = ["pytorch_model.bin", "params.json", "original/consolidated.pth", ".git/HEAD"]
    for name in wanted + others:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    wanted += [file.name for file in source.glob("*token*")]
    wanted += ["generation_config.json", "chat_template.jinja"]

    for name, left_out in [("first", []), ("second", ["first"])]:
        folder = source / name
        report = figures("quantize", source, folder)
        assert report["left_out"] == [*left_out, "original", "params.json", "pytorch_model.bin"]
        found = {str(file.relative_to(folder)) for file in folder.rglob("*")}
        assert found == {*wanted, "2_Dense", "config.json", "model.safetensors"}
        assert all((folder / each).read_bytes() == (source / each).read_bytes() for each in wanted)
    assert torch.equal(saved_tensors(folder)["mtp.0.weight"], head["mtp.0.weight"])
    assert (
        transformers.AutoTokenizer.from_pretrained(folder).chat_template
        == tokenizer().chat_template
    )


def test_generation_settings_that_only_the_config_has_come_along(tmp_path):
    source = saved(llama(eos_token_id=17), tmp_path / "dense")
    (source / "generation_config.json").unlink()
    # transformers refuses to save a temperature without sampling.
    (source / "config.json").write_text(json.dumps(saved_config(source) | {"temperature": 0.7}))
    figures("quantize", source, tmp_path / "packed")
    found = mxmm.from_pretrained(tmp_path / "packed").generation_config
    assert (found.eos_token_id, found.temperature) == (17, 0.7)


@pytest.mark.slow
def test_a_model_whose_class_loads_a_file_of_its_own(tmp_path):
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "rope_theta": 1e4}
    ears = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 32}
    eyes = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    thinker = {"text_config": SIZES | {"rope_parameters": rope}}
    thinker |= {"audio_config": ears, "vision_config": eyes}
    config = transformers.Qwen2_5OmniConfig(enable_audio_output=False, thinker_config=thinker)
    source = saved(transformers.Qwen2_5OmniForConditionalGeneration(config), tmp_path / "dense")
    torch.save(voices := {"Chelsie": {"bos_token": 1}}, source / "spk_dict.pt")
    figures("quantize", source, tmp_path / "packed")
    assert mxmm.from_pretrained(tmp_path / "packed").speaker_map == voices


def test_no_file_is_dropped_in_silence(tmp_path):
    source = saved(llama(), tmp_path / "dense", max_shard_size="100KB")
    safetensors.save_file({"weight": torch.ones(3)}, source / "model_mtp.safetensors")
    (templates := tmp_path / "templates").mkdir()
    (templates / "tools.jinja").write_text("text")
    (source / "linked").symlink_to(templates)
    (templates / "back").symlink_to(source)
    report = figures("quantize", source, tmp_path / "packed")
    assert report["left_out"] == ["model_mtp.safetensors"]
    assert [file.name for file in (tmp_path / "packed/linked").iterdir()] == ["tools.jinja"]


@pytest.mark.slow
def test_an_adapter_comes_along(tmp_path):
    peft = pytest.importorskip("peft")
    model = llama()
    source = saved(model, tmp_path / "dense")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained(source)
    figures("quantize", source, tmp_path / "packed")
    settings = mxmm.QuantConfig("nvfp4", skip="lm_head")
    expected = mxmm.from_pretrained(source, quantization_config=settings)
    found = mxmm.from_pretrained(tmp_path / "packed")
    assert any("lora_B" in key for key in found.state_dict())
    check_same_bits(found.state_dict(), expected.state_dict())


def test_a_destination_that_holds_anything_is_left_alone(dense, tmp_path):
    (tmp_path / ".notes").write_text("mine")
    assert "holds .notes; the destination must be" in error_of("quantize", dense, tmp_path)
    assert "is a file" in error_of("quantize", dense, tmp_path / ".notes")
    assert "must be new or empty" in error_of("quantize", dense, dense)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--format int4", "invalid choice: 'int4'"),
        ("--format fp8 --recipe floor", "recipe is 'floor'"),
        ("--skip nothing", "--skip pattern 'nothing' matches no module"),
        (
            "--skip layers",
            "nothing would be packed; all layers are skipped, or need --include output",
        ),
        ("--device cuda:99", "--device is 'cuda:99'"),
        ("--shard-mb 0", "not a positive integer"),
    ],
)
def test_bad_flags(flags, message, dense, tmp_path):
    assert message in error_of("quantize", dense, tmp_path / "packed", *flags.split())
    assert not any(tmp_path.iterdir())


def test_bad_sources(tmp_path):
    def refusal(source):
        line = error_of("quantize", source, tmp_path / "packed")
        assert not (tmp_path / "packed").exists()
        return line

    assert "there is no folder" in refusal(tmp_path / "absent")
    assert "has no config.json" in refusal(tmp_path)
    assert "is quantised already" in refusal(Checkpoint().write(tmp_path / "nvfp4"))
    narrow = llama(hidden_size=24, intermediate_size=24)
    assert "nothing would be packed; model.layers.0" in refusal(saved(narrow, tmp_path / "narrow"))
    source = saved(llama(), tmp_path / "dense")
    file, tensors = source / "model.safetensors", saved_tensors(source)
    tensors = {key: tensor.clone() for key, tensor in tensors.items() if DOWN not in key}
    safetensors.save_file(tensors, file)  # transformers would make up the missing one
    assert f"{DOWN}.weight is missing" in refusal(source)
    file.write_bytes(file.read_bytes()[:-9])
    assert "is truncated" in refusal(source)


@pytest.mark.parametrize("at", ["3.safetensors", "model.safetensors"])
@pytest.mark.parametrize("cause", ["full disk", slow(signal.SIGINT), signal.SIGTERM])
def test_a_stopped_run_leaves_nothing(at, cause, dense, tmp_path, monkeypatch):
    written = []

    def save_file(tensors, file, *more):
        safetensors.save_file(tensors, file, *more)
        written.append(file.name)
        if file.name == at and cause == "full disk":
            raise OSError(28, "No space left on device")
        if file.name == at:
            signal.raise_signal(cause)

    monkeypatch.setattr(f"{STREAMING}.save_file", save_file)
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job has none
    line = error_of("quantize", dense, tmp_path / "packed")
    signal.signal(signal.SIGINT, handler)
    assert line.endswith("No space left on device" if cause == "full disk" else "interrupted")
    assert written[-1] == at
    assert not any(tmp_path.iterdir())


def test_a_run_that_stops_while_its_files_move_out_leaves_nothing(dense, tmp_path, monkeypatch):
    folder, replace, moved = tmp_path / "packed", Path.replace, []

    def all_but_the_config(file, target):
        if target == folder / "config.json":
            moved.extend(folder.glob("*.safetensors"))
            signal.raise_signal(signal.SIGTERM)
        return replace(file, target)

    monkeypatch.setattr(Path, "replace", all_but_the_config)
    assert error_of("quantize", dense, folder).endswith("interrupted")
    assert moved
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_a_killed_run_leaves_no_checkpoint_and_can_be_repeated(dense, tmp_path):
    script = (
        "import os, shutil, sys; from mxmm.__main__ import main\n"
        "shutil.copyfile = lambda *_: os._exit(9)  # all the weights are written by then\n"
        "main(sys.argv[1:])"
    )
    command = [sys.executable, "-c", script, "quantize", dense, tmp_path, "--device", "cpu"]
    assert subprocess.run(command, check=False).returncode == 9
    assert list(tmp_path.rglob("model.safetensors"))
    assert all(entry.name.startswith(".") for entry in tmp_path.iterdir())
    assert "has no config.json" in error_of("inspect", tmp_path)
    figures("quantize", dense, tmp_path)
    assert not list(tmp_path.glob(".*"))


@pytest.mark.parametrize("command", ["quantize", "inspect", "compare"])
def test_help_has_an_example(command):
    result = mxmm_command(command, "--help")
    assert result.status == 0
    assert f"examples:\n  mxmm {command} " in result.out
    assert f"mxmm {command}" in " ".join(mxmm_command("--help").out.split())
    assert "invalid choice: 'quantise'" in error_of("quantise")
