"""quantize(hessian=), against GPTQ as published: in float64, through the inverse Hessian."""

import random

import ml_dtypes
import pytest
import torch
from support import recipes
from support.raw_calls import CALLS
from support.recipes import SEARCHED, assert_same_bytes, parts
from support.reference import E8M0, FORMATS, SPECS, decode, encode, fit_k, table

import mxmm

each_format = pytest.mark.parametrize("format", FORMATS)


def hessian_of(k, tokens=2000):
    """Of inputs that are correlated, and of different sizes."""
    x = torch.randn(tokens, k) + torch.randn(tokens, 8) @ torch.randn(8, k)
    x *= 2 ** torch.randn(k)
    return x.T @ x / tokens


def losses(w, rounded, hessian):
    errors = decode(rounded).cpu() - w.double().cpu()
    return ((errors @ hessian.double().cpu()) * errors).sum(-1)


def nearest(values, kind):
    top = float(ml_dtypes.finfo(kind).max)
    return table(kind)[encode(values.clamp(-top, top), kind).int()]


def steps_to_try(block, format, recipe, g):
    """`[trials, N]`, for a block's present values."""
    spec, usual = SPECS[format], recipe or ("floor" if SPECS[format].scale is E8M0 else "amax")
    codes = recipes.quantize(block, format, usual, g.float())[1].int().T
    if recipe is None:
        below, above, least, most = (1, 1, 0, 254) if spec.scale is E8M0 else (6, 9, 1, 126)
        offsets = torch.tensor([*range(0, -below - 1, -1), *range(1, above + 1)])
        codes = (codes + offsets[:, None]).clamp(least, most)
    return table(spec.scale)[codes] * g.T


def gptq(w, format, hessian, recipe, global_scale):
    """The rounded values."""
    spec, (n, k) = SPECS[format], w.shape
    _, scales, g = recipes.quantize(w, format, recipe, global_scale)
    g = torch.ones(n, 1).double() * (1 if g is None else g)
    squares = hessian.double().diagonal()
    blocks = sorted(torch.arange(k).split(spec.block), key=lambda block: -squares[block].max())
    blocks = [block[squares[block].argsort(descending=True)] for block in blocks]
    order = torch.cat(blocks)
    damped = hessian.double() + (0.01 * squares + 0.01 * squares.median()).diag()
    u = torch.linalg.cholesky(damped[order][:, order].inverse(), upper=True)

    w, result, at = w.double()[:, order], torch.empty(n, k).double(), 0
    for block in blocks:
        if format in SEARCHED:
            steps = steps_to_try(w[:, at : at + len(block)], format, recipe, g)
        elif spec.scale:
            steps = scales[:, block[0] // spec.block].repeat_interleave(spec.block_rows)[:n] * g.T
        else:
            steps = g.T
        trials, loss = w.repeat(len(steps), 1, 1), torch.zeros_like(steps)
        for column in range(at, at + len(block)):
            rounded = nearest(trials[..., column] / steps, spec.element) * steps
            error = (trials[..., column] - rounded) / u[column, column]
            trials -= error[..., None] * u[column]
            loss += error**2
        # Equal losses, as under MX scales that give the same values, differ by float64's rounding.
        w, at = trials[loss.float().argmin(0), torch.arange(n)], at + len(block)
    result[:, order] = w
    return result


def check_against_gptq(w, format, device, recipe=None, global_scale="tensor"):
    hessian = hessian_of(w.shape[1])
    given = global_scale.to(device) if isinstance(global_scale, torch.Tensor) else global_scale
    options = {"recipe": recipe, "global_scale": given}
    found = mxmm.quantize(w.to(device), format, **options, hessian=hessian.to(device))
    expected = gptq(w, format, hessian, recipe, global_scale)
    # fp32 settles a near tie otherwise in a rare row, and all its later columns then differ.
    same = torch.isclose(decode(found).cpu(), expected, rtol=1e-6, atol=1e-9).all(1)
    assert same.float().mean() > 0.9
    plain = mxmm.quantize(w.to(device), format, **options)
    assert losses(w, found, hessian).sum() < 0.3 * losses(w, plain, hessian).sum()
    assert_same_bytes(found, (found.codes, found.scales, plain.global_scale))


@each_format
def test_it_is_gptq_with_each_scale_tried_in_its_turn(format, device):
    rows = 135 if format == "fp8_block" else 37
    check_against_gptq(torch.randn(rows, fit_k(150, format)), format, device)


@pytest.mark.parametrize(
    ("format", "recipe"), [("nvfp4", "amax"), ("mxfp4", "even"), ("mxfp8", "rceil")]
)
def test_a_recipe_still_chooses_the_scales(format, recipe, device):
    check_against_gptq(torch.randn(33, 160).bfloat16(), format, device, recipe)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8", "fp8_group"])
def test_global_scales_are_kept(format, device):
    w = torch.randn(160, 20).T * 4 ** torch.randn(20, 1)
    for global_scale in ("row", w.abs().amax(1, keepdim=True) / 300):
        check_against_gptq(w, format, device, global_scale=global_scale)


@each_format
def test_a_diagonal_weighs_the_search(format, device):
    w, squares = torch.randn(40, 160, device=device), 8 ** torch.randn(160, device=device)
    found = mxmm.quantize(w, format, hessian=squares)
    torch.testing.assert_close(
        *(
            losses(w, each, squares.diag())
            for each in (found, mxmm.quantize(w, format, hessian=squares.diag()))
        ),
        rtol=0.2,
        atol=0,
    )
    if format == "nvfp4":
        searched = mxmm.quantize(w, format, recipe="mse")
        assert (
            losses(w, found, squares.diag()).sum() < losses(w, searched, squares.diag()).sum() / 2
        )


def awkward_hessians(k):
    dead, x = hessian_of(k), torch.randn(3, k)
    dead[::3] = dead[:, ::3] = 0
    huge = torch.ones(k).index_fill(0, torch.tensor([5]), 1e15)
    yield from (torch.zeros(k, k), torch.zeros(k), torch.ones(k, k), torch.eye(k), dead, x.T @ x)
    yield from (hessian_of(k).bfloat16(), hessian_of(k) * huge * huge[:, None], dead * 1e-30)
    yield dead.double() * 1e200


@each_format
def test_no_row_is_worse_than_plain_rounding(format, device):
    w = torch.randn(20, 96, device=device)
    w[3], w[4, :32] = 0, 0
    plain = mxmm.quantize(w, format)
    for hessian in awkward_hessians(96):
        found = mxmm.quantize(w, format, hessian=hessian.to(device))
        matrix = hessian.diag() if hessian.ndim == 1 else hessian
        assert (losses(w, found, matrix) <= losses(w, plain, matrix) * 1.001 + 1e-12).all()
        # Nor do the weights of dead inputs drift.
        assert (decode(found) - w).norm() < 3 * (decode(plain) - w).norm()
        if not hessian.any():
            assert_same_bytes(found, parts(plain))


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8", "fp8_block"])
def test_the_sizes_of_weights_and_inputs_do_not_matter(format, device):
    w, hessian = torch.randn(20, 160, device=device), hessian_of(160).to(device)
    expected = decode(mxmm.quantize(w, format, hessian=hessian))
    for factor in (2.0**-80, 2.0**80):
        found = mxmm.quantize(w * factor, format, hessian=hessian * factor)
        assert torch.equal(decode(found), expected * factor)


@each_format
def test_rows_with_inf_or_nan_are_rounded_plainly(format, device):
    w, hessian = torch.randn(4, 256, device=device), hessian_of(256).to(device)
    w[1, 7], w[2, 200] = torch.nan, torch.inf
    found, plain = (decode(mxmm.quantize(w, format, hessian=each)) for each in (hessian, None))
    assert torch.equal(found.isnan(), plain.isnan())
    assert torch.equal(found[1:3].nan_to_num(), plain[1:3].nan_to_num())


@pytest.mark.parametrize("format", ["nvfp4", "mxfp6_e2m3", "fp8_block"])
def test_batches_vectors_and_slices(format, device, monkeypatch):
    w = torch.randn(2, 1, 130, 64, device=device)
    hessians = torch.stack([hessian_of(64), hessian_of(64)])[:, None].to(device)
    own, shared = (mxmm.quantize(w, format, hessian=each) for each in (hessians, hessians[1, 0]))
    for at, found in [(0, own), (1, own), (1, shared)]:
        alone = mxmm.quantize(w[at, 0], format, hessian=hessians[at, 0])
        assert torch.equal(decode(found)[at, 0], decode(alone))
    row, matrix = (
        mxmm.quantize(x, format, hessian=hessians[0, 0]) for x in (w[0, 0, 0], w[0, 0, :1])
    )
    assert torch.equal(decode(row), decode(matrix)[0])
    assert mxmm.quantize(w[0, 0, :0], format, hessian=hessians[0, 0]).shape == (0, 64)
    monkeypatch.setattr("mxmm._functional.feedback._SLICE", 64 * 50)
    assert_same_bytes(mxmm.quantize(w, format, hessian=hessians), parts(own))


def test_nothing_but_the_arguments_matters_and_they_stay(device):
    w = torch.randn(70, 288, device=device, requires_grad=True)
    hessian = hessian_of(288).to(device).requires_grad_()
    before = w.detach().clone(), hessian.detach().clone()
    expected = parts(mxmm.quantize(w, "nvfp4", hessian=hessian))
    for context in (torch.autocast(device), torch.inference_mode()):
        with context:
            assert_same_bytes(mxmm.quantize(w, "nvfp4", hessian=hessian), expected)
    assert all(map(torch.equal, before, (w, hessian)))
    assert mxmm.quantize(w.to("meta"), "nvfp4", hessian=hessian.to("meta")).shape == w.shape


@pytest.mark.parametrize(
    ("hessian", "error", "message"),
    [
        ([1.0] * 32, TypeError, "hessian is a list"),
        (torch.ones(32, dtype=torch.int32), TypeError, "hessian is torch.int32"),
        (torch.eye(16), ValueError, r"must be \[32\] or \[32, 32\]$"),
        (torch.eye(32)[None], ValueError, r"hessian has shape \[1, 32, 32\]"),
        (torch.eye(32, device="meta"), RuntimeError, "hessian is on meta"),
        (torch.eye(32).log(), ValueError, "Inf or NaN"),
        (torch.full((32,), torch.nan), ValueError, "Inf or NaN"),
        (-torch.eye(32), ValueError, "negative diagonal"),
        (torch.eye(32) * 101 - 100, ValueError, "positive semidefinite"),
    ],
)
def test_a_bad_hessian_is_refused(hessian, error, message):
    with pytest.raises(error, match=message):
        mxmm.quantize(torch.randn(4, 32), "nvfp4", hessian=hessian)


@pytest.mark.slow
def test_the_fake_kernel_agrees(device):
    rng = random.Random(0)
    for _ in range(6):
        args = [
            a.to(device) if torch.is_tensor(a) else a for a in CALLS["_round_panel"](rng).values()
        ]
        checks = ("test_schema", "test_faketensor")
        torch.library.opcheck(torch.ops.mxmm._round_panel.default, args, test_utils=checks)


def test_the_gpu_s_loop_gives_the_cpu_s_bits(cuda):
    rng, op = random.Random(0), torch.ops.mxmm._round_panel
    for _ in range(300):
        args = CALLS["_round_panel"](rng).values()
        there = op(*(each.to(cuda) if torch.is_tensor(each) else each for each in args))
        torch.testing.assert_close([each.cpu() for each in there], op(*args), rtol=0, atol=0)
