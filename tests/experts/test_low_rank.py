"""Low-rank updates to packed experts, against float64 experts that have them added in."""

import pytest
import torch
from support.experts_reference import activated
from support.reference import decode

import mxmm
from mxmm._functional.moe import LowRank, run_moe
from mxmm._ops.factors import by_factor

HIDDEN, INNER = 64, 96


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("n", "k"), [(1, 40), (8, 72), (136, 8), (33, 3), (16, 16)])
@pytest.mark.parametrize("sizes", [[0, 0], [1], [0, 64, 0, 65, 1, 63, 0], [300, 0, 0], [1] * 9])
def test_a_factors_product_and_gradients_are_exact_on_small_integers(sizes, n, k, dtype, device):
    """Rows past the last offset hold NaN, which is to reach nothing."""
    live = sum(sizes)
    x, grad = (torch.randint(-1, 2, (live + 5, width)).double() for width in (k, n))
    factor = torch.randint(-1, 2, (len(sizes), n, k)).double()
    groups = list(zip(x[:live].split(sizes), grad[:live].split(sizes), factor, strict=True))
    expected = [
        torch.cat([*(rows @ w.T for rows, _, w in groups), torch.zeros(5, n)]),
        torch.cat([*(dy @ w for _, dy, w in groups), torch.zeros(5, k)]),
        torch.stack([dy.T @ rows for rows, dy, _ in groups]),
    ]
    x[live:], grad[live:] = torch.nan, torch.nan
    x, factor, grad = (each.to(device, dtype) for each in (x, factor, grad))
    offsets = torch.tensor(sizes, device=device).cumsum(0).int()
    y = by_factor(x.requires_grad_(), factor.requires_grad_(), offsets, 0)
    for found, right in zip([y, *torch.autograd.grad(y, (x, factor), grad)], expected, strict=True):
        assert torch.equal(found.cpu(), right.to(dtype))


def test_a_nan_stays_in_its_experts_gradient(device):
    x, factor = torch.randn(9, 32, device=device), torch.randn(3, 4, 32, device=device)
    x[3] = torch.nan
    offsets = torch.tensor([3, 5, 9], dtype=torch.int32, device=device)
    y = by_factor(x, factor.requires_grad_(), offsets, 0)
    (grad,) = torch.autograd.grad(y, factor, torch.ones_like(y))
    assert grad.isnan().flatten(1).any(1).tolist() == [False, True, False]


def test_an_exported_program_saves_and_loads(tmp_path):
    class Adapter(torch.nn.Module):
        def forward(self, x, factor, offsets):
            return by_factor(x, factor, offsets, 0)

    x, factor = torch.randint(-2, 3, (5, 8)).float(), torch.randint(-2, 3, (2, 4, 8)).float()
    inputs = x, factor, torch.tensor([2, 5], dtype=torch.int32)
    torch.export.save(torch.export.export(Adapter(), inputs), tmp_path / "program.pt2")
    found = torch.export.load(tmp_path / "program.pt2").module()(*inputs)
    assert torch.equal(found, torch.cat([x[:2] @ factor[0].T, x[2:] @ factor[1].T]))


def test_a_factor_without_values_is_refused():
    offsets = torch.tensor([2], dtype=torch.int32)
    with pytest.raises((RuntimeError, ValueError), match="meta"):
        by_factor(torch.ones(2, 8), torch.ones(1, 4, 8, device="meta"), offsets, 0)


class Layer:
    """`trained` holds x, the routes' weights, and each update's two factors."""

    def __init__(self, tokens, device, dtype=torch.float32, experts=4, rank=3):
        shapes = {"gate_up": (2 * INNER, HIDDEN), "down": (HIDDEN, INNER)}
        self.weights = [
            mxmm.quantize(torch.randn(experts, *shape) / 8, "nvfp4").to(device)
            for shape in shapes.values()
        ]
        self.ids = torch.randint(-1, experts + 1, (tokens, 2), device=device)
        trained = [torch.randn(tokens, HIDDEN), torch.rand(tokens, 2)]
        for n, k in shapes.values():
            trained += [torch.randn(experts, rank, k) / 8, torch.randn(experts, n, rank) / 2]
        self.trained = [each.to(device, dtype).requires_grad_() for each in trained]

    def ours(self, x, weights, *factors, **options):
        updates = {"gate_up": LowRank(*factors[:2]), "down": LowRank(*factors[2:])}
        return run_moe(x, *self.weights, self.ids[: len(x)], weights, updates=updates, **options)

    def reference(self, *trained):
        x, weights, a, b, c, d = (each.double() for each in trained)
        gate_up, down = (decode(w).to(x.device) for w in self.weights)
        outputs = activated(x @ (gate_up + b @ a).mT, "swiglu") @ (down + d @ c).mT
        chosen = self.ids == torch.arange(len(down), device=x.device)[:, None, None]
        return (outputs * (chosen * weights).sum(-1, keepdim=True)).sum(0)

    def results(self, function, grad):
        y = function(*self.trained)
        return [y, *torch.autograd.grad(y, self.trained, grad.to(y.dtype))]


def check_close(found, expected, share):
    for ours, right in zip(found, expected, strict=True):
        bound = share * right.abs().max().item() if right.numel() else 0
        torch.testing.assert_close(ours.double(), right.double(), atol=bound, rtol=0)


@pytest.mark.parametrize("tokens", [0, 1, 150])
@pytest.mark.parametrize(
    ("dtype", "share"), [(torch.float32, 2e-5), (torch.bfloat16, 0.03), (torch.float16, 0.004)]
)
def test_a_layer_and_its_gradients(tokens, dtype, share, device):
    layer = Layer(tokens, device, dtype)
    grad = torch.randn(tokens, HIDDEN, device=device).to(dtype)
    expected = layer.results(layer.reference, grad)
    check_close(layer.results(layer.ours, grad), expected, share)
    with torch.no_grad():
        check_close([layer.ours(*layer.trained)], expected[:1], share)


def test_rounded_activations_leave_the_updates_in(device):
    layer = Layer(40, device, torch.bfloat16)
    with torch.no_grad():
        found = layer.ours(*layer.trained, activations="fp8")
        check_close([found], [layer.reference(*layer.trained)], 0.08)


def test_second_derivatives(device):
    layer, results = Layer(20, device), []
    for function in (layer.ours, layer.reference):
        loss = function(*layer.trained).square().sum()
        grads = torch.autograd.grad(loss, layer.trained, create_graph=True)
        results.append(torch.autograd.grad(sum(g.square().sum() for g in grads), layer.trained))
    check_close(*results, 1e-4)


def test_a_tokens_bits_are_its_own_under_batch_invariant(device):
    layer = Layer(150, device, torch.bfloat16, rank=8)
    x, weights, *factors = layer.trained
    with torch.no_grad(), mxmm.batch_invariant():
        assert torch.equal(layer.ours(x[:2], weights[:2], *factors), layer.ours(*layer.trained)[:2])


def test_backward_never_waits_for_the_gpu(cuda):
    layer, grad = Layer(150, cuda, torch.bfloat16), torch.randn(150, HIDDEN, device=cuda)
    expected = layer.results(layer.ours, grad)
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = layer.results(layer.ours, grad)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check_close(found, expected, 0.01)
