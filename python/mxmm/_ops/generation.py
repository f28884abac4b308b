"""The small ops of generating, as csrc/formats/generation.h describes them.

Only generation calls them, so they have no gradients.
"""

from torch import Tensor, float32, int32, int64

from mxmm._ops.define import define, define_forward

HEAD_VECTOR, MAX_HEAD_SIZE, MAX_ROUTER_WIDTH, MAX_TOP_K = 8, 256, 512, 32
MAX_CANDIDATES = 128


def _fake_rotate(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    angles: Tensor,
    query_norm: Tensor | None,
    key_norm: Tensor | None,
    eps: float,
    head_size: int,
    key_cache: Tensor,
    value_cache: Tensor,
    slots: Tensor,
    spans: int,
) -> Tensor:
    return queries.new_empty(queries.shape[0] * max(spans, 1), queries.shape[1])


def _fake_merge(
    parts: Tensor, log_sums: Tensor, sinks: Tensor | None, head_size: int, spans: int, members: int
) -> Tensor:
    return parts.new_empty(parts.shape[0] // (spans * members), parts.shape[1] * members)


def _fake_choose(logits: Tensor, top_k: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    shape = (logits.shape[0], top_k)
    return logits.new_empty(shape, dtype=int32), logits.new_empty(shape, dtype=float32)


def _fake_pick(
    logits: Tensor, noise: Tensor | None, temperature: float, top_k: int, top_p: float
) -> Tensor:
    return logits.new_empty(logits.shape[0], dtype=int64)


# Norms and turns queries and keys, writes keys and values to the caches, and returns the queries.
rotate = define_forward("_rotate", _fake_rotate)
# Attention over all keys and the sinks, from its results over spans of the keys.
merge_spans = define_forward("_merge_spans", _fake_merge)
# Each token's best experts, and their shares of a softmax.
choose_experts = define("_choose_experts", _fake_choose)
# Each row's best token, or with exponential noise one that is drawn; -1 if none can be.
pick_tokens = define_forward("_pick_tokens", _fake_pick)
