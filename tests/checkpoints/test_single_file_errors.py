"""A damaged or unknown single file gets an error that names the file and the key."""

import re

import pytest
import torch
from support.single_files import SingleFile, black_forest_labs, diffusers, marker, spelt_out

import mxmm

LAYER = "double_blocks.0.img_attn.qkv"


def flux2(format="nvfp4", says="header"):
    if format == "fp8r":
        return SingleFile.dense("flux2").pack(black_forest_labs, format, says=None)
    return SingleFile.dense("flux2").pack(spelt_out, format, says=says)


def refused(file, folder, *parts, **options):
    pattern = ".*".join(map(re.escape, ["single.safetensors", *parts]))
    with pytest.raises(ValueError, match=pattern):
        file.load(folder, **options)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp8", "float8_e4m3fn", "fp8r"])
def test_each_tensor_of_a_layer_missing_misshapen_and_mistyped(tmp_path, format):
    file = flux2(format)
    good = file.tensors
    for key in [key for key in good if key.startswith(LAYER)]:
        file.tensors = {other: good[other] for other in good if other != key}
        refused(file, tmp_path, f"{key} is missing")
        file.tensors = good | {key: torch.cat([torch.atleast_1d(good[key])] * 2)}
        refused(file, tmp_path, LAYER, "shape")
        file.tensors = good | {key: torch.ones(good[key].shape, dtype=torch.int32)}
        refused(file, tmp_path, f"{key} is torch.int32")


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{LAYER}.weight_scale_2", torch.tensor(float("nan")), "Inf or NaN"),
        (f"{LAYER}.weight", torch.zeros(96, 32), "is torch.float32"),
        (f"{LAYER}.weight", torch.zeros(96, 15, dtype=torch.uint8), "has shape"),
        (f"{LAYER}.weight", torch.zeros(2, 96, 16, dtype=torch.uint8), "must be a matrix"),
        (f"{LAYER}.weight", torch.zeros(0, 16, dtype=torch.uint8), "no values"),
        (f"{LAYER}.svdquant_lora_a", torch.zeros(4, 32), "is no part of a layer"),
        (f"{LAYER}.pre_quant_scale", torch.ones(31), "has 31 numbers for 32 inputs"),
        (f"{LAYER}.pre_quant_scale", torch.full([32], torch.inf), "finite"),
        ("single_blocks.0.norm.key_norm.scale", torch.ones(17), "has shape [17]"),
        ("single_blocks.0.norm.key_norm.scale", torch.ones(16).int(), "is torch.int32"),
    ],
)
def test_a_wrong_tensor(tmp_path, key, tensor, message):
    file = flux2()
    file.tensors[key] = tensor
    refused(file, tmp_path, key, message)


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ({"format": "int8_tensorwise"}, "format is 'int8_tensorwise'"),
        ({"format": "nvfp4", "convrot": True}, "convrot is True"),
        ({"group_size": 16}, "format is missing"),
        ([1], "must be an object"),
        ({"format": "mxfp8"}, "weight_scale_2 is no part"),
    ],
)
def test_a_wrong_description(tmp_path, description, message):
    file = flux2()
    file.layers[LAYER] = description
    refused(file, tmp_path, LAYER, message)
    file = flux2(says="markers")
    file.tensors[f"{LAYER}.comfy_quant"] = marker(description)
    refused(file, tmp_path, LAYER, message)


def test_json_that_is_not_valid(tmp_path):
    file = flux2(says="markers")
    file.tensors[f"{LAYER}.comfy_quant"] = torch.tensor([255, 123], dtype=torch.uint8)
    refused(file, tmp_path, f"{LAYER}.comfy_quant is not valid JSON")
    file.header["_quantization_metadata"] = '{"layers": '
    refused(file, tmp_path, "_quantization_metadata is not valid JSON")


def test_integers_and_scales_beside_a_dense_weight(tmp_path):
    file = SingleFile.dense("flux2")
    file.tensors[f"{LAYER}.weight_scale"] = torch.tensor(0.5)
    refused(file, tmp_path, f"{LAYER}.weight_scale belongs to a weight that is torch.float32")
    file.tensors[f"{LAYER}.weight"] = torch.zeros(96, 32, dtype=torch.int8)
    refused(file, tmp_path, f"{LAYER}.weight is torch.int8")


def test_a_whole_layer_missing(tmp_path):
    file = flux2()
    file.tensors = {key: t for key, t in file.tensors.items() if not key.startswith("txt_in")}
    refused(file, tmp_path, "context_embedder.weight (as diffusers names it) is missing")


def test_a_key_that_the_converter_does_not_know(tmp_path):
    file = flux2()
    file.tensors["single_blocks.0.extra.weight"] = torch.zeros(3)
    refused(file, tmp_path, "cannot convert", "'extra' is missing or unknown")


def test_the_config_of_another_model(tmp_path):
    file = flux2()
    refused(file, tmp_path, "single_blocks.0.linear2.weight has no place", num_single_layers=0)
    refused(file, tmp_path, "final_layer.linear.weight gives", "[32, 32]", out_channels=24)
    refused(file, tmp_path, "txt_in.weight gives", "needs [32, 16]", joint_attention_dim=16)


def test_a_model_that_diffusers_does_not_recognise(tmp_path):
    file = SingleFile.dense("qwen_image").pack(spelt_out, "nvfp4")
    refused(file, tmp_path, "knows no model with the key img_in.bias", "`config`", config=None)


def test_a_truncated_and_a_missing_file(tmp_path):
    written = flux2().write(tmp_path)
    written.write_bytes(written.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"single.safetensors is truncated in \S+weight"):
        mxmm.from_pretrained(written)
    with pytest.raises(FileNotFoundError, match=r"absent\.safetensors"):
        mxmm.from_pretrained(tmp_path / "absent.safetensors")


def test_wrong_arguments(tmp_path):
    file, config = flux2(), mxmm.QuantConfig("fp8")
    refused(file, tmp_path, "weight is quantised already", quantization_config=config)
    with pytest.raises(ValueError, match="weight is quantised already"):
        diffusers.Flux2Transformer2DModel.from_single_file(
            flux2("fp8r").tensors, config=str(tmp_path / "config"), quantization_config=config
        )
    with pytest.raises(ValueError, match="layout is 'bfl'; it must be"):
        file.load(tmp_path, layout="bfl")
    with pytest.raises(TypeError, match=r"dtype is torch\.int8"):
        file.load(tmp_path, dtype=torch.int8)
    with pytest.raises(TypeError, match="output_loading_info"):
        file.load(tmp_path, output_loading_info=True)


@pytest.mark.parametrize(
    ("config", "says"), [('{"method": "other"}', "header"), ('{"quant_algo": "NVFP4"}', "markers")]
)
def test_descriptions_from_two_producers(tmp_path, config, says):
    file = flux2(says=says)
    file.header["quantization_config"] = config
    refused(file, tmp_path, "several layouts", "layout='comfyui' or 'modelopt_swizzled'")
    file.check(file.load(tmp_path, layout="comfyui"), tmp_path)
    file.header["quantization_config"] = "null"
    file.check(file.load(tmp_path), tmp_path)


@pytest.mark.parametrize("name", ["weight_quantizer._scale", "weight.scale"])
def test_fp8_whose_scales_lie_a_level_further_down(tmp_path, name):
    file = SingleFile.dense("qwen_image").pack(spelt_out, "float8_e4m3fn", says=None)
    file.tensors["img_in.input_quantizer._amax"] = torch.ones(())
    file.check(file.load(tmp_path), tmp_path)
    file.tensors = {key.replace("weight_scale", name): t for key, t in file.tensors.items()}
    refused(file, tmp_path, f"{name} is no part of a layer in fp8")


def test_scaled_fp8_that_has_lost_all_its_scales(tmp_path):
    file = flux2("float8_e4m3fn", says=None)
    file.tensors = {key: t for key, t in file.tensors.items() if "weight_scale" not in key}
    file.tensors["scaled_fp8"] = torch.zeros(0, dtype=torch.float8_e4m3fn)
    refused(file, tmp_path, "scale_weight is missing")


def test_a_weight_that_the_converter_drops(tmp_path):
    file = SingleFile.dense("flux3")
    file.values["repa_projectors.0.weight"] = torch.randn(32, 32)
    with pytest.warns(UserWarning, match=r"leaves these .*Model: repa_projectors\.0\.weight$"):
        file.pack(spelt_out, "nvfp4").load(tmp_path)


def test_activations_that_do_not_fit_a_layer(tmp_path):
    file = SingleFile.dense("flux2", joint_attention_dim=48).pack(spelt_out, "nvfp4")
    refused(file, tmp_path, "txt_in.weight", "multiple of 32", activations="mxfp8")
