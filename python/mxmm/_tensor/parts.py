"""What the tensors of a QTensor must be like, for it and for `quantize`."""

import torch
from torch import Tensor

from mxmm._tensor.checks import broadcasts_to, is_dense, kind_of
from mxmm._tensor.formats import Format
from mxmm._tensor.torch_internals import is_transformed


def checked_part(
    part: Tensor,
    name: str,
    dtype: torch.dtype,
    format: Format,
    codes: Tensor,
    codes_name: str = "codes",
) -> Tensor:
    """Checks one part of a QTensor, and views it as uint8 if it holds bytes."""
    if not is_dense(part):
        raise TypeError(f"{name} is {kind_of(part)}; {format.name} needs a tensor of {dtype}")
    accepted = [torch.uint8, torch.int8, dtype] if dtype.itemsize == 1 else [dtype]
    if part.dtype not in accepted:
        choices = " or ".join(map(str, dict.fromkeys(accepted)))
        raise TypeError(f"{name} is {part.dtype}; {format.name} needs {choices}")
    if part.device != codes.device:
        raise ValueError(
            f"{name} is on {part.device} but {codes_name} is on {codes.device}; move them to one "
            "device"
        )
    return part if part.dtype == accepted[0] else part.view(torch.uint8)


def check_global_scale(scale: Tensor, format: Format, rows: Tensor, rows_name: str) -> None:
    """Raises unless `scale` can be the global scale of `rows`, which are codes or values."""
    checked_part(scale, "global_scale", torch.float32, format, rows, rows_name)
    if not broadcasts_to(scale.shape, (*rows.shape[:-1], 1)):
        raise ValueError(
            f"global_scale has shape {list(scale.shape)}; it must broadcast to "
            f"{[*rows.shape[:-1], 1]}"
        )


def stackable(scale: Tensor, rows: Tensor) -> Tensor:
    """A global scale that still broadcasts to `rows` once torch.vmap puts a batch before both."""
    if is_transformed():
        return scale[(None,) * (rows.ndim - scale.ndim)]
    return scale


def flatten_global_scale(scale: Tensor, rows: Tensor) -> Tensor:
    """The global scale of `rows` once its batch dimensions are joined into one."""
    if rows.ndim <= 3:
        return scale
    return scale.expand(*rows.shape[:-2], scale.shape[-2] if scale.ndim > 1 else 1, 1).flatten(
        0, -3
    )
