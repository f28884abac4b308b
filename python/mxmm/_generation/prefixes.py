"""cuDNN's attention for the start of a long prompt, on Hopper twice as fast as the flash kernel.

cuDNN compiles for every length, in every thread, and that takes as long as a whole prompt. So it
gets only prefixes of a few lengths, which the main thread prepares in its first call.
"""

import functools
import threading

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_cudnn_attention

from mxmm._generation.layers import Heads
from mxmm._tensor.torch_internals import cudnn_attention

LENGTHS = (2048, 4096, 8192)


def length_for(tokens: int, like: Tensor, heads: Heads) -> int:
    """How many of a prompt's first tokens `attend_prefix` takes, which may be 0."""
    if not like.is_cuda or heads.sinks is not None or heads.softcap is not None:
        return 0
    if threading.current_thread() is not threading.main_thread():
        return 0
    if not torch.backends.cuda.cudnn_sdp_enabled():
        return 0
    lengths = _prepared(like.device, like.dtype, heads.queries, heads.keys, heads.size)
    return max((each for each in lengths if each <= tokens), default=0)


def attend_prefix(
    length: int, queries: Tensor, keys: Tensor, values: Tensor, heads: Heads
) -> Tensor:
    """Causal attention among the first rows of these matrices."""
    tensors = (_by_head(t[:length], heads.size) for t in (queries, keys, values))
    out: Tensor = cudnn_attention(*tensors, None, False, 0.0, True, scale=heads.scale)[0]
    return out[0].transpose(0, 1).reshape(length, -1)


def _by_head(rows: Tensor, size: int) -> Tensor:
    return rows.view(1, rows.shape[0], -1, size).transpose(1, 2)


@functools.cache
def _prepared(
    device: torch.device, dtype: torch.dtype, queries: int, keys: int, size: int
) -> tuple[int, ...]:
    if torch.cuda.get_device_capability(device)[0] != 9 or dtype.itemsize != 2:
        return ()
    rows = [torch.zeros(LENGTHS[-1], n * size, dtype=dtype, device=device) for n in (queries, keys)]
    q, k = (_by_head(t, size) for t in rows)
    if not can_use_cudnn_attention(SDPAParams(q, k, k, None, 0.0, True, True)):
        return ()
    heads = Heads(queries, keys, size, 1.0, None, None, None, None, 0.0)
    try:
        for length in LENGTHS:
            attend_prefix(length, rows[0], rows[1], rows[1], heads)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:  # such as a cuDNN that lacks its compiler
        return ()
    return LENGTHS
