"""The ops in `torch.ops.mxmm`, with their fake kernels and gradients. This import defines them."""

from mxmm._ops import identity, product, quantize, released, routes, unblock  # noqa: F401
