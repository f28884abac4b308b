"""What tells a tensor from others, and from itself after a write, in compiled code too."""

import itertools

import torch
from torch import Tensor

from mxmm._ops.define import define
from mxmm._tensor.torch_internals import version_of

_names = itertools.count(1)


def _fake(x: Tensor) -> Tensor:
    name = vars(x).setdefault("_mxmm_name", next(_names))  # a later trace could reuse its id
    return x.new_empty((0, 0, 0) if x.is_inference() else (name, version_of(x), 0))


# The tracer cannot branch on a tensor's version, but it can on a shape that a fake kernel gives.
# Nothing uses the result's elements, so the compiler drops the call.
_identity = define(
    "_identity", _fake, schema="(Tensor x) -> Tensor", kernel=lambda x: x.new_empty(0, 0, 0)
)


def identity(x: Tensor) -> tuple[int, int] | None:
    """None for an inference tensor, whose writes nothing counts."""
    if not torch.compiler.is_compiling():
        return None if x.is_inference() else (id(x), version_of(x))
    name, version, _ = _identity(x).shape
    return (name, version) if name else None
