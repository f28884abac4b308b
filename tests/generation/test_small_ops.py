"""The ops of generating, and attention over spans, against float64."""

import pytest
import torch
from support.reference import DTYPES

from mxmm._generation.attention import Spans, attend
from mxmm._generation.layers import Heads
from mxmm._ops.generation import choose_experts, merge_spans, pick_tokens, rotate

each_dtype = pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)


def assert_rounded(found, expected, roundings=1):
    bound = roundings * torch.finfo(found.dtype).eps / 2
    torch.testing.assert_close(found.cpu().double(), expected, rtol=bound + 1e-5, atol=2e-5)


@each_dtype
@pytest.mark.parametrize(("size", "turned"), [(16, 16), (96, 96), (128, 96), (256, 256)])
@pytest.mark.parametrize(("spans", "normed"), [(0, False), (0, True), (1, True), (5, False)])
def test_rotate(size, turned, spans, normed, dtype, device):
    qkv, angles = torch.randn(5, 10 * size).to(dtype), torch.randn(5, turned)
    norms = torch.randn(2, size) if normed else [None, None]
    slots, caches = torch.tensor([4, -1, 0, 7, 6]), torch.randn(2, 7, 2 * size).to(dtype)
    there = caches.to(device, copy=True)
    found = rotate(
        *qkv.to(device).split([6 * size, 2 * size, 2 * size], 1),
        *(t if t is None else t.to(device) for t in (angles, *norms)),
        *(0.25, size, *there, slots.int().to(device), spans),
    )

    def turn(x, weights):
        if normed:
            x = x * (x.square().mean(-1, keepdim=True) + 0.25).rsqrt() * weights
        pairs = torch.complex(*x[..., :turned].chunk(2, -1))
        pairs = pairs * torch.complex(*angles.double().chunk(2, -1))[:, None]
        return torch.cat([pairs.real, pairs.imag, x[..., turned:]], -1)

    q, k, v = qkv.double().view(5, 10, size).split([6, 2, 2], 1)
    q = turn(q, norms[0])[:, [0, 3, 1, 4, 2, 5] if spans else range(6)]
    assert_rounded(found, q.flatten(1).repeat_interleave(max(spans, 1), 0))
    expected = caches.double()
    expected[:, [4, 0, 6]] = torch.stack([turn(k, norms[1]), v]).flatten(2)[:, [0, 2, 4]]
    assert_rounded(there, expected)


@each_dtype
@pytest.mark.parametrize("spans", [1, 3, 32, 70])
@pytest.mark.parametrize("has_sinks", [False, True])
def test_merge_spans(spans, has_sinks, dtype, device):
    parts = torch.randn(4, spans, 3, 2, 24).to(dtype)  # tokens, spans, members, groups, values
    logs = torch.randn(4, spans, 3, 2) * 3 + 200
    sinks = torch.randn(2, 3) + 203
    is_empty = torch.rand(logs.shape) < 0.3
    is_empty[0] = True
    found = merge_spans(
        parts.masked_fill(is_empty[..., None], torch.nan).view(-1, 48).to(device),
        logs.masked_fill(is_empty, torch.inf).view(-1, 2).T.to(device),
        sinks.flatten().to(device) if has_sinks else None,
        *(24, spans, 3),
    )
    sums = logs.double().exp() * ~is_empty
    total = sums.sum(1) + has_sinks * sinks.double().exp().T
    expected = ((sums[..., None] * parts).sum(1) / total[..., None]).nan_to_num(0)
    assert_rounded(found, expected.transpose(1, 2).flatten(1))


@each_dtype
@pytest.mark.parametrize(("experts", "top_k"), [(1, 1), (32, 4), (60, 32), (128, 8), (512, 10)])
@pytest.mark.parametrize("renormalize", [False, True])
def test_choose_experts(experts, top_k, renormalize, dtype, device):
    logits = (torch.randn(9, experts) * 8).round().div(4).to(dtype)  # with many ties
    logits[1] -= 100
    logits[2, 1:] = -torch.inf
    ids, weights = choose_experts(logits.to(device), top_k, renormalize)
    best = logits.sort(descending=True, stable=True).indices[:, :top_k]
    assert torch.equal(ids.cpu().long(), best)
    shares = logits.double().softmax(1).gather(1, best)
    assert_rounded(weights, shares / shares.sum(1, keepdim=True) if renormalize else shares)


@pytest.mark.parametrize("vocabulary", [1, 7, 1000, 50257])
def test_the_best_token_is_argmax_s(vocabulary, device):
    logits = torch.randn(6, vocabulary).mul(2).round()
    logits[1], logits[2] = -torch.inf, -0.0
    logits[2, -1], logits[3, -1] = 0, torch.inf
    logits[4, vocabulary // 2 :] = torch.nan
    assert torch.equal(pick_tokens(logits.to(device), None, 1, 1, 1).cpu(), logits.argmax(1))


@pytest.mark.parametrize("vocabulary", [7, 300, 20011])
@pytest.mark.parametrize(("top_k", "top_p"), [(1, 1), (5, 0), (50, 0.9), (50, 1), (128, 0.37)])
def test_drawn_tokens(vocabulary, top_k, top_p, device):
    logits = torch.randn(24, vocabulary).mul(16).round().div(16)  # with many ties
    logits[0, 3:] = -torch.inf
    logits[1, ::256] += 9  # the best all fall to a few threads
    logits[2, :1111] = 7
    noise = torch.rand(logits.shape) ** 6 + 1e-30  # so that the worst that are kept can win
    found = pick_tokens(logits.to(device), noise.to(device), 0.7, top_k, top_p)
    least = logits.topk(min(top_k, vocabulary)).values[:, -1:]
    shares = (logits.double() / 0.7).masked_fill(logits < least, -torch.inf).softmax(1)
    ascending, order = shares.sort(stable=True)
    is_cut = ascending.cumsum(1) <= 1 - top_p
    is_cut[:, -1] = False
    shares = shares.masked_fill(is_cut.scatter(1, order, is_cut), 0)
    assert torch.equal(found.cpu(), (shares / noise).argmax(1))


def test_rows_without_a_softmax_draw_no_token(device):
    logits = torch.tensor([[0, torch.nan], [0, torch.inf], [-torch.inf] * 2, [0, 1]], device=device)
    assert pick_tokens(logits, torch.ones_like(logits), 1, 2, 1).tolist() == [-1, -1, -1, 1]


def test_a_router_s_nan_is_passed_on(device):
    logits = torch.tensor([[1, torch.nan, 2, 0]], device=device)
    ids, weights = choose_experts(logits, 2, True)
    assert ids.tolist() == [[1, 2]]
    assert weights.isnan().all()


@each_dtype
@pytest.mark.parametrize("size", [64, 96, 256])
@pytest.mark.parametrize(
    ("each", "causal", "window"),
    [(1, False, None), (4, False, None), (1, True, 50), (270, True, None), (270, True, 50)],
)
@pytest.mark.parametrize("cap", [None, 2.0])
def test_attend_reads_only_its_spans(each, causal, window, cap, size, dtype, device):
    starts, counts = [3, 400, 500, 800], [300, 1, 130, 7 if causal else 0]
    q, (k, v) = torch.randn(4, each, 4, size).to(dtype), torch.randn(2, 820, 2, size).to(dtype)
    is_used = torch.zeros(820, dtype=torch.bool)
    for start, count in zip(starts, counts, strict=True):
        is_used[start : start + count] = True
    k[~is_used], v[~is_used] = torch.nan, torch.nan
    bounds = [range(0, 5 * each, each), [*starts, 0], counts]
    spans = Spans(*(torch.tensor(t, dtype=torch.int32, device=device) for t in bounds), 300)
    heads = Heads(4, 2, size, 0.1, cap, None, None, None, 0)
    tensors = (t.flatten(-2).flatten(0, -2).to(device) for t in (q, k, v))
    out, logs = attend(*tensors, spans, heads, causal, window)
    out, logs = out.cpu().view(q.shape), logs.cpu().view(4, 4, each)
    for at, (start, count) in enumerate(zip(starts, counts, strict=True)):
        keys, values = (t[start : start + count].double().repeat_interleave(2, 1) for t in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q[at].double(), keys) * 0.1
        scores = (scores / cap).tanh() * cap if cap else scores
        ages = torch.arange(count - each, count)[:, None] - torch.arange(count)
        scores.masked_fill_(causal & ((ages < 0) | (ages >= (window or 1000))), -torch.inf)
        found = logs[:, at].double().nan_to_num(torch.nan, -torch.inf, -torch.inf)
        torch.testing.assert_close(found, scores.logsumexp(-1), atol=1e-3, rtol=0)
        if count:
            expected = torch.einsum("hqk,khd->qhd", scores.softmax(-1).nan_to_num(0), values)
            bound = max(4 * torch.finfo(dtype).eps, 1e-5)
            torch.testing.assert_close(out[at].double(), expected, atol=bound, rtol=0)
