"""The op that rounds some columns one after another, as csrc/formats/feedback.h describes it."""

from torch import Tensor, uint8

from mxmm._ops.define import define
from mxmm._tensor.formats import FORMATS

PANEL = 128  # the most columns of one call
LEAST_GROUP = 16  # their number is a multiple of this, and of the format's block


def _fake_round_panel(
    weights: Tensor,
    targets: Tensor,
    feedback: Tensor,
    importance: Tensor,
    global_scale: Tensor,
    format: int,
    recipe: int,
) -> tuple[Tensor, Tensor, Tensor]:
    traits, (columns, rows) = FORMATS[format], weights.shape
    blocks = columns // traits.block if traits.scale_bits else 0
    codes = weights.new_empty((columns, rows), dtype=uint8)
    return weights.new_empty((columns, rows)), codes, codes.new_empty((blocks, rows))


# The errors, the codes and the block scales. Each has a line for a column or a block.
round_panel = define("_round_panel", _fake_round_panel)
