"""A decoder's parts, as the tensors of a model and the fused calls on them. Tokens are rows.

The host has to keep ahead of the GPU, so these call the ops, which check their own arguments.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mxmm._functional.linear import multiply_with
from mxmm._ops.arguments import Operand
from mxmm._ops.generation import choose_experts
from mxmm._ops.layers import ROUNDINGS, fused_linear, fused_mlp, settings
from mxmm._ops.pointwise import rms_norm
from mxmm._tensor.activation import fields_of
from mxmm._tensor.formats import DENSE_IDS, IS_DENSE

_FEW_ROWS = 16
_GATES: dict[str, Callable[[Tensor], Tensor]] = {
    "swiglu": F.silu,
    "geglu": F.gelu,
    "geglu_tanh": partial(F.gelu, approximate="tanh"),
}


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)


class Product(NamedTuple):
    """One call of `linear`."""

    weight: Operand
    bias: Tensor | None
    activations: str | None = None
    fast_accum: bool = False

    def is_ours(self, x: Tensor) -> bool:
        """Whether our kernels are to take it. With dense weights they win only on few rows."""
        if not IS_DENSE[self.weight[3]]:
            return True
        return x.is_cuda and x.shape[0] <= _FEW_ROWS and x.itemsize == 2

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        weight, bias, activations, fast_accum = self
        if not self.is_ours(x):
            out = F.linear(x if norm is None else norm(x), weight[0], bias)
            return out if residual is None else out.add_(residual)
        norm_weight, eps = norm or (None, 0.0)
        terms = (residual, norm_weight, eps)
        if activations not in ROUNDINGS:
            return multiply_with(x, weight, False, bias, None, activations, fast_accum, *terms)
        rest = settings(activations, fast_accum, ())
        return fused_linear(x, *weight, bias, *terms, DENSE_IDS[x.dtype], *rest)


class Adapter(NamedTuple):
    """A low-rank term for one of a projection's outputs."""

    output: int
    down: Tensor
    up: Tensor
    bias: Tensor | None
    scale: float


class Projection(NamedTuple):
    """Linear layers that read one input: a product for each, or one for all."""

    products: list[Product]
    sizes: list[int]  # of the layers' outputs
    adapters: list[Adapter]

    def as_one(self) -> Product | None:
        """The product that is all of it, if there is one."""
        return self.products[0] if len(self.products) == 1 and not self.adapters else None

    def __call__(
        self, x: Tensor, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Sequence[Tensor]:
        if norm is not None and self.as_one() is None:
            x, norm = norm(x), None
        outputs: Sequence[Tensor] = [product(x, norm, residual) for product in self.products]
        if len(outputs) < len(self.sizes):
            outputs = outputs[0].split_with_sizes(self.sizes, 1)
        for adapter in self.adapters:
            x = x.to(adapter.down.dtype)
            term = F.linear(F.linear(x, adapter.down), adapter.up, adapter.bias)
            outputs[adapter.output].add_(term, alpha=adapter.scale)
        return outputs


class Mlp(NamedTuple):
    """A gated layer."""

    gate_up: Projection
    down: Projection
    activation: str

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        first, second = self.gate_up.as_one(), self.down.as_one()
        is_alike = first and second and first[2:] == second[2:] and first.activations in ROUNDINGS
        if first and second and is_alike and first.is_ours(x) and second.is_ours(x):
            weights = (*first.weight, first.bias, *second.weight, second.bias)
            terms = (residual, *(norm or (None, 0.0)), DENSE_IDS[x.dtype])
            rest = settings(first.activations, first.fast_accum, ())
            return fused_mlp(x, *weights, *fields_of(self.activation), *terms, *rest)
        outputs = self.gate_up(x, norm)
        gate, up = outputs if len(outputs) == 2 else outputs[0].chunk(2, 1)
        return self.down(_GATES[self.activation](gate).mul_(up), None, residual)[0]


class Mixture(NamedTuple):
    """Routed experts, and perhaps one that all tokens share, behind a gate of its own."""

    router: Product
    top_k: int
    renormalize: bool
    experts: Callable[..., Tensor]  # `moe` with its weights; takes x, expert_ids and expert_weights
    shared: tuple[Mlp, Projection] | None

    def __call__(self, x: Tensor, norm: Norm | None, residual: Tensor | None) -> Tensor:
        x = x if norm is None else norm(x)
        ids, weights = choose_experts(self.router(x), self.top_k, self.renormalize)
        out = self.experts(x, expert_ids=ids, expert_weights=weights)
        if self.shared is not None:
            expert, gate = self.shared
            out.addcmul_(expert(x, None, None), gate(x)[0].sigmoid())
        return out if residual is None else out.add_(residual)


class Heads(NamedTuple):
    """What attention does between its projections."""

    queries: int
    keys: int
    size: int
    scale: float
    softcap: float | None
    query_norm: Tensor | None  # these three are fp32
    key_norm: Tensor | None
    sinks: Tensor | None
    eps: float


class Layer(NamedTuple):
    """A decoder layer, in the two halves that lie round attention."""

    attention_norm: Norm
    qkv: Projection
    heads: Heads
    out: Projection
    mlp_norm: Norm
    mlp: Mlp | Mixture
    output_norms: tuple[Norm, Norm] | None  # of both halves' results, before each is added

    def project(self, hidden: Tensor) -> Sequence[Tensor]:
        """The queries, keys and values."""
        outputs = self.qkv(hidden, self.attention_norm)
        if len(outputs) == 3:
            return outputs
        queries, keys, size = self.heads[:3]
        return outputs[0].split_with_sizes([queries * size, keys * size, keys * size], 1)

    def finish(self, hidden: Tensor, attended: Tensor) -> Tensor:
        """The layer's output."""
        if self.output_norms is None:
            hidden = self.out(attended, None, hidden)[0]
            return self.mlp(hidden, self.mlp_norm, hidden)
        first, second = self.output_norms
        hidden = first(self.out(attended)[0]).add_(hidden)
        return second(self.mlp(hidden, self.mlp_norm, None)).add_(hidden)


class Head(NamedTuple):
    """From the last layer's output to logits."""

    norm: Norm
    projection: Projection
    softcap: float | None

    def __call__(self, hidden: Tensor) -> Tensor:
        logits = self.projection(hidden, self.norm)[0]
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


class Decoder(Protocol):
    """A model. Its layers are asked for as they are needed, so that reading one costs no time."""

    device: torch.device
    windows: list[int | None]  # how many tokens each layer sees

    def embed(self, tokens: Tensor) -> Tensor:
        """The first layer's input."""

    def angles(self, positions: Tensor, window: int | None) -> Tensor:
        """The cosines and then the sines of each position in fp32, for layers of this window."""

    def layer(self, index: int) -> Layer:
        """The same in every call."""

    def head(self) -> Head:
        """Likewise."""
