"""The tiny model of each family, in the layout that it is published in."""

import copy

import torch

from support.checkpoints import DIALECTS
from support.families import Published, spelt

E4M3, E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
ONE_EXPERT = r"experts\.\d+\.\w+"
NVFP4, FP8, BLOCKS = (DIALECTS[name][1] for name in ("modelopt nvfp4", "modelopt fp8", "block fp8"))


def _deepseek_v4(folder, experts, **config):
    files = Published("deepseek_v4", folder, {**BLOCKS, "scale_fmt": "ue8m0", **config}, "model.")
    files.config["expert_dtype"] = "fp4"
    files.pack(ONE_EXPERT, *experts)
    for key in files.keys(r"(attn\.(wq_a|wq_b|wkv|wo_a|wo_b)|shared_experts\.w\d)\.weight"):
        rows, columns = files.values[key].shape
        scales = 2.0 ** torch.randint(-7, -4, (-(-rows // 128), -(-columns // 128)))
        codes = torch.randn(rows, columns).to(E4M3)
        spread = torch.kron(scales, torch.ones(128, 128))[:rows, :columns]
        files.values[key] = codes.float() * spread
        files.tensors |= {key: codes, key.replace("weight", "scale"): scales.to(E8M0)}
    files.tensors["mtp.0.ffn.experts.0.w1.scale"] = torch.ones(4, 4).to(E8M0)
    return files


def deepseek_v4(folder):
    def spell(w):
        return {"weight": w.codes.view(torch.int8), "scale": w.scales.view(E8M0)}

    return _deepseek_v4(folder, ("mxfp4", spell))


def deepseek_v4_nvfp4(folder):
    layers = {"layers.0.ffn.experts": {"quant_algo": "NVFP4", "group_size": 16}}
    mixed = {"quant_algo": "MIXED_PRECISION", "moe_quant_algo": "NVFP4", "quantized_layers": layers}
    return _deepseek_v4(folder, spelt("modelopt nvfp4"), **mixed)


def glm5_next(folder):
    files = Published("glm5_next", folder, BLOCKS)
    files.pack(rf"{ONE_EXPERT}|shared_experts\.\w+|o_proj", *spelt("block fp8"))
    return files


def minimax_m3(folder):
    files = Published("minimax_m3", folder, {**NVFP4, "quant_algo": "MIXED_PRECISION"})
    layers = files.config["quantization_config"]["quantized_layers"] = {}
    others = r"language_model.*(mlp|shared_experts|self_attn)\.\w+_proj"
    for pattern, algorithm in ((ONE_EXPERT, "NVFP4"), (others, "MXFP8")):
        for key in files.keys(rf"{pattern}\.weight$"):
            layers[key.removesuffix(".weight")] = {"quant_algo": algorithm}
        files.pack(pattern, *spelt(f"modelopt {algorithm.lower()}"))
    return files


def minimax_m3_nvfp4(folder):
    """Gate and up, which transformers joins, have different global scales."""
    files = Published("minimax_m3", folder, NVFP4)
    files.pack(ONE_EXPERT, *spelt("modelopt nvfp4"))
    files.shares = False
    files.pack(r"shared_experts\.\w+", *spelt("modelopt nvfp4"))
    return files


def gemma4(folder):
    files = Published("gemma4", folder, NVFP4)
    files.pack_apart(*spelt("modelopt nvfp4"))
    return files


def nemotron_nano(folder, name="nemotron_nano"):
    files = Published(name, folder, NVFP4)
    files.pack(rf"{ONE_EXPERT}|mixer\.(in|out)_proj|shared_experts\.\w+", *spelt("modelopt nvfp4"))
    return files


def nemotron_super(folder):
    return nemotron_nano(folder, "nemotron_super")


def qwen3_vl(folder):
    files = Published("qwen3_vl", folder, BLOCKS)
    for key in files.keys(r"experts\.\w+_proj$"):  # the twin is as the module holds them
        files.values[key] = files.values[key].reshape(3, 256, -1)
    files.pack_stacked(
        "fp8_block", lambda w: {"": w.codes.view(E4M3).mT, "_scale_inv": w.scales.mT}, False
    )
    return files


def mistral4(folder):
    config = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    files = Published("mistral4", folder, config)

    def spell(w):
        parts = {"": w.codes.view(E4M3), "_scale_inv": w.global_scale.reshape(3, 1, 1)}
        return {**parts, "_activation_scale": torch.ones(3)}

    files.pack_stacked("fp8", spell, False)
    return files


def _modelopt_stacked(name, folder, config, format, global_scale):
    def spell(w):
        if format == "fp8":
            scale = w.global_scale.flatten(1) if global_scale == "row" else global_scale
            return {"": w.codes.view(E4M3).mT, "_weight_scale": scale}
        scales = {"_weight_scale": w.scales.view(E4M3).mT, "_weight_scale_2": global_scale}
        return {"": w.codes.mT, **scales, "_input_scale": torch.tensor(0.5)}

    files = Published(name, folder, config)
    files.pack_stacked(format, spell, True, global_scale)
    return files


def llama4_scout(folder):
    return _modelopt_stacked("llama4", folder, FP8, "fp8", torch.tensor(0.005))


def llama4_by_channel(folder):
    config = {**FP8, "quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}
    return _modelopt_stacked("llama4", folder, config, "fp8", "row")


def llama4_nvfp4(folder):
    return _modelopt_stacked("llama4", folder, NVFP4, "nvfp4", torch.tensor(0.001))


def gpt_oss_modelopt(folder):
    return _modelopt_stacked("gpt_oss", folder, NVFP4, "nvfp4", torch.tensor(0.001))


def llama4_maverick(folder):
    config = copy.deepcopy(DIALECTS["compressed-tensors nvfp4"][1]) | {"format": "float-quantized"}
    config["config_groups"]["group_0"]["weights"].update(num_bits=8, strategy="channel")
    files = Published("llama4", folder, config)

    def spell(w):
        scales = w.global_scale.expand(w.shape[0], 1)
        return {"weight": w.codes.view(E4M3), "weight_scale": scales}

    files.pack_apart("fp8", spell, is_turned=True)
    return files


def kimi(folder):
    files = Published("kimi", folder, NVFP4)
    files.config["architectures"] = ["KimiK25ForConditionalGeneration"]
    files.pack(ONE_EXPERT, *spelt("modelopt nvfp4"))
    return files
