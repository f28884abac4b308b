"""A weight's tensors as state dicts hold them. Saved files depend on all of this."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxmm._tensor.qtensor import QTensor

# Shapes and dtypes are all that a state dict says about its format. These formats would look like
# another one, so each saves its codes under one dtype and loads no other. torch has no 6-bit dtype,
# so the sign of the byte type tells those two apart.
_CODE_DTYPES = {
    "fp8_e5m2": torch.float8_e5m2,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": torch.uint8,
    "mxfp6_e3m2": torch.int8,
}


def saved_code_dtype(format: str) -> torch.dtype:
    """The dtype under which a format's codes are saved."""
    return _CODE_DTYPES.get(format, torch.uint8)


def saved_parts(weight: QTensor, name: str) -> dict[str, Tensor]:
    """The tensors of the weight `name`, by key."""
    parts = weight._parts() | {"codes": weight.codes.view(saved_code_dtype(weight.format))}
    return {f"{name}_{part}": tensor for part, tensor in parts.items()}


def saved_weight(
    parts: dict[str, Any], needed: Sequence[bool], format: str, shape: Sequence[int]
) -> QTensor:
    """A weight of this format and shape, from its `PARTS` by key. Absent ones are None."""
    for (key, part), is_needed in zip(parts.items(), needed, strict=True):
        if is_needed and part is None:
            raise ValueError(f"{key} is missing")
    codes, *scales = parts.values()
    weight = QTensor(format, codes, *scales)
    if codes.dtype != _CODE_DTYPES.get(format, codes.dtype):
        raise TypeError(f"codes is {codes.dtype}; {format} saves {_CODE_DTYPES[format]}")
    if weight.shape != tuple(shape):
        raise ValueError(f"it has shape {list(weight.shape)}, but the layer's is {list(shape)}")
    return weight
