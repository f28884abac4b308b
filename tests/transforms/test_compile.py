"""torch.compile, export and fake tensors."""

import pytest
import torch
from support.reference import FORMATS, Product, assert_within, decode, random_operand
from torch._dynamo.testing import CompileCounterWithBackend

import mxmm
from mxmm import QTensor
from mxmm._functional.operands import operand
from mxmm._tensor.formats import DENSE_IDS, PACKED_IDS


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
    Product(x, w[3:100]).check(y, kernel=mxmm.explain(x, w[3:100]))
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
    args = (*operand(x, "x"), *operand(w, "w"), bias, DENSE_IDS[torch.bfloat16])
    results = torch.library.opcheck(torch.ops.mxmm._product.default, args)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("transposed", "activations"), [(True, None), (False, "fp8")])
def test_opcheck_with_flags(transposed, activations, device):
    x = random_operand("bf16", (2, 3, 130 if transposed else 256), device)
    w = random_operand("mxfp4", (130, 256), device, "row")
    args = (*operand(x, "x"), *operand(w, "w"), None, DENSE_IDS[torch.float16])
    results = torch.library.opcheck(
        torch.ops.mxmm._product_forward.default, (*args, transposed, PACKED_IDS.get(activations))
    )
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("activations", ["fp8", "nvfp4", "fp8_block"])
def test_one_graph_quantises_any_number_of_rows(activations, device):
    w = random_operand("mxfp4", (130, 256), device)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(mxmm.linear, fullgraph=True, dynamic=True, backend=counter)
    for m in (5, 2, 70):
        x = random_operand("bf16", (3, m, 256), device)
        expected = mxmm.linear(x, w, activations=activations)
        assert torch.equal(compiled(x, w, activations=activations), expected)
    assert counter.frame_count == 1


def test_meta_tensors_give_shapes_and_catch_a_wrong_k():
    x, w = torch.empty(2, 3, 64, device="meta"), random_operand("nvfp4", (24, 64)).to("meta")
    y = mxmm.linear(x, w, out_dtype=torch.float16)
    assert (y.shape, y.dtype, y.device.type) == ((2, 3, 24), torch.float16, "meta")
    with pytest.raises(RuntimeError, match="x has K = 32 but w has K = 64"):
        mxmm.linear(x[..., :32], w)
    with pytest.raises(RuntimeError, match="x is a scalar"):
        mxmm.linear(x[0, 0, 0], w)


@pytest.mark.parametrize("compile", [False, True], ids=["eager", "compiled"])
def test_dequantize_raises_in_backward(compile, device):
    w = random_operand("nvfp4", (24, 64), device, "tensor")
    w.global_scale.requires_grad_()
    dense = (traced(QTensor.dequantize) if compile else QTensor.dequantize)(w)
    assert_within(dense, decode(w))
    with pytest.raises(RuntimeError, match="dequantize has no backward"):
        dense.sum().backward()
