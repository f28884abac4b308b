"""Tiny mixture-of-experts models, and checkpoints of them spelt out apart from our writer."""

import copy

import torch

import mxmm
from support.checkpoints import DIALECTS, SIZES, TOKENS, Checkpoint, transformers
from support.reference import decode

EXPERTS = "model.layers.0.mlp.experts"
ROLES = ("gate_proj", "up_proj", "down_proj")


def build(family, **options):
    config = getattr(transformers, f"{family}Config")(**{**SIZES, **options})
    model = getattr(transformers, f"{family}ForCausalLM")(config)
    for name, parameter in model.named_parameters():
        if ".experts." in name:  # so that they dominate, and gpt-oss's reach their clamps
            parameter.data.normal_(0, 1 if name.endswith("bias") else 3 / config.hidden_size**0.5)
            parameter.data *= 0.01 if "down" in name else 1
        parameter.data = parameter.data.bfloat16()  # and not the rotary frequencies
    return model.eval()


def qwen(intermediate=128, **options):
    """Its down projections are square by default."""
    experts = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": intermediate}
    return build("Qwen3Moe", **{**experts, **options})


def gpt_oss(**options):
    experts = {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 128}
    return build("GptOss", **{**experts, "head_dim": 16, **options})


def packed_experts(model):
    return {name: m for name, m in model.named_modules() if isinstance(m, mxmm.nn.Experts)}


def per_expert(dialect, model, prefix=EXPERTS, roles=ROLES):
    """A checkpoint with each expert's matrices apart, whose `model` gets their values."""
    checkpoint, (format, _, spell) = Checkpoint(dialect, model, skip=[""]), DIALECTS[dialect]
    dense = model.float().get_submodule(EXPERTS)
    del checkpoint.tensors[f"{EXPERTS}.gate_up_proj"], checkpoint.tensors[f"{EXPERTS}.down_proj"]
    for expert, (gate_up, down) in enumerate(
        zip(dense.gate_up_proj.data, dense.down_proj.data, strict=True)
    ):
        for i, (role, matrix) in enumerate(zip(roles, [*gate_up.chunk(2), down], strict=True)):
            weight = mxmm.quantize(matrix * (0.5 + 0.3 * expert + 0.4 * i), format)  # scales differ
            matrix.copy_(decode(weight))
            parts = spell(weight).items()
            checkpoint.tensors |= {f"{prefix}.{expert}.{role}.{suffix}": t for suffix, t in parts}
    return checkpoint


def blocks(model):
    """A checkpoint of gpt-oss as it is published."""
    checkpoint = Checkpoint(model=model, skip=[""])
    checkpoint.config["quantization_config"] = {"quant_method": "mxfp4"}
    for key in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        weight = mxmm.quantize(checkpoint.tensors.pop(key).mT, "mxfp4")
        checkpoint.tensors[f"{key}_blocks"] = weight.codes.unflatten(-1, (-1, 16))
        checkpoint.tensors[f"{key}_scales"] = weight.scales
    return checkpoint


def dequantised(packed, dense):
    """A copy of `dense`, in fp32, with the values of `packed`."""
    dense = copy.deepcopy(dense).float()
    for name, module in packed.named_modules():
        if isinstance(module, mxmm.nn.Linear):
            dense.get_submodule(name).weight.data = decode(module.weight).float().cpu()
        elif isinstance(module, mxmm.nn.Experts):
            target = dense.get_submodule(name)
            first = "gate_up_proj" if hasattr(target, "gate_up_proj") else "up_proj"
            is_turned = getattr(target, "is_transposed", True)  # Llama 4's have no such flag
            for weight, key in [(module.gate_up, first), (module.down, "down_proj")]:
                values = decode(weight).float().cpu()
                getattr(target, key).data.copy_(values.mT if is_turned else values)
    return dense


@torch.no_grad()
def check_same_logits(model, dense):
    """Both are in fp32."""
    assert packed_experts(model)
    dense.set_experts_implementation("eager")
    actual = model(TOKENS.to(model.get_input_embeddings().weight.device)).logits.cpu()
    torch.testing.assert_close(actual, dense(TOKENS).logits, rtol=0, atol=2e-4)
