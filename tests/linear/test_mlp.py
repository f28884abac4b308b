"""`mlp`, and `linear`'s norm and residual, against float64: values, gradients, tracing, errors."""

import pytest
import torch
import torch.nn.functional as F
from support.experts_reference import ACTIVATIONS, activated, dense_layer, inputs_of, normed
from support.harness import LAYOUTS, capture, column_major
from support.reference import (
    DTYPES,
    FORMATS,
    Product,
    assert_within,
    exact_operand,
    random_operand,
)
from support.tracing import Call, reloaded, traced
from torch._dynamo.testing import CompileCounterWithBackend

import mxmm
from mxmm import Activation

every_activation = pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def case(rows, device, format="nvfp4", dtype="bf16", activation="swiglu", hidden=64, inner=96):
    """mlp's arguments. Many gates and ups pass the clamps."""
    outputs = inputs_of(activation) * inner
    return {
        "x": 3 * random_operand(dtype, (*rows, hidden), device),
        "gate_up": random_operand(format, (outputs, hidden), device, "row"),
        "down": random_operand(format, (hidden, inner), device, "tensor"),
        "gate_up_bias": 3 * random_operand(dtype, (outputs,), device),
        "down_bias": 30 * random_operand(dtype, (hidden,), device),
        "activation": activation,
        "residual": 30 * random_operand(dtype, (*rows, hidden), device),
        "norm_weight": random_operand(dtype, (hidden,), device) / max(hidden, 1) ** 0.5,
        "norm_eps": 2.0,
    }


def check(args, out=None):
    out = mxmm.mlp(**args) if out is None else out
    assert out.dtype == args["x"].dtype
    assert_within(out, *dense_layer(**args), f"x {list(out.shape)}")
    return out


@every_dtype
@pytest.mark.parametrize("format", [*FORMATS, "dense"])
def test_values(format, dtype, device):
    for rows in [(), (0,), (2, 3), (70,)]:
        check(case(rows, device, dtype if format == "dense" else format, dtype))


@every_activation
def test_every_activation(activation, device):
    for rows in (1, 40):
        check(case((rows,), device, activation=activation))


def test_each_term_may_be_left_out_and_the_bound_would_show_it(device):
    args = case((7,), device, dtype="fp16")
    args["x"] /= 8
    for name in ("gate_up_bias", "down_bias", "residual", "norm_weight"):
        out = check(args | {name: None})
        with pytest.raises(AssertionError, match="wrong"):
            check(args, out)


@pytest.mark.parametrize("sizes", [(37, 11), (1, 1), (0, 8), (8, 0)])
def test_odd_sizes(sizes, device):
    check(case((5,), device, "fp8", hidden=sizes[0], inner=sizes[1]))


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_any_strides(layout, device):
    for rows in (2, 70):
        args = case((rows,), device, "bf16")
        for name, value in args.items():
            if torch.is_tensor(value):
                check(args | {name: layout(value)})


@every_dtype
@pytest.mark.parametrize("weight_dtype", DTYPES)
def test_the_norm_is_rounded_once(dtype, weight_dtype, device):
    """A product with the identity shows the rows that it was given."""
    for rows, k in [(1, 8), (3, 77), (2, 2056), (20, 264)]:
        x = random_operand(dtype, (rows, k), device) * 4.0 ** torch.arange(rows).to(device)[
            :, None
        ].remainder(4).to(DTYPES[dtype])
        weight = random_operand(weight_dtype, (k,), device)
        identity = torch.eye(k, dtype=x.dtype, device=device)
        found = mxmm.linear(x, identity, norm_weight=weight, norm_eps=0.25)
        expected, limits = normed(x, weight, 0.25), torch.finfo(x.dtype)
        size = expected.abs().clamp(min=limits.smallest_normal)
        assert_within(found, expected, (limits.eps / 2 + 2**-20) * size)


def test_a_row_that_is_not_finite_or_is_zero_keeps_to_itself(device):
    args = case((4,), device) | {"norm_eps": 1e-6}
    args["x"][0, 5], args["x"][1, 9], args["x"][2] = torch.nan, torch.inf, 0
    out = check(args)
    assert out.isnan().all(1).tolist() == [True, True, False, False]


@pytest.mark.parametrize("model", ["llama", "gpt_oss", "gemma3"])
def test_the_norm_is_that_of_transformers(model):
    module = pytest.importorskip(f"transformers.models.{model}.modeling_{model}")
    name = {"llama": "Llama", "gpt_oss": "GptOss", "gemma3": "Gemma3"}[model]
    norm = getattr(module, f"{name}RMSNorm")(256, 1e-5).bfloat16().requires_grad_(False)
    norm.weight.normal_()
    weight = 1 + norm.weight.float() if model == "gemma3" else norm.weight
    x = random_operand("bf16", (16, 256))
    found = mxmm.linear(x, torch.eye(256).bfloat16(), norm_weight=weight, norm_eps=1e-5)
    torch.testing.assert_close(found, norm(x), rtol=2**-7, atol=0)
    assert model == "llama" or (found != norm(x)).float().mean() < 0.002


@pytest.mark.parametrize("x_format", ["bf16", "fp16", "mxfp8"])
def test_the_residual_joins_the_sum_before_it_is_rounded(x_format, device):
    w, bias = exact_operand("nvfp4", (136, 512), device), exact_operand("fp32", (136,), device)
    for rows in [(), (1,), (2, 7), (300,)]:
        x = exact_operand(x_format, (*rows, 512), device)
        own = torch.float16 if x_format == "fp16" else torch.bfloat16
        for dtype in DTYPES.values():
            residual = exact_operand("fp32", (*rows, 136), device).to(dtype) / 8
            expected = Product(x, w, bias).expected + residual
            for out_dtype in (None, torch.bfloat16):
                out = mxmm.linear(x, w, bias, residual=residual, out_dtype=out_dtype)
                assert out.dtype == (out_dtype or torch.promote_types(own, dtype))
                assert_within(out, expected)


def test_autocast_comes_after_the_norm_and_keeps_a_wide_residual(device):
    args = case((5,), device, "fp32", "fp32")
    with torch.autocast(device, torch.bfloat16):
        found = mxmm.mlp(**args)
    narrowed = {name: args[name].bfloat16() for name in ("gate_up", "down")}
    x = F.rms_norm(args["x"], (64,), args["norm_weight"], 2.0).bfloat16()
    assert found.dtype == torch.float32
    assert_within(found, *dense_layer(**args | narrowed | {"x": x, "norm_weight": None}))


@pytest.mark.parametrize("activations", ["fp8", "mxfp8"])
def test_activations_round_the_input_of_both_products(activations, device):
    args = case((80,), device, "fp8", "fp32")
    x = normed(args["x"], args["norm_weight"], 2.0).float()
    y = mxmm.linear(x, args["gate_up"], args["gate_up_bias"], activations=activations)
    rest = (activated(y, "swiglu"), args["down"], args["down_bias"])
    expected = mxmm.linear(*rest, activations=activations) + args["residual"]
    found = mxmm.mlp(**args, activations=activations)
    # An fp32 rounding may tip a code. Leaving out the rounding of an input moves all by 2.6%.
    assert (found - expected).norm() < 0.004 * expected.norm()
    assert (found - mxmm.linear(*rest) - args["residual"]).norm() > 0.012 * expected.norm()


@pytest.mark.parametrize("activations", [None, "auto"])
@pytest.mark.parametrize("format", ["nvfp4", "bf16"])
def test_rows_are_batch_invariant(format, activations, device):
    args = case((300,), device, format, hidden=512, inner=288) | {"activations": activations}
    with mxmm.batch_invariant():
        whole = mxmm.mlp(**args)
        for rows in (1, 5, 16, 70):
            few = {name: args[name][-rows:] for name in ("x", "residual")}
            assert torch.equal(mxmm.mlp(**args | few), whole[-rows:]), rows


def leaves_of(args):
    return {name: value.requires_grad_() for name, value in args.items() if torch.is_tensor(value)}


def check_gradients(args, run, order=1):
    """Of every dense tensor, in fp32."""
    leaves = leaves_of(args)
    dy = torch.randn_like(args["x"])

    def gradients(out):
        found = torch.autograd.grad(out, [*leaves.values()], dy.to(out), create_graph=order > 1)
        if order == 1:
            return found
        return torch.autograd.grad(found[0].square().sum(), [*leaves.values()], allow_unused=True)

    expected = gradients(dense_layer(**args)[0])
    for name, found, wanted in zip(leaves, gradients(run(**args)), expected, strict=True):
        if wanted is not None:
            assert_within(found, wanted.double(), 2**-15 * wanted.abs().max().item(), name)


@every_activation
@pytest.mark.parametrize("format", ["fp32", "mxfp4"])
def test_gradients(format, activation, device):
    check_gradients(case((2, 3), device, format, "fp32", activation), mxmm.mlp)


@pytest.mark.parametrize("activation", ["swiglu", "geglu", "gpt_oss"])
def test_second_derivatives(activation):
    check_gradients(case((3,), "cpu", "fp32", "fp32", activation), mxmm.mlp, 2)


@pytest.mark.parametrize("name", ["x", "norm_weight", "residual", "gate_up_bias", "down_bias"])
def test_one_tensor_alone_gets_its_gradient(name):
    args = case((3,), "cpu", dtype="fp32")
    found = torch.func.grad(lambda leaf: mxmm.mlp(**args | {name: leaf}).sum())(args[name])
    leaf = args[name].requires_grad_()
    (expected,) = torch.autograd.grad(dense_layer(**args)[0].sum(), leaf)
    assert_within(found, expected.double(), 2**-15 * expected.abs().max().item())
    assert torch.equal(torch.autograd.grad(mxmm.mlp(**args).sum(), leaf)[0], found)


def block(args):
    """Both calls, as a transformer's layer has them."""
    w = random_operand("mxfp4", (64, 64), args["x"].device)
    norm = {name: args[name] for name in ("norm_weight", "norm_eps")}

    def run(x):
        h = mxmm.linear(x, w, residual=x, **norm)
        return mxmm.mlp(**args | {"x": h, "residual": h})

    return run


@pytest.mark.parametrize("activation", ["swiglu", Activation(limit=2.5)], ids=["named", "spelled"])
@pytest.mark.parametrize("activations", [None, "auto"])
def test_one_graph_serves_any_number_of_rows(activations, activation, device):
    run = block(case((1,), device, activation=activation) | {"activations": activations})
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(run, fullgraph=True, backend=counter)
    for rows in (5, 9, 40):
        x = random_operand("bf16", (rows, 64), device)
        torch._dynamo.mark_dynamic(x, 0)
        assert torch.equal(compiled(x), run(x))
    assert counter.frame_count == 1


@pytest.mark.slow
def test_inductor(device):
    run, x = block(case((1,), device)), random_operand("bf16", (2, 3, 64), device)
    assert torch.equal(torch.compile(run, fullgraph=True, dynamic=True)(x), run(x))


def test_x_may_be_its_own_residual_in_compiled_code():
    w, x = random_operand("nvfp4", (64, 64)), torch.randn(3, 64, requires_grad=True)

    def run(x):
        return mxmm.linear(x, w, residual=x)

    found, expected = (torch.autograd.grad(f(x).sum(), x)[0] for f in (traced(run), run))
    assert torch.equal(found, expected)


def test_compiled_gradients(device):
    check_gradients(case((5,), device, "fp32", "fp32", "gpt_oss"), traced(mxmm.mlp))


@pytest.mark.filterwarnings("ignore:The given buffer is not writable")
def test_an_exported_program_has_the_values_and_the_gradient(device):
    args = case((5,), device, activation=Activation("gelu", limit=2.5))
    names = ("gate_up", "down", "norm_weight")

    def run(x, *rest):
        return mxmm.mlp(
            x, *rest[:2], activation=args["activation"], residual=x, norm_weight=rest[2]
        )

    rest = [args[name] for name in names]
    program = reloaded(torch.export.export(Call(run), (args["x"], *rest)))
    assert torch.equal(program(args["x"], *rest), run(args["x"], *rest))
    x = args["x"].requires_grad_()
    found, expected = (torch.autograd.grad(f(x, *rest).sum(), x)[0] for f in (program, run))
    assert torch.equal(found, expected)


def test_a_captured_graph_follows_its_inputs(cuda):
    args = case((2,), cuda)
    graph, out = capture(lambda: mxmm.mlp(**args))
    for name, value in case((2,), cuda).items():
        if hasattr(value, "copy_"):
            args[name].copy_(value)
    graph.replay()
    check(args, out)


def test_a_layers_weights_and_column_major_ones(device):
    args = case((3,), device)
    layers = {name: mxmm.nn.Linear(args[name]).weight for name in ("gate_up", "down")}
    assert torch.equal(mxmm.mlp(**args | layers), mxmm.mlp(**args))
    args = case((3,), device, "bf16")
    check(args | {name: column_major(args[name]) for name in layers})


def test_the_meta_device_gives_shapes():
    args = {
        name: value.to("meta") if hasattr(value, "to") else value
        for name, value in case((2, 3), "cpu").items()
    }
    assert mxmm.mlp(**args).shape == (2, 3, 64)
    out = mxmm.linear(args["x"], args["gate_up"], norm_weight=args["norm_weight"])
    assert (out.shape, out.dtype) == ((2, 3, 192), torch.bfloat16)


@pytest.mark.parametrize("trains", [False, True])
def test_bad_input(trains):
    args = case((3,), "cpu")
    x, w, weight = args["x"].requires_grad_(trains), args["gate_up"], args["norm_weight"]
    for changes, error, message in [
        ({"x": mxmm.quantize(x.detach(), "fp8")}, TypeError, "x is a QTensor"),
        ({"x": x.double()}, TypeError, "x is torch.float64"),
        ({"x": x[0, 0]}, ValueError, "x is a scalar"),
        ({"x": x[:, :32]}, ValueError, r"must be \[2I, H\], with x's H = 32"),
        ({"gate_up": w[:191]}, ValueError, r"gate_up has shape \[191, 64\]"),
        ({"gate_up": w.mT}, ValueError, "gate_up is a transposed QTensor"),
        ({"gate_up": w.dequantize()}, TypeError, "gate_up is torch.float32"),
        ({"down": w}, ValueError, r"must be \[H, I\] = \[64, 96\]"),
        ({"activation": "silu"}, ValueError, r"\[64, 192\], since the activation has no gate"),
        ({"activation": "mish"}, ValueError, "activation is 'mish'"),
        ({"activation": F.silu}, ValueError, "or an mxmm.Activation"),
        ({"down_bias": weight[:5]}, ValueError, r"down_bias has shape \[5\]"),
        ({"residual": x[0]}, ValueError, r"residual has shape \[64\]"),
        ({"residual": x.long()}, TypeError, "residual is torch.int64"),
        ({"norm_weight": weight[None]}, ValueError, r"norm_weight has shape \[1, 64\]"),
        ({"norm_weight": weight.to("meta")}, RuntimeError, "norm_weight is on meta"),
        ({"norm_eps": -1.0}, ValueError, "norm_eps is -1.0"),
        ({"norm_eps": float("nan")}, ValueError, "norm_eps is nan"),
        ({"norm_eps": None}, TypeError, "norm_eps is a NoneType"),
        ({"activations": "int8"}, ValueError, "activations is 'int8'"),
        ({"fast_accum": 1}, TypeError, "fast_accum is 1"),
    ]:
        with pytest.raises(error, match=message):
            mxmm.mlp(**args | changes)
    for left, options, error, message in [
        (mxmm.quantize(x.detach(), "fp8"), {"norm_weight": weight}, TypeError, "needs a dense"),
        (x, {"norm_weight": weight[:5]}, ValueError, r"it must be \[64\]"),
        (x, {"norm_weight": 1.0}, TypeError, "norm_weight is a float"),
        (x, {"residual": x}, ValueError, r"it must be \[3, 192\]"),
        (x[:, :32], {"norm_weight": weight[:32]}, RuntimeError, "x has K = 32 but w has K = 64"),
    ]:
        with pytest.raises(error, match=message):
            mxmm.linear(left, w, **options)


def test_an_activation_checks_its_fields():
    for fields, error, message in [
        ({"function": "swiglu"}, ValueError, "function is 'swiglu'"),
        ({"gates": "odd"}, ValueError, "gates is 'odd'"),
        ({"limit": 0}, ValueError, "must be positive"),
        ({"limit": float("inf")}, ValueError, "must be finite"),
        ({"limit_after": True}, ValueError, "no limit"),
        ({"function": "gelu", "slope": 2}, ValueError, "only 'silu'"),
        ({"gates": None, "up_offset": 1}, ValueError, "no ups"),
        ({"slope": torch.ones(())}, TypeError, "must be a number"),
    ]:
        with pytest.raises(error, match=message):
            Activation(**fields)
