"""out_format gives the bytes that quantize gives the same call's fp32 result, on every kernel."""

import contextlib
import itertools

import pytest
import torch
from support.harness import capture
from support.matmul_harness import (
    check_packed,
    every_path,
    few_paths,
    float64_matmul,
    named_plans,
    operands,
)
from support.reference import FORMATS, SPECS, assert_within, decode, exact_operand, random_operand
from support.tracing import Call, both_modes, reloaded, traced
from torch.profiler import ProfilerActivity, profile

import mxmm
from mxmm import _C
from mxmm._functional.plans import matmul_with_plan

WRITTEN = ["nvfp4", "mxfp4", "mxfp8"]
SCALED = ["nvfp4", "fp8", "fp8_e5m2"]  # those that get a global scale from quantize
INF, NAN = float("inf"), float("nan")
every_format = pytest.mark.parametrize("format", WRITTEN)


def global_scale(shape, device):
    return None if shape is None else torch.rand(shape, device=device) * 0.3 + 0.05


def varied(n, device):
    """A bias that gives neighbouring groups of 16 columns different scales."""
    sizes = 4.0 ** torch.randint(6, (-(-n // 16),), device=device)
    return torch.randn(n, device=device) * sizes.repeat_interleave(16)[:n]


@every_path
@every_format
def test_rows_columns_and_global_scales(format, path, device):
    """N is an odd number of blocks. Each format meets each M with another kind of scale."""
    block, turn = SPECS[format].block, WRITTEN.index(format)
    for at, (m, blocks) in enumerate([(1, 9), (5, 1), (16, 3), (33, 5), (300, 7)]):
        a, b = operands(random_operand, path, (m, blocks * block, 576), device)
        scale = global_scale([None, (), (m, 1)][(at + turn) % 3], device)
        bias = varied(b.shape[-1], device) if at % 2 else None
        check_packed(a, b, format, scale, bias=bias)


@every_path
def test_batches_with_every_term(path, device):
    shapes = [(3, 1, 1), (3, 19, 1), (70, 1)]
    for m, format, shape in zip([1, 19, 70], WRITTEN, shapes, strict=True):
        a, b = operands(exact_operand, path, (m, 160, 1088), device, (3,))
        c, bias = exact_operand("bf16", (3, m, 160), device), exact_operand("fp32", (160,), device)
        options = {"alpha": -0.75, "beta": 16, "c": c, "bias": bias}
        wide = check_packed(a, b, format, global_scale(shape, device), **options)
        assert_within(wide, float64_matmul(a, b, **options).expand_as(wide))


@few_paths
@every_format
def test_each_kind_of_global_scale_in_a_batch(format, path, device):
    for m, shape in itertools.product([1, 33], [None, (), (2, 1, 1), "row"]):
        a, b = operands(random_operand, path, (m, 96, 320), device, (2,))
        scale = global_scale((2, m, 3), device)[..., 1:2]  # strided
        check_packed(a, b, format, scale if shape == "row" else global_scale(shape, device))


@few_paths
@every_format
def test_extreme_results(format, path, device):
    """They come from c, as whole rows and as single elements among ordinary ones."""
    a, b = operands(random_operand, path, (40, 160, 320), device)
    c = torch.randn(40, 160, device=device)
    sizes = [0, 1e-44, 1e-40, 2e-38, 1e-30, 1e-4, 3e-3, 1e4, 1e30, 7e37, INF, NAN]
    c[:12] *= torch.tensor(sizes, device=device)[:, None]
    for row, value in enumerate([INF, -INF, NAN, 3.4e38, -3.4e38] * 5):
        c[12 + row, row * 13 % 160] = value
    c[-1] = torch.tensor([6, 0.25, 0.75, 1.25, -1.75, 2.5, 3.5, -5] * 20, device=device)  # ties
    for shape in (None, (), (40, 1)):
        wide = check_packed(a, b, format, global_scale(shape, device), alpha=0, c=c)
        assert_within(wide, c.double().expand_as(wide))


@few_paths
@every_format
def test_extreme_sums(format, path, device):
    """The same without c: rows of a are scaled, and the bias spoils single columns."""
    a, b = operands(random_operand, path, (12, 160, 320), device)
    sizes = torch.tensor([0, 1e-37, 1e-30, 1e-5, 1e-3, 1, 1e3, 1e25, 1e35, 3e37, INF, NAN])
    (a.global_scale if isinstance(a, mxmm.QTensor) else a).mul_(sizes.to(device)[:, None])
    bias = torch.zeros(160, device=device)
    bias[15], bias[48], bias[-1] = NAN, INF, -INF
    one = torch.ones((), device=device)
    for scale, options in [(one, {}), (one, {"bias": bias}), (one, {"alpha": 1e-6}), (None, {})]:
        wide = check_packed(a, b, format, scale, **options)
        assert (wide[:, 0, :15] == 0).all()
        assert wide[:, -1].isnan().all()


@few_paths
@every_format
def test_extreme_and_unusable_global_scales(format, path, device):
    values = [1, 0, -0.0, -1, INF, NAN, 1e-45, 1e-39, 1e-30, 1e-3, 1e30, 3e38]
    a, b = operands(random_operand, path, (36, 96, 320), device)
    scale = torch.tensor(values * 3, device=device)[:, None]
    check_packed(a, b, format, scale)
    check_packed(a[:1], b, format, scale[1, 0])
    out = decode(mxmm.matmul(a, b, out_format=format, out_global_scale=scale))
    assert out[1:6].isnan().all()
    assert out[0].isfinite().all()


@few_paths
@every_format
def test_blocks_that_take_many_tiles(format, path, cuda):
    block = SPECS[format].block
    for m, n, k in [(1, 20032, 256), (12, 9024, 256), (513, 4224, 320), (48, 256, 8192)]:
        a, b = operands(random_operand, path, (m, n + block, k), cuda)
        check_packed(a, b, format, global_scale((m, 1), cuda), bias=varied(b.shape[-1], cuda))


@every_format
def test_a_packed_matrix_times_a_vector(format, device):
    for v_format, across in [("nvfp4", False), ("bf16", False), ("bf16", True)]:
        w = exact_operand("nvfp4", (3, 320, 96) if across else (3, 96, 320), device, "matrix")
        a, v = w.mT if across else w, exact_operand(v_format, (320,), device, "tensor")
        options = {"bias": exact_operand("bf16", (96,), device), "alpha": 2.0, "beta": -8.0}
        options["c"] = exact_operand("fp16", (3, 96), device)
        wide = check_packed(a, v, format, global_scale((3, 1), device), **options)
        assert_within(wide, float64_matmul(a, v, **options).expand_as(wide))
        output = {"out_format": format, "out_global_scale": global_scale((), device)}
        assert "then quantised" not in mxmm.explain(a, v, op="matmul", **output)


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_in_every_arrangement(format, device):
    def packed(*shape):
        return random_operand("mxfp4", shape, device, "matrix" if len(shape) > 1 else "tensor")

    def dense(*shape):
        return random_operand("bf16", shape, device)

    for a, b, scale in [
        (dense(130, 64), packed(64, 160), None),
        (dense(64), packed(32, 64).mT, (1,)),
        (dense(64), packed(3, 32, 64).mT, (3, 1)),
        (dense(2, 3, 5, 64), packed(32, 64).mT, (3, 1, 1)),
        (dense(2, 1, 5, 64), packed(3, 32, 64).mT, (2, 3, 5, 1)),
        (dense(3, 32, 64), packed(64), (3, 1)),
        (packed(32, 64), dense(64), ()),
        (packed(2, 130, 64), dense(64, 32), (130, 1)),
        (packed(64, 32).mT, packed(64, 96), None),
        (dense(0, 64), packed(64, 32), ()),
        (dense(3, 0), packed(0, 32), None),
    ]:
        check_packed(a, b, format, global_scale(scale, device))


@both_modes
@pytest.mark.parametrize("format", SCALED)
def test_a_result_without_a_given_scale_neither_saturates_nor_vanishes(format, wrap, device):
    torch.compiler.reset()
    for value, right in [(100.0, 160000.0), (0.005, 0.0004)]:
        a, b = (torch.full((rows, 16), value, device=device) for rows in (1, 16))
        out = decode(wrap(mxmm.matmul)(a, b, out_format=format))
        assert_within(out, torch.full_like(out, right), right * 2.0**-19)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, mxmm.batch_invariant])
@pytest.mark.parametrize("format", SCALED)
def test_a_computed_scale_in_every_arrangement(format, mode, device):
    def packed(*shape):
        return random_operand("mxfp4", shape, device)

    def dense(*shape):
        return random_operand("bf16", shape, device) * 4096

    for a, b in [
        (dense(64), packed(32, 64).mT),
        (dense(64), packed(3, 32, 64).mT),
        (dense(2, 3, 5, 64), packed(32, 64).mT),  # the batches join the op's rows
        (dense(2, 1, 5, 64), packed(3, 32, 64).mT),
        (packed(3, 32, 64), dense(64)),
        (packed(2, 130, 64), dense(64, 32)),  # turned round
        (dense(0, 64), packed(64, 32)),
    ]:
        with mode():
            check_packed(a, b, format)


@pytest.mark.parametrize("format", SCALED)
def test_a_batch_invariant_result_has_a_scale_for_each_row(format, device):
    x, w = exact_operand("bf16", (17, 64), device), exact_operand("nvfp4", (32, 64), device)
    x[3] *= 2.0**20

    def function(x):
        return mxmm.matmul(x, w.mT, out_format=format)

    torch.compiler.reset()
    compiled = traced(function)
    assert compiled(x).global_scale.shape == ()
    with mxmm.batch_invariant():
        exported = reloaded(torch.export.export(Call(function), (x,)))
        alone = torch.stack([decode(function(row)) for row in x])
        results = [function(x), compiled(x)]
    for result in [*results, exported(x)]:
        assert result.global_scale.shape == (17, 1)
        assert torch.equal(decode(result), alone)


def test_explain_says_when_a_scale_is_computed():
    a, b = exact_operand("bf16", (3, 64)), exact_operand("nvfp4", (64, 64))

    def steps(format, scale=None):
        text = mxmm.explain(a, b, op="matmul", out_format=format, out_global_scale=scale)
        return [step for step in text.split("; ")[1:] if step != "batch-invariant"]

    assert steps("nvfp4") == [
        "the result's global scale is computed for each matrix",
        "an fp32 result is then quantised to nvfp4",
    ]
    with mxmm.batch_invariant():
        assert steps("nvfp4")[0].endswith("for each row")
    assert steps("nvfp4", torch.ones(())) == steps("mxfp4") == []


@pytest.mark.parametrize("format", SCALED)
def test_a_graph_computes_the_scale_at_each_replay(format, cuda):
    a, b = operands(exact_operand, ("bf16", "nvfp4", "along"), (5, 96, 256), cuda)
    graph, result = capture(lambda: mxmm.matmul(a, b, out_format=format))
    for factor in (2.0**12, 2.0**-30):
        a.mul_(factor)
        graph.replay()
        expected = mxmm.quantize(float64_matmul(a, b).float(), format)
        assert torch.equal(decode(result), decode(expected))


def launches(a, b, plans, **options):
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        for plan in plans:
            matmul_with_plan(a, b, plan=plan, **options)
        torch.cuda.synchronize()
    return [event.name for event in trace.events() if event.device_type.name == "CUDA"]


@pytest.mark.parametrize("forced", [False, True], ids=["chosen", "forced"])
@pytest.mark.parametrize(("kernel", "m"), [("decode", 1), ("hopper", 1024)])
def test_out_format_adds_no_launch(kernel, m, forced, cuda):
    for a_format in ("bf16", "nvfp4"):
        a, b = operands(random_operand, (a_format, "nvfp4", "along"), (m, 2048, 1024), cuda, (2,))
        plans = [
            plan
            for name, plan in named_plans(a, b).items()
            if name.startswith(kernel) and (plan is not None) == forced
            if len(plan or ()) != _C.detour_integers  # those quantise afterwards
        ]
        if not plans:
            assert kernel == "hopper"
            pytest.skip("this GPU or build has no Hopper kernel")
        plain, scale = launches(a, b, plans), global_scale((2, 1, 1), cuda)
        assert len(plain) >= len(plans)
        for format, given in [*((format, scale) for format in WRITTEN), ("mxfp4", None)]:
            found = launches(a, b, plans, out_format=format, out_global_scale=given)
            assert len(found) == len(plain), (a_format, format, sorted(set(found)))
