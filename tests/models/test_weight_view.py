"""Model code that reads a packed layer's `.weight`, against the same code on decoded weights."""

import copy
import dataclasses
import pickle

import pytest
import torch
import torch.nn.functional as F
from support.reference import FORMATS, decode
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import mxmm


def layers(format="nvfp4", device="cpu", rows=96):
    """A packed layer, and a dense one in float64 with its values."""
    packed = mxmm.nn.Linear.from_linear(nn.Linear(64, rows, device=device), format)
    dense = nn.Linear(64, rows, dtype=torch.float64)
    dense.weight.data, dense.bias.data = decode(packed.weight).cpu(), packed.bias.double().cpu()
    return packed, dense


def test_it_is_a_tensor_of_the_layers_dtype_and_a_qtensor(device):
    layer = mxmm.nn.Linear.from_linear(nn.Linear(64, 8, False, device, torch.bfloat16), "nvfp4")
    weight = layer.weight
    assert isinstance(layer, nn.Linear)
    assert isinstance(weight, torch.Tensor)
    assert isinstance(weight, mxmm.QTensor)
    assert (weight.dtype, weight.shape, weight.device.type) == (torch.bfloat16, (8, 64), device)
    assert (weight.ndim, weight.size(1), weight.numel(), weight.requires_grad) == (
        2,
        64,
        512,
        False,
    )
    assert torch.ones(1).type_as(weight).dtype == weight.new_zeros(1).dtype == torch.bfloat16
    assert layer.half().weight.dtype == torch.float16
    assert layer.weight_global_scale.dtype == torch.float32
    assert type(dataclasses.replace(weight, global_scale=None)) is mxmm.QTensor
    for other in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight)), weight.clone()):
        assert other.dtype == torch.bfloat16
        assert other.codes.data_ptr() != weight.codes.data_ptr()
        assert torch.equal(decode(other), decode(weight))
    assert torch.equal(decode(weight.cpu()), decode(weight).cpu())


USES = {
    "linear": lambda x, layer: F.linear(x, layer.weight, layer.bias),
    "cast": lambda x, layer: F.linear(x.to(layer.weight.dtype), layer.weight.to(x.dtype)),
    "right": lambda x, layer: x @ layer.weight.T,
    "left": lambda x, layer: layer.weight @ x.transpose(1, 2),
    "across": lambda x, layer: torch.matmul(F.linear(x, layer.weight), layer.weight),
    "addmm": lambda x, layer: torch.addmm(layer.bias, x[0], layer.weight.t(), alpha=2),
    "rows": lambda x, layer: F.linear(x, layer.weight[16:48]),
    "chunks": lambda x, layer: F.linear(x, layer.weight.chunk(3)[1]),
    "join": lambda x, layer: F.linear(x, torch.cat([layer.weight[8:], layer.weight.data])),
    "mxmm": lambda x, layer: (F.linear if x.itemsize == 8 else mxmm.linear)(x, layer.weight),
}


class Reader(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return [use(x, self.layer) for use in USES.values()]


def check(call, dense, device):
    x = torch.randn(2, 3, 64, dtype=torch.float64, requires_grad=True)
    ours = x.detach().float().to(device).requires_grad_()
    for name, *pair in zip(USES, call(ours), Reader(dense)(x), strict=True):
        inputs = zip(pair, (ours, x), strict=True)
        grads = [
            torch.autograd.grad(y.square().sum(), at, retain_graph=True)[0] for y, at in inputs
        ]
        for found, expected in (pair, grads):
            torch.testing.assert_close(found.double().cpu(), expected, rtol=0, atol=1e-4, msg=name)


@pytest.mark.parametrize("format", ["nvfp4", "fp8_block", "mxfp6_e3m2", "fp8_e5m2"])
def test_products_cuts_and_joins(format, device):
    packed, dense = layers(format, device)
    check(Reader(packed), dense, device)


def test_the_same_compiled_and_exported(device, tmp_path):
    torch.compiler.reset()
    packed, dense = layers(device=device)
    check(torch.compile(Reader(packed), fullgraph=True, backend="aot_eager"), dense, device)
    program = torch.export.export(Reader(packed), (torch.randn(2, 3, 64, device=device),))
    torch.export.save(program, tmp_path / "program.pt2")
    check(torch.export.load(tmp_path / "program.pt2").module(), dense, device)


@pytest.mark.parametrize(
    "use", [lambda x, layer: layer.weight @ x, lambda x, layer: x @ layer.weight]
)
def test_compiled_code_keeps_the_order_of_square_operands(use):
    torch.compiler.reset()
    (packed, dense), x = layers(rows=64), torch.randn(64, 64)
    found = torch.compile(use, backend="eager")(x, packed)
    torch.testing.assert_close(found.double(), use(x.double(), dense), rtol=0, atol=1e-5)


def test_it_passes_into_compiled_code():
    def use(x, w, linear):
        views = (w[8:], w.chunk(2)[1], w.to("cpu"), w.t().mT)
        return torch.cat([linear(x, w), x @ w.T, *(linear(x, view) for view in views)], 1)

    torch.compiler.reset()
    (packed, dense), x = layers(), torch.randn(3, 64)
    found = torch.compile(use, fullgraph=True, backend="aot_eager")(x, packed.weight, mxmm.linear)
    expected = use(x.double(), dense.weight, F.linear)
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5)


def test_a_trace_that_would_take_its_parts_for_constants_is_refused():
    (packed, _), x = layers(), torch.randn(3, 64)
    with pytest.raises(TypeError, match="cannot be an input"):
        make_fx(lambda x, w: mxmm.linear(x, w, None))(x, packed.weight)


@pytest.mark.parametrize(
    "use",
    [
        lambda w: w + 1,
        lambda w: torch.ones(96, 64) * w,
        lambda w: w.sum(),
        lambda w: w.view(-1),
        lambda w: w.data.zero_(),
        nn.init.normal_,
        lambda w: torch.einsum("nk,k->n", w, torch.ones(64)),
        lambda w: torch.cat([w, w], 1),
        lambda w: w.to(torch.int8),
    ],
)
def test_the_rest_raises_with_a_remedy(use):
    packed, dense = layers()
    with pytest.raises(TypeError, match="dequantize_model"):
        use(packed.weight)
    with pytest.raises(TypeError, match="dequantize_model"):
        packed.weight = nn.Parameter(torch.ones(96, 64))
    assert torch.equal(decode(packed.weight), dense.weight)


@pytest.mark.parametrize("format", FORMATS)
def test_the_parameters_stay_frozen(format):
    layer = layers(format)[0]
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), layer.half()):
        each.requires_grad_(True)
        for parameter in each.parameters():
            parameter.requires_grad = True
        assert [name for name, p in each.named_parameters() if p.requires_grad] == ["bias"]
        assert {p.itemsize for name, p in each.named_parameters() if name != "bias"} == {1}
        assert {buffer.dtype for buffer in each.buffers()} <= {torch.float32}


@pytest.mark.parametrize("mode", ["training", "inference", "compiled"])
def test_multihead_attention(mode, device):
    torch.compiler.reset()
    dense = nn.MultiheadAttention(64, 2, batch_first=True, device=device).eval()
    packed = mxmm.quantize_model(copy.deepcopy(dense), "nvfp4", progress=False)
    dense.out_proj.weight.data = decode(packed.out_proj.weight).float().to(device)
    if mode == "compiled":
        packed = torch.compile(packed, fullgraph=True, backend="aot_eager")
    x = torch.randn(2, 5, 64, device=device, requires_grad=mode != "inference")
    with torch.inference_mode(mode == "inference"):
        results = [each(x, x, x)[0] for each in (packed, dense)]
    torch.testing.assert_close(*results, rtol=0, atol=1e-5)
    if mode != "inference":
        grads = [torch.autograd.grad(y.square().sum(), x)[0] for y in results]
        torch.testing.assert_close(*grads, rtol=0, atol=1e-5)
