"""vLLM's own features over packed layers, and what is refused at start-up."""

import json
import socket
import subprocess
import sys
import time
import urllib.request

import pytest
import torch
from support.checkpoints import DOWN, Checkpoint, llama, quantized, safetensors, saved_tensors
from support.engines import (
    ON_GPU,
    OPTIONS,
    PROMPTS,
    check_same,
    check_serves,
    engine,
    errors,
    generate,
    loaded,
    needs_vllm,
    refused,
)
from support.moe_checkpoints import EXPERTS, gpt_oss, per_expert, qwen

import mxmm
from mxmm.integrations.vllm import register

pytestmark = needs_vllm
two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs, or none")


def mixed(folder, format="nvfp4", intermediate=128, **sizes):
    """A dense layer and one with experts, all packed."""
    sizes = {"num_experts": 4, "vocab_size": 70, **sizes}
    model = qwen(intermediate, num_hidden_layers=2, mlp_only_layers=[0], **sizes)
    quantized(model, format, skip=()).save_pretrained(folder)
    return folder


@two_ranks
@pytest.mark.parametrize(
    "options", [{}, {"enable_expert_parallel": True}], ids=["tensor", "expert"]
)
def test_two_ranks(tmp_path, options):
    """Both ranks have the one key head, and the experts' three blocks don't divide between them."""
    folder = mixed(tmp_path, "fp8_block", 384, hidden_size=256, num_key_value_heads=1)
    found = check_serves(folder, tensor_parallel_size=2, **options)
    assert (len(found), found[DOWN]) == (9, "fp8_block+gate")


@two_ranks
def test_two_ranks_of_gpt_oss(tmp_path):
    model = gpt_oss(head_dim=32, intermediate_size=96, num_local_experts=4)
    quantized(model, "nvfp4").save_pretrained(tmp_path)
    assert len(check_serves(tmp_path, tensor_parallel_size=2)) == 4


@two_ranks
def test_two_stages(tmp_path):
    quantized(qwen(num_hidden_layers=2), "nvfp4", skip=()).save_pretrained(tmp_path)
    assert len(check_serves(tmp_path, pipeline_parallel_size=2)) == 4


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Options for vLLM's own compiler, whose cache starts empty. On a GPU it is the default."""
    from vllm.compilation.passes.utility.fix_functionalization import FixFunctionalizationPass
    from vllm.config import CompilationMode
    from vllm.platforms.cpu import CpuPlatform

    if ON_GPU:
        return {}
    update = CpuPlatform.check_and_update_config

    def keeping_the_mode(config):
        update(config)
        config.compilation_config.mode = CompilationMode.VLLM_COMPILE
        config.compilation_config.compile_sizes = []

    monkeypatch.setattr(CpuPlatform, "check_and_update_config", staticmethod(keeping_the_mode))
    monkeypatch.setattr(FixFunctionalizationPass, "__call__", lambda *_: None)  # for its CUDA ops
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return {"enforce_eager": False}


def test_compiled_and_cached(tmp_path, compiled):
    """The last model has the first one's name and shapes, so only its config tells them apart."""
    from vllm.compilation.counter import compilation_counter as counter

    hits = []
    for format in ("mxfp6_e2m3", "mxfp6_e2m3", "mxfp6_e3m2"):
        before = counter.num_aot_artifacts_loaded
        torch.compiler.reset()
        assert check_serves(mixed(tmp_path / "model", format), **compiled)[DOWN] == f"{format}+gate"
        hits.append(counter.num_aot_artifacts_loaded > before)
    assert ON_GPU or hits == [False, True, False]


def test_fp8_activations_only_when_asked_for(tmp_path):
    model = quantized(qwen(num_hidden_layers=2, mlp_only_layers=[0]), "nvfp4", activations="fp8")
    model.save_pretrained(tmp_path)
    rounded = mxmm.from_pretrained(tmp_path, dtype=torch.float32)
    for activations, right, wrong in (
        (None, loaded(tmp_path), rounded),
        ("fp8", rounded, loaded(tmp_path)),
    ):
        with engine(tmp_path, additional_config={"mxmm": {"activations": activations}}) as llm:
            results = generate(llm)
        assert errors(results, right)[0].median() < errors(results, wrong)[0].median()
        if not ON_GPU:
            assert errors(results, right)[0].median() < 1e-3


@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
def test_batch_invariance(tmp_path, monkeypatch, request, compiles):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("VLLM_CPU_CI_ENV", "1")  # traces, but leaves out Inductor
    options = request.getfixturevalue("compiled") if compiles else {"enforce_eager": True}
    sizes = {"num_hidden_layers": 2, "mlp_only_layers": [0], "hidden_size": 1024, "head_dim": 32}
    model = qwen(**sizes)
    # The router is torch's product. With one term in each sum, it is invariant on a CPU too.
    model.get_submodule("model.layers.1.mlp.gate").weight.data = torch.eye(3, 1024).bfloat16()
    quantized(model, "nvfp4", skip=()).save_pretrained(tmp_path / "model")
    with engine(tmp_path / "model", **options) as llm:
        together = generate(llm)
        for prompt, (_, logprobs) in zip(PROMPTS, together, strict=True):
            assert torch.equal(generate(llm, [prompt])[0][1], logprobs)


def addresses(model):
    return {name: each.data_ptr() for name, each in model.named_parameters() if "qweight" in name}


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
def test_reloading_in_place(tmp_path, monkeypatch, mode):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, second = mixed(tmp_path / "first"), mixed(tmp_path / "second")
    with engine(first) as llm:
        before = llm.apply_model(addresses)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        check_same(generate(llm), loaded(second))

        tensors = sorted(saved_tensors(first).items(), key=lambda item: item[0][::-1])
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(tensors)})
        check_same(generate(llm), loaded(first))
        assert llm.apply_model(addresses) == before

        short = [item for item in tensors if not item[0].endswith("3.up_proj.weight_scale")]
        with pytest.raises(ValueError, match="experts got only 896 of its 1024"):
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(short)})


def test_an_adapter(tmp_path):
    from vllm.lora.request import LoRARequest

    folder, adapter = mixed(tmp_path / "model"), tmp_path / "adapter"
    merged, factors, targets = mxmm.dequantize_model(loaded(folder)), {}, ["k_proj", "down_proj"]
    for name, layer in merged.named_modules():
        if name.rpartition(".")[2] in targets:
            a, b = torch.randn(8, layer.in_features) / 16, torch.randn(layer.out_features, 8) / 16
            layer.weight.data += b @ a
            factors |= {
                f"base_model.model.{name}.lora_{x}.weight": t
                for x, t in zip("AB", (a, b), strict=True)
            }
    adapter.mkdir()
    safetensors.save_file(factors, adapter / "adapter_model.safetensors")
    config = {"r": 8, "lora_alpha": 8, "target_modules": targets}
    (adapter / "adapter_config.json").write_text(json.dumps(config))

    with pytest.raises(ValueError, match="--lora-target-modules"), engine(folder, enable_lora=True):
        pass
    with engine(folder, enable_lora=True, lora_target_modules=["qkv_proj", "down_proj"]) as llm:
        check_same(generate(llm, lora_request=LoRARequest("one", 1, str(adapter))), merged)
        check_same(generate(llm), loaded(folder))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
def test_dummy_weights(tmp_path, format):
    with engine(mixed(tmp_path, format), load_format="dummy") as llm:
        assert all(logprobs.isfinite().all() for _, logprobs in generate(llm))


def test_the_http_server(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(mixed(tmp_path))]
    for name, value in (OPTIONS | {"host": "127.0.0.1", "port": port}).items():
        flag = f"--{'no-' * (value is False)}{name.replace('_', '-')}"
        text = value if isinstance(value, str) else json.dumps(value)
        command += [flag] if isinstance(value, bool) else [flag, text]
    local = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    body = {"prompt": PROMPTS[0], "max_tokens": 4, "temperature": 0, "return_token_ids": True}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body | {"ignore_eos": True}).encode(),
        {"Content-Type": "application/json"},
    )
    with subprocess.Popen(command) as server:
        try:
            while server.poll() is None and not _listens(port):
                time.sleep(1)
            tokens = json.load(local.open(request))["choices"][0]["token_ids"]
        finally:
            server.terminate()
    logits = loaded(tmp_path)(torch.tensor([PROMPTS[0] + tokens[:-1]])).logits[0, -4:]
    behind = logits.amax(-1) - logits[range(4), tokens]
    assert behind.max() <= (0.1 * logits.std() if ON_GPU else 0)


def _listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def test_it_does_nothing_unless_asked_and_refuses_other_releases(tmp_path, monkeypatch):
    from vllm import EngineArgs

    monkeypatch.setattr("vllm.__version__", "0.37.0")
    folder = Checkpoint("compressed-tensors nvfp4").write(tmp_path)
    config = EngineArgs(str(folder), skip_tokenizer_init=True).create_model_config()
    assert config.quantization == "compressed-tensors"
    refused(folder, "works with vLLM 0.36, but this is 0.37.0")


def test_a_vllm_without_the_interface_still_starts(monkeypatch, caplog):
    monkeypatch.delitem(sys.modules, "mxmm.integrations.vllm.config", raising=False)
    monkeypatch.setitem(sys.modules, "vllm.model_executor.layers.quantization.base_config", None)
    register()
    assert "--quantization mxmm is not available, since it needs vLLM 0.36" in caplog.text


def test_refusals(tmp_path):
    llama().save_pretrained(tmp_path / "dense")
    refused(tmp_path / "dense", "has no packed weights")

    checkpoint = per_expert("modelopt nvfp4", qwen())
    folder, whole = checkpoint.write(tmp_path), checkpoint.tensors
    for options in {"activations": "int8"}, {"activation": "fp8"}:
        refused(folder, "--additional-config: mxmm.activation", additional_config={"mxmm": options})
    checkpoint.tensors = {key: t for key, t in whole.items() if ".2.up_proj" not in key}
    refused(checkpoint.write(tmp_path), "experts got only 640 of its 768 packed rows")

    checkpoint = Checkpoint()
    checkpoint.config["hidden_size"] = 256
    refused(checkpoint.write(tmp_path), "has 128 columns; the model needs 256")


def test_missing_dense_tensors_are_named(tmp_path):
    """vLLM alone would serve ones for the norm, and whatever the memory held for the others."""
    checkpoint = Checkpoint(model=llama(attention_bias=True))
    gone = ("input_layernorm", "k_proj.bias", "o_proj.weight", "o_proj.input", "lm_head")
    tensors = checkpoint.tensors
    checkpoint.tensors = {key: t for key, t in tensors.items() if not any(g in key for g in gone)}
    names = [
        "o_proj.weight",
        r"qkv_proj.bias \(part k\)",
        "input_layernorm.weight",
        "lm_head.weight",
    ]
    refused(checkpoint.write(tmp_path), "has no tensor for .*" + ".*".join(names))


def test_missing_dense_experts_are_named(tmp_path):
    quantized(qwen(), "nvfp4", skip="experts").save_pretrained(tmp_path)
    tensors = {key: tensor.clone() for key, tensor in saved_tensors(tmp_path).items()}
    for gone, message in (
        (".1.up_proj", r"experts\.1\.up_proj\.weight is missing"),
        (".down_proj", "has no tensor for .*w2_weight"),
    ):
        rest = {key: tensor for key, tensor in tensors.items() if gone not in key}
        safetensors.save_file(rest, tmp_path / "model.safetensors")
        refused(tmp_path, message)


@pytest.mark.parametrize("divisor", [0, torch.inf])
def test_a_later_experts_bad_scale_is_named(tmp_path, divisor):
    checkpoint = per_expert("compressed-tensors nvfp4", qwen())
    key = f"{EXPERTS}.1.up_proj.weight_global_scale"
    checkpoint.tensors[key] = torch.full_like(checkpoint.tensors[key], divisor)
    refused(checkpoint.write(tmp_path), f"{key} makes the weight Inf or NaN")


def test_reading_a_matrix_never_waits_for_its_device(tmp_path):
    """Tensors on the meta device have no values, so a look at one raises."""
    from vllm.transformers_utils.config import get_safetensors_params_metadata

    from mxmm.integrations.vllm.files import Files

    checkpoint = Checkpoint("compressed-tensors nvfp4")
    folder = str(checkpoint.write(tmp_path))
    config = {"config.json": checkpoint.config}
    files = Files(folder, config.get, lambda: get_safetensors_params_metadata(folder))
    stored = files.weights[DOWN]
    parts = {each: checkpoint.tensors[f"{DOWN}.{each}"].to("meta") for each in stored.suffixes}
    assert files.read(DOWN, stored, parts).shape == stored.shape
