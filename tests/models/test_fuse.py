"""fuse_projections: one call for sibling layers, and never a result that they would not give."""

import copy
import gc
import pickle
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors.torch
import torch
from support.attention import Attention, K, fused
from support.harness import capture
from support.reference import FORMATS, Product, random_operand
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.utils import prune
from torch.utils._python_dispatch import TorchDispatchMode

import mxmm
from mxmm.nn import Linear, _joined

is_recorded = _joined.is_recorded


@pytest.fixture(autouse=True)
def _as_if_captured(monkeypatch):
    """Eager calls then take the way that they do while a CUDA graph is captured."""
    monkeypatch.setattr(_joined, "is_recorded", lambda: True)


def check(model, outputs, x, context=None):
    inputs = (x, *[x if context is None else context] * 2)
    for layer, input, out in zip(model.children(), inputs, outputs, strict=True):
        assert out.dtype == input.dtype
        Product(input, layer.weight, layer.bias).check(out)


class Calls(TorchDispatchMode):
    """Records the N of each product."""

    def __init__(self):
        super().__init__()
        self.widths, self.names = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **(kwargs or {}))
        self.names.append(op.name())
        if op.name().startswith("mxmm::_product"):
            self.widths.append(out[0].shape[-1])
        return out


def run(model, *inputs, mode=torch.no_grad):
    """Checks the outputs, and returns the N of each product."""
    with mode(), Calls() as calls:
        inputs = [x.clone() for x in inputs]
        outputs = model(*inputs)
    check(model, outputs, *inputs)
    return calls.widths


def rows(*shape, device="cpu"):
    return random_operand("bf16", (*shape, K), device)


def stored_bytes(model):
    """The size of every storage that the model's layers can reach."""
    tensors = [*model.buffers(), *model.q_proj._joined[0].whole.values()]
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


@pytest.mark.parametrize("format", FORMATS)
def test_one_call_and_the_same_state(format, device):
    model = Attention(format, device)
    before = copy.deepcopy(model.state_dict())
    assert mxmm.fuse_projections(mxmm.fuse_projections(model)) is model
    for shape, mode in [
        ((), torch.no_grad),
        ((2, 20), torch.inference_mode),
        ((0,), torch.no_grad),
    ]:
        assert run(model, rows(*shape, device=device), mode=mode) == [434]
    after = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    assert after.keys() == before.keys()
    for key, tensor in before.items():
        assert (after[key].dtype, after[key].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(after[key].float(), tensor.cpu().float())
    assert stored_bytes(model) == sum(layer.weight.nbytes for layer in model.children())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_eager_code_makes_the_calls_that_it_did_before(mode, device, monkeypatch):
    monkeypatch.setattr(_joined, "is_recorded", is_recorded)
    plain, x = Attention("nvfp4", device), rows(3, device=device)
    seen = []
    for model in (plain, mxmm.fuse_projections(copy.deepcopy(plain))):
        with mode(), Calls() as calls:
            outputs = model(x)
        check(model, outputs, x)
        seen.append(calls.names)
    assert seen[0] == seen[1]


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block"])
def test_cross_attention_joins_keys_and_values(format, device):
    model = fused(format, device)
    assert run(model, rows(3, device=device), rows(3, device=device)) == [256, 178]
    run(model, rows(3, device=device), rows(2, 3, device=device))


def double_input(_, x):
    x[0].mul_(2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("how", ["eager", "compiled", "graph break"])
def test_input_that_changes_between_the_layers(how, mode):
    torch.compiler.reset()
    change = torch.compiler.disable(double_input) if how == "graph break" else double_input
    call = model = fused(between=change)
    if how != "eager":
        call = torch.compile(model, backend="aot_eager", fullgraph=how == "compiled")
    for _ in range(2):
        with mode():
            x = rows(3)
            original = x.clone()
            outputs = call(x)
        assert torch.equal(x[0], 2 * original[0])
        check(model, outputs, original, x)


@torch.no_grad()
def test_nothing_outlives_a_forward():
    def fail(*_):
        raise KeyError

    model, x = fused(between=fail), rows(3)
    with pytest.raises(KeyError):
        model(x)
    model.k_proj.bias.add_(5)
    with Calls() as calls:
        Product(x, model.k_proj.weight, model.k_proj.bias).check(model.k_proj(x))
    assert calls.widths == [128]
    new = random_operand("nvfp4", (128, K))
    model.between = lambda self, _: self.k_proj.weight.copy_(new)
    check(model, model(x), x)
    model.between = lambda self, x: self.k_proj(x).zero_()
    check(model, model(x), x)


@pytest.mark.parametrize("compiled", [False, True])
def test_threads_do_not_share_outputs(compiled):
    torch.compiler.reset()
    barrier = threading.Barrier(2, timeout=60)
    model = fused(between=None if compiled else lambda *_: barrier.wait())
    call = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    inputs = [rows(3) for _ in range(8)]
    if compiled:  # without a GPU, torch can crash later if a thread that compiled has ended
        with torch.no_grad():
            call(inputs[0])
    with ThreadPoolExecutor(2) as pool:
        for x, outputs in zip(
            inputs, pool.map(torch.no_grad()(call.__call__), inputs), strict=True
        ):
            check(model, outputs, x)


def test_moves_and_copies_stay_fused(device):
    model, x = fused(), rows(3, device=device)
    size = stored_bytes(model)
    model.to(device, torch.float16)
    with torch.device("meta"):
        empty = copy.deepcopy(model).to("meta")
    assigned = copy.deepcopy(empty)
    assigned.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    empty.to_empty(device=device).load_state_dict(model.state_dict())
    for each in (model, copy.deepcopy(model), assigned, empty, pickle.loads(pickle.dumps(model))):
        each.load_state_dict(Attention().state_dict())
        assert run(each, x) == [434]
        assert stored_bytes(each) == size


def test_replaced_buffers_are_noticed():
    first, second = fused("fp8"), fused("fp8")
    first.k_proj.weight_codes = random_operand("fp8", (128, K)).codes
    second.k_proj.weight_codes.data = random_operand("fp8", (128, K)).codes
    assert run(first, rows(3)) == run(second, rows(3)) == [256, 128, 50]


def test_biases_that_arrive_when_their_layer_is_called():
    pruned, offloaded = fused(), fused()
    prune.l1_unstructured(pruned.k_proj, "bias", 0.5)
    bias = offloaded.k_proj.bias
    offloaded.k_proj.bias = torch.nn.Parameter(bias.to("meta"))
    offloaded.between = lambda self, _: setattr(self.k_proj, "bias", bias)
    run(pruned, rows(3))
    run(offloaded, rows(3))


def test_memory_goes_with_the_model():
    model = fused()
    run(model, rows(3))
    codes = weakref.ref(model.q_proj.weight_codes.untyped_storage())
    gc.disable()
    try:
        del model
        assert codes() is None
    finally:
        gc.enable()


def test_gradients_autocast_and_activations(device):
    plain = Attention("fp8", device)
    model, x = mxmm.fuse_projections(copy.deepcopy(plain)), rows(3, device=device).requires_grad_()
    ours, theirs = (torch.autograd.grad(torch.cat(m(x), -1).sum(), x)[0] for m in (model, plain))
    assert torch.equal(ours, theirs)
    with torch.no_grad(), torch.autocast(device, torch.float16):
        outputs = model(x.float())
    check(model, outputs, x.half())
    model.k_proj.activations = "mxfp4"
    with torch.no_grad():
        k = model(x)[1]
    Product(x, model.k_proj.weight, model.k_proj.bias, activations="mxfp4").check(k)


def test_layers_that_cannot_be_joined_are_named():
    mixed, ragged, tied = Attention(), Attention("fp8_block"), Attention()
    mixed.q_proj = Linear(random_operand("fp8", (256, K)))
    ragged.q_proj = Linear(random_operand("fp8_block", (100, K)))
    tied.v_proj = Linear(tied.k_proj.weight)
    with pytest.warns(UserWarning, match=r"apart: 0.q_proj, 1.q_proj, 1.k_proj, 1.v_proj, 2.q_"):
        mxmm.fuse_projections(torch.nn.Sequential(mixed, ragged, tied))
    widths = [run(model, rows(3)) for model in (mixed, ragged, tied)]
    assert widths == [[256, 178], [100, 128, 50], [256, 128, 128]]
    with pytest.raises(TypeError, match="model is a dict"):
        mxmm.fuse_projections({})


@pytest.mark.parametrize(
    ("dynamic", "mode"), [(False, torch.inference_mode), (True, torch.no_grad)], ids=["few", "any"]
)
def test_compiles_once_for_all_layers(dynamic, mode, device, monkeypatch):
    monkeypatch.setattr(_joined, "is_recorded", is_recorded)
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    call = torch.compile(lambda m, x: m(x + 0), fullgraph=True, dynamic=dynamic, backend=counter)
    for m in (3, 17, 300) if dynamic else (3, 3):
        model = fused(device=device)
        for _ in range(2):
            model.load_state_dict(Attention().state_dict())
            with mode():
                x = rows(m, device=device)
                check(model, call(model, x), x)
    assert counter.frame_count == 1
    assert sum("_product" in str(node.target) for node in counter.graphs[0].graph.nodes) == 1


@pytest.mark.parametrize("strict", [False, True])
@torch.no_grad()
def test_exports(strict):
    model, x = fused(), rows(3)
    check(model, torch.export.export(model, (x,), strict=strict).module()(x), x)


@pytest.mark.parametrize("format", FORMATS)
@torch.no_grad()
def test_graph_sees_refreshed_weights(format, cuda, monkeypatch):
    monkeypatch.setattr(_joined, "is_recorded", is_recorded)
    model, x = fused(format, cuda), rows(3, device=cuda)
    graph, outputs = capture(lambda: model(x))
    assert len({out.untyped_storage().data_ptr() for out in outputs}) == 1
    new = Attention(format, cuda)
    model.load_state_dict({key: tensor.cpu() for key, tensor in new.state_dict().items()})
    new.q_proj = Attention(format, cuda).q_proj
    model.q_proj.weight.copy_(new.q_proj.weight)
    x.copy_(rows(3))
    graph.replay()
    check(new, outputs, x)


@pytest.mark.parametrize("name", ["Llama", "Qwen2", "T5"])
@torch.inference_mode()
def test_transformers_models_are_unchanged(name):
    transformers = pytest.importorskip("transformers")
    tokens = torch.randint(50, (2, 5))
    if name == "T5":
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 96, "num_layers": 1, "num_heads": 4}
        config = transformers.T5Config(vocab_size=50, feed_forward_proj="gated-gelu", **sizes)
        inputs, saved = {"input_ids": tokens, "decoder_input_ids": tokens.flip(1)}, 7
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
        config = getattr(transformers, f"{name}Config")(vocab_size=50, **sizes, **heads)
        inputs, saved = {"input_ids": tokens}, 6
    model = transformers.AutoModel.from_config(config).eval()
    mxmm.quantize_model(model, "nvfp4", skip=["wo"] * (name == "T5"), progress=False)
    with Calls() as before:
        expected = model(**inputs).last_hidden_state
    with Calls() as after:
        actual = mxmm.fuse_projections(model)(**inputs).last_hidden_state
    torch.testing.assert_close(actual, expected)
    assert len(after.widths) == len(before.widths) - saved
    assert sum(after.widths) == sum(before.widths)
