"""matmul's terms, batches and packed results under autograd, torch.func, compile and export."""

import functools

import pytest
import torch
from support.gradients import check_gradients, learner
from support.reference import assert_within, decode, exact_operand
from support.tracing import Call, both_modes, reloaded, traced
from torch._dynamo.testing import CompileCounterWithBackend

import mxmm
from mxmm._functional.operands import operand
from mxmm._tensor.formats import DENSE_IDS, PACKED_IDS


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def ours(a, b, c, bias):
    return mxmm.matmul(a, b, bias=bias, alpha=-0.5, c=c, beta=3)


def reference(a, b, c, bias):
    return -0.5 * a @ b + 3 * c + bias


SHAPES = [  # of a, b, c and the bias
    ((5, 32), (32, 64), (5, 64), (64,)),
    ((2, 5, 32), (32, 64), (5, 1), (64,)),
    ((32,), (3, 32, 64), (64,), (64,)),
    ((2, 1, 5, 32), (3, 32, 64), (3, 1, 64), (64,)),
    ((3, 64, 32), (32,), (), (64,)),
    ((64, 32), (32,), (64,), (1,)),
    ((64, 32), (2, 32, 16), (64, 16), (16,)),
    ((32,), (32,), (), (1,)),
]


@pytest.mark.parametrize(
    "pair", [("fp32", "fp32"), ("fp32", "nvfp4"), ("nvfp4", "fp32")], ids="-".join
)
def test_gradients_with_terms_and_broadcasting(pair, device):
    for shapes in SHAPES:
        inputs = map(functools.partial(learner, device=device), [*pair, "bf16", "fp16"], shapes)
        check_gradients(
            lambda *args: ours(*args).reshape(-1),
            lambda *args: reference(*args).reshape(-1),
            *inputs,
        )


@both_modes
def test_gradients_in_16_bits(wrap, device):
    shapes = [(3, 37, 64), (3, 64, 96), (37, 96), (96,)]
    inputs = [learner("bf16", shape, device) for shape in shapes]
    check_gradients(wrap(ours), reference, *inputs)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize("scale", ["tensor", "matrix", "row"])
def test_gradient_under_a_transposed_left_operand(scale, dtype, device):
    a = exact_operand("nvfp4", (3, 64, 32), device, scale).mT
    for batch in [(), (3,)]:
        check_gradients(mxmm.matmul, torch.matmul, a, learner(dtype, (*batch, 64, 48), device))


def test_c_alone_gets_a_gradient_and_beta_0_gives_it_zeros(device):
    a, b = exact_operand("bf16", (5, 32), device), exact_operand("mxfp4", (32, 64), device)
    c, bias = learner("fp32", (5, 64), device), exact_operand("fp32", (64,), device)
    check_gradients(ours, reference, a, b, c, bias)
    c = torch.full((64,), float("nan"), device=device, requires_grad=True)
    y = mxmm.matmul(a, b, c=c, beta=0)
    assert_within(y, decode(a) @ decode(b))
    y.sum().backward()
    assert torch.equal(c.grad, torch.zeros_like(c))


def test_each_repeat_of_an_expanded_weight_has_its_own_gradient():
    b = exact_operand("fp32", (32, 8)).expand(3, -1, -1).requires_grad_()
    check_gradients(mxmm.matmul, torch.matmul, learner("fp32", (3, 5, 32), "cpu"), b)


def test_double_backward_keeps_alpha_and_beta():
    def slope(function, a, *rest):
        return torch.autograd.grad(function(a, *rest).square().sum(), a, create_graph=True)[0]

    inputs = [learner("fp32", shape, "cpu") for shape in [(3, 8), (8, 4), (3, 1), (4,)]]
    check_gradients(functools.partial(slope, ours), functools.partial(slope, reference), *inputs)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_torch_func(device):
    a, b = exact_operand("fp32", (3, 5, 32), device), exact_operand("nvfp4", (2, 32, 16), device)
    c, bias = exact_operand("fp32", (3, 16), device), exact_operand("fp32", (16,), device)

    def slopes(function, a, b, c, bias):
        loss = torch.func.grad(lambda a, c: function(a, b, c, bias).abs().sum(), (0, 1))
        return torch.vmap(loss)(a, c)

    expected = slopes(reference, *map(decode, (a, b, c, bias)))
    for pair in zip(slopes(ours, a, b, c, bias), expected, strict=True):
        assert_within(*pair)
    packed = functools.partial(mxmm.matmul, b=b[0], out_format="nvfp4")
    for scale in (None, torch.tensor(0.5, device=device)):
        function = functools.partial(packed, out_global_scale=scale)
        assert torch.equal(torch.vmap(function)(a).dequantize(), function(a).dequantize())
    with pytest.raises(RuntimeError, match="out_format gives codes"):
        torch.func.grad(lambda a: packed(a).dequantize().sum())(a)


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
@pytest.mark.parametrize("name", ["a", "b", "c", "bias", "out_global_scale"])
def test_a_packed_result_refuses_inputs_that_need_gradients(name, format):
    shapes = {"a": (3, 8), "b": (8, 32), "c": (3, 32), "bias": (32,), "out_global_scale": ()}
    inputs = {key: torch.ones(shape, requires_grad=key == name) for key, shape in shapes.items()}
    with pytest.raises(RuntimeError, match=r"no gradient.*no_grad"):
        mxmm.matmul(**inputs, out_format=format)
    with torch.no_grad():
        assert (decode(mxmm.matmul(**inputs, out_format=format)) - 10).abs().max() < 0.5


@pytest.mark.parametrize("name", ["a", "c"])
def test_scales_of_expanded_operands_raise_in_backward(name):
    inputs = {key: exact_operand("nvfp4", (32, 32), "cpu", "tensor").mT for key in "abc"}
    inputs[name].global_scale.requires_grad_()
    y = mxmm.matmul(**inputs)
    with pytest.raises(RuntimeError, match=r"no (gradient|backward)"):
        y.sum().backward()


def dense(*shape, device):
    return exact_operand("bf16", shape, device)


def packed(*shape, device):
    return exact_operand("nvfp4", shape, device, "row")


# Each gives a and b for m tokens in a batch of e, and names the output format.
DYNAMIC = {
    "batches": (lambda e, m, **on: (dense(7, e, m, 64, **on), packed(e, 96, 64, **on).mT), None),
    "packed": (lambda e, m, **on: (packed(e, m, 64, **on), packed(96, 64, **on).mT), "mxfp4"),
    "weight first": (lambda e, m, **on: (packed(96, 64, **on), dense(e, m, 64, **on).mT), None),
    "vector": (lambda e, m, **on: (packed(e, 32 * m, 64, **on), dense(64, **on)), "nvfp4"),
    "transposed": (lambda e, m, **on: (packed(m, 96, **on).mT, packed(e, m, 64, **on)), "fp8"),
}


@pytest.mark.parametrize("case", DYNAMIC)
def test_one_graph_serves_every_size(case, device):
    make, out_format = DYNAMIC[case]
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(mxmm.matmul, fullgraph=True, dynamic=True, backend=counter)
    for e, m in [(3, 5), (2, 2), (4, 17), (2, 300)]:
        a, b = make(e, m, device=device)
        c = dense(*(decode(a) @ decode(b)).shape[1:], device=device)
        options = {"alpha": 3, "c": c, "out_format": out_format}
        assert torch.equal(decode(compiled(a, b, **options)), decode(mxmm.matmul(a, b, **options)))
    assert counter.frame_count == 1


def test_compiled_code_follows_alpha_and_beta(device):
    a, b = dense(5, 64, device=device), packed(64, 32, device=device)
    c, compiled = dense(5, 32, device=device), traced(mxmm.matmul)
    for alpha, beta in [(1.0, 1.0), (2.0, 0.5), (-0.5, 0.0), (3, 2)]:
        expected = alpha * decode(a) @ decode(b) + beta * decode(c)
        assert_within(compiled(a, b, alpha=alpha, c=c, beta=beta), expected)


@pytest.mark.parametrize("form", ["plain", "strict", "decomposed"])
def test_exported_gradients(form):
    def inputs(m):
        shapes = [("fp32", (2, m, 32)), ("nvfp4", (2, 32, 64)), ("bf16", (m, 1)), ("fp16", (64,))]
        return tuple(exact_operand(*shape) for shape in shapes)

    example, sizes = inputs(5), torch.export.ShapesCollection()
    sizes[example[0]], sizes[example[2]] = (
        {1: torch.export.Dim.DYNAMIC},
        {0: torch.export.Dim.DYNAMIC},
    )
    program = torch.export.export(
        Call(ours), example, dynamic_shapes=sizes, strict=form == "strict"
    )
    loaded = reloaded(program.run_decompositions() if form == "decomposed" else program)
    a, b, c, bias = inputs(7)
    check_gradients(
        loaded, reference, a.requires_grad_(), b, c.requires_grad_(), bias.requires_grad_()
    )


@pytest.mark.parametrize("format", ["nvfp4", "fp8", "mxfp6_e2m3"])
@pytest.mark.parametrize("scale", [None, (2, 1, 1)], ids=["computed", "given"])
def test_an_exported_packed_result(format, scale):
    function = Call(lambda a, b, g: mxmm.matmul(a, b, out_format=format, out_global_scale=g))
    scale = scale and torch.rand(scale) + 1
    args = dense(2, 5, 64, device="cpu"), packed(64, 32, device="cpu"), scale
    loaded = reloaded(torch.export.export(function, args))
    args[0].mul_(64)
    assert torch.equal(decode(loaded(*args)), decode(function(*args)))
    args[0].requires_grad_()
    with pytest.raises(RuntimeError, match="out_format gives codes"):
        loaded(*args)


@pytest.mark.parametrize("format", [None, "nvfp4", "mxfp8"])
def test_opcheck(format, device):
    x, w = dense(2, 5, 64, device=device), packed(2, 96, 64, device=device)
    c = dense(2, 5, 96, device=device).requires_grad_(format is None)
    out = (
        (PACKED_IDS[format], torch.ones(2, 1, 1, device=device))
        if format
        else (DENSE_IDS[x.dtype], None)
    )
    args = (*operand(x, "x"), *operand(w, "w"), None, out[0], False, None, 0, None)
    args += (c, 0.5, 2.0, out[1])
    results = torch.library.opcheck(torch.ops.mxmm._product.default, args)
    assert set(results.values()) == {"SUCCESS"}
