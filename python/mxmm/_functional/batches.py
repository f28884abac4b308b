"""From any number of batch dimensions that broadcast to the op's one, and back.

The dimensions that the weight has become the op's batch. Those that it lacks join the rows of x, so
that the weight is read once and never repeated.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mxmm._ops.arguments import Operand
from mxmm._ops.tracking import is_followed
from mxmm._tensor.formats import FORMATS, PACKED_IDS


class Batches(NamedTuple):
    """The result's batch dimensions, and which of them go where."""

    shape: tuple[int, ...]
    kept: tuple[int, ...]  # these become the op's batch
    folded: tuple[int, ...]  # these join the rows

    def left(self, x: Operand) -> Operand:
        """`x` as `[B, M, K]`, or as `[M, K]` if no dimension is kept."""
        codes, scales, global_scale, format = x
        if self._is_as_op() and codes.shape[:-2] == self.shape:
            return x
        rows, block_rows = codes.shape[-2], FORMATS[format].block_rows
        if scales is not None:
            if block_rows > 1 and self._adds_rows():  # two matrices must not share a block
                scales = scales.repeat_interleave(block_rows, -2)[..., :rows, :]
                format = PACKED_IDS["fp8_group"]
            scales = self.joined(scales)
        return self.joined(codes), scales, self.row_scales(global_scale, rows), format

    def right(self, w: Operand) -> Operand:
        """`w` as `[B, N, K]`, or as `[N, K]` if no dimension is kept."""
        codes, scales, global_scale, format = w
        if codes.ndim == (3 if self.kept else 2):
            return w

        def flat(part: Tensor) -> Tensor:
            part = part.expand(*codes.shape[:-2], -1, -1).flatten(0, -3)
            return part if self.kept else part.squeeze(0)

        if global_scale is not None and global_scale.ndim > 2:
            global_scale = flat(global_scale)
        return flat(codes), None if scales is None else flat(scales), global_scale, format

    def row_scales(self, scale: Tensor | None, rows: int) -> Tensor | None:
        """A scale that broadcasts to `[*shape, rows, 1]`, for the rows as `joined` has them."""
        if scale is None or scale.ndim < 2 or self._is_as_op():
            return scale
        if all(size == 1 for size in scale.shape):
            return scale.reshape(())
        if self._adds_rows():
            scale = scale.expand(*scale.shape[:-2], rows, 1)
        return self.joined(scale)

    def joined(self, matrices: Tensor) -> Tensor:
        """Matrices that broadcast to `shape`, in the arrangement of the op's x and output."""
        if matrices.shape[:-2] != self.shape:
            matrices = matrices.expand(*self.shape, -1, -1)
        if self._reorders():
            matrices = matrices.permute(*self.kept, *self.folded, -2, -1)
        if self.folded:
            matrices = matrices.flatten(len(self.kept), -2)
        return matrices.flatten(0, -3) if len(self.kept) > 1 else matrices

    def split(self, out: Tensor, rows: int) -> Tensor:
        """Undoes `joined`, as a view."""
        if self._is_as_op():
            return out
        order = (*self.kept, *self.folded)
        out = out.view(*[self.shape[dim] for dim in order], rows, out.shape[-1])
        return out.movedim(tuple(range(len(order))), order) if self._reorders() else out

    def _is_as_op(self) -> bool:
        return len(self.kept) < 2 and not self.folded

    def _adds_rows(self) -> bool:
        return any(self.shape[dim] != 1 for dim in self.folded)

    def _reorders(self) -> bool:
        return len(self.kept) > 0 and len(self.folded) > 0 and self.folded[0] < self.kept[-1]


def batches_of(shape: Sequence[int], w_shape: Sequence[int]) -> Batches:
    """Sorts the batch dimensions `shape` by those of a weight, which broadcast to them."""
    if len(w_shape) == len(shape) < 2 and (not w_shape or w_shape[0] != 1):  # the usual calls
        return Batches(tuple(shape), (0,) * len(shape), ())
    sizes = [1] * (len(shape) - len(w_shape)) + list(w_shape)
    kept = [dim for dim, size in enumerate(sizes) if size != 1]
    folded = [dim for dim in range(len(sizes)) if dim not in kept]
    return Batches(tuple(shape), tuple(kept), tuple(folded))


def without_repeats(w: Operand) -> Operand:
    """`w` with size 1 in the batch dimensions that `expand` made, which flattening would copy."""
    # A traced program may meet other strides, and each repeat has a gradient of its own.
    if torch.compiler.is_compiling() or 0 not in w[0].stride() or is_followed(*w[:3]):
        return w
    for dim in range(-w[0].ndim, -2):
        long = [part for part in w[:3] if part is not None and part.ndim >= -dim]
        if w[0].shape[dim] > 1 and all(p.shape[dim] == 1 or p.stride(dim) == 0 for p in long):
            w = (w[0].narrow(dim, 0, 1), _first(w[1], dim), _first(w[2], dim), w[3])
    return w


def _first(part: Tensor | None, dim: int) -> Tensor | None:
    return part if part is None or part.ndim < -dim else part.narrow(dim, 0, 1)
