"""Lets vLLM's CUDA wheel run on a CPU: plain torch for the few CPU ops that it is built without.

They are attention and routing. Loading, sharding, scheduling and all layers are vLLM's own.
"""

import torch


def install():
    """An entry point, so that it reaches each of vLLM's processes."""
    from vllm import _cpu_ops, _custom_ops
    from vllm.model_executor.determinism import batch_invariant
    from vllm.model_executor.models import registry
    from vllm.v1.attention.backends import cpu_attn

    torch.ops._C.init_cpu_memory_env = lambda nodes: None
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda **_: torch.empty(0)
    _cpu_ops.cpu_attn_reshape_and_cache = _store
    _cpu_ops.cpu_attention_with_kv_cache = _attend
    _cpu_ops.mla_decode_kvcache_cpu = _attend_to_latents
    _custom_ops.topk_softmax = _route
    cpu_attn.CPUAttentionBackend.supports_batch_invariance = lambda *_: True  # as _attend is
    # It would swap torch's sums along rows, which are invariant here, for interpreted Triton.
    batch_invariant.init_batch_invariance = lambda: None
    # An FP8 cache can then be set up on any processor, though nothing here computes with one.
    cpu_attn.CPUAttentionBackend.supports_kv_cache_dtype = lambda _: True
    cpu_attn._get_attn_isa = lambda *_, **__: "vec"
    # It looks at each new model class in another process, only so as not to start CUDA in this one.
    registry._run_in_subprocess = lambda function: function()


def _store(key, value, key_cache, value_cache, slots, *_, **__):
    """The caches are `[blocks, heads, block, dim]`."""
    live, size = (slots >= 0).nonzero()[:, 0], key_cache.shape[2]
    for cache, new in (key_cache, key), (value_cache, value):
        cache[slots[live] // size, :, slots[live] % size] = new[live].to(cache.dtype)


def _attend(query, key_cache, value_cache, output, query_start_loc, seq_lens, block_table, **rest):
    size, window, sinks = key_cache.shape[2], rest["sliding_window"], rest["s_aux"]
    for i, length in enumerate(seq_lens.tolist()):
        rows, places = slice(*query_start_loc[i : i + 2].tolist()), torch.arange(length)
        keys, values = (
            cache[block_table[i, places // size].long(), :, places % size]
            .float()
            .repeat_interleave(query.shape[1] // cache.shape[1], 1)
            for cache in (key_cache, value_cache)
        )
        scores = torch.einsum("qhd,khd->hqk", query[rows].float(), keys) * rest["scale"]
        back = places[length - scores.shape[1] :, None] - places
        scores.masked_fill_((back < 0) | ((back >= window) & (window > 0)), -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:2], 1)], -1)
        mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :length], values)
        output[rows] = mixed.view_as(output[rows])


def _attend_to_latents(output, query, cache, scale, block_table, seq_lens):
    """The cache is `[blocks, block, dim]`, and the first part of each key is also its value."""
    for i, length in enumerate(seq_lens.tolist()):
        places, size = torch.arange(length), cache.shape[1]
        keys = cache[block_table[i, places // size].long(), places % size]
        output[i] = (query[i] @ keys.T * scale).softmax(-1) @ keys[:, : output.shape[-1]]


def _route(weights, ids, _, logits, renormalize=False, *__, **___):
    chosen = logits.float().softmax(-1).topk(ids.shape[1])
    weights.copy_(chosen.values / (chosen.values.sum(-1, keepdim=True) if renormalize else 1))
    ids.copy_(chosen.indices)
