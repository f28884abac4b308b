"""Producers' other spellings of the formats that we hold."""

import copy
import pickle

import pytest
import torch
from support.checkpoints import (
    DOWN,
    Checkpoint,
    check_logits,
    check_same_bits,
    check_weights,
    packed_layers,
    refused,
    saved_config,
    saved_tensors,
)
from support.moe_checkpoints import EXPERTS, check_same_logits, per_expert, qwen
from support.reference import decode

import mxmm

GATE, UP = DOWN.replace("down", "gate"), DOWN.replace("down", "up")
FP4 = {"dtype": "fp4", "qscheme": "per_group", "group_size": 16, "ch_axis": -1}
SCALES = {"dtype": "fp8_e4m3", "qscheme": "per_tensor", "is_scale_quant": True}
BLOCKS = {"dtype": "fp8_e4m3", "qscheme": "per_block", "block_size": [128, 128]}


def load(folder):
    return mxmm.from_pretrained(folder, dtype=torch.float32)


def as_quark(checkpoint, weight, old, new):
    layer = {"weight": weight}
    checkpoint.config["quantization_config"] = {
        "quant_method": "quark",
        "global_quant_config": layer,
    }
    checkpoint.tensors = {key.replace(old, new): t for key, t in checkpoint.tensors.items()}
    return checkpoint


@pytest.mark.parametrize(
    ("like", "weight", "old", "new"),
    [
        ("modelopt nvfp4", [FP4, SCALES], "input_scale", "input_scale_2"),
        ("block fp8", BLOCKS, "weight_scale_inv", "weight_scale"),
    ],
)
def test_quark(tmp_path, like, weight, old, new):
    checkpoint = as_quark(Checkpoint(like), weight, old, new)
    model = load(checkpoint.write(tmp_path / "published"))
    check_weights(model, checkpoint.weights)
    check_logits(model, checkpoint.model, checkpoint.weights)
    mxmm.save_pretrained(model, tmp_path / "saved")
    check_weights(load(tmp_path / "saved"), checkpoint.weights)


@pytest.mark.parametrize(
    ("weight", "key"),
    [
        ([{**FP4, "group_size": 32}, SCALES], "weight[0].group_size"),
        ([FP4, {**SCALES, "is_scale_quant": False}], "weight[1].is_scale_quant"),
        ([SCALES, {**FP4, "dtype": "int4"}], "weight is"),
        ({**BLOCKS, "block_size": [64, 64]}, "weight.block_size"),
    ],
)
def test_quarks_other_stages_and_blocks_are_refused(tmp_path, weight, key):
    refused(as_quark(Checkpoint(), weight, "", "").write(tmp_path), "config.json: ", key)


def with_blocks_of_32(checkpoint):
    """Keeps every other scale, and returns the values that this gives each layer."""
    checkpoint.quantization.update(quant_algo="W4A8_NVFP4_FP8", group_size=32)
    tensors, values = checkpoint.tensors, {}
    for key in [key for key in tensors if key.endswith(".weight_scale")]:
        layer = key.removesuffix(".weight_scale")
        scales = tensors[key] = tensors[key][:, ::2].contiguous()
        ones = torch.ones(len(scales), 2 * scales.shape[1]).to(scales.dtype).view(torch.uint8)
        codes = decode(mxmm.QTensor("nvfp4", tensors[f"{layer}.weight"], ones))
        blocks = codes.unflatten(1, (-1, 32)) * scales.double()[..., None]
        values[layer] = blocks.flatten(1) * tensors[f"{key}_2"]
    return values


def test_nvfp4_in_blocks_of_32(tmp_path):
    checkpoint = Checkpoint(skip=["lm_head", "q_proj", "k_proj", "gate_proj"])
    values = with_blocks_of_32(checkpoint)
    folder = checkpoint.write(tmp_path / "published")
    check_weights(load(folder), values)
    mxmm.save_pretrained(mxmm.from_pretrained(folder), tmp_path / "saved")
    check_same_bits(saved_tensors(tmp_path / "saved"), checkpoint.tensors)


def test_experts_in_blocks_of_32(tmp_path):
    checkpoint = per_expert("modelopt nvfp4", qwen())
    values, dense = with_blocks_of_32(checkpoint), checkpoint.model.get_submodule(EXPERTS)
    for expert in range(3):
        gate, up, down = (values[f"{EXPERTS}.{expert}.{r}_proj"] for r in ("gate", "up", "down"))
        dense.gate_up_proj.data[expert], dense.down_proj.data[expert] = torch.cat([gate, up]), down
    check_same_logits(load(checkpoint.write(tmp_path)), checkpoint.model)


def test_awqs_input_scales(tmp_path):
    checkpoint = Checkpoint(skip=["lm_head", "k_proj", "v_proj", "gate_proj"])
    checkpoint.quantization["quant_algo"] = "NVFP4_AWQ"
    checkpoint.pack(GATE, "modelopt nvfp4")
    checkpoint.tensors[f"{GATE}.weight_scale_2"] = checkpoint.tensors[
        f"{UP}.weight_scale_2"
    ].clone()
    parts = [checkpoint.tensors[f"{GATE}.weight{part}"] for part in ("", "_scale", "_scale_2")]
    values = {**checkpoint.weights, GATE: decode(mxmm.QTensor("nvfp4", *parts))}
    for name in (UP, DOWN):
        scales = (0.5 + torch.rand(values[name].shape[1])).bfloat16()
        checkpoint.tensors[f"{name}.pre_quant_scale"] = scales
        values[name] = values[name] * scales
    folder = checkpoint.write(tmp_path / "published")
    mxmm.save_pretrained(mxmm.from_pretrained(folder), tmp_path / "kept")
    check_same_bits(saved_tensors(tmp_path / "kept"), checkpoint.tensors)

    model = mxmm.from_pretrained(folder, dtype=torch.float32, fuse=True)
    check_logits(model, checkpoint.model, values)
    assert packed_layers(model)[GATE]._joined is None
    weight = model.get_submodule(DOWN).weight
    x = torch.ones(2, weight.shape[1])
    torch.save(weight, tmp_path / "weight.pt")
    for unscaled in (
        lambda: torch.nn.functional.linear(x, weight),
        lambda: x @ weight.float().T,
        lambda: torch.empty(weight.shape).copy_(weight),
        lambda: mxmm.linear(x, weight),
        lambda: mxmm.matmul(x, weight.mT),
        weight.dequantize,
        lambda: mxmm.linear(x, copy.copy(weight)),
        lambda: mxmm.linear(x, copy.deepcopy(weight)),
        lambda: x @ pickle.loads(pickle.dumps(weight.mT)),
        lambda: mxmm.linear(x, torch.load(tmp_path / "weight.pt", weights_only=False)),
    ):
        with pytest.raises(TypeError, match="pre_quant_scale"):
            unscaled()
    mxmm.save_pretrained(model, tmp_path / "converted", keep_unused=False)
    assert saved_config(tmp_path / "converted")["quantization_config"]["quant_method"] == "mxmm"
    check_logits(load(tmp_path / "converted"), checkpoint.model, values)
    check_logits(mxmm.dequantize_model(model), checkpoint.model, values)
