"""Block-scaled matmuls for PyTorch, straight from the checkpoint's bytes."""

import torch  # noqa: F401  (loads the library that _C links)

from mxmm import _C, _product, nn, parallel  # noqa: F401
from mxmm._blocked import from_blocked, to_blocked
from mxmm._explain import explain
from mxmm._fuse import fuse_projections
from mxmm._grouped import grouped_linear
from mxmm._invariance import batch_invariant
from mxmm._linear import linear
from mxmm._matmul import matmul
from mxmm._moe import moe
from mxmm._qtensor import QTensor
from mxmm._quantize import quantize
from mxmm._scaled_mm import scaled_mm
from mxmm.integrations.models import quantize_model
from mxmm.integrations.pretrained import from_pretrained, save_pretrained

__all__ = [
    "QTensor",
    "batch_invariant",
    "explain",
    "from_blocked",
    "from_pretrained",
    "fuse_projections",
    "grouped_linear",
    "linear",
    "matmul",
    "moe",
    "nn",
    "parallel",
    "quantize",
    "quantize_model",
    "save_pretrained",
    "scaled_mm",
    "to_blocked",
]
