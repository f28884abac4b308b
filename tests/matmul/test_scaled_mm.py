"""scaled_mm against float64: every recipe, layout and option."""

import inspect
import itertools
import re

import pytest
import torch
import torch.nn.functional as F
from support.harness import among_nans, capture, column_major
from support.paths import ROOT
from support.reference import Product, assert_within, exact_operand
from support.scaled import (
    BLACKWELL_RECIPES,
    E4M3,
    E5M2,
    E8M0,
    HOPPER_RECIPES,
    KINDS,
    arguments,
    problem,
)
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.functional import ScalingType, SwizzleType

import mxmm

RECIPES = HOPPER_RECIPES + BLACKWELL_RECIPES
# Between them these have every way to pass a scale.
SOME_RECIPES = [("row", "row"), ("1x128", "128x128"), ("mxfp8", "mxfp8"), ("two_level",) * 2]


def recipes(pairs):
    return pytest.mark.parametrize("kinds", pairs, ids="-".join)


def exact_problem(kinds, m, n, k, device="cpu"):
    """The keywords of a product that every kernel gets exactly, and its value."""
    a, b, args = problem(kinds, m, n, k, device, exact_operand)
    return args, Product(a, b).expected


def run(args, **changes):
    return mxmm.scaled_mm(**(args | {"output_dtype": torch.float32} | changes))


def on_bytes(layout, tensor):
    if tensor.itemsize > 1:
        return layout(tensor)
    return layout(tensor.view(torch.uint8)).view(tensor.dtype)


def test_the_signature_is_torchs():
    def parameters(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert parameters(mxmm.scaled_mm) == parameters(F.scaled_mm)


def test_the_manuals_example_runs():
    page = (ROOT / "docs/reference/scaled_mm.md").read_text(encoding="utf-8")
    names = {}
    exec(re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], names)
    Product(names["x"], names["w"]).check(names["y"])


@recipes(RECIPES)
def test_random_data(kinds, device):
    for m, n, k in [(1, 160, 2880), (130, 257, 416), (256, 128, 512)]:
        a, b, args = problem(kinds, m, n, k, device)
        bias = torch.randn(n, device=device).bfloat16()
        y = mxmm.scaled_mm(**args, bias=bias)
        assert (y.dtype, y.is_contiguous()) == (torch.bfloat16, True)
        Product(a, b, bias).check(y, f"{m} x {n} x {k}", mxmm.explain(a, b))


@pytest.mark.parametrize("left", KINDS)
def test_the_operands_need_not_agree(left, device):
    for right in KINDS:
        args, expected = exact_problem((left, right), 33, 130, 288, device)
        assert_within(run(args), expected, note=right)


@recipes([("128x128", "128x128"), *BLACKWELL_RECIPES])
@pytest.mark.parametrize(("m", "k"), [(1, 256), (40, 2880)])
def test_padding_is_never_read(kinds, m, k, device):
    a, b, args = problem(kinds, m, 160, k, device, padding=0)
    y = run(args)
    assert y.isfinite().all()
    for padding in (0x7F, 0xFF):
        assert torch.equal(run(arguments(kinds, a, b, padding)), y)


@recipes(RECIPES)
def test_empty_operands(kinds, device):
    for m, n, k in [(0, 16, 32), (3, 0, 32), (3, 16, 0)]:
        bias = torch.randn(n, device=device)
        y = run(problem(kinds, m, n, k, device)[2], bias=bias)
        assert torch.equal(y, bias.expand(m, n))


@recipes([("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("mxfp8", "1x128")])
def test_the_last_mx_block_may_be_short(kinds, device):
    a, b, args = problem(kinds, 7, 48, 256, device, exact_operand)
    kept = a.codes.shape[1] * 240 // 256
    y = run(args, mat_a=args["mat_a"][:, :kept], mat_b=args["mat_b"][:kept])
    a.codes[:, kept:] = 0
    assert_within(y, Product(a, b).expected)


@recipes(SOME_RECIPES)
def test_any_strides(kinds, device):
    args, expected = exact_problem(kinds, 20, 260, 384, device)
    layouts = [column_major, torch.Tensor.contiguous, lambda t: among_nans(t, offset=1)]
    for name, layout in itertools.product(("mat_a", "mat_b", "scale_a", "scale_b"), layouts):
        if isinstance(args[name], list):
            changed = [on_bytes(layout, part) for part in args[name]]
        else:
            changed = on_bytes(layout, args[name])
        assert_within(run(args, **{name: changed}), expected, note=name)


@recipes(SOME_RECIPES)
def test_contraction_dim(kinds, device):
    # The codes are square, so that ignoring the argument would pass every check of shapes.
    args, expected = exact_problem(kinds, 128, 128, 256 if "two_level" in kinds else 128, device)
    for dims in [(1, 0), [1, 1], (0, 0), (-2, -1)]:
        a = args["mat_a"] if dims[0] % 2 else args["mat_a"].T
        b = args["mat_b"].T if dims[1] % 2 else args["mat_b"]
        assert_within(run(args, mat_a=a, mat_b=b, contraction_dim=dims), expected, note=str(dims))


def test_other_spellings_of_the_scales(device):
    def check(kinds, **changes):
        a, b, args = problem(kinds, 130, 260, 640, device, exact_operand)
        changed = {name: change(args[name], a, b) for name, change in changes.items()}
        assert_within(run(args, **changed), Product(a, b).expected, note=f"{kinds} {[*changes]}")

    mx, tensors = ("mxfp8", "mxfp4"), ("tensor", "tensor")
    check(tensors, scale_a=lambda s, *_: [s.view(1)], scale_b=lambda s, *_: s.view(1, 1, 1, 1))
    check(tensors, scale_recipe_a=lambda r, *_: [r], swizzle_a=lambda *_: None)
    check(("row", "row"), scale_a=lambda s, *_: s.flatten(), scale_b=lambda s, *_: s.T)
    check(("1x128", "128x128"), scale_b=lambda _, a, b: b.scales.T)
    check(mx, scale_a=lambda s, *_: s.view(torch.uint8), scale_b=lambda s, *_: s.view(384, 20))
    check(mx, scale_a=lambda _, a, b: a.scales.view(E8M0), swizzle_a=lambda *_: None)
    check(mx, scale_b=lambda _, a, b: b.scales, swizzle_b=lambda *_: SwizzleType.NO_SWIZZLE)
    check(("two_level", "two_level"), swizzle_a=lambda s, *_: s[:1], swizzle_b=lambda s, *_: s[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, E4M3, E5M2, None])
def test_output_dtype_and_bias(dtype, device):
    args, expected = exact_problem(("row", "row"), 5, 48, 128, device)
    bias = torch.randint(-8, 9, (1, 48), device=device).half()
    bias[0, :2] = torch.tensor([65504, -65504])
    y = run(args, bias=bias, output_dtype=dtype, use_fast_accum=True)
    expected += bias
    assert y.dtype == (dtype or E4M3)
    if y.itemsize == 1:
        expected = expected.clamp(torch.finfo(y.dtype).min, torch.finfo(y.dtype).max)
    assert_within(y.float(), expected.float().to(y.dtype).double())


def test_the_bias_gets_its_gradient_and_the_others_raise(device):
    args, _ = exact_problem(("mxfp8", "row"), 5, 48, 128, device)
    bias = torch.zeros(48, device=device, requires_grad=True)
    run(args, bias=bias).sum().backward()
    assert bias.grad.tolist() == [5] * 48
    for name in ("mat_a", "mat_b", "scale_a", "scale_b"):
        y = run(args, **{name: args[name].detach().requires_grad_()})
        with pytest.raises(RuntimeError, match="scaled_mm has no backward"):
            y.sum().backward()


@pytest.mark.parametrize(
    ("kinds", "backend"),
    [(("two_level", "mxfp8"), "inductor"), (("row", "128x128"), "aot_eager")],
    ids=["blocked", "fp32_scales"],
)
def test_one_graph_serves_every_row_count(kinds, backend, device):
    torch.compiler.reset()
    counter = CompileCounterWithBackend(backend)
    compiled = torch.compile(mxmm.scaled_mm, fullgraph=True, dynamic=True, backend=counter)
    for m in (5, 2, 128, 129, 300):
        args, expected = exact_problem(kinds, m, 130, 288, device)
        assert_within(compiled(**args), expected, note=f"M = {m}")
    assert counter.frame_count == 1


def test_export():
    class Model(torch.nn.Module):
        def forward(self, tensors):
            return run(args | tensors)

    args, _ = exact_problem(("mxfp4", "mxfp8"), 5, 130, 288)
    others, expected = exact_problem(("mxfp4", "mxfp8"), 5, 130, 288)
    names = ("mat_a", "mat_b", "scale_a", "scale_b")
    program = torch.export.export(Model(), ({name: args[name] for name in names},))
    assert_within(program.module()({name: others[name] for name in names}), expected)


@recipes(SOME_RECIPES)
def test_a_captured_call_follows_its_arguments(kinds, cuda):
    args, _ = exact_problem(kinds, 20, 260, 384, cuda)
    graph, y = capture(lambda: run(args))
    others, expected = exact_problem(kinds, 20, 260, 384, cuda)
    for target, source in zip(*map(torch.utils._pytree.tree_leaves, (args, others)), strict=True):
        if isinstance(target, torch.Tensor):
            bytes_ = torch.uint8 if target.itemsize == 1 else target.dtype
            target.view(bytes_).copy_(source.view(bytes_))
    graph.replay()
    assert_within(y, expected)


MX, NV, ROWS, DEEP = ("mxfp8",) * 2, ("two_level",) * 2, ("row",) * 2, ("1x128", "128x128")
# The recipes, the argument to spoil and how, and the error. M is 8, and N and K are 512.
BAD_CALLS = [
    (MX, "mat_a", lambda t: t.view(torch.uint8), TypeError, "mat_a is torch.uint8"),
    (MX, "mat_b", lambda t: None, TypeError, "mat_b is None"),
    (MX, "mat_a", lambda t: t[None], ValueError, r"mat_a has shape \[1, 8, 512\]"),
    (ROWS, "mat_b", lambda t: t[:256], ValueError, "K = 512 but mat_b has K = 256"),
    (MX, "scale_b", lambda t: t[:-1], ValueError, "scale_b has .* padded to 8192 elements"),
    (MX, "scale_b", lambda t: t.view(128, 64).T, ValueError, r"pass scale_b.t\(\)"),
    (MX, "scale_a", lambda t: t.view(E4M3), TypeError, "1x32 needs a tensor of .*e8m0"),
    (MX, "scale_a", lambda t: 1.0, TypeError, "scale_a is a float"),
    (MX, "scale_b", lambda t: t.to("meta"), RuntimeError, "scale_b is on meta"),
    (MX, "swizzle_b", lambda s: None, ValueError, r"needs \[512, 16\], or SWIZZLE_32_4_4"),
    (MX, "swizzle_a", lambda s: True, TypeError, "swizzle_a holds True; .*SwizzleType"),
    (MX, "swizzle_a", lambda s: [s, s], ValueError, "swizzle_a 2 values"),
    (MX, "scale_recipe_a", lambda r: "1x32", TypeError, "holds '1x32'; .*ScalingType"),
    (MX, "scale_recipe_a", lambda r: [], ValueError, r"scale_recipe_a is \[\]"),
    (MX, "scale_recipe_b", lambda r: ScalingType.BlockWise1x16, ValueError, "takes BlockWise1x32"),
    (NV, "scale_recipe_a", lambda r: r[::-1], ValueError, "RowWise may follow"),
    (NV, "scale_a", lambda t: t[0], ValueError, "scale_a has 1 tensors"),
    (NV, "scale_a", lambda t: [t[0], t[1].expand(2)], ValueError, "TensorWise needs one element"),
    (ROWS, "scale_a", lambda t: t.T, ValueError, r"RowWise needs \[8, 1\]"),
    (ROWS, "scale_b", lambda t: t.bfloat16(), TypeError, "needs a tensor of torch.float32"),
    (DEEP, "mat_a", lambda t: t.view(E5M2), ValueError, "e5m2 takes BlockWise1x32,"),
    (DEEP, "scale_a", lambda t: t.T, ValueError, r"BlockWise1x128 needs \[8, 4\]"),
    (DEEP, "scale_b", lambda t: t[:3], ValueError, r"BlockWise128x128 needs \[4, 4\]"),
    (DEEP, "scale_b", lambda t: t.T, ValueError, r"strides \(4, 1\)"),
    (MX, "bias", lambda _: torch.ones(8), ValueError, "it must hold N = 512 values"),
    (MX, "bias", lambda _: torch.ones(512).double(), TypeError, "bias is torch.float64"),
    (MX, "bias", lambda _: 1.0, TypeError, "bias is a float"),
    (MX, "output_dtype", lambda _: torch.int8, TypeError, "output_dtype is torch.int8"),
    (NV, "output_dtype", lambda _: None, TypeError, "output_dtype is None"),
    (MX, "contraction_dim", lambda _: (1,), ValueError, r"contraction_dim is \(1,\)"),
    (MX, "contraction_dim", lambda _: (1, 2), ValueError, r"contraction_dim is \(1, 2\)"),
]


def test_bad_arguments():
    calls = {kinds: problem(kinds, 8, 512, 512)[2] for kinds in (MX, NV, ROWS, DEEP)}
    for kinds, name, spoil, error, message in BAD_CALLS:
        with pytest.raises(error, match=message):
            run(calls[kinds], **{name: spoil(calls[kinds].get(name))})
    with pytest.raises(ValueError, match="K = 504; BlockWise1x16 needs a multiple of 16"):
        run(calls[NV], mat_a=calls[NV]["mat_a"][:, :252], mat_b=calls[NV]["mat_b"][:252])
