"""Exported programs: those that are saved already, and their gradients."""

import io
import re
import zipfile

import pytest
import torch
from safetensors.torch import load_file
from support.paths import FIXTURES
from support.reference import Product, assert_within, decode, exact_operand, random_operand
from support.tracing import Call, reloaded
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

import mxmm

# Saved programs hold these names and arguments. An op may gain only arguments with defaults.
OPERANDS = (
    "Tensor x, Tensor? x_scales, Tensor? x_global_scale, int x_format, Tensor w, Tensor? w_scales, "
    "Tensor? w_global_scale, int w_format, Tensor? bias"
)
SAVED_SCHEMAS = [
    (
        f"_product({OPERANDS}, int out_format, bool transposed=False, int? activations=None, "
        "int invariance=0, Tensor? offsets=None, Tensor? c=None, float alpha=1., float beta=1., "
        "Tensor? out_global_scale=None, int[]? plan=None, bool only_if_faster=False, "
        "bool fast_accum=False) -> (Tensor, Tensor)"
    ),
    f"_linear({OPERANDS}, int out_format, int[]? plan) -> Tensor",
    (
        f"_linear({OPERANDS}, int out_format, int[]? plan, bool transposed=False, "
        "bool fp8_activations=False) -> Tensor"
    ),
    f"_linear_activations({OPERANDS}, bool transposed, str activations, int out_format) -> Tensor",
    (
        f"_matmul({OPERANDS}, Tensor? c, float alpha, float beta, int out_format, "
        "Tensor? out_global_scale, bool transposed, int[]? plan) -> (Tensor, Tensor)"
    ),
    (
        "_grouped_linear(Tensor x, Tensor w, Tensor? w_scales, Tensor? w_global_scale, "
        "int w_format, Tensor offsets, Tensor? bias, int out_format, bool transposed, "
        "int[]? plan) -> Tensor"
    ),
    "_global_scale(Tensor x, int format, bool per_row) -> Tensor",
    "_quantize(Tensor x, Tensor? global_scale, int format, int recipe) -> (Tensor, Tensor)",
    "_quantize_rows(Tensor x, bool interleaved) -> (Tensor, Tensor)",
    (
        "_dequantize(Tensor codes, Tensor? scales, Tensor? global_scale, int format, "
        "int out_format) -> Tensor"
    ),
    "_sort_routes(Tensor x, Tensor expert_ids, int experts) -> (Tensor, Tensor, Tensor)",
    "_gate(Tensor gate_up, bool gpt_oss) -> Tensor",
    (
        "_activate(Tensor gate_up, int function, int gates, float slope, float? limit, "
        "bool limit_after, float up_offset) -> Tensor"
    ),
    "_by_factor(Tensor x, Tensor factor, Tensor offsets, int invariance) -> Tensor",
    "_rms_norm(Tensor x, Tensor weight, float eps) -> Tensor",
    "_sum_routes(Tensor y, Tensor rows, Tensor expert_weights) -> Tensor",
    "_unblock(Tensor blocked, SymInt rows, SymInt columns) -> Tensor",
    (
        "_pack_result(Tensor y, str format, Tensor? global_scale, bool per_row) "
        "-> (Tensor, Tensor, Tensor)"
    ),
]
SAVED_SCHEMAS += [  # which TorchScript traces hold
    schema.replace("(", "_forward(", 1)
    for schema in SAVED_SCHEMAS
    if schema.startswith(("_linear(", "_matmul(", "_grouped_linear("))
]


@pytest.mark.parametrize("schema", SAVED_SCHEMAS, ids=lambda schema: schema.split("(")[0])
def test_ops_take_the_calls_in_saved_programs(schema):
    current = getattr(torch.ops.mxmm, schema.split("(")[0]).default._schema
    assert current.is_backward_compatible_with(torch._C.parse_schema(f"mxmm::{schema}"))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")  # torch 2.11's own loader
def test_a_released_program_gives_the_results_that_it_gave():
    """Its packed results still have no computed scale. make.py, beside it, is its source."""
    program = torch.export.load(FIXTURES / "exported" / "program.pt2")
    stored = load_file(FIXTURES / "exported" / "tensors.safetensors")
    x, codes, scales, global_scale, *rest = (stored.pop(f"input.{at}") for at in range(8))
    results = program.module()(x, mxmm.QTensor("mxfp8", codes, scales, global_scale), *rest)
    found = {
        f"{name}.{at}": part
        for name, result in results.items()
        for at, part in enumerate(tree_leaves(result))
    }
    assert found.keys() == stored.keys()
    for key, part in found.items():
        assert part.dtype == stored[key].dtype, key
        # Only moe has sums that are not exact, and so depend on the instruction set.
        bound = stored[key].abs().max().item() * 2.0**-18 if key == "moe.0" else 0.0
        assert_within(part, stored[key].double(), bound, key)
    assert decode(results["unscaled_nvfp4"]).max() == 2688


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
@pytest.mark.parametrize("decomposed", [False, True])
def test_a_released_program_keeps_its_qtensors_and_gradients(decomposed, monkeypatch):
    """One QTensor is a pickled example input, and two are constants; see make_pickled.py."""
    monkeypatch.setattr("logging.raiseExceptions", False)  # torch 2.11 garbles a warning here
    program = torch.export.load(FIXTURES / "exported" / "pickled.pt2")
    stored = load_file(FIXTURES / "exported" / "pickled.safetensors")
    x, w, *dense, offsets = program.example_inputs[0]
    assert type(w) is mxmm.QTensor
    module = (program.run_decompositions() if decomposed else program).module()
    leaves = [leaf.requires_grad_() for leaf in (x, *dense)]
    dy, found = stored.pop("dy"), {}
    for name, y in module(x, w, *dense, offsets).items():
        grads = torch.autograd.grad(y, leaves, dy, materialize_grads=True)
        found |= {f"{name}.{at}": tensor for at, tensor in enumerate((y, *grads))}
    assert found.keys() == stored.keys()
    for key, tensor in found.items():
        assert_within(tensor, stored[key].double(), 0.0, key)


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:The given buffer is not writable", "ignore:`torch.jit.load")
def test_a_released_torchscript_trace_gives_the_results_that_it_gave(monkeypatch):
    monkeypatch.setattr("logging.raiseExceptions", False)
    x = torch.export.load(FIXTURES / "exported" / "pickled.pt2").example_inputs[0][0]
    stored = load_file(FIXTURES / "exported" / "pickled.safetensors")
    results = torch.jit.load(FIXTURES / "exported" / "traced.pt")(x)
    names = ("input", "constant", "fp8", "mxfp4", "terms", "grouped")
    for name, y in zip(names, results, strict=True):
        assert_within(y, stored[f"{name}.0"].double(), 0.0, name)


def test_a_new_program_pickles_only_the_public_class(monkeypatch):
    monkeypatch.setattr("logging.raiseExceptions", False)
    x, w = exact_operand("fp32", (3, 64)), exact_operand("nvfp4", (24, 64))
    layer = mxmm.nn.Linear(exact_operand("fp8_e5m2", (24, 64)))
    model = Call(lambda x, w: (mxmm.linear(x, w), layer(x)))
    model.layer = layer
    file = io.BytesIO()
    torch.export.save(torch.export.export(model, (x, w)), file)
    with zipfile.ZipFile(file) as archive:
        content = b"".join(map(archive.read, archive.namelist()))
    assert set(re.findall(rb"c(mxmm[\w.]*\n\w+)\n", content)) == {b"mxmm\nQTensor"}
    file.seek(0)
    program = torch.export.load(file)
    for y, weight in zip(
        program.module()(*program.example_inputs[0]), (w, layer.weight), strict=True
    ):
        assert_within(y, decode(x) @ decode(weight).T)


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript tracer")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:`torch.jit.trace")
@pytest.mark.parametrize("activations", [None, "fp8", "nvfp4"])
def test_a_torchscript_trace_has_gradients(activations):
    x, w = exact_operand("fp32", (3, 64)), exact_operand("nvfp4", (32, 64), "cpu", "row")
    with torch.no_grad():
        trace = torch.jit.trace(mxmm.nn.Linear(w, activations=activations), x)
    dy = exact_operand("fp32", (3, 32))
    Product(dy, w.mT, exact=True).check(torch.autograd.grad(trace(x.requires_grad_()), x, dy)[0])


def test_a_call_without_the_flags_runs_saves_and_differentiates(device):
    def function(x, codes, scales, global_scale):
        bf16, nvfp4 = 0, 3  # a saved program holds the numbers
        return torch.ops.mxmm._linear.default(
            x, None, None, bf16, codes, scales, global_scale, nvfp4, None, bf16, None
        )

    x, w = exact_operand("bf16", (3, 64), device), exact_operand("nvfp4", (24, 64), device, "row")
    args = (x, w.codes, w.scales, w.global_scale)
    loaded = reloaded(torch.export.export(Call(function), args))
    x.requires_grad_()
    for y in (function(*args), loaded(*args)):
        Product(x, w, exact=True).check(y)
        dy = exact_operand("bf16", (3, 24), device)
        Product(dy, w.mT, exact=True).check(torch.autograd.grad(y, x, dy)[0])


@pytest.mark.parametrize("form", ["plain", "strict", "decomposed"])
@pytest.mark.parametrize("activations", [None, "fp8", "nvfp4"])
def test_gradients_are_the_eager_ones(activations, form, device):
    def function(x, w, dense, bias):
        hidden = mxmm.linear(x, w, bias, activations=activations)
        return mxmm.linear(mxmm.matmul(hidden, w), dense, activations=activations)

    def inputs(rows):
        shapes = [("bf16", (2, rows, 64)), ("mxfp4", (32, 64)), ("bf16", (8, 64)), ("fp32", (32,))]
        return tuple(random_operand(*shape, device) for shape in shapes)

    example = inputs(5)
    sizes = torch.export.ShapesCollection()
    sizes[example[0]] = {1: torch.export.Dim.DYNAMIC}
    with torch.no_grad():
        program = torch.export.export(
            Call(function), example, dynamic_shapes=sizes, strict=form == "strict"
        )
    loaded = reloaded(program.run_decompositions() if form == "decomposed" else program)
    x, w, dense, bias = inputs(7)
    leaves = [leaf.requires_grad_() for leaf in (x, dense, bias)]
    y, expected = loaded(x, w, dense, bias), function(x, w, dense, bias)
    assert torch.equal(y, expected)
    dy = torch.randn_like(y)
    for pair in zip(*(torch.autograd.grad(out, leaves, dy) for out in (y, expected)), strict=True):
        assert torch.equal(*pair)


def test_missing_gradients_raise():
    x, w = exact_operand("fp32", (3, 64)), exact_operand("nvfp4", (24, 64), "cpu", "row")
    model = Call(lambda x, w: (mxmm.linear(x, w), w.dequantize()))
    loaded = reloaded(torch.export.export(model, (x, w)))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="jvp"):
        loaded(forward_ad.make_dual(x, x.clone()), w)
    w.global_scale.requires_grad_()
    y, dense = loaded(x, w)
    assert torch.equal(dense.double(), decode(w))
    for out, message in [(y, "global_scale"), (dense, "dequantize has no backward")]:
        with pytest.raises(RuntimeError, match=message):
            out.sum().backward()


def test_compiled_code_skips_the_python_kernel():
    graphs = []
    x, w = random_operand("bf16", (3, 64)), random_operand("nvfp4", (24, 64))
    torch.compiler.reset()
    torch.compile(mxmm.linear, fullgraph=True, backend=lambda g, _: graphs.append(g) or g)(x, w)
    assert torch.ops.mxmm._product_forward.default in [
        node.target for node in graphs[0].graph.nodes
    ]
