"""transformers' models whose own code reads `.weight`, packed and loaded, against dense twins."""

import copy

import pytest
import torch
from support.checkpoints import TOKENS, packed_layers, quantized, transformers
from support.reference import decode

import mxmm

pytestmark = pytest.mark.filterwarnings("error:quantize_model leaves")
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}


def twin(dense, packed):
    dense = copy.deepcopy(dense)
    for name, layer in packed_layers(packed).items():
        weight = dense.get_submodule(name).weight
        weight.data = decode(layer.weight).to(weight.dtype)
    return dense


def mamba():
    config = transformers.MambaConfig(
        vocab_size=64, hidden_size=32, num_hidden_layers=1, time_step_rank=16
    )
    return transformers.MambaModel(config), {"input_ids": TOKENS}, "layers.0.mixer.dt_proj"


def siglip():
    config = transformers.SiglipVisionConfig(
        **VISION, num_attention_heads=2, image_size=8, patch_size=4
    )
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8)}
    return transformers.SiglipVisionModel(config), inputs, "attention.out_proj"


def gemma4():
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    config = transformers.Gemma4VisionConfig(**VISION, **heads, patch_size=4, pooling_kernel_size=1)
    positions = torch.cartesian_prod(torch.arange(2), torch.arange(2))[None]
    inputs = {"pixel_values": torch.rand(1, 4, 48), "pixel_position_ids": positions}
    return transformers.Gemma4VisionModel(config), inputs, "patch_embedder.input_proj"


@pytest.mark.parametrize("make", [mamba, siglip, gemma4])
@torch.no_grad()
def test_they_compute_what_their_dense_twins_do(tmp_path, make):
    dense, inputs, read = make()
    packed = quantized(copy.deepcopy(dense.eval()), "fp8", skip=())
    assert any(name.endswith(read) for name in packed_layers(packed))
    packed.save_pretrained(tmp_path)
    expected = twin(dense, packed)(**inputs)
    for model in (packed, mxmm.from_pretrained(tmp_path)):
        found = model(**inputs)
        for key in {"last_hidden_state", "pooler_output"} & expected.keys():
            torch.testing.assert_close(found[key], expected[key], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "fp8_e5m2"])
@torch.no_grad()
def test_a_layer_that_the_model_keeps_in_fp32_stays_wide(tmp_path, format):
    torch.compiler.reset()
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=32, num_layers=1, num_heads=2)
    source = transformers.T5EncoderModel(config)
    source.encoder.block[0].layer[1].DenseReluDense.wo.weight.mul_(2e5)
    source.save_pretrained(tmp_path / "dense")
    load = transformers.T5EncoderModel.from_pretrained
    dense = load(tmp_path / "dense", dtype=torch.float16)
    packed = quantized(copy.deepcopy(dense), format, skip=())
    packed.save_pretrained(tmp_path / "packed")
    x = torch.randn(2, 5, 32, dtype=torch.float16)
    expected = twin(dense, packed).encoder.block[0].layer[1].DenseReluDense(x)
    assert expected.abs().max() > 65504
    for model in (
        packed,
        mxmm.from_pretrained(tmp_path / "packed", dtype=torch.float16),
        load(tmp_path / "dense", dtype=torch.float16, quantization_config=mxmm.QuantConfig(format)),
    ):
        layer = model.encoder.block[0].layer[1].DenseReluDense
        for call in (layer, torch.compile(layer, fullgraph=True, backend="eager")):
            torch.testing.assert_close(call(x), expected, rtol=0, atol=2e-3 * expected.abs().max())
