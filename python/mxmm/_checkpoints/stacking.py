"""Joins the experts' own matrices into one tensor, without ever holding both."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxmm._checkpoints.scheme import Scheme
from mxmm._checkpoints.tensors import Tensors
from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.state import saved_code_dtype


class Piece(NamedTuple):
    """One projection of one expert, and the name under which the files hold it."""

    layer: str
    scheme: Scheme
    weight: QTensor

    def key(self, part: str) -> str:
        """That of its "codes" or "scales"."""
        return f"{self.layer}.{getattr(self.scheme, part)}"


@dataclass
class Deferred:
    """Bytes that are read when transformers asks for them, as it does with a file's own slices.

    So they reach a GPU a layer at a time. They are not copied from the map of the file, whose pages
    would stay in memory beside the copy.
    """

    tensors: Tensors
    keys: list[str]
    shape: tuple[int, ...]
    saved_as: torch.dtype
    is_turned: bool = False  # the files hold the transpose

    def get_dtype(self) -> str:
        """As safetensors names it."""
        return "U8"

    def __getitem__(self, index: Any) -> Tensor:
        if self.tensors.is_trial:
            return torch.empty(self.shape, dtype=self.saved_as, device="meta")[index]
        joined = torch.empty(math.prod(self.shape), dtype=torch.uint8, device="cpu")
        for place, tensor in zip(
            joined.chunk(len(self.keys)), self.tensors.read(self.keys), strict=True
        ):
            source = tensor.view(torch.uint8).mT if self.is_turned else tensor.view(torch.uint8)
            place.view(source.shape).copy_(source)
        return joined.view(self.shape).view(self.saved_as)[index]


def with_one_scale(matrix: QTensor) -> QTensor:
    """`matrix` with a single global scale, if those of its rows are all the same."""
    scale = matrix.global_scale
    if scale is None or not bool((scale == (first := scale.reshape(-1)[:1])).all()):
        return matrix
    return replace(matrix, global_scale=first.reshape(()))


def stacked_parts(tensors: Tensors, piece: Piece) -> dict[str, Any]:
    """What will fill each part of a weight that the files hold for all experts at once."""
    parts: dict[str, Any] = piece.weight._parts()
    parts["codes"] = parts["codes"].view(saved_code_dtype(piece.weight.format))
    for name, part in parts.items() if piece.scheme.is_turned else ():
        if part.itemsize == 1 and not part.is_contiguous():
            parts[name] = Deferred(tensors, [piece.key(name)], part.shape, part.dtype, True)
        else:
            parts[name] = part.contiguous()
    return parts


def stack(
    tensors: Tensors, pieces: list[Piece], experts: int, by_row: bool
) -> tuple[QTensor, dict[str, Any]]:
    """The `[experts, N, K]` weight whose rows are those of `pieces`, on the meta device.

    Also returns what will fill each of its parts. If `by_row`, each row gets its global scale.
    """
    first = pieces[0].weight
    for piece in pieces:
        if piece.weight.format != first.format:
            tensors.refuse(
                piece.key("codes"),
                f"is {piece.weight.format}, but {pieces[0].layer} is {first.format}; a layer's "
                "gate and up projections need one format, and so do its down projections",
            )
    format, rows = PACKED[first.format], first.shape[0]
    shape = (experts, rows * len(pieces) // experts, first.shape[1])

    def deferred(part: str, shape: tuple[int, ...]) -> Deferred:
        dtype = saved_code_dtype(format.name) if part == "codes" else torch.uint8
        return Deferred(tensors, [piece.key(part) for piece in pieces], shape, dtype)

    parts: dict[str, Any] = {"codes": deferred("codes", format.codes_shape(shape))}
    if any(piece.scheme.repeats > 1 for piece in pieces):
        scales = torch.stack([piece.weight._parts()["scales"] for piece in pieces])
        parts["scales"] = scales.view(format.scales_shape(shape))
    elif format.scale_bits == 8:
        parts["scales"] = deferred("scales", format.scales_shape(shape))
    elif format.scale_bits:
        scales = torch.stack([piece.weight._parts()["scales"] for piece in pieces])
        if shape[1] != rows and rows % format.block_rows:  # up's blocks would start inside gate's
            scales = scales.repeat_interleave(format.block_rows, 1)[:, :rows]
            format = PACKED["fp8_group"]
        parts["scales"] = scales.reshape(format.scales_shape(shape)).contiguous()
    globals_ = [piece.weight.global_scale for piece in pieces]
    if any(scale is not None for scale in globals_):
        present = [
            torch.ones((), dtype=torch.float32) if scale is None else scale for scale in globals_
        ]
        each = rows if by_row else max(scale.numel() for scale in present)
        joined = torch.stack([scale.reshape(-1).expand(each) for scale in present])
        parts["global_scale"] = joined.view(experts, -1, 1)
    empty = {
        name: torch.empty(part.shape, dtype=getattr(part, "dtype", torch.uint8), device="meta")
        for name, part in parts.items()
    }
    return QTensor(format.name, **empty, transposed=False), parts
