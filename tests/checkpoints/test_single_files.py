"""ComfyUI's and Black Forest Labs' single files, against diffusers on their decoded values."""

import json
import shutil
from functools import partial

import pytest
import torch
from support.checkpoints import check_same_bits, packed_layers, quantized, safetensors
from support.paths import ROOT
from support.single_files import (
    FAMILIES,
    SingleFile,
    black_forest_labs,
    comfy_kitchen,
    diffusers,
    run,
    spelt_out,
)

import mxmm
from mxmm._checkpoints.tensors import Tensors
from mxmm.integrations.diffusers.single_file.layouts import LAYOUTS, Blocks, Wish, choose_layout

Flux2 = diffusers.Flux2Transformer2DModel
COMFY = ("nvfp4", "mxfp8", "float8_e4m3fn")
TINY = [name for name in FAMILIES if name != "flux1"]
PREFIX, QKV = "model.diffusion_model.", "double_blocks.0.img_attn.qkv"
# With these sizes, every swizzled scale has the shape of a plain one.
ALIGNED = {"num_attention_heads": 8, "joint_attention_dim": 128}
ALIGNED |= {"in_channels": 128, "timestep_guidance_channels": 128}
FIRST = "time_guidance_embed.timestep_embedder.linear_1"


def flux2(*formats, writer=spelt_out, says="header", **config):
    return SingleFile.dense("flux2", **config).pack(writer, *formats or ["nvfp4"], says=says)


def produced(family, writer):
    if writer is black_forest_labs:
        return SingleFile.dense(family).pack(writer, "nvfp4", "fp8r", says=None)
    return SingleFile.dense(family).pack(writer, *COMFY)


@pytest.fixture
def _registered(monkeypatch):
    """Other tests need diffusers as it was."""
    mixin = diffusers.FromOriginalModelMixin
    monkeypatch.setattr(mixin, "from_single_file", vars(mixin)["from_single_file"])
    monkeypatch.setattr("mxmm.integrations.transformers.quantizer.claim_dialects", lambda: None)
    mxmm.register()
    mxmm.register()


@pytest.mark.parametrize("family", TINY)
@pytest.mark.parametrize("writer", [spelt_out, comfy_kitchen, black_forest_labs])
def test_each_family_from_each_producer(tmp_path, family, writer):
    file = produced(family, writer)
    file.check(file.load(tmp_path), tmp_path)


@pytest.mark.parametrize("format", COMFY)
@pytest.mark.parametrize("says", ["header", "markers"])
@pytest.mark.parametrize("writer", [spelt_out, comfy_kitchen])
def test_each_format(tmp_path, format, says, writer, device):
    file = flux2(format, writer=writer, says=says, **ALIGNED)
    model = file.load(tmp_path, device_map=device)
    assert {each.device.type for each in model.state_dict().values()} == {device}
    file.check(model, tmp_path)


@pytest.mark.filterwarnings("ignore:.*load dense")
def test_a_file_that_comfy_kitchen_wrote(device):
    folder = ROOT / "tests/fixtures/comfy-kitchen"
    options = {"config": folder / "config", "dtype": torch.float32, "device_map": device}
    model = mxmm.from_pretrained(folder / "single.safetensors", **options)
    formats = {layer.format for layer in packed_layers(model).values()}
    assert formats == {"nvfp4", "mxfp8", "fp8", "fp8_e5m2"}
    expected = safetensors.load_file(folder / "output.safetensors")["output"]
    torch.testing.assert_close(run(model, FAMILIES["flux2"]), expected, rtol=0, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("writer", [comfy_kitchen, black_forest_labs])
def test_flux1(tmp_path, writer):
    file = produced("flux1", writer)
    file.check(file.load(tmp_path, layout=None if file.layers else "modelopt"), tmp_path)


def test_rows_that_are_interleaved(tmp_path):
    file = SingleFile.dense("minimax_h3").pack(spelt_out, "nvfp4")
    file.check(file.load(tmp_path, qkv_layout="interleaved"), tmp_path, qkv_layout="interleaved")


def test_rows_of_two_weights_keep_their_own_scales(tmp_path, monkeypatch):
    """No converter of this release joins weights, so one is added."""
    entry = diffusers.loaders.single_file_model.SINGLE_FILE_LOADABLE_CLASSES[Flux2.__name__]
    convert = entry["checkpoint_mapping_fn"]

    def joining(checkpoint, **_):
        halves = [checkpoint.pop(f"{name}.weight") for name in ("upper", "lower")]
        return convert(checkpoint | {"img_in.weight": torch.cat(halves)})

    monkeypatch.setitem(entry, "checkpoint_mapping_fn", joining)

    def halved(*formats):
        upper, lower = (file := SingleFile.dense("flux2")).tensors.pop("img_in.weight").chunk(2)
        file.values = file.tensors | {"upper.weight": upper, "lower.weight": lower * 9}
        return file.pack(spelt_out, *formats)

    file = halved("nvfp4")
    file.check(file.load(tmp_path), tmp_path)
    with pytest.raises(ValueError, match=r"upper.weight is a part of x_embedder.*cannot join"):
        halved("nvfp4", "mxfp8").load(tmp_path)


def test_padding(tmp_path):
    """Rows go, also where they would shift a cut. A padded K makes the layer dense."""
    file = SingleFile.dense("wan", text_dim=24, out_channels=3).pack(spelt_out, "nvfp4", "mxfp8")
    with pytest.warns(UserWarning, match="load dense.*text_embedder.linear_1"):
        model = file.load(tmp_path)
    file.check(model, tmp_path, dense=["condition_embedder.text_embedder.linear_1"])
    file = flux2(out_channels=5)  # without biases
    file.check(file.load(tmp_path), tmp_path)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fp8_that_was_only_cast(tmp_path, dtype, device):
    """Biases, norms and convolutions too."""
    file = SingleFile.dense("wan")
    file.tensors = {key: tensor.to(dtype) for key, tensor in file.tensors.items()}
    file.values = {key: tensor.float() for key, tensor in file.tensors.items()}
    file.check(file.load(tmp_path, device_map=device), tmp_path)
    model = file.load(tmp_path, dtype=None, device_map=device)
    assert (model.dtype, model.blocks[0].attn1.to_q.bias.dtype) == (torch.bfloat16,) * 2
    assert model.condition_embedder.time_embedder.linear_1.weight.dtype == torch.float32
    expected = run(file.twin(tmp_path), file.family)
    torch.testing.assert_close(run(model, file.family).float(), expected, rtol=0, atol=0.1)


def test_e5m2_does_not_become_the_models_dtype(tmp_path):
    file = flux2("float8_e5m2")
    with pytest.warns(UserWarning, match=f"load dense. {FIRST}: [^;]*$"):
        model = file.load(tmp_path)
    assert model.dtype == torch.float32
    file.check(model, tmp_path, dense=[FIRST])


@pytest.mark.parametrize(("size", "activations"), [(0, "fp8"), (2, None)])
def test_the_old_scaled_fp8(tmp_path, size, activations):
    file = SingleFile.dense("wan").pack(spelt_out, "float8_e4m3fn", says=None)
    codes = file.values["patch_embedding.weight"].to(torch.float8_e4m3fn)
    file.values["patch_embedding.weight"] = codes.float() * 0.5
    file.tensors = {k.replace("weight_scale", "scale_weight"): t for k, t in file.tensors.items()}
    file.tensors |= {
        "scaled_fp8": torch.zeros(size, dtype=torch.float8_e4m3fn),
        "patch_embedding.weight": codes,
        "patch_embedding.scale_weight": torch.tensor(0.5),
        "head.head.scale_input": torch.ones(()),
        "blocks.0.norm3.scale_weight": torch.ones(()),
    }
    file.check(file.load(tmp_path), tmp_path)
    layers = packed_layers(file.load(tmp_path, activations="fp8"))
    assert {layer.activations for layer in layers.values()} == {activations}


def test_a_file_of_a_whole_pipeline_as_comfyui_saves_it(tmp_path):
    file = flux2("nvfp4", "mxfp8")
    file.tensors = {PREFIX + k.replace("m.scale", "m.weight"): t for k, t in file.tensors.items()}
    file.tensors["text_encoders.t5.q.weight"] = torch.zeros(4, 4, dtype=torch.int8)
    file.layers = dict.fromkeys(["text_encoders.t5.q"], "int8_tensorwise") | file.layers
    file.layers[QKV] = file.layers[QKV]["format"]
    file.check(file.load(tmp_path), tmp_path)


def smoothed():
    file, scales = flux2(), 2.0 ** torch.randint(-2, 2, (32,))
    file.tensors[f"{QKV}.pre_quant_scale"] = scales
    file.values[f"{QKV}.weight"] = file.values[f"{QKV}.weight"] * scales
    return file


def test_pre_quant_scale_reaches_each_part_and_is_saved(tmp_path):
    file = smoothed()
    model = file.load(tmp_path)
    file.check(model, tmp_path)
    model.save_pretrained(tmp_path / "saved")
    file.check(mxmm.from_pretrained(tmp_path / "saved"), tmp_path)
    expected = run(model, file.family)
    model.transformer_blocks[0].attn.fuse_projections()
    assert torch.equal(run(model, file.family), expected)


def test_saving_keeps_the_bytes_and_the_layers_that_stay_wide(tmp_path, device):
    file = flux2(*COMFY)
    file.layers[QKV]["full_precision_matrix_mult"] = True
    model = file.load(tmp_path, dtype=torch.float16, activations="fp8", device_map=device)
    model.save_pretrained(tmp_path / "saved")
    loaded = mxmm.from_pretrained(tmp_path / "saved", dtype=torch.float16, device_map=device)
    check_same_bits(loaded.state_dict(), model.state_dict())
    for each in (model, loaded):
        wide = {name for name, layer in packed_layers(each).items() if not layer.activations}
        assert wide == {f"transformer_blocks.0.attn.to_{name}" for name in "qkv"}
    assert torch.equal(run(loaded, file.family), run(model, file.family))


def test_fusing_lora_and_dequantising(tmp_path):
    pytest.importorskip("peft")
    file = flux2()
    model, twin = file.load(tmp_path, fuse=True), file.twin(tmp_path)
    stem = "transformer.transformer_blocks.0.attn.to_q"
    lora = {
        f"{stem}.lora_A.weight": torch.randn(4, 32),
        f"{stem}.lora_B.weight": torch.randn(32, 4),
    }
    for each in (model, twin):
        each.load_lora_adapter(dict(lora))
    expected = run(twin, file.family)
    torch.testing.assert_close(run(model, file.family), expected, rtol=0, atol=1e-4)
    assert not packed_layers(mxmm.dequantize_model(model))
    torch.testing.assert_close(run(model, file.family), expected, rtol=0, atol=1e-4)


def test_codes_that_need_no_change_stay_in_the_files_map(tmp_path):
    file = flux2(writer=black_forest_labs, says=None)
    model = file.load(tmp_path)
    attention = model.transformer_blocks[0].attn
    q, k = attention.to_q.weight, attention.to_k.weight
    assert k.codes.data_ptr() == q.codes.data_ptr() + q.codes.nbytes
    before = k.dequantize()
    q.copy_(mxmm.quantize(torch.randn(32, 32) * 100, "nvfp4"))
    assert torch.equal(k.dequantize(), before)
    options = {"config": tmp_path / "config", "dtype": torch.float32, "disable_mmap": True}
    file.check(mxmm.from_pretrained(tmp_path / "single.safetensors", **options), tmp_path)


def test_device_maps(tmp_path):
    file = flux2()
    model = file.load(tmp_path, device_map="auto", max_memory={"cpu": "1GB"})
    file.check(model, tmp_path)
    places = {name: "disk" if "blocks" in name else "cpu" for name, _ in model.named_children()}
    offloaded = file.load(tmp_path, device_map=places, offload_folder=tmp_path / "offload")
    assert offloaded.transformer_blocks[0].attn.to_q.weight_codes.is_meta
    assert torch.equal(run(offloaded, file.family), run(model, file.family))


def test_a_dense_file_is_packed_as_it_loads(tmp_path):
    file = SingleFile.dense("flux2")
    with pytest.warns(UserWarning, match="no packed weight"):
        expected = quantized(file.load(tmp_path, dtype=torch.bfloat16), "nvfp4", skip=())
    model = file.load(tmp_path, dtype=None, quantization_config=mxmm.QuantConfig("nvfp4"))
    check_same_bits(model.state_dict(), expected.state_dict())
    assert {layer.weight.dtype for layer in packed_layers(model).values()} == {torch.bfloat16}


def test_a_link_and_a_config_that_diffusers_finds_itself(tmp_path, monkeypatch):
    """Both come from a cache of the hub that is made here."""
    file = flux2()
    written, cache = file.write(tmp_path), tmp_path / "cache"
    for repo, name, source in (
        ("someone--tiny", "fp4/flux.safetensors", written),
        (
            "black-forest-labs--FLUX.2-dev",
            "transformer/config.json",
            tmp_path / "config/config.json",
        ),
    ):
        root = cache / f"models--{repo}"
        for target in (root / "refs/main", root / "snapshots" / ("0" * 40) / name):
            target.parent.mkdir(parents=True)
        (root / "refs/main").write_text("0" * 40)
        shutil.copy(source, target)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    link = "https://huggingface.co/someone/tiny/blob/main/fp4/flux.safetensors"
    file.check(mxmm.from_pretrained(link, local_files_only=True, dtype=torch.float32), tmp_path)


def test_a_pipelines_folder_as_the_config(tmp_path):
    file = flux2()
    file.write(tmp_path)
    shutil.copytree(tmp_path / "config", tmp_path / "pipe" / "transformer")
    file.check(file.load(tmp_path, config=tmp_path / "pipe"), tmp_path)


def like_trained(writer, says):
    """Its rows differ in size."""
    file = SingleFile.dense("flux2", **ALIGNED)
    for values in file.values.values():
        values.mul_(2 ** (torch.rand(len(values), *[1] * (values.ndim - 1)) * 2 - 1))
    return file.pack(writer, "nvfp4", says=says)


def test_layouts_are_told_by_the_scales_values(tmp_path):
    file = like_trained(black_forest_labs, None)
    file.check(file.load(tmp_path), tmp_path)
    file = like_trained(black_forest_labs, "header")
    with pytest.raises(ValueError, match=r"weight_scale .* row by row.*layout='modelopt'"):
        file.load(tmp_path)
    file.check(file.load(tmp_path, layout="modelopt"), tmp_path)
    file = like_trained(spelt_out, None)
    with pytest.raises(ValueError, match="layout='comfyui' or 'modelopt_swizzled' to"):
        file.load(tmp_path)
    with pytest.raises(ValueError, match="several layouts"):
        file.load(tmp_path, quantization_config=diffusers.BFLQuantizationConfig())
    file.check(file.load(tmp_path, layout="comfyui"), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nvfp4", "mxfp8"])
@pytest.mark.parametrize("name", ["facebook/dinov2-small", "google/flan-t5-small"])
def test_trained_weights_show_the_order_of_their_scales(name, format):
    hub = pytest.importorskip("huggingface_hub")
    try:
        weights = safetensors.load_file(hub.hf_hub_download(name, "model.safetensors"))
    except OSError:
        pytest.skip(f"cannot get {name}")
    matrices = {k: w for k, w in weights.items() if w.ndim == 2 and w.shape[1] % 128 == 0}
    for swizzles in (False, True):
        scales = {
            key: spelt_out(w[:512], format, swizzles=swizzles)[0]["weight_scale"]
            for key, w in matrices.items()
        }
        tensors = Tensors(name, False, values=scales)
        blocks = [Blocks(key, *each.shape) for key, each in scales.items()]
        layout = choose_layout(tensors, blocks, False, [*LAYOUTS], Wish(None, False))
        assert layout.is_swizzled == swizzles


@pytest.mark.parametrize(
    ("writer", "layout"), [(spelt_out, "comfyui"), (black_forest_labs, "modelopt")]
)
def test_a_layout_that_cannot_be_told_is_refused(tmp_path, writer, layout):
    file = flux2(writer=writer, says=None, **ALIGNED)
    with pytest.raises(ValueError, match=r"single.safetensors: \S+weight_scale .* several layouts"):
        file.load(tmp_path)
    file.check(file.load(tmp_path, layout=layout), tmp_path)


@pytest.mark.parametrize("swizzles", [False, True])
def test_modelopts_export_is_not_taken_for_comfyuis(tmp_path, swizzles):
    file = flux2(writer=partial(spelt_out, high_first=False, swizzles=swizzles))
    file.header["quantization_config"] = json.dumps({"quant_algo": "NVFP4"})
    file.check(file.load(tmp_path), tmp_path)


@pytest.mark.usefixtures("_registered")
def test_diffusers_own_loader_after_register(tmp_path):
    options = {"config": str(tmp_path / "config"), "torch_dtype": torch.float32}
    hinted = options | {"quantization_config": diffusers.BFLQuantizationConfig()}
    file = flux2(*COMFY)
    for each in (options, hinted):  # the header counts for more than the hint
        file.check(Flux2.from_single_file(str(file.write(tmp_path)), **each), tmp_path)
    file = flux2(*COMFY, says="markers")
    file.check(Flux2.from_single_file(file.tensors, **options), tmp_path)
    file = flux2("nvfp4", "fp8r", writer=black_forest_labs, says=None)
    file.check(Flux2.from_single_file(file.write(tmp_path), **hinted), tmp_path)
    dense = str(SingleFile.dense("flux2").write(tmp_path))
    assert not hasattr(Flux2.from_single_file(dense, **options), "hf_quantizer")


@pytest.mark.usefixtures("_registered")
def test_a_pipeline_from_a_single_file(tmp_path):
    file = SingleFile.dense("z_image").pack(spelt_out, *COMFY, says="markers")
    written = str(file.write(tmp_path))
    absent = dict.fromkeys(["vae", "text_encoder", "tokenizer"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    pipeline = diffusers.ZImagePipeline(scheduler, transformer=file.twin(tmp_path), **absent)
    pipeline.save_pretrained(tmp_path / "pipe")
    options = {"config": str(tmp_path / "pipe"), "torch_dtype": torch.float32, **absent}
    file.check(diffusers.ZImagePipeline.from_single_file(written, **options).transformer, tmp_path)
