"""Tiny models of published families, in the files that their producers write.

Each comes with a twin: a dense folder of the values that `reference.decode` finds in those files.
"""

import copy
import json
import re

import pytest
import torch

import mxmm
from support.checkpoints import DIALECTS, SIZES, TOKENS, safetensors, transformers
from support.reference import decode

_ROUTED = {"n_routed_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
_LOCAL = {"num_local_experts": 3, "num_experts_per_tok": 2}
_LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16, "qk_nope_head_dim": 16}
_LATENT |= {"num_key_value_heads": 4, "n_group": 1, "topk_group": 1}
_EYES = {"hidden_size": 32, "intermediate_size": 32}
_VISION = {**_EYES, "num_hidden_layers": 1, "num_attention_heads": 2}
_INDEX = {"index_n_heads": 2, "index_head_dim": 32}
_MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 1, "ssm_state_size": 16}
_NEMOTRON = {**_ROUTED, **_MAMBA, "moe_shared_expert_intermediate_size": 64, "head_dim": 32}
_NEMOTRON |= {"layers_block_type": ["mamba", "moe", "attention"], "num_hidden_layers": 3}

# The class, the config of its text model, and that of a vision tower if it has one.
FAMILIES = {
    "deepseek_v4": (
        "DeepseekV4ForCausalLM",
        {**_ROUTED, **_INDEX, "num_key_value_heads": 1, "head_dim": 64, "q_lora_rank": 128}
        | {"o_groups": 2, "o_lora_rank": 128, "mlp_layer_types": ["moe"], "swiglu_limit": 2.0},
        None,
    ),
    "glm5_next": (
        "Glm5NextForConditionalGeneration",
        {**_ROUTED, **_LATENT, **_INDEX, "mlp_layer_types": ["dense", "sparse"]}
        | {"swiglu_limit": 2.0}
        | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
        | {"linear_head_dim": 32, "linear_num_heads": 4, "pad_token_id": 0},
        {**_EYES, "depth": 1, "num_heads": 2, "out_hidden_size": 128}
        | {"projection_intermediate_size": 32},
    ),
    "minimax_m3": (
        "MiniMaxM3SparseForConditionalGeneration",
        {**_LOCAL, **_INDEX, "head_dim": 32, "rotary_dim": 16, "num_hidden_layers": 2}
        | {"dense_intermediate_size": 64, "shared_intermediate_size": 96}
        | {"mlp_layer_types": ["dense", "sparse"]},
        _VISION,
    ),
    "gemma4": (
        "Gemma4ForConditionalGeneration",
        {"enable_moe_block": True, "num_experts": 3, "top_k_experts": 2, "head_dim": 32}
        | {"moe_intermediate_size": 64, "hidden_size_per_layer_input": 0, "global_head_dim": 32},
        {**_VISION, "num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16},
    ),
    "nemotron_nano": ("NemotronHForCausalLM", _NEMOTRON, None),
    "nemotron_super": ("NemotronHForCausalLM", {**_NEMOTRON, "moe_latent_size": 64}, None),
    "qwen3_vl": (
        "Qwen3VLMoeForConditionalGeneration",  # gate_up is square, and two blocks wide and high
        {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
        | {"hidden_size": 256, "head_dim": 32},
        {**_EYES, "depth": 1, "num_heads": 2, "out_hidden_size": 256}
        | {"deepstack_visual_indexes": [], "num_position_embeddings": 16},
    ),
    "mistral4": (
        "Mistral3ForConditionalGeneration",
        {**_ROUTED, **_LATENT, "model_type": "mistral4", "qk_rope_head_dim": 16},
        {**_VISION, "model_type": "pixtral", "head_dim": 16},
    ),
    "llama4": (
        "Llama4ForConditionalGeneration",  # down is square
        {**_LOCAL, "num_experts_per_tok": 1, "intermediate_size": 128, "head_dim": 32},
        {**_VISION, "image_size": 28, "vision_output_dim": 32}
        | {"projector_input_dim": 32, "projector_output_dim": 32},
    ),
    "kimi": (
        "Kimi_K25ForConditionalGeneration",
        {**_ROUTED, **_LATENT, "model_type": "deepseek_v3", "qk_rope_head_dim": 16}
        | {"first_k_dense_replace": 0},
        {**_VISION, "pos_emb_height": 4, "pos_emb_width": 4},
    ),
    "gpt_oss": ("GptOssForCausalLM", {**_LOCAL, "intermediate_size": 128, "head_dim": 16}, None),
}


def model_class(name):
    if not hasattr(transformers, name):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    return getattr(transformers, name)


def family(name):
    """In fp32. The experts dominate the logits, and reach their clamps."""
    kind, text, vision = copy.deepcopy(FAMILIES[name])
    kind, members = model_class(kind), {**SIZES, **text}
    if vision:
        members = {"text_config": members, "vision_config": vision}
    if name in ("minimax_m3", "kimi"):
        members |= {"projector_hidden_size": 32, "projection_hidden_size": 32}
    model = kind(kind.config_class(**members))
    for key, parameter in model.named_parameters():
        if ".experts." in key:
            parameter.data.normal_(0, 0.003 if "down" in key else 0.25)
        elif re.search(r"\.(gate|router)\.weight", key):
            parameter.data.normal_(0, 0.1)
    return model.eval()


@torch.no_grad()
def logits(model):
    return model(TOKENS, use_cache=False).logits


class Published:
    """The `config` and `tensors` of a family's files, to be packed, and the `values` they hold."""

    def __init__(self, name, folder, quantization, strip=""):
        model = family(name)
        model.save_pretrained(folder / "twin")
        self.folder, self.kind, self.shares, self.shared = folder, type(model), True, {}
        saved = safetensors.load_file(folder / "twin" / "model.safetensors")
        self.values = {key.removeprefix(strip): tensor.clone() for key, tensor in saved.items()}
        # transformers saves Kimi's decoder layers under the name of its vision tower's.
        self.values = {
            k.replace(".model.blocks.", ".model.layers."): t for k, t in self.values.items()
        }
        self.tensors = dict(self.values)
        self.config = json.loads((folder / "twin" / "config.json").read_text())
        self.config["quantization_config"] = copy.deepcopy(quantization)

    def keys(self, pattern):
        found = [key for key in self.tensors if re.search(pattern, key)]
        assert found, pattern
        return found

    def _put(self, layer, matrix, format, spell):
        """Also changes `matrix` to the values. As in ModelOpt, gate and up share a global scale."""
        scale = "tensor"
        if format == "nvfp4" and re.search(r"\.(gate_proj|up_proj|w1|w3)$", layer):
            own = matrix.abs().max() / 500 * (1 + torch.rand(()))
            scale = self.shared.setdefault(layer.rpartition(".")[0], own) if self.shares else own
        weight = mxmm.quantize(matrix * (0.5 + torch.rand(())), format, global_scale=scale)
        matrix.copy_(decode(weight))
        self.tensors |= {f"{layer}.{suffix}": part for suffix, part in spell(weight).items()}

    def pack(self, pattern, format, spell):
        """The matrices whose keys end in `pattern` and ".weight"."""
        for key in self.keys(rf"({pattern})\.weight$"):
            del self.tensors[key]
            self._put(key.removesuffix(".weight"), self.values[key], format, spell)

    def pack_apart(self, format, spell, is_turned=False):
        """Stacked experts, as a matrix for each one's gate, up and down."""
        for key in self.keys(r"experts\.(gate_up|down)_proj$"):
            del self.tensors[key]
            module, stacked = key.rpartition(".")[0], self.values[key]
            roles = ["gate_proj", "up_proj"] if "gate_up" in key else ["down_proj"]
            for expert, whole in enumerate(stacked.mT if is_turned else stacked):
                for role, matrix in zip(roles, whole.chunk(len(roles)), strict=True):
                    self._put(f"{module}.{expert}.{role}", matrix, format, spell)

    def pack_stacked(self, format, spell, held_turned, global_scale="tensor"):
        """Stacked experts under their own keys. `spell` gives what follows such a key."""
        for key in self.keys(r"experts\.(gate_up|down)_proj$"):
            values = self.values[key].mT if held_turned else self.values[key]
            values *= 0.5 + torch.rand(len(values), 1, 1)
            weight = mxmm.quantize(values, format, global_scale=global_scale)
            values.copy_(decode(weight))
            self.tensors |= {key + suffix: part for suffix, part in spell(weight).items()}

    def write(self, folder=None):
        folder = folder or self.folder / "published"
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        tensors = {key: tensor.contiguous().clone() for key, tensor in self.tensors.items()}
        safetensors.save_file(tensors, folder / "model.safetensors")
        return folder

    def twin(self):
        """As plain transformers loads it."""
        values = {key: tensor.contiguous() for key, tensor in self.values.items()}
        safetensors.save_file(values, self.folder / "twin" / "model.safetensors")
        model, report = self.kind.from_pretrained(
            self.folder / "twin", experts_implementation="eager", output_loading_info=True
        )
        assert not report["missing_keys"]
        return model


def spelt(dialect):
    """The format and spelling of one of DIALECTS."""
    return DIALECTS[dialect][::2]
