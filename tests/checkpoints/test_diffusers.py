"""diffusers models: saving, loading, quantising on the way, fusing and LoRA."""

import copy
import io
import subprocess
import sys

import pytest
import torch
from support.checkpoints import check_same_bits, packed_layers, quantized, safetensors
from support.reference import decode

import mxmm

diffusers = pytest.importorskip("diffusers")
Flux = diffusers.FluxTransformer2DModel


def flux(layers=1):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 4, 8)}
    inputs = {"in_channels": 32, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    return Flux(num_layers=layers, num_single_layers=layers, **sizes, **inputs).eval()


def packed_flux(format="nvfp4", **options):
    return quantized(flux(), format, **{"skip": (), **options})


@torch.no_grad()
def run(model):
    generator = torch.Generator().manual_seed(1)
    shapes = {"hidden_states": (1, 4, 32), "encoder_hidden_states": (1, 3, 32), "img_ids": (4, 3)}
    shapes |= {"pooled_projections": (1, 32), "timestep": (1,), "txt_ids": (3, 3)}
    device = "cpu" if model.device.type == "meta" else model.device
    inputs = {name: torch.rand(shape, generator=generator) for name, shape in shapes.items()}
    return model(**{name: x.to(device, model.dtype) for name, x in inputs.items()}).sample.cpu()


def pipeline(transformer):
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(scheduler=scheduler, transformer=transformer, **absent), absent


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block", "mxfp8_e5m2", "mxfp6_e3m2"])
def test_saving_and_loading(tmp_path, format, device):
    model = packed_flux(format, activations="fp8").bfloat16().to(device)
    model.save_pretrained(tmp_path)
    mxmm.save_pretrained(model, tmp_path, max_shard_size="20KB")
    assert not (tmp_path / "diffusion_pytorch_model.safetensors").exists()
    for load in (mxmm.from_pretrained, Flux.from_pretrained):
        loaded = load(tmp_path, torch_dtype=torch.bfloat16, device_map=device)
        check_same_bits(loaded.state_dict(), model.state_dict())
        assert torch.equal(run(loaded), run(model))
    assert packed_layers(loaded.half())["proj_out"].weight.dtype == torch.float16
    loaded = mxmm.from_pretrained(tmp_path, activations=None)
    assert {layer.activations for layer in packed_layers(loaded).values()} == {None}


def test_offloading_to_a_disk_keeps_fp32_scales(tmp_path):
    model = packed_flux().bfloat16()
    model.save_pretrained(tmp_path / "model")
    places = {name: "disk" if "blocks" in name else "cpu" for name, _ in model.named_children()}
    options = {"device_map": places, "offload_folder": tmp_path / "offload"}
    loaded = mxmm.from_pretrained(tmp_path / "model", torch_dtype=torch.bfloat16, **options)
    assert loaded.transformer_blocks[0].attn.to_q.weight_codes.is_meta
    assert torch.equal(run(loaded), run(model))


def test_a_pipeline_a_part_and_a_folder_without_a_config(tmp_path):
    model = flux()
    quantized(model.transformer_blocks, "nvfp4", skip=())
    pipe, absent = pipeline(model)
    pipe.save_pretrained(tmp_path / "pipe")
    mxmm.save_pretrained(model, tmp_path / "pipe" / "transformer")
    loaded = diffusers.FluxPipeline.from_pretrained(tmp_path / "pipe", **absent).transformer
    check_same_bits(loaded.state_dict(), model.state_dict())
    Flux.save_pretrained(model, tmp_path / "bare")  # as version 1 left them
    check_same_bits(mxmm.from_pretrained(tmp_path / "bare").state_dict(), model.state_dict())


@pytest.mark.slow
def test_diffusers_alone_raises(tmp_path):
    packed_flux().save_pretrained(tmp_path)
    code = "import sys, diffusers; diffusers.FluxTransformer2DModel.from_pretrained(sys.argv[1])"
    result = subprocess.run(
        [sys.executable, "-c", code, tmp_path], capture_output=True, text=True, check=False
    )
    assert "Unknown quantization type, got mxmm" in result.stderr


def test_a_save_that_would_not_load_replaces_nothing(tmp_path):
    model = packed_flux()
    model.save_pretrained(tmp_path)
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(TypeError, match="main safetensors"):
        model.save_pretrained(tmp_path, variant="fp16")
    model.fuse_qkv_projections()
    with pytest.raises(ValueError, match=r"would not load.*to_.*qkv"):
        model.save_pretrained(tmp_path)
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == before


def test_quantising_while_loading(tmp_path, device):
    flux().save_pretrained(tmp_path, max_shard_size="10KB")
    options = {"torch_dtype": torch.bfloat16, "device_map": device}
    expected = quantized(Flux.from_pretrained(tmp_path, **options), "nvfp4", skip="proj_out")
    config = mxmm.QuantConfig("nvfp4", skip="proj_out")
    for load in (Flux.from_pretrained, mxmm.from_pretrained):
        found = load(tmp_path, quantization_config=config, **options)
        check_same_bits(found.state_dict(), expected.state_dict())
    found.save_pretrained(tmp_path / "packed")
    found.dequantize().save_pretrained(tmp_path / "dense")
    assert not packed_layers(Flux.from_pretrained(tmp_path / "dense"))
    check_same_bits(
        mxmm.from_pretrained(tmp_path / "packed", **options).state_dict(), expected.state_dict()
    )


def test_a_pipeline_quantises_a_component(tmp_path):
    pipe, absent = pipeline(flux())
    pipe.save_pretrained(tmp_path)
    config = diffusers.PipelineQuantizationConfig(
        quant_mapping={"transformer": mxmm.QuantConfig("fp8")}
    )
    loaded = diffusers.FluxPipeline.from_pretrained(tmp_path, quantization_config=config, **absent)
    expected = quantized(pipe.transformer, "fp8", skip=())
    check_same_bits(loaded.transformer.state_dict(), expected.state_dict())


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
def test_fused_projections_stay_packed(format, device):
    model = packed_flux(format).to(device)
    expected = run(model)
    model.fuse_qkv_projections()
    attention = model.transformer_blocks[0].attn
    assert type(attention.to_qkv) is type(attention.to_added_qkv) is mxmm.nn.Linear
    torch.testing.assert_close(run(model), expected, rtol=0, atol=1e-5)
    model.unfuse_qkv_projections()
    assert torch.equal(run(model), expected)


def sd3():
    """Its attention is of diffusers' older kind, whose processor says if it is fused."""
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "sample_size": 4}
    inputs = {"joint_attention_dim": 32, "caption_projection_dim": 32, "pooled_projection_dim": 32}
    return diffusers.SD3Transformer2DModel(num_layers=2, **sizes, **inputs).eval()


@torch.no_grad()
def run_sd3(model):
    generator = torch.Generator().manual_seed(1)
    shapes = (1, 16, 4, 4), (1, 3, 32), (1, 32), (1,)
    return model(*(torch.rand(shape, generator=generator) for shape in shapes)).sample


def add_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(2)
    targets = ["transformer_blocks.0.attn.to_v"]
    model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False))


GENERATIONS = pytest.mark.parametrize(("build", "step"), [(flux, run), (sd3, run_sd3)])


@GENERATIONS
@pytest.mark.parametrize("odd", ["format", "dense", "activations", "adapter"])
def test_fusing_passes_over_an_attention_whose_layers_differ(build, step, odd):
    model = quantized(build(), "nvfp4", skip="pos_embed")
    first, last = (each for each in model.modules() if hasattr(each, "to_v"))
    if odd == "adapter":
        add_lora(model)
    elif odd == "activations":
        first.to_q.activations = "fp8"
    else:
        dense = torch.nn.Linear(32, 32)
        first.to_v = dense if odd == "dense" else mxmm.nn.Linear.from_linear(dense, "fp8")
    expected = step(model)
    model.fuse_qkv_projections()
    assert not hasattr(first, "to_qkv")
    assert type(last.to_qkv) is mxmm.nn.Linear
    torch.testing.assert_close(step(model), expected, rtol=0, atol=1e-5)


@GENERATIONS
def test_an_adapter_that_fused_layers_would_miss_is_refused(build, step):
    model = quantized(build(), "nvfp4", skip="pos_embed")
    plain, twin = step(model), copy.deepcopy(model)
    model.fuse_qkv_projections()
    for each in (model, twin):
        add_lora(each)
    assert not torch.allclose(step(twin), plain, rtol=0, atol=1e-4)
    with pytest.raises(ValueError, match="to_v after fuse_qkv_projections"):
        step(model)
    model.unfuse_qkv_projections()
    assert torch.equal(step(model), step(twin))
    model.fuse_qkv_projections()
    torch.testing.assert_close(step(model), step(twin), rtol=0, atol=1e-5)


def graphs_when_fused(model):
    torch.compiler.reset()
    expected, graphs = run(model), []
    model.fuse_qkv_projections()
    model.compile_repeated_blocks(backend=lambda graph, _: graphs.append(graph) or graph)
    torch.testing.assert_close(run(model), expected, rtol=0, atol=1e-5)
    return len(graphs)


@pytest.mark.slow
def test_compiled_blocks_share_graphs_and_notice_a_later_adapter():
    dense = graphs_when_fused(flux(layers=3))
    model = quantized(flux(layers=3), "nvfp4", skip=())
    assert graphs_when_fused(model) == dense < 6
    add_lora(model)
    with pytest.raises(ValueError, match="to_v after fuse_qkv_projections"):
        run(model)


def test_offloaded_layers_are_not_fused_and_take_no_adapter(tmp_path):
    whole = packed_flux()
    whole.save_pretrained(tmp_path)
    places = {name: "disk" if "blocks" in name else "cpu" for name, _ in whole.named_children()}
    model = mxmm.from_pretrained(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    model.fuse_qkv_projections()
    assert torch.equal(run(model), run(whole))
    add_lora(model)
    with pytest.raises(ValueError, match=r"transformer_blocks\.0\.attn\.to_v has no values"):
        run(model)


def test_lora_weights_load_as_on_a_dense_twin(tmp_path):
    pytest.importorskip("peft")
    dense = flux()
    model = quantized(copy.deepcopy(dense), "nvfp4", skip=())
    for name, layer in packed_layers(model).items():
        dense.get_submodule(name).weight.data = decode(layer.weight).float()
    plain, stem = run(model), "transformer.transformer_blocks.0.attn.to_q"
    for name in ("first", "second"):
        lora = {
            f"{stem}.lora_A.weight": torch.randn(4, 32),
            f"{stem}.lora_B.weight": torch.randn(32, 4),
        }
        safetensors.save_file(lora, tmp_path / f"{name}.safetensors")
        for each in (model, dense):
            pipeline(each)[0].load_lora_weights(tmp_path / f"{name}.safetensors", adapter_name=name)
        torch.testing.assert_close(run(model), run(dense), rtol=0, atol=1e-4)
    assert not torch.allclose(run(model), plain, rtol=0, atol=1e-3)


def test_its_state_dict_is_an_ordinary_one():
    model, file = packed_flux(), io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    state = torch.load(file, weights_only=True)
    check_same_bits(state, torch.nn.Module.state_dict(model))
    other = packed_flux()
    other.load_state_dict(model.state_dict())
    assert torch.equal(run(other), run(model))
