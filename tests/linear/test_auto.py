"""`activations="auto"` and `fast_accum`: which calls they change, and that layers keep them."""

import pytest
import torch
from support.cards import CARDS, problem
from support.reference import FORMATS, Product, random_operand
from support.tracing import both_modes

import mxmm
from mxmm import _C


def pays(card, w, m, n=8192, k=8192, x="bf16"):
    rounded = problem("fp8", w, m, n, k, quantizes_x=True)
    return _C.rounding_pays(problem(x, w, m, n, k), rounded, card)


@pytest.mark.parametrize("w", [*FORMATS, "bf16"])
def test_up_to_16_rows_and_dense_weights_stay_exact(w):
    for card in CARDS.values():
        assert not any(pays(card, w, m) for m in ([1, 16] if w in FORMATS else [1, 16, 4096]))


@pytest.mark.parametrize("w", FORMATS)
def test_prefill_is_rounded_only_where_there_are_fp8_tensor_cores(w):
    assert pays(CARDS["H100"], w, 4096)
    assert not pays(CARDS["H100"], w, 32, 128, 128)
    assert not pays(CARDS["A100"], w, 4096)
    assert not pays(CARDS["A100"], w, 4096, x="fp32")
    native = _C.Device(120, 170, 101_376, 102_400, block_scaled_mma=True)
    assert all(pays(card, w, 4096) for card in (CARDS["RTX 4090"], CARDS["RTX 5090"], native))


@both_modes
@pytest.mark.parametrize("rows", [1, 16, 2048])
def test_it_gives_the_bits_of_one_setting_or_the_other(rows, wrap, device):
    torch.compiler.reset()
    size = 2048 if device == "cuda" else 64
    x, w = (
        random_operand("bf16", (rows, size), device),
        random_operand("nvfp4", (8 * size, size), device),
    )
    kernel = mxmm.explain(x, w, activations="auto")
    chosen = "fp8" if "quantised to fp8" in kernel else None
    assert bool(chosen) == (rows > 16 and kernel.startswith("hopper"))
    found = wrap(lambda x: mxmm.linear(x, w, activations="auto"))(x)
    assert torch.equal(found, mxmm.linear(x, w, activations=chosen))


@pytest.mark.parametrize("format", ["nvfp4", "bf16"])
def test_under_batch_invariance_it_is_fp8(format, device):
    x, w = random_operand("bf16", (3, 256), device), random_operand(format, (40, 256), device)
    with mxmm.batch_invariant():
        found, rounded, exact = (mxmm.linear(x, w, activations=a) for a in ("auto", "fp8", None))
    assert torch.equal(found, rounded)
    assert not torch.equal(found, exact)


def test_a_dense_weights_gradient_is_that_of_the_exact_product(device):
    x, w = (random_operand("bf16", (size, 64), device).requires_grad_() for size in (300, 24))
    found, exact = (
        torch.autograd.grad(mxmm.linear(x, w, activations=a).sum(), (x, w)) for a in ("auto", None)
    )
    assert all(map(torch.equal, found, exact))


@both_modes
def test_fast_accum_reaches_the_kernel_from_a_fused_layer(wrap, device):
    class Mlp(torch.nn.Module):
        def __init__(self):
            super().__init__()
            rounding = {"activations": "fp8", "fast_accum": True}
            self.gate_proj, self.up_proj = (mxmm.nn.Linear(w, **rounding) for _ in range(2))

        def forward(self, x):
            return self.gate_proj(x), self.up_proj(x)

    torch.compiler.reset()
    x = 1 + torch.rand(300, 8192, device=device).bfloat16()
    w = mxmm.quantize(1 + torch.rand(128, 8192, device=device), "mxfp4")
    model = Mlp()
    model.up_proj = mxmm.nn.Linear(w[list(range(128))], activations="fp8", fast_accum=True)
    assert "activations=fp8, fast_accum=True" in repr(mxmm.fuse_projections(model))
    with torch.no_grad(), mxmm.batch_invariant():
        fast, careful = (mxmm.linear(x, w, activations="fp8", fast_accum=f) for f in (True, False))
        assert all(torch.equal(each, fast) for each in wrap(model)(x))
        kernel = mxmm.explain(x, w, activations="fp8", fast_accum=True)
    assert torch.equal(fast, careful) == ("keep the sums" not in kernel)


def test_layers_that_differ_in_fast_accum_are_not_fused():
    w, model = random_operand("nvfp4", (32, 64)), torch.nn.Module()
    model.gate_proj = mxmm.nn.Linear(w, activations="fp8")
    model.up_proj = mxmm.nn.Linear(w[list(range(32))], activations="fp8", fast_accum=True)
    with pytest.warns(UserWarning, match="apart: gate_proj, up_proj"):
        mxmm.fuse_projections(model)


def test_fast_accum_changes_nothing_off_fp8_tensor_cores(device):
    x, w = random_operand("bf16", (70, 256), device), random_operand("fp8", (40, 256), device)
    Product(x, w).check(mxmm.linear(x, w, fast_accum=True))


def test_fast_accum_is_true_or_false():
    x, w = random_operand("bf16", (3, 64)), random_operand("fp8", (8, 64))
    with pytest.raises(TypeError, match="fast_accum is 'no'"):
        mxmm.linear(x, w, fast_accum="no")
    with pytest.raises(TypeError, match="fast_accum is None"):
        mxmm.nn.Linear(w, fast_accum=None)
