"""Tiny diffusion models as single files, and the dense twins that diffusers alone makes of them."""

import json
import re
from dataclasses import dataclass, field
from typing import NamedTuple

import pytest
import torch

import mxmm
from support.checkpoints import packed_layers, safetensors
from support.reference import decode

diffusers = pytest.importorskip("diffusers")
bfl = pytest.importorskip("diffusers.quantizers.bfl.utils")


class Family(NamedTuple):
    """`renames` turn diffusers' keys into the file's. Keys that then coincide are joined."""

    name: str
    config: dict
    renames: dict
    inputs: dict  # a tuple is the shape of a random tensor


_HEADS = {"attention_head_dim": 16, "num_attention_heads": 2}
_FLUX = {"num_layers": 1, "num_single_layers": 1, "in_channels": 32, "joint_attention_dim": 32}
_TOKENS = {"hidden_states": (1, 4, 32), "encoder_hidden_states": (1, 3, 32), "timestep": (1,)}
_WIDTHS = {"in_channels": "hidden_states"}  # the input whose last size each setting gives
_WIDTHS |= dict.fromkeys(["joint_attention_dim", "text_dim"], "encoder_hidden_states")
_IDS = {"img_ids": (4, 4), "txt_ids": (3, 4)}
_FLUX_KEYS = {
    "^x_embedder": "img_in",
    "^context_embedder": "txt_in",
    r"^time\w+\.timestep_embedder": "time_in",
    r"^time\w+\.text_embedder": "vector_in",
    r"_in\.linear_1": "_in.in_layer",
    r"_in\.linear_2": "_in.out_layer",
    r"^norm_out\.linear": "final_layer.adaLN_modulation.1",
    "^proj_out": "final_layer.linear",
    "^single_transformer_": "single_",
    r"^single_blocks\.0\.(attn\.to_(q|k|v|qkv_mlp_proj)|proj_mlp)\.": "single_blocks.0.linear1.",
    r"^single_blocks\.0\.(attn\.to_out|proj_out)": "single_blocks.0.linear2",
    r"^single_blocks\.0\.norm\.": "single_blocks.0.modulation.",
    r"^single_blocks\.0\.attn": "single_blocks.0",
    "^transformer_blocks": "double_blocks",
    r"attn\.to_[qkv]\.": "img_attn.qkv.",
    r"attn\.add_[qkv]_proj": "txt_attn.qkv",
    r"attn\.to_out\.0": "img_attn.proj",
    r"attn\.to_add_out": "txt_attn.proj",
    r"attn\.norm_added": "txt_attn.norm",
    r"\.attn\.norm": ".img_attn.norm",
    r"norm_q\.weight": "norm.query_norm.scale",
    r"norm_k\.weight": "norm.key_norm.scale",
    r"\.ff\.": ".img_mlp.",
    r"\.ff_context\.": ".txt_mlp.",
    r"mlp\.(linear_in|net\.0\.proj)": "mlp.0",
    r"mlp\.(linear_out|net\.2)": "mlp.2",
    r"\.norm1\.": ".img_mod.",
    r"\.norm1_context\.": ".txt_mod.",
    r"(mod|modulation\w*)\.linear\.": r"\1.lin.",
}
FAMILIES = {
    # diffusers' converter knows only the real width.
    "flux1": Family(
        "FluxTransformer2DModel",
        _FLUX | {"pooled_projection_dim": 32},
        _FLUX_KEYS,
        _TOKENS | {"pooled_projections": (1, 32), "img_ids": (4, 3), "txt_ids": (3, 3)},
    ),
    "flux2": Family(
        "Flux2Transformer2DModel",
        _HEADS
        | _FLUX
        | {"timestep_guidance_channels": 32, "axes_dims_rope": (4,) * 4, "guidance_embeds": False},
        _FLUX_KEYS,
        _TOKENS | _IDS,
    ),
    "flux3": Family(
        "Flux3Transformer2DModel",
        _HEADS | _FLUX | {"cond_in_channels": 32, "axes_dims_rope": (4,) * 4},
        {
            r"attn\.to_([qkv])\.": r"\1_proj.",
            r"attn\.to_out\.0": "attn_out",
            r"attn\.norm_q\.weight": "norm.query_norm.scale",
            r"attn\.norm_k\.weight": "norm.key_norm.scale",
            r"ff\.linear_": "mlp_",
            "^x_embedders": "emb_in",
            "^context_embedder": "txt_in",
            "^mode_blocks": "content_mode_blocks",
            "^single_transformer_": "single_",
            "^timestep_embedder.linear_1": "time_in.in_layer",
            "^timestep_embedder.linear_2": "time_in.out_layer",
            r"^norm_out\.linear": "final_layer.image.adaLN_modulation.1",
            r"\.linear\.": ".lin.",
            "^proj_out": "final_layer.image.linear",
        },
        _TOKENS | _IDS,
    ),
    "wan": Family(
        "WanTransformer3DModel",
        _HEADS | {"text_dim": 32, "ffn_dim": 64, "num_layers": 1, "rope_max_seq_len": 8},
        {
            r"^condition_embedder\.(\w+)_embedder\.linear_1": r"\1_embedding.0",
            r"^condition_embedder\.(\w+)_embedder\.linear_2": r"\1_embedding.2",
            r"^condition_embedder\.time_proj": "time_projection.1",
            "attn1": "self_attn",
            "attn2": "cross_attn",
            r"to_([qkvo])(ut\.0)?": r"\1",
            "^scale_shift_table": "head.modulation",
            "scale_shift_table": "modulation",
            "^proj_out": "head.head",
            r"net\.(\d)(\.proj)?": r"\1",
            "norm2": "norm3",
        },
        _TOKENS | {"hidden_states": (1, 16, 1, 4, 4)},
    ),
    "z_image": Family(
        "ZImageTransformer2DModel",
        {"dim": 96, "n_layers": 1, "n_refiner_layers": 1, "n_heads": 3, "n_kv_heads": 3}
        | {"cap_feat_dim": 32, "axes_dims": [8, 12, 12], "axes_lens": [64, 8, 8]},
        {
            r"^all_(\w+)\.2-1": r"\1",
            r"to_[qkv]\.": "qkv.",
            r"to_out\.0": "out",
            r"norm_([qk])": r"\1_norm",
        },
        {"x": [(16, 1, 4, 4)], "t": (1,), "cap_feats": [(3, 32)]},
    ),
    "qwen_image": Family(
        "QwenImageTransformer2DModel",
        _HEADS
        | {"num_layers": 1, "in_channels": 32, "joint_attention_dim": 32}
        | {"axes_dims_rope": (4, 6, 6)},
        {},
        _TOKENS | {"img_shapes": [[(1, 2, 2)]]},
    ),
    "minimax_h3": Family(
        "MiniMaxH3Transformer3DModel",
        _HEADS
        | dict.fromkeys(["num_layers", "num_refiner_layers", "rope_freq_dim"], 1)
        | dict.fromkeys(["hidden_size", "ffn_dim", "text_dim", "time_embed_dim"], 32)
        | {"in_channels": 8, "time_embed_hidden_dim": 32},
        {
            r"^transformer_|refiner_(?=blocks)": "",
            r"to_[qkv]\.": "qkv_proj.",
            r"to_out\.0": "out_proj",
            r"ff\.net\.0\.proj": "mlp.fc1",
            r"ff\.net\.2": "mlp.fc2",
            r"norm_([qk])": r"\1_norm",
            "^proj_in": "video_patch_proj",
            "^proj_out": "final_layer.video_out",
        },
        {f"{kind}hidden_states": (1, 2, 32) for kind in ("", "audio_", "encoder_")}
        | {"timestep": (1,), "position_ids": (6, 3), "timestep_indices": torch.zeros(6).long()}
        | {"token_tags": torch.arange(6) // 2, "video_indices": torch.tensor([0, 1])}
        | {"text_indices": torch.tensor([2, 3]), "audio_indices": torch.tensor([4, 5])},
    ),
}


def _swizzled(scales):
    """Tiles of 128 x 4, in each of which rows r, r + 32, r + 64 and r + 96 lie side by side."""
    rows, columns = scales.shape
    padded = torch.nn.functional.pad(scales, (0, -columns % 4, 0, -rows % 128))
    tiles = padded.view(len(padded) // 128, 4, 32, -1, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(padded.shape)


def spelt_out(weight, format, high_first=True, swizzles=True):
    """A weight's tensors by suffix as ComfyUI stores them, and its values."""
    multiple = {"nvfp4": 16, "mxfp8": 32}.get(format, 1)
    rows, columns = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -columns % multiple, 0, -rows % multiple))
    name = {"float8_e4m3fn": "fp8", "float8_e5m2": "fp8_e5m2"}.get(format, format)
    w = mxmm.quantize(padded, name)
    scales = _swizzled(w.scales) if swizzles and multiple > 1 else w.scales
    if format == "nvfp4":
        codes = w.codes % 16 * 16 + w.codes // 16 if high_first else w.codes
        parts = {"weight": codes, "weight_scale": scales.view(torch.float8_e4m3fn)}
        parts["weight_scale_2"] = w.global_scale
    elif format == "mxfp8":
        parts = {"weight": w.codes.view(torch.float8_e4m3fn), "weight_scale": scales}
    else:
        parts = {"weight": w.codes.view(getattr(torch, format)), "weight_scale": w.global_scale}
    return parts, decode(w)[:rows, :columns].float()


def comfy_kitchen(weight, format):
    """Likewise, from ComfyUI's own library."""
    tensor = pytest.importorskip("comfy_kitchen.tensor")
    is_fp8 = format.startswith("float8")
    layout = f"TensorCore{'FP8' if is_fp8 else format.upper()}Layout"
    options = {"dtype": getattr(torch, format)} if is_fp8 else {}
    packed = tensor.QuantizedTensor.from_float(weight, layout, **options)
    return packed.state_dict("weight"), packed.dequantize()


def black_forest_labs(weight, format):
    """Likewise, from diffusers' code for their files."""
    if format == "fp8r":
        parts = bfl.quantize_fp8r(weight)
        return {"weight": parts[0], "weight_scale": parts[1]}, bfl.dequantize_fp8r(*parts)
    parts = bfl.quantize_nvfp4(weight)
    named = dict(zip(["weight", "weight_scale", "weight_scale_2"], parts, strict=True))
    return named | {"input_scale": torch.tensor(0.01)}, bfl.dequantize_nvfp4(*parts)


def marker(description):
    return torch.tensor(list(json.dumps(description).encode()), dtype=torch.uint8)


@dataclass
class SingleFile:
    """`tensors` and `header` are the file's; `values` are what it means, under the same keys."""

    family: Family
    tensors: dict
    values: dict
    layers: dict = field(default_factory=dict)  # each packed one's description
    header: dict = field(default_factory=dict)

    @classmethod
    def dense(cls, name, **config):
        family, widths = FAMILIES[name], {_WIDTHS.get(key): size for key, size in config.items()}
        inputs = {k: (*v[:-1], widths[k]) if k in widths else v for k, v in family.inputs.items()}
        family = family._replace(config=family.config | config, inputs=inputs)
        with torch.device("meta"):
            state = getattr(diffusers, family.name)(**family.config).state_dict()
        shapes = {}
        for key, tensor in state.items():
            original = key
            for pattern, replacement in family.renames.items():
                original = re.sub(pattern, replacement, original)
            shapes[original] = (shapes.get(original, [0])[0] + len(tensor), *tensor.shape[1:])
        tensors = {key: torch.randn(shape) / shape[-1] ** 0.5 for key, shape in shapes.items()}
        return cls(family, tensors, dict(tensors))

    def pack(self, writer, *formats, says="header"):
        """Packs every matrix, in the formats by turns. `says` is "header", "markers" or None."""
        keys = [k for k, t in self.values.items() if k.endswith(".weight") and t.ndim == 2]
        for index, key in enumerate(keys):
            layer, format = key.removesuffix(".weight"), formats[index % len(formats)]
            parts, self.values[key] = writer(self.values[key], format)
            self.tensors |= {f"{layer}.{suffix}": part for suffix, part in parts.items()}
            if says == "header":
                self.layers[layer] = {"format": format}
            elif says == "markers":
                self.tensors[f"{layer}.comfy_quant"] = marker({"format": format})
        return self

    def write(self, folder):
        """Also a folder `config`. Returns the file."""
        config = {"_class_name": self.family.name, **self.family.config}
        (folder / "config").mkdir(exist_ok=True)
        (folder / "config" / "config.json").write_text(json.dumps(config))
        listed = {"format_version": "1.0", "layers": self.layers}
        header = {"_quantization_metadata": json.dumps(listed)} if self.layers else {}
        file = folder / "single.safetensors"
        file.unlink(missing_ok=True)  # an earlier model may map it
        tensors = {key: tensor.contiguous() for key, tensor in self.tensors.items()}
        safetensors.save_file(tensors, file, header | self.header or None)
        return file

    def load(self, folder, **options):
        options = {"config": folder / "config", "dtype": torch.float32, **options}
        return mxmm.from_pretrained(self.write(folder), **options)

    def twin(self, folder, **options):
        kind = getattr(diffusers, self.family.name)
        return kind.from_single_file(dict(self.values), config=str(folder / "config"), **options)

    def check(self, model, folder, dense=(), **options):
        """`model`, in fp32, has the twin's values and output. Only `dense` are not packed."""
        twin, layers = self.twin(folder, **options), packed_layers(model)
        linears = {n for n, m in twin.named_modules() if isinstance(m, torch.nn.Linear)}
        assert linears - layers.keys() == {*dense}
        state = model.state_dict()
        for key, expected in twin.state_dict().items():
            layer = layers.get(key.removesuffix(".weight"))
            found = state[key].double() if layer is None else decode(layer.weight).cpu()
            found = found.cpu() * getattr(layer, "pre_quant_scale", torch.ones(())).cpu()
            torch.testing.assert_close(found, expected.double(), rtol=2**-22, atol=0, msg=key)
        expected = run(twin, self.family)
        torch.testing.assert_close(run(model, self.family), expected, rtol=0, atol=1e-4)
        assert expected.std() > 0.05


@torch.no_grad()
def run(model, family):
    generator = torch.Generator().manual_seed(1)
    device = "cpu" if model.device.type == "meta" else model.device

    def made(spec):
        if isinstance(spec, tuple):
            return torch.rand(spec, generator=generator).to(device, model.dtype)
        if isinstance(spec, list):
            return [each if isinstance(each, list) else made(each) for each in spec]
        return spec.to(device)

    inputs = {name: made(spec) for name, spec in family.inputs.items()}
    with torch.backends.cudnn.flags(enabled=False):  # it would round fp32 convolutions to TF32
        return model(**inputs, return_dict=False)[0][0].cpu()
