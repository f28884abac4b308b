"""Attention over spans of a cache, whose bounds lie on the device. The kernels are torch's."""

from typing import NamedTuple

import torch
from torch import Tensor

from mxmm._generation.layers import Heads
from mxmm._tensor.torch_internals import cpu_attention, flash_attention

_FLASH_KEYS = 64  # that a block of the flash kernel takes at a time
_MAX_SPANS = 64
_QUERIES_AT_A_TIME = 256


class Spans(NamedTuple):
    """Runs of a cache's rows, each with the same number of consecutive queries. All are int32."""

    query_starts: Tensor  # with one more entry, for the end of the last
    key_starts: Tensor  # likewise, but that entry means nothing
    key_counts: Tensor
    most_keys: int


def _has_flash(device: torch.device, dtype: torch.dtype, heads: Heads) -> bool:
    return device.type == "cuda" and dtype.itemsize == 2 and heads.softcap is None


def span_count(
    device: torch.device, dtype: torch.dtype, heads: Heads, batch: int, keys: int
) -> int:
    """Into how many spans a step cuts each sequence's keys, so that every SM has work."""
    if not _has_flash(device, dtype, heads):
        return 1
    blocks = 2 * torch.cuda.get_device_properties(device).multi_processor_count
    return max(1, min(blocks // (batch * heads.keys), -(-keys // _FLASH_KEYS), _MAX_SPANS))


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    spans: Spans,
    heads: Heads,
    causal: bool = False,
    window: int | None = None,
) -> tuple[Tensor, Tensor]:
    """The result, and the logs of the softmax's sums as `[heads, queries]`.

    The three tensors have a row for each token. With `causal`, a span's last query belongs to its
    last key. A query that sees no key gets an infinite log.
    """
    each = queries.shape[0] // spans.key_counts.shape[0]
    q, k, v = (t.view(t.shape[0], -1, heads.size) for t in (queries, keys, values))
    if not _has_flash(q.device, q.dtype, heads):
        way = _attend_in_turn if q.is_cpu and heads.softcap is None else _attend_plainly
        out, log_sums = way(q, k, v, spans, heads, causal, window)
        return out.reshape(queries.shape), log_sums
    out, log_sums, *_ = flash_attention(
        *(q, k, v, spans.query_starts, spans.key_starts),
        max(each, 2),  # told of single queries, it would regroup them and split the keys itself
        *(spans.most_keys, 0.0, causal, False),
        scale=heads.scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
        seqused_k=spans.key_counts,
    )
    return out.view(queries.shape), log_sums


def _attend_in_turn(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, heads: Heads, causal: bool, window: int | None
) -> tuple[Tensor, Tensor]:
    """Span by span, on the CPU, where their bounds cost nothing to read."""
    counts, group = spans.key_counts.tolist(), q.shape[1] // heads.keys
    out, each = torch.zeros_like(q), len(q) // len(counts)
    log_sums = q.new_full(q.shape[:2], torch.inf, dtype=torch.float32)
    for at, (start, count) in enumerate(zip(spans.key_starts.tolist(), counts, strict=False)):
        if count == 0:
            continue
        seeing, mask = min(each, count) if causal else each, None
        if causal and (seeing < count or (window or count) < count):
            ages = torch.arange(count - seeing, count, device=q.device)[:, None]
            ages = ages - torch.arange(count, device=q.device)
            is_hidden = (ages < 0) | (ages >= (window or count))
            mask = q.new_zeros(ages.shape).masked_fill_(is_hidden, -torch.inf)
        rows = slice((at + 1) * each - seeing, (at + 1) * each)
        held = (t[start : start + count] for t in (k, v))
        tensors = (q[rows], *(t.repeat_interleave(group, 1) if group > 1 else t for t in held))
        part, logs = cpu_attention(
            *(t.transpose(0, 1)[None] for t in tensors),
            is_causal=causal and mask is None,
            attn_mask=mask,
            scale=heads.scale,
        )
        out[rows], log_sums[rows] = part[0].transpose(0, 1), logs[0].T
    return out, log_sums.T


def _attend_plainly(
    q: Tensor, k: Tensor, v: Tensor, spans: Spans, heads: Heads, causal: bool, window: int | None
) -> tuple[Tensor, Tensor]:
    """For what the fused kernels lack. It runs in fp32, and never waits for the device."""
    counts, most = spans.key_counts[:, None], spans.most_keys
    places = torch.arange(most, device=q.device)
    # Rows outside a span may hold NaN, so its last row stands in for them.
    rows = (spans.key_starts[:-1, None] + places.minimum(counts - 1)).clamp(0, len(k) - 1)
    k, v = (t[rows].transpose(1, 2).float() for t in (k, v))
    q = q.view(len(counts), -1, heads.keys, q.shape[1] // heads.keys, heads.size).transpose(1, 2)
    each, outs, logs = q.shape[2], [], []
    for first in range(0, each, _QUERIES_AT_A_TIME):
        part = q[:, :, first : first + _QUERIES_AT_A_TIME]
        ahead = each - first - torch.arange(part.shape[2], device=q.device)
        seen = max(1, most - (each - first - part.shape[2])) if causal else most
        ages = (counts - (ahead if causal else 1))[:, None, :, None, None] - places[:seen]
        hidden = ages < 0 if window is None else (ages < 0) | (ages >= window)
        scores = (part.flatten(2, 3).float() * heads.scale) @ k[:, :, :seen].mT
        if heads.softcap is not None:
            scores = scores.div_(heads.softcap).tanh_().mul_(heads.softcap)
        scores = scores.unflatten(2, part.shape[2:4]).masked_fill_(hidden, -torch.inf)
        log = scores.logsumexp(-1, keepdim=True)
        shares = scores.sub_(log).exp_().masked_fill_(hidden, 0)
        outs.append((shares.flatten(2, 3) @ v[:, :, :seen]).to(q.dtype).view(part.shape))
        logs.append(log[..., 0])
    log_sums = torch.cat(logs, 2).permute(1, 3, 0, 2).flatten(2).flatten(0, 1)
    return torch.cat(outs, 2).transpose(1, 2).contiguous(), log_sums
