"""moe against a float64 layer: values, routing, gradients, tracing and bad input."""

import pytest
import torch
from support.experts_reference import ACTIVATIONS, inputs_of, layer
from support.harness import LAYOUTS, capture, column_major, map_parts
from support.reference import assert_within, random_operand
from torch._dynamo.testing import CompileCounterWithBackend

import mxmm

both_activations = pytest.mark.parametrize("activation", ["swiglu", "gpt_oss"])
TRAINED = ("x", "expert_weights", "gate_up_bias", "down_bias")


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def routed(tokens, device, dtype="bf16", experts=5, top_k=3, hidden=64):
    """Ids repeat, and some are out of range. Those have NaN for a weight."""
    ids = torch.randint(-1, experts + 1, (tokens, top_k), device=device)
    weights = torch.rand(ids.shape, device=device)
    weights[(ids < 0) | (ids >= experts)] = torch.nan
    x = random_operand(dtype, (tokens, hidden), device) / (hidden**0.5 / 2)
    return {"x": x, "expert_ids": ids, "expert_weights": weights}


def case(
    tokens,
    device,
    format="mxfp4",
    dtype="bf16",
    *,
    activation="swiglu",
    experts=5,
    top_k=3,
    hidden=64,
    inner=64,
):
    """moe's arguments. `down` is square unless asked, and many gates and ups pass the clamps."""
    rows = inputs_of(activation) * inner
    return routed(tokens, device, dtype, experts, top_k, hidden) | {
        "gate_up": random_operand(format, (experts, rows, hidden), device, "matrix"),
        "down": random_operand(format, (experts, hidden, inner), device, "matrix"),
        "gate_up_bias": 3 * random_operand(dtype, (experts, rows), device),
        "down_bias": 8 * random_operand(dtype, (experts, hidden), device),
        "activation": activation,
    }


def check(args, out=None):
    out = mxmm.moe(**args) if out is None else out
    expected, bound = layer(**args)
    assert out.dtype == args["x"].dtype
    assert expected.isfinite().all()
    assert_within(out, expected.detach(), bound, f"x {list(out.shape)}")
    return out


@both_activations
@pytest.mark.parametrize(
    ("format", "dtype"),
    [
        ("mxfp4", "bf16"),
        ("nvfp4", "fp16"),
        ("fp8_block", "bf16"),
        ("mxfp4", "fp32"),
        ("bf16", "bf16"),
    ],
)
def test_values(format, dtype, activation, device):
    for tokens, inner in [(0, 64), (1, 64), (7, 96), (350, 64)]:
        check(case(tokens, device, format, dtype, activation=activation, inner=inner))


@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_every_activation(activation, device):
    for tokens in (1, 7):
        args = case(tokens, device, activation=activation, inner=96)
        out = check(args)
        routes = [args.pop(name) for name in ("x", "expert_ids", "expert_weights")]
        assert torch.equal(mxmm.nn.Experts(**args)(*routes), out)


def test_the_bound_would_show_a_wrong_layer():
    args = case(7, "cpu", "bf16")
    for wrong in ({"down": args["down"].mT}, {"activation": "gpt_oss"}, {"down_bias": None}):
        with pytest.raises(AssertionError, match="wrong"):
            check(args, mxmm.moe(**args | wrong))


def test_gpt_oss_widths(device):
    """2880 is no multiple of 128."""
    for hidden, inner in [(2880, 32), (32, 2880)]:
        check(case(2, device, activation="gpt_oss", experts=2, hidden=hidden, inner=inner))


def test_odd_sizes_without_biases(device):
    for sizes in [{"hidden": 37, "inner": 11}, {"top_k": 0}, {"experts": 0}, {"experts": 1}]:
        check(case(6, device, "fp8", **sizes) | {"gate_up_bias": None, "down_bias": None})


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ids_out_of_range_add_zero(dtype, device):
    args = case(20, device, experts=36, top_k=8)
    ids = args["expert_ids"] = args["expert_ids"].to(dtype)
    ids[0], ids[1] = -1, 36
    args["x"][:2] = args["expert_weights"][:2] = torch.nan
    assert not check(args)[:2].any()


def test_nan_stays_with_its_token_and_its_expert(device):
    """Each of 8 experts has one token. A ninth is all NaN, and nobody chooses it."""
    args = case(16, device, "bf16", experts=9, top_k=1)
    args["expert_ids"] = (torch.arange(16, device=device) % 8)[:, None]
    args["expert_weights"] = torch.rand(16, 1, device=device)
    for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
        args[name][8] = torch.nan
    clean = check(args)
    args["x"][8:] = torch.nan
    out = mxmm.moe(**args)
    assert torch.equal(out[:8], clean[:8])
    assert out[8:].isnan().all()


def test_an_expert_of_zeros_adds_zero(device):
    args = case(4, device) | {"down_bias": None}
    args["down"] = mxmm.quantize(torch.zeros(5, 64, 64, device=device), "nvfp4")
    assert not mxmm.moe(**args).any()


def test_any_layout(device):
    args = case(6, device, "bf16")
    for layout in LAYOUTS.values():
        check(args | {name: layout(args[name]) for name in (*TRAINED, "expert_ids")})
    check(args | {name: column_major(args[name]) for name in ("gate_up", "down")})


@pytest.mark.parametrize("tokens", [3, 600])
def test_the_same_inputs_give_the_same_bits(tokens, device):
    args = case(tokens, device, top_k=8)
    first, *others = (mxmm.moe(**args) for _ in range(5))
    assert all(torch.equal(first, other) for other in others)


def test_autocast(device):
    args = case(6, device, "fp32", "fp32")
    with torch.autocast(device, torch.bfloat16):
        out = mxmm.moe(**args)
    check(args | {name: args[name].bfloat16() for name in ("x", "gate_up", "down")}, out)


@pytest.mark.parametrize("tokens", [1, 400])
def test_a_graph_of_layers_follows_changed_routing(tokens, cuda):
    """Capture would also fail if anything waited for the device."""
    args = case(tokens, cuda)

    def two_layers():
        first = mxmm.moe(**args)
        return first, mxmm.moe(**args | {"x": first})

    graph, (first, second) = capture(two_layers)
    for _ in range(3):
        for name, value in routed(tokens, cuda).items():
            args[name].copy_(value)
        graph.replay()
        check(args, first)
        check(args | {"x": first}, second)


def check_gradients(function, args, names=TRAINED, tolerance=1e-4):
    """Each element is within `tolerance` of its gradient's largest."""
    inputs = [args[name].requires_grad_() for name in names]
    out, expected = function(**args), layer(**args)[0]
    check(args, out)
    dy = torch.randn_like(out)
    found = torch.autograd.grad(out, inputs, dy)
    wanted = torch.autograd.grad(expected, inputs, dy.double())
    for name, actual, reference in zip(names, found, wanted, strict=True):
        assert reference.isfinite().all()
        largest = reference.abs().max() if reference.numel() else 0
        assert_within(actual, reference.double(), tolerance * largest, name)


@both_activations
@pytest.mark.parametrize("tokens", [0, 9, 350])
def test_gradients(tokens, activation, device):
    check_gradients(mxmm.moe, case(tokens, device, "nvfp4", "fp32", activation=activation))


@pytest.mark.parametrize("name", TRAINED)
def test_each_gradient_alone_in_bf16(name, device):
    check_gradients(mxmm.moe, case(9, device), [name], 8 * torch.finfo(torch.bfloat16).eps)


@both_activations
def test_double_backward_and_torch_func(activation):
    args = case(4, "cpu", dtype="fp32", activation=activation)
    x = args.pop("x")

    def curvature(function):
        slope = torch.func.grad(lambda x: function(x).square().sum())
        return torch.func.grad(lambda x: slope(x).sum())(x)

    expected = curvature(lambda x: layer(x, **args)[0]).double()
    assert_within(curvature(lambda x: mxmm.moe(x, **args)), expected, 1e-4 * expected.abs().max())


def test_gradients_that_are_not_computed_raise():
    args = case(4, "cpu", "bf16")
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(args["expert_weights"], torch.ones(4, 3))
        with pytest.raises(NotImplementedError, match="jvp"):
            mxmm.moe(**args | {"expert_weights": dual})
    args["down"].requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient for the experts' weights"):
        mxmm.moe(**args).sum().backward()


def test_one_graph_serves_every_token_count(device):
    args = case(7, device, activation="gpt_oss")
    counter = CompileCounterWithBackend("inductor" if device == "cpu" else "aot_eager")
    compiled = torch.compile(mxmm.moe, fullgraph=True, dynamic=True, backend=counter)
    for tokens in (7, 2, 350, 1, 0):
        args |= routed(tokens, device)
        assert torch.equal(compiled(**args), mxmm.moe(**args))
        assert counter.frame_count == 1 or tokens < 2  # torch specialises on those two


def test_compiled_gradients():
    args = case(7, "cpu", dtype="fp32", activation="gpt_oss")
    compiled = torch.compile(mxmm.moe, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in (7, 11):
        check_gradients(compiled, args | routed(tokens, "cpu", "fp32"))


def test_an_exported_program_has_the_gradients():
    args = case(7, "cpu", dtype="fp32")

    class Layer(torch.nn.Module):
        def forward(self, x, expert_weights):
            return mxmm.moe(**args | {"x": x, "expert_weights": expert_weights})

    program = torch.export.export(Layer(), (args["x"], args["expert_weights"])).module()
    check_gradients(lambda x, expert_weights, **_: program(x, expert_weights), args, TRAINED[:2])


@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("activation", lambda _: "mish", ValueError, "must be one of"),
        ("x", lambda x: x[None], ValueError, r"\[T, H\]"),
        ("x", lambda x: x.double(), TypeError, "bfloat16"),
        ("x", lambda x: mxmm.quantize(x, "fp8"), TypeError, "dense tensor"),
        ("gate_up", lambda w: w[0], ValueError, r"\[E, 2I, H\]"),
        ("gate_up", lambda w: w.dequantize(torch.bfloat16).mT, ValueError, "H = 64"),
        ("gate_up", lambda w: w.dequantize(torch.bfloat16)[:, 1:], ValueError, "2I"),
        ("down", lambda w: w[:4], ValueError, r"\[5, 64, 64\]"),
        ("down", lambda w: w.mT, ValueError, "transposed"),
        ("down", lambda w: w.dequantize(torch.float16), TypeError, "x's dtype"),
        ("down", lambda w: map_parts(lambda part: part.to("meta"), w), RuntimeError, "one device"),
        ("expert_ids", lambda ids: ids.tolist(), TypeError, "dense tensor"),
        ("expert_ids", lambda ids: ids.float(), TypeError, "int32 or torch.int64"),
        ("expert_ids", lambda ids: ids[1:], ValueError, "T = 4"),
        ("expert_weights", lambda weights: weights[:, :1], ValueError, r"\[4, 3\]"),
        ("expert_weights", lambda weights: weights.double(), TypeError, "float32"),
        ("expert_weights", lambda weights: weights.to("meta"), RuntimeError, "one device"),
        ("gate_up_bias", lambda bias: bias[0], ValueError, r"\[5, 128\]"),
        ("down_bias", lambda bias: bias.int(), TypeError, "float32"),
    ],
)
def test_bad_input_is_named_before_any_work(name, spoil, error, message, monkeypatch):
    args = case(4, "cpu")
    monkeypatch.delattr("mxmm._functional.moe.sort_routes")
    with pytest.raises(error, match=f"{name} .*{message}"):
        mxmm.moe(**args | {name: spoil(args[name])})
