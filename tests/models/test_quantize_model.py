"""quantize_model: which layers it swaps, which it leaves, and that the model still works."""

import copy
import weakref

import pytest
import torch
from support.reference import decode
from torch import nn

import mxmm

pytestmark = pytest.mark.filterwarnings("error:quantize_model")


def block():
    return nn.ModuleDict({"gate": nn.Linear(64, 64), "gate_proj": nn.Linear(64, 64, bias=False)})


def small_model():
    return nn.ModuleDict({"layers": nn.ModuleList([block(), block()]), "head": nn.Linear(64, 8)})


def names(model, kind):
    modules = model.named_modules(remove_duplicate=False)
    packed = kind is mxmm.nn.Linear
    return {
        n for n, m in modules if isinstance(m, kind) and isinstance(m, mxmm.nn.Linear) == packed
    }


def quantize_with_warning(model, format="nvfp4"):
    with pytest.warns(UserWarning, match="quantize_model") as caught:
        mxmm.quantize_model(model, format)
    assert [warning.filename for warning in caught] == [__file__]
    return str(caught[0].message)


def dense_twin(original, quantised):
    """`original`, with the values that `quantised` holds written into its dense layers."""
    for name in names(quantised, mxmm.nn.Linear):
        layer, values = (
            original.get_submodule(name),
            quantised.get_submodule(name).weight.dequantize(),
        )
        layer.weight.data = values if isinstance(layer, nn.Linear) else values.T
    return original


def test_swaps_every_layer_in_place(device, capsys):
    model = nn.Sequential(nn.Linear(64, 96), nn.ReLU(), nn.Sequential(nn.Linear(96, 8))).to(device)
    original, dense_weight = copy.deepcopy(model), weakref.ref(model[0].weight)
    assert mxmm.quantize_model(model.eval(), "nvfp4", global_scale="row") is model
    assert names(model, mxmm.nn.Linear) == {"0", "2.0"}
    assert dense_weight() is None
    assert not model[0].training
    expected = mxmm.quantize(original[0].weight, "nvfp4", recipe="mse", global_scale="row")
    assert torch.equal(model[0].weight.dequantize(), expected.dequantize())
    x = torch.randn(3, 64, device=device)
    torch.testing.assert_close(model(x), dense_twin(original, model)(x))
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize("format", ["mxfp6_e2m3", "mxfp6_e3m2", "mxfp8_e5m2"])
def test_mx_formats_swap_whole_blocks_and_load_into_a_meta_model(format):
    def build():
        return nn.Sequential(nn.Linear(96, 48), nn.Linear(48, 8))

    model, x = build(), torch.randn(3, 96)
    original = copy.deepcopy(model)
    assert f"1: it has 48 input features, and {format}" in quantize_with_warning(model, format)
    assert model[0].weight.format == format
    torch.testing.assert_close(model(x), dense_twin(original, model)(x))
    with torch.device("meta"):
        loaded = mxmm.quantize_model(build(), format, skip="1", progress=False)
    loaded.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(loaded(x), model(x))


@pytest.mark.parametrize(
    ("format", "given", "used"),
    [("nvfp4", None, "mse"), ("nvfp4", "amax", "amax"), ("mxfp4", None, "even")],
)
def test_only_nvfp4_searches_its_scales_unasked(format, given, used):
    model = nn.Sequential(nn.Linear(256, 64))
    expected = mxmm.quantize(model[0].weight, format, recipe=used)
    mxmm.quantize_model(model, format, recipe=given, progress=False)
    assert torch.equal(model[0].weight.dequantize(), expected.dequantize())


def test_can_be_silent_and_mix_formats(capsys):
    model = mxmm.quantize_model(small_model(), "mxfp4", skip="head", progress=False)
    mxmm.quantize_model(model, "fp8", progress=False)
    assert (model.layers[0].gate.format, model.head.format) == ("mxfp4", "fp8")
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("skip", "dense"),
    [
        ("head", {"head"}),
        (["gate"], {"layers.0.gate", "layers.1.gate"}),
        (["layers.1"], {"layers.1.gate", "layers.1.gate_proj"}),
        (iter(["0.*_proj", "head"]), {"layers.0.gate_proj", "head"}),
    ],
)
def test_skip_patterns(skip, dense):
    assert names(mxmm.quantize_model(small_model(), "fp8", skip=skip), nn.Linear) == dense


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "int4"}, ValueError, "format is 'int4'"),
        ({"skip": ["head", "lm_head"]}, ValueError, "'lm_head' matches no module.*'head'"),
        ({"skip": ["gat"]}, ValueError, "matches no module"),
        ({"skip": [nn.Linear]}, TypeError, "skip holds"),
        ({"skip": None}, TypeError, "skip holds"),
        ({"recipe": "floor"}, ValueError, "recipe"),
        ({"global_scale": "column"}, ValueError, "global_scale"),
        ({"global_scale": torch.ones(64, 1)}, TypeError, "global_scale"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    model = small_model()
    with pytest.raises(error, match=message):
        mxmm.quantize_model(model, **{"format": "nvfp4", **options})
    assert not names(model, mxmm.nn.Linear)


@pytest.mark.parametrize("model", [nn.Linear(64, 8), {"weight": torch.ones(8, 64)}])
def test_model_must_contain_its_layers(model):
    with pytest.raises(TypeError, match="from_linear"):
        mxmm.quantize_model(model, "fp8")


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Square(nn.Linear):
    def __init__(self, size):
        super().__init__(size, size)


class ReadsWeight(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.called = nn.Linear(64, 64), nn.Linear(64, 64)

    @torch.no_grad()
    def forward(self, x):
        return self.called(x * self.read.weight.norm())


def test_one_warning_names_each_layer_left_dense_and_why():
    model = nn.ModuleDict(
        {
            "plain": Square(64),
            "ragged": nn.Linear(24, 8),
            "wide": nn.Linear(64, 8).double(),
            "subclass": Doubling(64, 8),
            "hooked": nn.Linear(64, 8),
            "normed": nn.utils.parametrizations.weight_norm(nn.Linear(64, 8)),
            "lazy": nn.LazyLinear(8),
            "parent": ReadsWeight(),
            "attention": nn.MultiheadAttention(64, 2),
        }
    )
    model.hooked.register_forward_hook(lambda *_: None)
    with pytest.raises(UserWarning):  # this file turns the warning into an error
        mxmm.quantize_model(model, "nvfp4")
    assert not names(model, mxmm.nn.Linear)

    lines = dict(
        line.strip().split(": ", 1) for line in quantize_with_warning(model).split("\n")[1:]
    )
    assert names(model, mxmm.nn.Linear) == {"plain", "parent.called", "attention.out_proj"}
    assert set(lines) == names(model, nn.Linear)
    for name, reason in [
        ("ragged", "multiple of 16"),
        ("wide", "float64"),
        ("subclass", "Doubling defines forward"),
        ("hooked", "hooks"),
        ("parent.read", "reads .weight"),
    ]:
        assert reason in lines[name]


def test_shared_layers_and_weights_stay_shared():
    model = small_model()
    model.layers[1].gate = model.layers[0].gate
    model.layers[1].gate_proj.weight = model.layers[0].gate_proj.weight
    bias = model.head.bias
    first, second = mxmm.quantize_model(model, "nvfp4").layers
    assert not names(model, nn.Linear)
    assert first.gate is second.gate
    assert first.gate_proj.weight_codes.data_ptr() == second.gate_proj.weight_codes.data_ptr()
    assert model.head.bias is bias


def test_weight_tied_to_an_embedding_stays_dense():
    model = small_model()
    model["embedding"] = nn.Embedding(8, 64)
    model.head.weight = model.embedding.weight
    assert "head: its weight is tied to embedding" in quantize_with_warning(model)
    assert model.head.weight is model.embedding.weight


def test_torch_encoder_leaves_its_fused_path(device):
    layer = nn.TransformerEncoderLayer(64, 2, 96, batch_first=True)
    model = nn.TransformerEncoder(layer, 2).to(device).eval()
    original = copy.deepcopy(model)
    assert len(names(mxmm.quantize_model(model, "nvfp4"), mxmm.nn.Linear)) == 6
    x = torch.randn(2, 5, 64, device=device)
    padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
    expected = dense_twin(original, model)(x, src_key_padding_mask=padding)
    with torch.no_grad():
        y = model(x, src_key_padding_mask=padding)
    torch.testing.assert_close(y[~padding], expected[~padding], atol=1e-4, rtol=1e-4)


def test_a_state_dict_with_layers_that_were_left_dense_names_the_call_that_loads_it():
    def encoder(**options):
        layer = nn.TransformerEncoderLayer(64, 2, 96)
        model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        return mxmm.quantize_model(model, "nvfp4", **options)

    earlier = encoder(skip="out_proj").state_dict()
    with pytest.raises(RuntimeError, match=r"skip='layers\.\*\.self_attn\.out_proj'"):
        encoder().load_state_dict(earlier)
    model = encoder(skip="layers.*.self_attn.out_proj")
    model.load_state_dict(earlier)
    torch.testing.assert_close(model.state_dict(), earlier, rtol=0, atol=0)


@torch.no_grad()
def test_the_recipe_for_loading_without_dense_weights_keeps_rotary_buffers():
    accelerate = pytest.importorskip("accelerate")
    from support.checkpoints import TOKENS, llama, quantized

    saved = quantized(llama(torch.float32), "nvfp4")
    with accelerate.init_empty_weights():
        model = type(saved)(saved.config)
    quantized(model, "nvfp4").load_state_dict(saved.state_dict(), assign=True)
    assert torch.equal(model(TOKENS).logits, saved(TOKENS).logits)


def test_meta_skeleton_loads_a_saved_model():
    saved = mxmm.quantize_model(small_model(), "nvfp4")
    with torch.device("meta"):
        model = mxmm.quantize_model(small_model(), "nvfp4")
    model.load_state_dict(saved.state_dict(), assign=True)
    x = torch.randn(3, 64)
    assert torch.equal(model.head(x), saved.head(x))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_transformers_models(family):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=100,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=True,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    original, tokens = copy.deepcopy(model), torch.randint(100, (2, 7))
    assert "lm_head: its weight is tied" in quantize_with_warning(model, "mxfp8")
    assert len(names(model, mxmm.nn.Linear)) == {"gpt2": 8, "llama": 14}[family]
    logits = model(tokens).logits
    # Against the unquantised model first, which shows a square Conv1D weight left transposed.
    unquantised = original(tokens).logits
    assert (logits - unquantised).norm() < 0.1 * unquantised.norm()
    torch.testing.assert_close(logits, dense_twin(original, model)(tokens).logits)


def test_a_state_dict_in_which_rwkvs_rescaled_layers_are_packed_is_expanded():
    transformers = pytest.importorskip("transformers")
    config = transformers.RwkvConfig(vocab_size=32, hidden_size=32, num_hidden_layers=2)
    with pytest.warns(UserWarning, match="RWKV rescales"):
        model = mxmm.quantize_model(transformers.RwkvModel(config), "nvfp4", progress=False)
    name, state = "blocks.1.attention.output", model.state_dict()
    packed = mxmm.nn.Linear.from_linear(nn.Linear(32, 32, bias=False), "nvfp4")
    del state[f"{name}.weight"]
    model.load_state_dict(state | packed.state_dict(prefix=f"{name}."))
    torch.testing.assert_close(model.get_submodule(name).weight, decode(packed.weight).float())
