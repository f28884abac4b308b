"""Producers' other spellings of the formats that we hold."""

import pytest
import torch
from support.checkpoints import (
    Checkpoint,
    check_logits,
    check_same_bits,
    check_weights,
    refused,
    saved_tensors,
)
from support.moe_checkpoints import EXPERTS, check_same_logits, per_expert, qwen
from support.reference import decode

import mxmm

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
