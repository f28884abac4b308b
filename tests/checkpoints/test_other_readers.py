"""A saved folder gives plain transformers the model's values, or makes it raise."""

import pytest
import torch
from support.checkpoints import SIZES, Checkpoint, llama, quantized, transformers
from support.moe_checkpoints import build, gpt_oss, per_expert, qwen
from support.plain_reader import output, read_plainly
from support.reference import FORMATS

import mxmm

pytest.importorskip("compressed_tensors")
EVERY = {"num_experts_per_tok": 3}  # so that rounding decides no route
ONLY_EXPERTS = ["self_attn", "lm_head"]
IN_TRANSFORMERS = {"nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8", "fp8", "fp8_block", "fp8_group"}


def gpt2():
    config = transformers.GPT2Config(vocab_size=64, n_embd=32, n_layer=1, n_head=2, n_positions=16)
    return transformers.GPT2LMHeadModel(config).eval()


def llama4():
    config = transformers.Llama4TextConfig(**SIZES, num_local_experts=2, intermediate_size_mlp=64)
    return transformers.Llama4ForCausalLM(config).eval()


def t5():
    config = transformers.T5Config(vocab_size=64, d_model=32, d_ff=32, num_layers=1, num_heads=2)
    return transformers.T5ForConditionalGeneration(config).eval()


def partly(model, part, format="nvfp4"):
    quantized(model.bfloat16().get_submodule(part), format, skip=())
    return model


def cases(folder):
    """Each name, model, and whether transformers must read it, as opposed to read it or raise."""

    def packed(model, format, **options):
        return quantized(model.bfloat16(), format, **options)

    for format in FORMATS:
        yield format, packed(llama(), format, skip=()), format in IN_TRANSFORMERS
        right = format in ("mxfp4", "mxfp6_e2m3", "fp8")
        yield f"experts {format}", packed(qwen(256, **EVERY), format), right
    for format in ("nvfp4", "fp8"):
        yield f"rows {format}", packed(llama(), format, global_scale="row"), format == "fp8"
        yield (
            f"dense experts {format}",
            packed(qwen(**EVERY), format, skip="experts"),
            format == "fp8",
        )
        yield f"gpt-oss {format}", packed(gpt_oss(**EVERY), format), False
    yield "gpt-oss", packed(gpt_oss(**EVERY), "mxfp4", skip=ONLY_EXPERTS), True
    yield "mixtral", packed(build("Mixtral", num_local_experts=3, **EVERY), "mxfp4"), True
    yield "granite", packed(build("GraniteMoe", num_local_experts=3, **EVERY), "fp8"), False
    yield "llama 4", packed(llama4(), "fp8"), False
    yield "some experts", packed(qwen(num_hidden_layers=2, **EVERY), "mxfp4", skip="0.mlp"), False
    yield "two formats", packed(packed(qwen(**EVERY), "fp8", skip=ONLY_EXPERTS), "nvfp4"), True
    yield "conv1d", packed(gpt2(), "nvfp4"), False
    yield "base model", partly(llama(), "model"), True
    yield "layers", partly(llama(), "model.layers"), True
    yield "encoder", partly(t5(), "encoder", "fp8"), True
    yield (
        "headless",
        packed(transformers.BertModel(transformers.BertConfig(**SIZES)).eval(), "fp8", skip=()),
        True,
    )

    apart = packed(llama(), "nvfp4")
    apart.model.layers[0].mlp.up_proj.weight.copy_(mxmm.quantize(torch.randn(256, 128), "nvfp4"))
    yield "refused by engines", apart, True
    for dialect in ("modelopt fp8", "tensor fp8", "block fp8"):
        checkpoint = per_expert(dialect, qwen(**EVERY))
        yield dialect, mxmm.from_pretrained(checkpoint.write(folder / "source")), True
        checkpoint = Checkpoint(dialect)
        checkpoint.tensors["model.layers.0.mlp.up_proj.input_scale"] = torch.ones(())
        model = mxmm.from_pretrained(checkpoint.write(folder / "calibrated"))
        yield f"calibrated {dialect}", model, False


@pytest.mark.filterwarnings("ignore:vLLM and SGLang will refuse", "ignore:quantize_model leaves")
def test_plain_transformers_is_right_or_raises(tmp_path):
    expected = {}
    for name, model, must_read in cases(tmp_path):
        model.save_pretrained(tmp_path / name)
        expected[name] = output(model), must_read
    results = dict(zip(expected, read_plainly([tmp_path / name for name in expected]), strict=True))
    for name, (values, must_read) in expected.items():
        if isinstance(results[name], str):
            assert not must_read, f"{name}: {results[name]}"
        else:  # both sides round to bf16 after each layer
            bound = 0.04 * values.abs().max().item()
            torch.testing.assert_close(results[name], values, rtol=0, atol=bound, msg=name)
    for name in ("experts nvfp4", "llama 4", "conv1d", "rows nvfp4", "calibrated modelopt fp8"):
        assert "load it with mxmm.from_pretrained" in results[name]
