"""Takes tensors and QTensors apart into what the product op takes."""

import torch
from torch import Tensor

from mxmm._ops.arguments import Operand, is_column_major
from mxmm._tensor.checks import check_traceable, refuse_unscaled
from mxmm._tensor.formats import DENSE_IDS, IS_DENSE, PACKED_IDS, dense_id
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.torch_internals import is_autocasting

_BF16 = DENSE_IDS[torch.bfloat16]


def operand(value: Tensor | QTensor, name: str) -> Operand:
    """The tensors of `value` as they are stored."""
    if isinstance(value, QTensor):
        check_traceable(value)
        if value._needs_scaled_input:
            refuse_unscaled()
        return value.codes, value.scales, value.global_scale, PACKED_IDS[value.format]
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a Tensor or a QTensor")
    format = DENSE_IDS.get(value.dtype)
    if format is None:
        raise TypeError(
            f"{name} is {value.dtype}; it must be torch.bfloat16, torch.float16 or torch.float32, "
            "or packed codes wrapped in a QTensor"
        )
    return value, None, None, format


def stored(w: Tensor | QTensor, name: str) -> tuple[Operand, bool]:
    """`[..., N, K]` as the op is to read it, and whether that is as `[..., K, N]`."""
    parts = operand(w, name)
    if isinstance(w, QTensor):
        return parts, w.transposed
    if is_column_major(w):
        return (w.mT, None, None, parts[3]), True
    return parts, False


def autocast(x: Operand, w: Operand) -> tuple[Operand, Operand, int]:
    """Both operands as autocast has them, and the default output format."""
    if is_autocasting() and not x[0].is_meta:
        device_type = x[0].device.type
        if torch.is_autocast_enabled(device_type):
            dtype = torch.get_autocast_dtype(device_type)
            out_format = dense_id(dtype, "the autocast dtype")
            return _cast(x, dtype), _cast(w, dtype), out_format
    return x, w, x[3] if IS_DENSE[x[3]] else w[3] if IS_DENSE[w[3]] else _BF16


def _cast(parts: Operand, dtype: torch.dtype) -> Operand:
    return (parts[0].to(dtype), None, None, DENSE_IDS[dtype]) if IS_DENSE[parts[3]] else parts
