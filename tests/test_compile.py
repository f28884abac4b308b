"""torch.compile, export and fake tensors, and what happens to gradients."""

import pytest
import torch
from reference import FORMATS, Product, assert_within, decode, random_operand
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad

import mxmm
from mxmm import QTensor
from mxmm._formats import DENSE_IDS
from mxmm._linear import operands


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def traced(function, **options):
    """Compiles through the same tracing as the default back end, without generating code."""
    return torch.compile(function, fullgraph=True, backend="aot_eager", **options)


@pytest.mark.parametrize(
    ("format", "backend"), [("nvfp4", "inductor"), *((format, "aot_eager") for format in FORMATS)]
)
def test_one_graph_serves_every_row_count(format, backend, device):
    w, bias = random_operand(format, (130, 256), device, "row"), torch.randn(130, device=device)
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(mxmm.linear, fullgraph=True, dynamic=True, backend=counter)
    # The tracer ties together sizes that are equal in the first call, so that one is like no other.
    for m in (5, 2, 3, 16, 17, 64, 129, 300):
        x = random_operand("bf16", (m, 256), device)
        Product(x, w, bias).check(compiled(x, w, bias), f"M = {m}")
    assert counter.frame_count == 1


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "fp8_block"])
def test_qtensors_are_built_indexed_and_returned_in_a_graph(format, device):
    def function(x, codes, scales, global_scale):
        w = QTensor(format, codes, scales, global_scale)[3:100]
        return mxmm.linear(x, w, out_dtype=torch.float32), w.mT.dequantize(), w

    x = random_operand(format, (2, 3, 256), device, "matrix")
    w = random_operand(format, (130, 256), device, "row")
    y, dense, rows = traced(function)(x, w.codes, w.scales, w.global_scale)
    Product(x, w[3:100]).check(y)
    assert torch.equal(dense, w[3:100].dequantize().T)
    assert torch.equal(decode(rows), decode(w)[3:100])


def test_compiled_autocast(device):
    x, w = random_operand("fp32", (3, 64), device), random_operand("mxfp4", (24, 64), device)
    compiled = traced(mxmm.linear)
    with torch.autocast(device, torch.bfloat16):
        y = compiled(x, w)
    assert (y.dtype, compiled(x, w).dtype) == (torch.bfloat16, torch.float32)
    Product(x.bfloat16(), w).check(y)


def test_export_takes_a_qtensor_and_saves(tmp_path):
    class Model(torch.nn.Module):
        def forward(self, x, w):
            return mxmm.linear(x, w)

    x, w = random_operand("bf16", (3, 64)), random_operand("nvfp4", (24, 64), "cpu", "tensor")
    program = torch.export.export(Model(), (x, w))
    program.example_inputs = None  # these would be pickled
    torch.export.save(program, tmp_path / "model.pt2")
    Product(x, w).check(torch.export.load(tmp_path / "model.pt2").module()(x, w))


@pytest.mark.parametrize(
    ("x_format", "x_shape", "w_format"),
    [
        ("bf16", (2, 3, 256), "nvfp4"),
        ("fp16", (70, 256), "fp8_block"),
        ("fp32", (256,), "mxfp8"),
        ("fp8", (4, 256), "fp8_e5m2"),
        ("mxfp4", (4, 256), "bf16"),
    ],
)
def test_opcheck(x_format, x_shape, w_format, device):
    x = random_operand(x_format, x_shape, device, "tensor")
    w, bias = random_operand(w_format, (130, 256), device, "row"), torch.randn(130, device=device)
    args = (*operands(x, w), bias, DENSE_IDS[torch.bfloat16], None)
    results = torch.library.opcheck(torch.ops.mxmm._linear.default, args)
    assert set(results.values()) == {"SUCCESS"}


def test_meta_tensors_give_shapes_and_catch_a_wrong_k():
    x, w = torch.empty(2, 3, 64, device="meta"), random_operand("nvfp4", (24, 64)).to("meta")
    y = mxmm.linear(x, w, out_dtype=torch.float16)
    assert (y.shape, y.dtype, y.device.type) == ((2, 3, 24), torch.float16, "meta")
    with pytest.raises(RuntimeError, match="x has K = 32 but w has K = 64"):
        mxmm.linear(x[..., :32], w)


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("learner", ["x", "dense w", "bias", "scales", "global scale", "x's scale"])
def test_forward_works_and_backward_raises(learner, compile, device):
    x = random_operand("fp8" if learner == "x's scale" else "bf16", (3, 128), device, "tensor")
    w = random_operand("bf16" if learner == "dense w" else "fp8_block", (24, 128), device, "row")
    bias = torch.randn(24, device=device)
    {
        "x": lambda: x,
        "dense w": lambda: w,
        "bias": lambda: bias,
        "scales": lambda: w.scales,
        "global scale": lambda: w.global_scale,
        "x's scale": lambda: x.global_scale,
    }[learner]().requires_grad_()
    function = traced(mxmm.linear) if compile else mxmm.linear
    y = function(x, w, bias)
    Product(x, w, bias).check(y)
    with pytest.raises(RuntimeError, match=r"mxmm\.linear has no backward"):
        y.relu_().sum().backward()
    with torch.no_grad():
        assert not function(x, w, bias).requires_grad


def test_backward_raises_under_the_default_compiler(device):
    x, w = random_operand("bf16", (3, 64), device), random_operand("nvfp4", (24, 64), device)
    y = torch.compile(mxmm.linear, fullgraph=True, dynamic=True)(x.requires_grad_(), w)
    Product(x, w).check(y)
    with pytest.raises(RuntimeError, match=r"mxmm\.linear has no backward"):
        y.backward(torch.ones_like(y))


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_dequantize_raises_in_backward(compile, device):
    w = random_operand("nvfp4", (24, 64), device, "tensor")
    w.global_scale.requires_grad_()
    dense = (traced(QTensor.dequantize) if compile else QTensor.dequantize)(w)
    assert_within(dense, decode(w))
    with pytest.raises(RuntimeError, match="dequantize has no backward"):
        dense.sum().backward()


def test_layers_after_a_frozen_linear_still_learn(device):
    x, w = random_operand("fp32", (3, 64), device), random_operand("nvfp4", (24, 64), device)
    gain = torch.ones(3, 24, device=device, requires_grad=True)
    (mxmm.linear(x, w) * gain).sum().backward()
    Product(x, w).check(gain.grad)


def test_forward_mode_gradient_raises():
    x, w = random_operand("fp32", (3, 64)), random_operand("nvfp4", (24, 64))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        mxmm.linear(forward_ad.make_dual(x, x.clone()), w)
