"""Real vLLM engines on tiny models: under CUDA graphs in bf16 if there is a GPU, else in fp32."""

import contextlib
import gc
import importlib.util
import json
import os
import re

import pytest
import torch
from benchmarks.serving.process import LOCAL_ONLY

import mxmm
from support.paths import ROOT

needs_vllm = pytest.mark.skipif(
    importlib.util.find_spec("vllm") is None, reason="no vLLM; see docs/internals/testing.md"
)
ON_GPU = torch.cuda.is_available()
PROMPTS = [list(range(3, 40)), [7, 50, 9, 33, 21], [60, 4, 4, 18, 45, 12, 30, 8, 57]]

_ENVIRONMENT = {
    **LOCAL_ONLY,
    "HF_HUB_OFFLINE": "1",
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",  # for apply_model, between our own processes
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
}
OPTIONS = {
    "quantization": "mxmm",
    "skip_tokenizer_init": True,
    "max_model_len": 128,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 128,
    "max_logprobs": 512,
    "enable_prefix_caching": False,
    "kv_cache_memory_bytes": 1 << 25,
    "gpu_memory_utilization": 0.02,
}
if ON_GPU:
    OPTIONS |= {"dtype": "bfloat16", "compilation_config": {"cudagraph_capture_sizes": [1, 4]}}
else:
    OPTIONS |= {"dtype": "float32", "enforce_eager": True}
    OPTIONS |= {"compilation_config": {"custom_ops": ["none"]}}
    OPTIONS |= {"kernel_config": {"enable_jit_warmup": False}}  # it samples with a missing op
    _ENVIRONMENT |= {"VLLM_TARGET_DEVICE": "cpu", "TRITON_INTERPRET": "1"}
    _ENVIRONMENT |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "CUDA_VISIBLE_DEVICES": ""}
OPTIONS |= json.loads(os.environ.get("MXMM_VLLM_OPTIONS", "{}"))


@contextlib.contextmanager
def plugged_in(folder):
    """vLLM stays on this machine, and finds pyproject.toml's entry point with no installing."""
    group = '[project.entry-points."vllm.general_plugins"]'
    ours = re.search(re.escape(group) + r"\n(.*)", (ROOT / "pyproject.toml").read_text())[1]
    entries = [ours.replace('"', ""), *["cpu = support.vllm_on_cpu:install"] * (not ON_GPU)]
    (info := folder / "mxmm_tests-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mxmm-tests\nVersion: 0\n")
    (info / "entry_points.txt").write_text("\n".join(["[vllm.general_plugins]", *entries]))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in _ENVIRONMENT.items():
            patch.setenv(name, value)
        patch.syspath_prepend(folder)
        patch.setenv("PYTHONPATH", f"{folder}:{ROOT / 'tests'}", prepend=":")
        yield


@contextlib.contextmanager
def engine(folder, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory

    llm = None
    try:
        llm = LLM(str(folder), **OPTIONS | options)
        yield llm
    finally:
        if llm is not None:
            llm.llm_engine.engine_core.shutdown()
        cleanup_dist_env_and_memory()
        gc.freeze()


def refused(folder, message, **options):
    with pytest.raises(ValueError, match=message), engine(folder, **options):
        pass


def generate(llm, prompts=PROMPTS, **options):
    """For each prompt, its greedy tokens and each step's log probabilities of all tokens."""
    from vllm import SamplingParams

    size = llm.llm_engine.model_config.get_vocab_size()
    greedy = SamplingParams(
        temperature=0, max_tokens=4, ignore_eos=True, detokenize=False, logprobs=size
    )
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    outputs = [
        each.outputs[0] for each in llm.generate(requests, greedy, use_tqdm=False, **options)
    ]
    return [
        (
            list(each.token_ids),
            torch.tensor([[s[i].logprob for i in range(size)] for s in each.logprobs]),
        )
        for each in outputs
    ]


@torch.no_grad()
def errors(results, model):
    """Each step's distance from `model`, over the spread of its logits, and if the tokens agree."""
    found, agree = [], []
    for prompt, (tokens, logprobs) in zip(PROMPTS, results, strict=True):
        logits = model(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits
        expected = logits[0, -len(tokens) :].float().log_softmax(-1)
        found.append((logprobs - expected).abs().amax(-1) / expected.std(-1))
        agree.append(expected.argmax(-1).tolist() == tokens)
    return torch.cat(found), all(agree)


def check_same(results, model):
    """In bf16, rounding may decide a close choice of a token or an expert."""
    found, agree = errors(results, model)
    if ON_GPU:
        assert found.quantile(0.7) < 0.1, found
    else:
        assert found.max() < 1e-3, found
        assert agree


def loaded(folder):
    return mxmm.from_pretrained(folder, dtype=torch.float32, activations=None)


def check_serves(folder, **options):
    """vLLM gives what transformers does with mxmm. Returns the format of each packed weight."""
    with engine(folder, **options) as llm:
        check_same(generate(llm), loaded(folder))
        return llm.apply_model(formats)[0]


def formats(model):
    """By vLLM's name for the layer. That of a gated pair's second layer ends in "+gate"."""
    found = {}
    for name, layer in model.named_modules():
        method = getattr(layer, "quant_method", None)
        if hasattr(method, "packing"):
            found[name] = method.packing.format + "+gate" * bool(method.gate)
        for target, packing in getattr(method, "packings", {}).items():
            found[f"{name}.{target}"] = packing.format
    return found
