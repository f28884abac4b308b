"""The ops in `torch.ops.mxmm`, with their fake kernels and gradients. This import defines them."""

from mxmm._ops import (  # noqa: F401
    factors,
    feedback,
    generation,
    identity,
    layers,
    pointwise,
    product,
    quantize,
    released,
    routes,
    unblock,
)
