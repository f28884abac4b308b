"""The three steps round an expert layer's products, each against its definition."""

import pytest
import torch
from support.experts_reference import ACTIVATIONS, NAMED, activated
from support.harness import LAYOUTS
from support.reference import DTYPES, assert_within, exact_operand, random_operand

from mxmm._ops.pointwise import activate
from mxmm._ops.routes import sort_routes, sum_routes
from mxmm._tensor.activation import fields_of

every_dtype = pytest.mark.parametrize("dtype", list(DTYPES))


def check_sort(x, ids, experts):
    sorted_x, offsets, rows = (part.cpu() for part in sort_routes(x, ids, experts))
    x, top_k, buckets = x.cpu(), ids.shape[1], ids.cpu().flatten().long()
    dead = (buckets < 0) | (buckets >= experts)
    buckets = buckets.masked_fill(dead, experts)
    order = buckets.argsort(stable=True)
    places = order.argsort()
    note = f"{list(ids.shape)} routes, {experts} experts, x {x.dtype} {x.stride()}"
    assert torch.equal(offsets, buckets.bincount(minlength=experts + 1).cumsum(0)[:-1]), note
    assert torch.equal(rows, torch.where(dead, ~places, places).view(ids.shape)), note
    by_route = x.repeat_interleave(top_k, 0).masked_fill(dead[:, None], 0)
    assert torch.equal(sorted_x, by_route[order]), note


# The GPU changes kernels past 1024 routes, lengthens its segments past 32768, and counts 1024
# buckets at a time.
@pytest.mark.parametrize(
    ("tokens", "top_k"),
    [(0, 4), (3, 0), (1, 1), (1, 8), (43, 3), (128, 8), (1025, 1), (97, 19), (4096, 8), (9001, 9)],
)
def test_sort_is_stable_at_any_size(tokens, top_k, device):
    x = random_operand("bf16", (tokens, 8), device)
    for experts, dtype in [
        (0, torch.int32),
        (1, torch.int64),
        (36, torch.int32),
        (1024, torch.int64),
        (2500, torch.int32),
    ]:
        ids = torch.randint(-1, experts + 1, (tokens, top_k), dtype=dtype, device=device)
        check_sort(x, ids, experts)
    check_sort(x, torch.full_like(ids, 1023), 1025)


@pytest.mark.parametrize("tokens", [5, 300])
def test_sort_reads_all_the_bits_of_an_id(tokens, device):
    pool = torch.tensor([0, 1, 2, 2**32, 2**32 + 1, 1 - 2**32, 2**31, -(2**63), 2**63 - 1])
    ids = pool[torch.randint(len(pool), (tokens, 4))].to(device)
    check_sort(random_operand("bf16", (tokens, 8), device), ids, 3)


@every_dtype
@pytest.mark.parametrize("tokens", [5, 260])
def test_sort_takes_any_width_and_layout(tokens, dtype, device):
    ids = torch.randint(-1, 9, (tokens, 4), device=device)
    for width in (0, 1, 515, 4104):
        check_sort(random_operand(dtype, (tokens, width), device), ids, 8)
    x = random_operand(dtype, (tokens, 24), device)
    for layout in LAYOUTS.values():
        check_sort(layout(x), layout(ids), 8)
        check_sort(x, layout(ids.int()), 8)


def gate(values, activation):
    return activate(values, *fields_of(activation))


def check_gate(values, activation):
    out = gate(values, activation)
    expected = activated(values.double(), activation)
    info = torch.finfo(values.dtype)
    # One rounding, after fp32 steps of which the exponential magnifies its argument's error.
    # That argument grows faster for a GELU, and past 87 the value is taken as zero.
    steps = 2**-15 if "gelu" in NAMED.get(activation, activation).function else 2**-18
    bound = (info.eps / 2 + steps) * expected.abs() + max(info.smallest_normal * info.eps, 2**-112)
    assert out.dtype == values.dtype
    assert_within(out, expected, bound, f"{list(values.shape)}, strides {values.stride()}")


@every_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_gate_is_rounded_once(activation, dtype, device):
    many = 300 if device == "cuda" else 9  # enough for the kernel that is tuned for bandwidth
    for shape in [(0, 16), (3, 0), (1, 2), (5, 24), (7, 74), (4, 5760), (many, 5760)]:
        check_gate(5 * random_operand(dtype, shape, device), activation)
    for layout in LAYOUTS.values():
        check_gate(layout(5 * random_operand(dtype, (5, 48), device)), activation)


@every_dtype
@pytest.mark.parametrize("activation", ACTIVATIONS.values(), ids=ACTIVATIONS)
def test_gate_keeps_nan_and_survives_large_values(activation, dtype, device):
    pool = torch.tensor([torch.nan, torch.inf, -torch.inf, 0, 7, -7, 200, -200])
    pairs = torch.cartesian_prod(pool, pool)
    alternate = NAMED.get(activation, activation).gates == "even"
    values = (pairs if alternate else pairs.T).reshape(1, -1).to(device, DTYPES[dtype])
    expected = activated(values.float(), activation).to(values.dtype)
    torch.testing.assert_close(gate(values, activation), expected, equal_nan=True)


def test_the_gate_of_saved_programs_is_two_of_the_activations():
    x = torch.randn(3, 8, requires_grad=True)
    for gpt_oss, activation in [(False, "swiglu"), (True, "gpt_oss")]:
        found, expected = torch.ops.mxmm._gate(x, gpt_oss), gate(x, activation)
        assert torch.equal(found, expected)
        assert torch.equal(*(torch.autograd.grad(y.sum(), x)[0] for y in (found, expected)))


def check_sum(y, rows, weights):
    """The operands are small integers, so only the last rounding loses anything."""
    live = (rows >= 0) & (rows < len(y))
    terms = y.double()[rows.long() * live] * weights.double()[..., None]
    out = sum_routes(y, rows, weights)
    assert out.dtype == y.dtype
    note = f"y {list(y.shape)} {y.stride()}, weights {list(weights.shape)} {weights.dtype}"
    assert_within(out, terms.masked_fill(~live[..., None], 0).sum(1), note=note)


def sum_case(tokens, top_k, width, dtype, weights_dtype, device):
    rows = torch.randint(-2, 22, (tokens, top_k), dtype=torch.int32, device=device)
    weights = 31 * exact_operand(weights_dtype, rows.shape, device)
    weights[(rows < 0) | (rows >= 20)] = torch.nan
    return 7 * exact_operand(dtype, (20, width), device), rows, weights


@every_dtype
@pytest.mark.parametrize("weights_dtype", list(DTYPES))
def test_sum_is_rounded_once_and_skips_dead_routes(weights_dtype, dtype, device):
    many = 300 if device == "cuda" else 3
    for shape in [
        (0, 4, 8),
        (3, 0, 8),
        (3, 2, 0),
        (1, 4, 2880),
        (5, 19, 40),
        (7, 3, 37),
        (many, 9, 2880),
    ]:
        check_sum(*sum_case(*shape, dtype, weights_dtype, device))
    y, rows, weights = sum_case(5, 4, 24, dtype, weights_dtype, device)
    for layout in LAYOUTS.values():
        check_sum(layout(y), rows, weights)
        check_sum(y, layout(rows), layout(weights))


@pytest.mark.parametrize("width", [8, 9])
def test_sum_runs_in_the_order_of_the_routes(width, device):
    y = torch.tensor([2.0**24, 1, -(2.0**24)], device=device)[:, None].repeat(1, width)
    rows = torch.tensor([[0, 1, 2], [0, 2, 1]], dtype=torch.int32, device=device)
    out = sum_routes(y, rows, torch.ones(2, 3, device=device))
    assert out.tolist() == [[0] * width, [1] * width]


def test_fakes_and_gradients_are_registered():
    x, weights = torch.randn(5, 8, requires_grad=True), torch.rand(5, 2, requires_grad=True)
    ids = torch.randint(-1, 3, (5, 2))
    y, _, rows = sort_routes(x.detach(), ids, 3)
    checks = ("test_schema", "test_autograd_registration", "test_faketensor")
    for op, args in [
        (torch.ops.mxmm._sort_routes, (x, ids, 3)),
        (torch.ops.mxmm._activate, (x, 0, 1, 1.5, 7.0, False, 1.0)),
        (torch.ops.mxmm._rms_norm, (x, x[0], 1e-6)),
        (torch.ops.mxmm._sum_routes, (y.requires_grad_(), rows, weights)),
    ]:
        torch.library.opcheck(op, args, test_utils=checks)


def test_the_ops_check_their_arguments(device):
    x, ids = torch.ones(3, 8, device=device), torch.zeros(3, 2, dtype=torch.int32, device=device)
    for step, args, message in [
        (sort_routes, (x[0], ids, 4), "x has shape"),
        (sort_routes, (x.double(), ids, 4), "x is Double"),
        (sort_routes, (x, ids[0], 4), "expert_ids has shape"),
        (sort_routes, (x, ids[:2], 4), "a row for each of x's 3 tokens"),
        (sort_routes, (x, ids.short(), 4), "int32 or int64"),
        (sort_routes, (x, ids[:, :1].expand(3, 2**30), 4), "at most .* routes"),
        (sort_routes, (x, ids, -1), "experts is -1"),
        (gate, (x[:, :7], "swiglu"), "even number"),
        (gate, (x[0, 0], "relu"), "is a scalar"),
        (activate, (x, 5, 0, 1, None, False, 0), "function is 5"),
        (sum_routes, (x, ids.long(), x[:, :2]), "rows is Long"),
        (sum_routes, (x, ids, x), "rows has shape"),
        (sum_routes, (x, ids, ids), "expert_weights is Int"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            step(*args)
