"""The peak memory of `mxmm quantize`, on a model and on one with ten times the layers.

Each run is a process of its own, from bf16 to NVFP4. The disk needs room for 14 GB, in TMPDIR.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

import mxmm
from benchmarks import machine
from benchmarks.rows import Row

COLUMNS = ["model", "layers", "shard_mb", "dense_mb", "packed_mb", "start_mb", "peak_mb", "fault"]
_LLAMA = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336}
_QWEN = {"model_type": "qwen3_moe", "hidden_size": 2048, "moe_intermediate_size": 768}
_COMMON = {"vocab_size": 1024, "num_attention_heads": 32, "head_dim": 128}
# The config, the smaller model's layers, and the sizes of shard to try.
MODELS: dict[str, tuple[dict[str, Any], int, list[int]]] = {
    "llama-8b": (_LLAMA | _COMMON | {"num_key_value_heads": 8}, 2, [200, 1000]),
    "qwen3-30b-a3b": (_QWEN | _COMMON | {"num_key_value_heads": 4, "num_experts": 64}, 1, [1000]),
}
_CHILD = """
import pathlib, re, sys
from mxmm.__main__ import main
from transformers import PreTrainedModel

def peak():
    return re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]

start, status = peak(), main(sys.argv[1:])
print(start, peak())
sys.exit(status)
"""


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))


def _write_dense(members: dict[str, Any], layers: int, folder: Path) -> torch.Tensor:
    """Every layer has the same random values, and a file of its own. Returns their `o_proj`."""
    import transformers
    from safetensors.torch import load_file, save_file

    config = transformers.AutoConfig.for_model(**members, num_hidden_layers=1)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.uniform_(-0.05, 0.05)
    model.save_pretrained(folder)
    first = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    index: dict[str, str] = {}
    for layer in range(layers):
        held = {k.replace("layers.0.", f"layers.{layer}."): t for k, t in first.items()}
        held = {key: tensor for key, tensor in held.items() if key not in index}
        save_file(held, folder / f"model-{layer}.safetensors")
        index |= dict.fromkeys(held, f"model-{layer}.safetensors")
    listing = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(listing))
    saved = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(saved | {"num_hidden_layers": layers}))
    return first["model.layers.0.self_attn.o_proj.weight"].clone()


def _megabytes(folder: Path) -> int:
    return round(sum(file.stat().st_size for file in folder.glob("*.safetensors")) / 1e6)


def _run(dense: Path, shard_mb: int, last: int, weight: torch.Tensor) -> Row:
    with tempfile.TemporaryDirectory() as packed:
        flags = ["--recipe", "amax", "--shard-mb", str(shard_mb), "--device", machine.device]
        command = [sys.executable, "-c", _CHILD, "quantize", str(dense), packed, *flags]
        out = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
        start, peak = (round(int(kib) * 1024 / 1e6) for kib in out.split()[-2:])
        found = mxmm.from_pretrained(packed)
        own = found.model.layers[last].self_attn.o_proj.weight.dequantize(torch.float32)
        if not torch.equal(own, mxmm.quantize(weight, "nvfp4", recipe="amax").dequantize()):
            return {"fault": "mxmm is wrong"}
        return {"packed_mb": _megabytes(Path(packed)), "start_mb": start, "peak_mb": peak}


def measure(args: argparse.Namespace) -> Iterator[Row]:
    for name in args.models:
        members, fewest, shard_sizes = MODELS[name]
        for layers in (fewest, 10 * fewest):
            with tempfile.TemporaryDirectory() as folder:
                dense = Path(folder)
                weight = _write_dense(members, layers, dense)
                for size in shard_sizes:
                    row = {"model": name, "layers": layers, "shard_mb": size}
                    row["dense_mb"] = _megabytes(dense)
                    yield row | _run(dense, size, layers - 1, weight)
