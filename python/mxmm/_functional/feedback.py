"""Rounds a weight so that its layer's outputs change least, given the inputs' second moments.

With errors `e = w - rounded`, a row's outputs have the mean squared error `e H eᵀ`. Let `H = R Rᵀ`
with `R` upper triangular. That error is then a sum of squares, of which the k-th depends only on
the first k columns, so each column is rounded to make its own square least. This is GPTQ's rule,
in a form that needs no inverse.
"""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from mxmm._ops.feedback import LEAST_GROUP, PANEL, round_panel
from mxmm._ops.quantize import RECIPES
from mxmm._tensor.checks import check_devices, check_is_tensor
from mxmm._tensor.formats import PACKED, Format
from mxmm._tensor.qtensor import QTensor

# Added to the diagonal, as a share of each entry. The later ones are for a matrix that rounding has
# left indefinite.
_DAMPINGS = (0.01, 0.1, 1.0, 10.0)
# The least that an input counts for, as a share of the median. A dead one may come alive.
_FLOOR = 0.01
_SLICE = 2**26  # weights that are rounded at one go, which bounds the workspace


def improved(x: Tensor, plain: QTensor, recipe: str | None, hessian: Tensor) -> QTensor:
    """`quantize` with a Hessian, given its result without one, which is overwritten."""
    check_is_tensor(hessian, "hessian")
    if not hessian.is_floating_point() or hessian.itemsize == 1:
        raise TypeError(f"hessian is {hessian.dtype}; it must be fp64, fp32, bf16 or fp16")
    batch, k = list(x.shape[:-2]), x.shape[-1]
    shapes = [[k], [k, k], *[[*batch, k, k]] * bool(batch)]
    if list(hessian.shape) not in shapes:
        raise ValueError(
            f"hessian has shape {list(hessian.shape)}; for x of shape {list(x.shape)} it must be "
            f"{' or '.join(map(str, shapes))}"
        )
    check_devices(x, "x", hessian=hessian)
    if x.numel() == 0 or x.is_meta:
        return plain
    format = PACKED[plain.format]
    with torch.no_grad(), torch.autocast(x.device.type, enabled=False):
        rows, whole = x, plain
        if x.ndim == 1:
            scales = None if plain.scales is None else plain.scales[None]
            rows, whole = (
                x[None],
                QTensor(format.name, plain.codes[None], scales, plain.global_scale),
            )
        shared = Feedback(hessian, format) if hessian.ndim < 3 else None
        for at in itertools.product(*map(range, batch)):
            (shared or Feedback(hessian[at], format)).improve(rows[at], whole[at], recipe)
    return plain


class Feedback:
    """A Hessian, factored once for all the weights that share its input."""

    def __init__(self, hessian: Tensor, format: Format) -> None:
        self.format, self.columns = format, len(hessian)
        if not hessian.isfinite().all():
            raise ValueError("hessian holds Inf or NaN")
        squares = hessian if hessian.ndim == 1 else hessian.diagonal()
        if (squares < 0).any():
            raise ValueError("hessian has a negative diagonal entry, so it is no mean of xᵀx")
        unit = torch.where(squares.any(), squares.max(), 1)
        self.hessian, squares = (hessian / unit).float(), (squares / unit).float()
        floor = (_FLOOR * squares[squares > 0].median()).nan_to_num(1).clamp(min=1e-12)

        # Inputs of zero fill the last block.
        self.padding = -self.columns % max(format.block, LEAST_GROUP)
        squares = F.pad(squares, (0, self.padding))
        # Large inputs go first, while there are many left to make up for them. Blocks stay whole.
        by_block = squares.view(-1, format.block)
        self.blocks = by_block.amax(1).argsort(descending=True, stable=True)
        within = by_block[self.blocks].argsort(dim=1, descending=True, stable=True)
        self.order = (self.blocks[:, None] * format.block + within).flatten()
        self.importance, self.shares = (squares + floor)[self.order], None
        if hessian.ndim > 1:
            factor = self._factor(squares[self.order], floor)
            pivots = factor.diagonal().clone()
            self.importance, self.shares = pivots.square(), factor.div_(pivots)

    def improve(self, x: Tensor, plain: QTensor, recipe: str | None) -> None:
        """Overwrites the rows of `plain`, the matrix `x` as `quantize` rounds it, that it can beat.

        The global scale stays. So do rows that hold Inf or NaN, as no error is less than theirs.
        """
        block_rows = self.format.block_rows
        step = max(_SLICE // self.columns // block_rows, 1) * block_rows
        for start in range(0, len(x), step):
            weights, old = x[start : start + step].float(), plain[start : start + step]
            new = self._rounded(weights, old, recipe or "mse")
            wins = (self._loss(weights, new) < self._loss(weights, old))[:, None]
            old.codes.copy_(new.codes.where(wins, old.codes))
            if self.format.scale_bits == 8:
                assert old.scales is not None
                assert new.scales is not None
                old.scales.copy_(new.scales.where(wins, old.scales))

    def _factor(self, squares: Tensor, floor: Tensor) -> Tensor:
        """`R`, which is the Cholesky factor of the matrix in reverse order, reversed."""
        back = self.order.flip(0)
        matrix = F.pad(self.hessian, (0, self.padding, 0, self.padding))[back[:, None], back]
        for damping in _DAMPINGS:
            matrix.diagonal().copy_(squares.flip(0) * (1 + damping) + floor)
            factor, failed = torch.linalg.cholesky_ex(matrix)
            if not failed:
                del matrix
                result: Tensor = factor.flip(0, 1)
                return result
        raise ValueError("hessian is far from positive semidefinite, so it is no mean of xᵀx")

    def _rounded(self, rows: Tensor, plain: QTensor, recipe: str) -> QTensor:
        """These rows anew, under the fp32 scales of `plain`."""
        format, has_fp32_scales = self.format, self.format.scale_bits == 32
        weights = F.pad(rows, (0, self.padding)).T[self.order].contiguous()
        scale = rows.new_ones(()) if plain.global_scale is None else plain.global_scale
        steps = scale.expand(len(rows), 1).T.expand(-(-len(weights) // PANEL), -1)
        if has_fp32_scales:  # a panel is one block
            steps = steps * plain._row_scales(slice(None)).T[self.blocks]
        ids = (PACKED["fp8"] if has_fp32_scales else format).id, RECIPES.index(recipe)

        targets, codes, scales = weights.clone(), [], []
        for start, step in zip(range(0, len(weights), PANEL), steps.contiguous(), strict=True):
            panel, rest = slice(start, start + PANEL), slice(start + PANEL, None)
            importance = self.importance[panel]
            if self.shares is None:
                inner = torch.zeros_like(importance).diag()
            else:
                inner = self.shares[panel, panel].contiguous()
            errors, *parts = round_panel(
                weights[panel], targets[panel], inner, importance, step, *ids
            )
            codes.append(parts[0])
            scales.append(parts[1])
            if self.shares is not None:
                targets[rest].addmm_(self.shares[panel, rest].T, errors)

        packed = _packed(torch.cat(codes)[self.order.argsort()[: self.columns]].T, format.code_bits)
        chosen = (
            torch.cat(scales)[self.blocks.argsort()].T if format.scale_bits == 8 else plain.scales
        )
        return QTensor(format.name, packed, chosen, plain.global_scale)

    def _loss(self, rows: Tensor, rounded: QTensor) -> Tensor:
        """Each row's error under the Hessian as it was given, in units of its largest weight."""
        errors = rounded.dequantize().sub_(rows).div_(rows.abs().amax(1, keepdim=True))
        weighted = errors * self.hessian if self.shares is None else errors @ self.hessian
        return weighted.mul_(errors).sum(1)


def _packed(codes: Tensor, bits: int) -> Tensor:
    """Rows with a code in each byte, as little-endian bit streams."""
    codes = codes.contiguous()
    if bits == 4:
        return codes[:, 0::2] | codes[:, 1::2] << 4
    if bits == 6:
        quads = codes.unflatten(1, (-1, 4))
        parts = [quads[..., i] >> 2 * i | quads[..., i + 1] << 6 - 2 * i for i in range(3)]
        return torch.stack(parts, 2).flatten(1)
    return codes
