"""quantize_model(calibration=), against statistics that plain hooks take from whole dense calls."""

import copy
import threading
from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from support.checkpoints import llama, packed_layers, quantized, transformers
from support.families import FAMILIES, family
from support.moe_checkpoints import gpt_oss, packed_experts, qwen
from support.reference import FORMATS, decode
from torch import nn

import mxmm
from mxmm._convert import statistics
from mxmm._convert.lockstep import blocks_of

SMALL = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}


def texts(count=3, length=40):
    return [torch.randint(3, 32, (1, length + extra)) for extra in range(count)]


def inputs_seen(model, calls):
    """By name, the arguments of each call of each module."""
    model, seen = copy.deepcopy(model).eval(), defaultdict(list)
    for name, module in model.named_modules():
        module.register_forward_pre_hook(
            lambda _, args, name=name: seen[name].append(copy.deepcopy(args))
        )
    with torch.no_grad():
        for call in calls:
            model(**call) if isinstance(call, dict) else model(call)
    return seen


def hessian_of(x, rows=None):
    x = x.double()
    squares, scarcity = x.square().sum(0), x.shape[1] / (rows or len(x))
    (a, b), (c, d) = statistics._OF_ITSELF, statistics._OF_MEDIAN
    extra = (a + b * scarcity) * squares + (c + d * scarcity) * squares[squares > 0].median()
    return x.T @ x + extra.diag()


def check_rounded_for(hessian, dense, found, name=""):
    scale = "tensor" if found.global_scale is None else found.global_scale
    recipe = "mse" if found.format == "nvfp4" else None  # for the rows that stay plainly rounded
    expected = mxmm.quantize(
        dense, found.format, recipe=recipe, global_scale=scale, hessian=hessian
    )
    # The sums differ in their last bits, which settles a near tie otherwise in a rare row.
    assert (decode(found) == decode(expected)).all(1).float().mean() > 0.85, name


def check_layers(model, calls, format="nvfp4", **options):
    """Calibrates a copy, which it returns."""
    seen = inputs_seen(model, calls)
    packed = copy.deepcopy(model)
    mxmm.quantize_model(packed, format, calibration=iter(calls), progress=False, **options)
    assert packed_layers(packed)
    for name, layer in packed_layers(packed).items():
        x = torch.cat([args[0].reshape(-1, layer.in_features) for args in seen[name]])
        dense = model.get_submodule(name)
        weight = dense.weight if isinstance(dense, nn.Linear) else dense.weight.T
        check_rounded_for(hessian_of(x), weight, layer.weight, name)
    return packed


def same_state(a, b):
    a, b = (
        {key: each.cpu().flatten().view(torch.uint8) for key, each in model.state_dict().items()}
        for model in (a, b)
    )
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


@pytest.mark.parametrize("format", FORMATS)
def test_each_layer_is_rounded_for_its_own_inputs(format, device):
    model = llama(torch.float32, **SMALL).to(device)
    check_layers(model, [each.to(device) for each in texts()], format)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_models_have_fp32_statistics(dtype, device):
    model = llama(dtype, hidden_size=64, intermediate_size=416).to(device)
    check_layers(model, [each.to(device) for each in texts()])


@pytest.mark.filterwarnings("ignore:quantize_model leaves")
@pytest.mark.parametrize("kind", ["gpt2", "t5", "albert"])
def test_conv1d_encoders_and_repeated_blocks(kind):
    """The models are training, and so would drop out."""
    calls, sizes = texts(), {"vocab_size": 32, "hidden_size": 32, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        kind,
        **sizes,
        num_hidden_layers=2,
        d_ff=64,
        d_kv=16,
        intermediate_size=64,
        embedding_size=32,
    )
    if kind == "t5":
        calls = [{"input_ids": each, "decoder_input_ids": each[:, 5:]} for each in calls]
    skip = ["pooler"] * (kind == "albert")  # it gets one token of each input
    packed = check_layers(transformers.AutoModel.from_config(config), calls, skip=skip)
    assert all(module.training for module in packed.modules())


class Tangled(nn.Module):
    """A long skip, a branch, a shared weight, a write between two readers, and a side channel."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(32, 32) for _ in range(3))

        def forward(self, x, notes):
            x = x + notes.get("last", 0)
            y = self.a(x) + self.b(x)
            notes["last"] = y
            return y + self.c(x.mul_(torch.arange(32, device=x.device) / 16))

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(self.Block() for _ in range(4))
        self.blocks[3].a.weight = self.blocks[0].a.weight
        self.head = nn.Linear(32, 32)

    def forward(self, x):
        notes = {}
        first = x = self.blocks[0](x, notes)
        if len(x) % 2:
            x = self.blocks[1](x, notes)
        return self.head(self.blocks[3](self.blocks[2](x, notes) + first, notes=notes))


def test_the_model_s_own_code_runs_between_its_blocks():
    model, calls = Tangled(), [torch.randn(rows, 32) for rows in (50, 51, 52, 53)]
    seen = inputs_seen(model, calls)
    seen["blocks.0.a"] = seen["blocks.3.a"] = seen["blocks.0.a"] + seen["blocks.3.a"]
    packed = quantized(copy.deepcopy(model), "nvfp4", skip=(), calibration=[(x,) for x in calls])
    for name, layer in packed_layers(packed).items():
        x = torch.cat([args[0] for args in seen[name]])
        check_rounded_for(hessian_of(x), model.get_submodule(name).weight, layer.weight, name)


def test_one_block_s_statistics_are_held_at_a_time_and_shared(monkeypatch):
    held, add = [], statistics.Observer.settle

    def settle(observer):
        add(observer)
        held.append(sorted(map(len, observer.moments)))

    monkeypatch.setattr(statistics.Observer, "settle", settle)
    model, events = llama(**SMALL), []
    assert blocks_of(model)[1:3] == [*model.model.layers]
    model.lm_head.register_forward_pre_hook(lambda *_: events.append("head"))
    for at, block in enumerate(model.model.layers):
        block.mlp.register_forward_hook(lambda *_, at=at: events.append(at))
    model.model.register_forward_pre_hook(
        lambda _, args, kwargs: events.append(kwargs["use_cache"]), with_kwargs=True
    )
    quantized(model, "nvfp4", calibration=texts(2))
    assert events == [False, False, 0, 0, 1, 1]
    assert max(held, key=len) == [1, 1, 2, 3]


def test_a_whole_encoder_in_a_sequential_is_divided():
    layers = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.ReLU()) for _ in range(3)))
    model = nn.Sequential(nn.Linear(8, 32), layers)
    assert blocks_of(model) == [model[0], *layers]


def test_joined_layers_share_a_scale_and_the_result_saves(tmp_path):
    model, calls = llama(**SMALL), texts()
    plain = quantized(copy.deepcopy(model), "nvfp4")
    quantized(model, "nvfp4", calibration=calls)
    for name, layer in packed_layers(model).items():
        assert torch.equal(layer.weight_global_scale, plain.get_submodule(name).weight_global_scale)
    model.save_pretrained(tmp_path)
    assert same_state(mxmm.from_pretrained(tmp_path), model)


def test_the_same_inputs_give_the_same_bytes(device, capsys):
    model, calls = qwen(64, hidden_size=64, head_dim=16).to(device), texts(3, 100)
    first = mxmm.quantize_model(copy.deepcopy(model), "nvfp4", calibration=calls)
    assert "Calibrating nvfp4: 100%" in capsys.readouterr().err
    with torch.inference_mode():
        keywords = [transformers.BatchEncoding({"input_ids": each}) for each in calls]
        second = quantized(model, "nvfp4", skip=(), calibration=keywords)
    assert same_state(first, second)
    assert not capsys.readouterr().err


@pytest.mark.parametrize("by_name", [True, False])
def test_padding_is_left_out(by_name):
    model, tokens = llama(torch.float32, **SMALL), torch.randint(3, 32, (2, 60))
    mask = torch.ones_like(tokens)
    mask[1, 10:] = 0
    call = {"input_ids": tokens * mask, "attention_mask": mask}
    padded = [call if by_name else tuple(call.values())]
    packed = quantized(copy.deepcopy(model), "nvfp4", calibration=padded)
    seen = inputs_seen(model, [tokens[:1], tokens[1:, :10]])
    for name, layer in packed_layers(packed).items():
        x = torch.cat([args[0][0] for args in seen[name]])
        check_rounded_for(hessian_of(x), model.get_submodule(name).weight, layer.weight, name)


@pytest.mark.parametrize("make", [qwen, gpt_oss])
def test_each_expert_is_rounded_for_its_own_tokens(make, device):
    model, calls = (
        make(hidden_size=64).float().to(device),
        [each.to(device) for each in texts(4, 100)],
    )
    ((name, packed),) = packed_experts(
        quantized(copy.deepcopy(model), "mxfp4", calibration=calls)
    ).items()
    x, ids, weights = map(torch.cat, zip(*inputs_seen(model, calls)[name], strict=True))
    dense = model.get_submodule(name).requires_grad_(False)
    for expert in range(3):
        share = (weights * (ids == expert)).sum(1, keepdim=True)
        gate_up, down = dense.gate_up_proj[expert], dense.down_proj[expert]
        if make is gpt_oss:
            gate_up, down = gate_up.T, down.T
            gate, up = (
                (x @ gate_up.T + dense.gate_up_proj_bias[expert]).unflatten(1, (-1, 2)).unbind(2)
            )
            gate = gate.clamp(max=7)
            inner = gate * (1.702 * gate).sigmoid() * (up.clamp(-7, 7) + 1)
        else:
            gate, up = (x @ gate_up.T).chunk(2, 1)
            inner = F.silu(gate) * up
        rows = float(share.square().sum() ** 2 / share.pow(4).sum())
        check_rounded_for(hessian_of(x * share, rows), gate_up, packed.gate_up[expert])
        check_rounded_for(hessian_of(inner * share, rows), down, packed.down[expert])


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_experts_with_few_tokens_or_none_are_rounded_plainly(format):
    model = qwen(64, hidden_size=64, head_dim=16, num_experts=8, num_experts_per_tok=1)
    calls = [torch.tensor([[5] * 100 + [*range(6, 12)]])]
    found, plain = (quantized(copy.deepcopy(model), format, calibration=c) for c in (calls, None))
    ((name, experts),) = packed_experts(found).items()
    counts = inputs_seen(model, calls)[name][0][1].flatten().bincount(minlength=8)
    assert (counts == 0).any()
    assert ((counts > 0) & (counts < 64)).any()
    for key in ("gate_up", "down"):
        ours, usual = (decode(getattr(m, key)) for m in (experts, plain.get_submodule(name)))
        assert torch.equal((ours != usual).flatten(1).any(1), counts >= 64)


@pytest.mark.filterwarnings("ignore:quantize_model leaves", "ignore:the calibration inputs give")
@pytest.mark.parametrize(
    "name",
    [
        name if name in ("llama4", "deepseek_v4") else pytest.param(name, marks=pytest.mark.slow)
        for name in FAMILIES
    ],
)
def test_every_family_comes_closer(name):
    model, tokens = family(name), torch.randint(3, 32, (12, 48))
    seen = inputs_seen(model, [{"input_ids": tokens, "use_cache": False}])
    found, plain = (
        quantized(copy.deepcopy(model), "mxfp4", calibration=c) for c in ([tokens], None)
    )
    assert packed_experts(found)
    for key in {**packed_experts(found), **packed_layers(found)}:
        for args in filter(None, seen[key]):
            with torch.no_grad():
                dense, ours, usual = (m.get_submodule(key)(*args) for m in (model, found, plain))
            assert (ours - dense).norm() <= 0.97 * (usual - dense).norm(), key


@pytest.mark.parametrize("rows", [[70], [70, 63]])
def test_layers_with_few_tokens_or_none_are_named_and_rounded_plainly(rows):
    model = Tangled()
    plain = quantized(copy.deepcopy(model), "nvfp4", skip=())
    with pytest.warns(UserWarning, match="without: blocks.1.a, blocks.1.b, blocks.1.c$") as record:
        quantized(model, "nvfp4", skip=(), calibration=[torch.randn(n, 32) for n in rows])
    assert record[0].filename.endswith("checkpoints.py")  # the caller of quantize_model
    assert same_state(model.blocks[1], plain.blocks[1])
    assert not same_state(model.blocks[2], plain.blocks[2])


def check_refused(model, error, message, **options):
    before, threads = (
        copy.deepcopy(model.train()),
        (threading.active_count(), torch.get_num_threads()),
    )
    with pytest.raises(error, match=message):
        quantized(model, "nvfp4", **options)
    assert same_state(model, before)
    assert all(each.training and "forward" not in vars(each) for each in model.modules())
    assert getattr(model.config, "quantization_config", None) is None
    assert (threading.active_count(), torch.get_num_threads()) == threads


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_inf_or_nan_names_the_layer_and_changes_nothing(value, device):
    model = qwen(64, hidden_size=64, head_dim=16, num_hidden_layers=2).to(device)
    block = model.model.layers[1]
    block.mlp.experts.gate_up_proj.data[:, 3] = value
    check_refused(model, ValueError, "give model.layers.1.mlp.experts Inf", calibration=texts())
    block.self_attn.v_proj.weight.data[3] = value
    check_refused(
        model, ValueError, "give model.layers.1.self_attn.o_proj Inf", calibration=texts()
    )


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("where", ["model.layers.1", "model.layers.1.mlp"])
def test_an_error_in_a_block_or_between_two_changes_nothing(error, where):
    def fail(_, args):
        if args[0].shape[1] == 41:
            raise error("on the second input")

    model = llama(**SMALL)
    model.get_submodule(where).register_forward_pre_hook(fail)
    check_refused(model, error, "on the second input", calibration=texts())


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"calibration": []}, ValueError, "calibration is empty"),
        ({"calibration": torch.ones(2, 8).long()}, TypeError, r"input_ids.split\(1\)"),
        ({"calibration": {"input_ids": None}}, TypeError, "calibration is a dict"),
        ({"calibration": 5}, TypeError, "calibration is a int"),
        ({"calibration": ["some text"]}, TypeError, "text needs tokenising"),
        ({"calibration": [torch.full((1, 4), 999)]}, IndexError, "out of range"),
        ({"calibration": texts(), "device": "meta"}, ValueError, "the CPU or a CUDA device"),
        ({"device": "cpu"}, ValueError, "is for calibration"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    check_refused(llama(**SMALL), error, message, **options)


def test_a_model_without_weights_is_refused():
    with pytest.raises(ValueError, match="meta device"):
        quantized(llama(**SMALL).to("meta"), "nvfp4", calibration=texts())


@pytest.mark.parametrize("make", [lambda: llama(**SMALL), qwen, Tangled])
def test_a_gpu_serves_a_model_on_the_cpu(make, cuda):
    model = make().float()
    calls = [torch.randn(rows, 32) for rows in (70, 71)] if make is Tangled else texts()
    there = quantized(copy.deepcopy(model).to(cuda), "nvfp4", skip=(), calibration=calls)
    quantized(model, "nvfp4", skip=(), calibration=calls, device=cuda)
    assert {each.device.type for each in [*model.parameters(), *model.buffers()]} == {"cpu"}
    for key, codes in model.state_dict().items():
        if key.endswith("codes"):
            assert (codes == there.state_dict()[key].cpu()).all(-1).float().mean() > 0.85, key


def test_the_gpu_s_memory_does_not_grow_with_the_model(cuda):
    peaks = []
    for blocks in (2, 2, 8):  # the first run makes the libraries' workspaces
        model = llama(num_hidden_layers=blocks)
        torch.cuda.reset_peak_memory_stats()
        quantized(model, "nvfp4", calibration=texts(), device=cuda)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[2] <= peaks[1] + 2**16
