"""The norm before a product and the activation between two, each in fp32 and rounded once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from mxmm._tensor.activation import Activation


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Over the last dimension."""
    wide = x.float()
    mean = wide.double().square().mean(-1, keepdim=True).float()
    return (wide * torch.rsqrt(mean + eps) * weight).to(x.dtype)


def activate(values: Tensor, a: Activation) -> Tensor:
    """Of `[..., 2I]`, or of `[..., I]` without gates."""
    gates = ups = values.double()
    if a.gates is not None:
        gates, ups = (
            gates.tensor_split(2, -1) if a.gates == "first" else (ups[..., ::2], ups[..., 1::2])
        )
    if a.limit is not None and not a.limit_after:
        gates = gates.clamp(max=a.limit)
    if a.function == "silu":
        out = gates * torch.sigmoid(a.slope * gates)
    elif a.function in ("gelu", "gelu_tanh"):
        out = F.gelu(gates, approximate="none" if a.function == "gelu" else "tanh")
    else:
        out = gates.relu() if a.function == "relu" else gates.relu().square()
    if a.limit_after:
        out = out.clamp(max=a.limit)
    if a.gates is not None:
        out = out * ((ups if a.limit is None else ups.clamp(-a.limit, a.limit)) + a.up_offset)
    return out.to(values.dtype)
