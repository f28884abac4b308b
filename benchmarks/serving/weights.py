"""A Qwen3 checkpoint in NVFP4 whose values are made on the device, the same in each process."""

import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import mxmm

QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "ignore": ["lm_head", "re:.*mlp.gate$"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {
                "type": "float",
                "num_bits": 4,
                "symmetric": True,
                "strategy": "tensor_group",
                "group_size": 16,
            },
        }
    },
}
_DTYPES = {
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.uint8: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
}
Stream = Iterator[tuple[str, Tensor]]


def tensors(config: dict[str, Any], device: str | torch.device) -> Stream:
    """The layers together add about as much as the embeddings do.

    So tokens stay distinct and go to different experts, a wrong layer shows in the logits, and
    rounding doesn't grow with depth.
    """
    hidden, head, layers = config["hidden_size"], config["head_dim"], config["num_hidden_layers"]
    queries, keys = (head * config[f"num_{each}_heads"] for each in ("attention", "key_value"))
    experts, last_gain = config.get("num_experts"), 3 / layers**0.5
    generator = None if str(device) == "meta" else torch.Generator(device).manual_seed(0)

    def normal(rows: int, columns: int, deviation: float) -> Tensor:
        values = torch.empty(rows, columns, dtype=torch.bfloat16, device=device)
        return values.normal_(0, deviation, generator=generator)

    def packed(names: list[str], rows: int, columns: int, gain: float = 1) -> Stream:
        """Joined layers get one global scale, without which vLLM's own loader is wrong."""
        deviation = gain / columns**0.5
        scale = torch.full((), deviation / 448, dtype=torch.float32, device=device)
        values = normal(len(names) * rows, columns, deviation)
        weight = mxmm.quantize(values, "nvfp4", global_scale=scale)
        assert weight.scales is not None
        parts = weight.codes.split(rows), weight.scales.view(torch.float8_e4m3fn).split(rows)
        divisor = 1 / scale[None]
        for name, codes, scales in zip(names, *parts, strict=True):
            yield f"{name}.weight_packed", codes
            yield f"{name}.weight_scale", scales
            yield f"{name}.weight_global_scale", divisor

    def norm(name: str, size: int) -> tuple[str, Tensor]:
        return f"{name}.weight", torch.ones(size, dtype=torch.bfloat16, device=device)

    yield "model.embed_tokens.weight", normal(config["vocab_size"], hidden, 1)
    for layer in (f"model.layers.{i}" for i in range(layers)):
        yield from (norm(f"{layer}.{n}_layernorm", hidden) for n in ("input", "post_attention"))
        yield from (norm(f"{layer}.self_attn.{n}_norm", head) for n in "qk")
        yield from packed([f"{layer}.self_attn.q_proj"], queries, hidden)
        yield from packed([f"{layer}.self_attn.{n}_proj" for n in "kv"], keys, hidden)
        yield from packed([f"{layer}.self_attn.o_proj"], hidden, queries, last_gain)
        blocks, inner = [f"{layer}.mlp"], config["intermediate_size"]
        if experts:
            yield f"{layer}.mlp.gate.weight", normal(experts, hidden, hidden**-0.5)
            blocks = [f"{layer}.mlp.experts.{i}" for i in range(experts)]
            inner = config["moe_intermediate_size"]
        yield from packed([f"{b}.{n}_proj" for b in blocks for n in ("gate", "up")], inner, hidden)
        yield from packed([f"{b}.down_proj" for b in blocks], hidden, inner, last_gain)
    yield norm("model.norm", hidden)
    yield "lm_head.weight", normal(config["vocab_size"], hidden, hidden**-0.5)


def write_outline(config: dict[str, Any], folder: Path) -> None:
    """The config, and a sparse file that has the tensors' header and no values."""
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": QUANTIZATION}))
    one_layer = tensors(config | {"num_hidden_layers": 1}, "meta")
    header, end = {}, 0
    for (key, tensor), layer in itertools.product(one_layer, range(config["num_hidden_layers"])):
        if layer == 0 or key.startswith("model.layers."):
            start, end = end, end + math.prod(tensor.shape) * tensor.itemsize
            entry = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape}
            name = key.replace("layers.0.", f"layers.{layer}.")
            header[name] = entry | {"data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.truncate(file.write(len(text).to_bytes(8, "little") + text) + end)
