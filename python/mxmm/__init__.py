"""Block-scaled matmuls for PyTorch, straight from the checkpoint's bytes."""

import torch  # noqa: F401  (loads the library that _C links)

from mxmm import _C, _ops, nn, parallel  # noqa: F401
from mxmm._convert.fuse import fuse_projections
from mxmm._functional.blocked import from_blocked, to_blocked
from mxmm._functional.explain import explain
from mxmm._functional.grouped import grouped_linear
from mxmm._functional.linear import linear
from mxmm._functional.matmul import matmul
from mxmm._functional.mlp import mlp
from mxmm._functional.moe import moe
from mxmm._functional.quantize import quantize
from mxmm._functional.scaled_mm import scaled_mm
from mxmm._ops.invariance import batch_invariant
from mxmm._tensor.activation import Activation
from mxmm._tensor.qtensor import QTensor
from mxmm.integrations.config import QuantConfig
from mxmm.integrations.libraries import register
from mxmm.integrations.models import dequantize_model, optimize, quantize_model
from mxmm.integrations.pretrained import from_pretrained, save_pretrained

__version__ = "0.2.0"

__all__ = [
    "Activation",
    "QTensor",
    "QuantConfig",
    "batch_invariant",
    "dequantize_model",
    "explain",
    "from_blocked",
    "from_pretrained",
    "fuse_projections",
    "grouped_linear",
    "linear",
    "matmul",
    "mlp",
    "moe",
    "nn",
    "optimize",
    "parallel",
    "quantize",
    "quantize_model",
    "register",
    "save_pretrained",
    "scaled_mm",
    "to_blocked",
]
