"""Tiny transformers models, and checkpoints of them spelt out apart from the library's writer."""

import copy
import json
import re

import pytest
import torch

import mxmm
from support.reference import decode

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

TOKENS = torch.arange(3, 35).reshape(2, 16)
DOWN = "model.layers.0.mlp.down_proj"
SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def llama(dtype=torch.bfloat16, **options):
    config = transformers.LlamaConfig(**{**SIZES, **options}, architectures=["LlamaForCausalLM"])
    model = transformers.LlamaForCausalLM(config)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:  # so that a bias or norm that is left as it was made shows
            parameter.data.normal_(0 if name.endswith("bias") else 1, 0.1)
    return model.to(dtype).eval()


def quantized(model, format, **options):
    return mxmm.quantize_model(model, format, **{"skip": "lm_head", **options}, progress=False)


def packed_layers(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, mxmm.nn.Linear)}


def _ct(format, **weights):
    group = {"targets": ["Linear"], "weights": {"type": "float", "symmetric": True, **weights}}
    config = {"format": format, "config_groups": {"group_0": group}, "ignore": ["lm_head"]}
    return {"quant_method": "compressed-tensors", **config}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}


def quark_layer(dtype):
    weight = {"qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "ch_axis": -1}
    return {"weight": {"dtype": dtype, **weight}}


def _quark(dtype):
    return {"quant_method": "quark", "global_quant_config": quark_layer(dtype)}


def _e4m3(tensor):
    return tensor.view(torch.float8_e4m3fn)


def _mx(w):
    return {"weight": w.codes, "weight_scale": w.scales}


# The format, the config, and a weight's tensors by suffix.
DIALECTS = {
    "modelopt nvfp4": (
        "nvfp4",
        _modelopt("NVFP4"),
        lambda w: {
            "weight": w.codes,
            "weight_scale": _e4m3(w.scales),
            "weight_scale_2": w.global_scale,
            "input_scale": torch.tensor(0.5),
        },
    ),
    "modelopt fp8": (
        "fp8",
        _modelopt("FP8"),
        lambda w: {"weight": _e4m3(w.codes), "weight_scale": w.global_scale},
    ),
    "modelopt mxfp8": ("mxfp8", _modelopt("MXFP8"), lambda w: {**_mx(w), "weight": _e4m3(w.codes)}),
    "compressed-tensors nvfp4": (
        "nvfp4",
        _ct("nvfp4-pack-quantized", num_bits=4, strategy="tensor_group", group_size=16),
        lambda w: {
            "weight_packed": w.codes,
            "weight_scale": _e4m3(w.scales),
            "weight_global_scale": 1 / w.global_scale[None],
        },
    ),
    "block fp8": (
        "fp8_block",
        {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]},
        lambda w: {"weight": _e4m3(w.codes), "weight_scale_inv": w.scales},
    ),
    "tensor fp8": (
        "fp8",
        {"quant_method": "fp8", "activation_scheme": "static"},
        lambda w: {"weight": _e4m3(w.codes), "weight_scale": w.global_scale},
    ),
    "transformers mxfp8": (
        "mxfp8",
        {"quant_method": "mxfp8", "weight_block_size": [1, 32]},
        lambda w: {"weight": _e4m3(w.codes), "weight_scale_inv": w.scales},
    ),
    "quark mxfp4": ("mxfp4", _quark("fp4"), _mx),
    "quark mxfp6_e2m3": ("mxfp6_e2m3", _quark("fp6_e2m3"), _mx),
    "quark mxfp6_e3m2": ("mxfp6_e3m2", _quark("fp6_e3m2"), _mx),
    "quark mxfp8_e5m2": (
        "mxfp8_e5m2",
        _quark("fp8_e5m2"),
        lambda w: {**_mx(w), "weight": w.codes.view(torch.float8_e5m2)},
    ),
}


class Checkpoint:
    """The `config` and `tensors` of a model in one of DIALECTS, to be edited and then written."""

    def __init__(self, dialect="modelopt nvfp4", model=None, skip=("lm_head",)):
        self.model = llama() if model is None else model
        self.tensors = dict(self.model.state_dict())
        if self.model.config.tie_word_embeddings:
            del self.tensors["lm_head.weight"]
        self.config = json.loads(self.model.config.to_json_string())
        self.config.update(architectures=[type(self.model).__name__], dtype="bfloat16")
        self.quantization = self.config["quantization_config"] = copy.deepcopy(DIALECTS[dialect][1])
        self.weights = {}
        for name, layer in self.model.named_modules():
            if isinstance(layer, torch.nn.Linear) and not any(part in name for part in skip):
                self.pack(name, dialect)

    def pack(self, name, dialect):
        format, _, spell = DIALECTS[dialect]
        weight = mxmm.quantize(self.model.get_submodule(name).weight, format)
        for key in list(self.tensors):
            if key.startswith((f"{name}.weight", f"{name}.input")):
                del self.tensors[key]
        self.tensors.update({f"{name}.{suffix}": t for suffix, t in spell(weight).items()})
        self.weights[name] = decode(weight)

    def write(self, folder, shards=1):
        """With several `shards`, the tensors of one layer lie in different files."""
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        names = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
        names = names if shards > 1 else ["model.safetensors"]
        files = {key: names[i % shards] for i, key in enumerate(self.tensors)}
        for name in names:
            part = {key: self.tensors[key].contiguous() for key in files if files[key] == name}
            safetensors.save_file(part, folder / name)
        if shards > 1:
            (folder / "model.safetensors.index.json").write_text(
                json.dumps({"metadata": {}, "weight_map": files})
            )
        return folder


def refused(folder, *parts, error=ValueError, **options):
    with pytest.raises(error, match=".*".join(map(re.escape, parts))):
        mxmm.from_pretrained(folder, **options)


def check_damage_is_refused(checkpoint, keys, folder):
    """Each of these tensors in turn is missing, misshapen and mistyped."""
    good = checkpoint.tensors
    for key in keys:
        checkpoint.tensors = {other: good[other] for other in good if other != key}
        refused(checkpoint.write(folder), f"model.safetensors: {key} is missing")
        checkpoint.tensors = {**good, key: torch.cat([torch.atleast_1d(good[key])] * 2)}
        refused(checkpoint.write(folder), f"model.safetensors: {key} has shape")
        checkpoint.tensors = {**good, key: torch.ones(good[key].shape, dtype=torch.int32)}
        refused(checkpoint.write(folder), f"model.safetensors: {key} is torch.int32")


def check_weights(model, weights):
    """`model` packs exactly these layers, with these values up to their dtype's rounding."""
    layers = packed_layers(model)
    assert layers.keys() == weights.keys()
    for name, expected in weights.items():
        assert type(layers[name]) is mxmm.nn.Linear
        rtol = max(torch.finfo(expected.dtype).eps, 2**-22)
        actual = decode(layers[name].weight).cpu()
        torch.testing.assert_close(actual, expected.double(), rtol=rtol, atol=0, msg=name)


@torch.no_grad()
def check_logits(model, dense, weights):
    """`model`, in fp32, computes what `dense` does with these weights."""
    dense = copy.deepcopy(dense).float()
    for name, weight in weights.items():
        dense.get_submodule(name).weight = torch.nn.Parameter(weight.float())
    actual = model(TOKENS.to(model.get_input_embeddings().weight.device)).logits.cpu()
    torch.testing.assert_close(actual, dense(TOKENS).logits, rtol=0, atol=2e-4)


def check_same_bits(actual, expected):
    """Two state dicts."""
    assert actual.keys() == expected.keys()
    for key, tensor in expected.items():
        assert (actual[key].dtype, actual[key].shape) == (tensor.dtype, tensor.shape), key
        bits = [t.cpu().contiguous().reshape(-1).view(torch.uint8) for t in (actual[key], tensor)]
        assert torch.equal(*bits), key


def saved_config(folder):
    return json.loads((folder / "config.json").read_text())


def saved_tensors(folder):
    files = folder.glob("*.safetensors")
    return {key: tensor for file in files for key, tensor in safetensors.load_file(file).items()}
