"""Block-scaled matmuls for PyTorch, straight from the checkpoint's bytes."""

import torch  # noqa: F401  (loads the library that _C links)

from mxmm import _C, _export, nn  # noqa: F401
from mxmm._explain import explain
from mxmm._fuse import fuse_projections
from mxmm._linear import linear
from mxmm._matmul import matmul
from mxmm._model import quantize_model
from mxmm._qtensor import QTensor
from mxmm._quantize import quantize

__all__ = [
    "QTensor",
    "explain",
    "fuse_projections",
    "linear",
    "matmul",
    "nn",
    "quantize",
    "quantize_model",
]
