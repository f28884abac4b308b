"""The ops in `torch.ops.mxmm`, with their fake kernels and gradients."""

from mxmm import _C  # noqa: F401
from mxmm._ops import export, fakes  # noqa: F401
