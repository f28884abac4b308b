"""Which weights hold the same memory, so that a write to one gives no other wrong values.

Codes mean nothing without their scales. So a write may change a scale only if, in every other
weight, that scale and the written codes belong to the same rows. Tensors don't say who else holds
them, which is why each holder of weights announces itself here. That is all that a call pays: the
holders' memory is looked up only when something is to be written, or a layer is built.
"""

from __future__ import annotations

import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, UntypedStorage

from mxmm._tensor.overlap import Span, mismatched_scales, same_parts, span

if TYPE_CHECKING:
    from mxmm._tensor.qtensor import QTensor


class Holder(Protocol):
    """A QTensor, which also stands for its views, or a module."""

    def _weights(self) -> Iterable[QTensor]: ...


_announced: set[ref[Holder]] = set()
_withdraw = _announced.discard
# The addresses that each holder had in a storage. It may have let go of them since.
_spans: WeakKeyDictionary[UntypedStorage, WeakKeyDictionary[Holder, set[Span]]]
_spans = WeakKeyDictionary()
_lock = threading.RLock()


def announce(holder: Holder) -> None:
    """Says that `holder` may have new tensors. It keeps nothing alive. Not for traced code."""
    _announced.add(ref(holder, _withdraw))


def neighbours(weight: QTensor, ignored: object = None) -> list[QTensor]:
    """The live weights whose memory may overlap that of `weight`, but for one holder's."""
    found: dict[Holder, None] = {}
    memory = _memory(weight)
    with _lock:
        for storage, addresses in memory:
            _look_up_announced()
            for holder, spans in _spans.get(storage, {}).items():
                if holder is not ignored and any(_meet(addresses, each) for each in spans):
                    found[holder] = None
    return [
        each
        for holder in found
        for each in holder._weights()
        if each is not weight
        and any(a[0] is b[0] and _meet(a[1], b[1]) for a in _memory(each) for b in memory)
    ]


def fixed_scales(weight: QTensor, others: list[QTensor]) -> set[str]:
    """The scales that a write to `weight` may not change, given its `neighbours`."""
    if weight.codes.is_meta:
        return set()
    root = weight._root()
    fixed = {"global_scale"} if root._borrows else set()
    expanded = any(map(is_expanded, root._parts().values()))
    for other in others:
        if other._cut_from is not None and not is_capturing(weight.codes):
            continue  # it follows the weight that it was cut from, which is among the others
        if other._borrows and same_parts(other, root):
            fixed.add("global_scale")
        if expanded or not same_parts(other, root):
            fixed |= mismatched_scales(weight, other)
    # Within a view, counting will do. Comparing each row would be slow for a small part of a cache.
    whole, part = root.global_scale, weight.global_scale
    if (
        whole is not None
        and part is not None
        and weight.codes.numel() * whole.numel() < root.codes.numel() * part.numel()
    ):
        fixed.add("global_scale")
    return fixed


def is_expanded(tensor: Tensor) -> bool:
    """Whether some of its elements are one in memory."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return tensor.numel() > 0 and any(size > 1 and step == 0 for size, step in steps)


def is_capturing(tensor: Tensor) -> bool:
    """Whether work on `tensor` now goes into a CUDA graph."""
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()


def _look_up_announced() -> None:
    while _announced:
        try:
            holder = _announced.pop()()
        except KeyError:  # another thread has just dropped the last one
            return
        if holder is None:
            continue
        for weight in holder._weights():
            for storage, addresses in _memory(weight):
                holders = _spans.setdefault(storage, WeakKeyDictionary())
                holders.setdefault(holder, set()).add(addresses)


def _memory(weight: QTensor) -> list[tuple[UntypedStorage, Span]]:
    parts = weight._parts().values() if _is_real(weight) else ()
    return [(part.untyped_storage(), span(part)) for part in parts if part.numel()]


def _meet(a: Span, b: Span) -> bool:
    return a[0] < b[1] and b[0] < a[1]


def _is_real(weight: QTensor) -> bool:
    """Tracers and tree_map also fill QTensors with things that have no memory."""
    try:
        return weight.codes is not None and all(
            (type(part) is Tensor or _is_plain_parameter(part))
            and not part.is_meta
            and part.data_ptr() >= 0
            for part in weight._parts().values()
        )
    except RuntimeError:  # torch.func's wrappers have no address
        return False


def _is_plain_parameter(part: object) -> bool:
    """FSDP's shards pass for parameters too, but not by their class."""
    return issubclass(type(part), torch.nn.Parameter)
