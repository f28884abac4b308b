"""The expert layers that moe.py times: their weights and routing, the bf16 rival, and a check."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

import mxmm
from mxmm import QTensor

DEVICE = "cuda"
# Launches take the routings in turn, and the copies of the weights too: one token's experts would
# otherwise still be in L2 when a later launch draws some of them again.
ROUTINGS = 8
COPIES = 4
PRODUCTS = ("gate_up", "down")
_CHECKED_ROWS = 48


@dataclass(frozen=True)
class Model:
    """The sizes of a layer, and the format that is timed by default."""

    experts: int
    top_k: int
    hidden: int
    inner: int
    activation: str
    has_biases: bool
    format: str

    def sizes(self, product: str) -> tuple[int, int]:
        """N and K."""
        return (self.hidden, self.inner) if product == "down" else (2 * self.inner, self.hidden)


MODELS = {
    "gpt-oss-20b": Model(32, 4, 2880, 2880, "gpt_oss", True, "mxfp4"),
    "qwen3-30b-a3b": Model(128, 8, 2048, 768, "swiglu", False, "nvfp4"),
}


class Weights(NamedTuple):
    """One layer's, packed or in bf16."""

    gate_up: Tensor | QTensor
    down: Tensor | QTensor
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class Routing(NamedTuple):
    """`[T, top_k]` experts and their weights, and the ends of the groups that they make."""

    ids: Tensor
    weights: Tensor
    offsets: Tensor


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)


def random_routing(model: Model, tokens: int) -> Routing:
    logits, ids = torch.randn(tokens, model.experts, device=DEVICE).topk(model.top_k)
    counts = ids.flatten().bincount(minlength=model.experts)
    return Routing(ids, logits.softmax(-1).bfloat16(), counts.cumsum(0, dtype=torch.int32))


def activate(h: Tensor, activation: str) -> Tensor:
    if activation == "swiglu":
        gate, up = h.chunk(2, -1)
        return F.silu(gate) * up
    gate, up = h[:, 0::2].clamp(max=7), h[:, 1::2].clamp(-7, 7)
    return (up + 1) * gate * torch.sigmoid(1.702 * gate)


def torch_layer(
    x: Tensor, w: Weights, routing: Routing, experts: Tensor, activation: str
) -> Tensor:
    """The layer on F.grouped_mm, with no host synchronisation. `experts` counts from 0 to E - 1."""
    tokens, top_k = routing.ids.shape
    # Narrow keys take a radix sort fewer passes.
    owners, order = routing.ids.flatten().int().sort()
    offsets = torch.searchsorted(owners, experts, right=True, out_int32=True)
    h = F.grouped_mm(x.index_select(0, order // top_k), w.gate_up.mT, offs=offsets)
    if w.gate_up_bias is not None:  # F.grouped_mm takes none
        h += w.gate_up_bias.index_select(0, owners)
    y = F.grouped_mm(activate(h, activation), w.down.mT, offs=offsets)
    if w.down_bias is not None:
        y += w.down_bias.index_select(0, owners)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    routes = y.index_select(0, places).view(tokens, top_k, -1)
    return (routes * routing.weights[..., None]).sum(1)


def _copies(weights: Weights) -> list[Weights]:
    clone = partial(pytree.tree_map_only, Tensor, torch.clone, weights)
    return [weights, *(clone() for _ in range(COPIES - 1))]


def _fp32_product(x: Tensor, w: QTensor, owners: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each row of x by the expert that owns it."""
    out = x.new_empty(len(x), w.shape[1], dtype=torch.float32)
    for expert in owners.unique().tolist():
        rows = (owners == expert).nonzero()[:, 0]
        out[rows] = x[rows].float() @ w[expert].dequantize().T
    return out if bias is None else out + bias[owners]


def _checked_rows(x: Tensor) -> Tensor:
    return torch.linspace(0, len(x) - 1, min(len(x), _CHECKED_ROWS), device=x.device).long()


def _error(rows: Tensor, expected: Tensor, y: Tensor) -> float:
    """The worst in `rows` of y beyond their rounding to bf16, in standard deviations, or NaN."""
    excess = (y[rows] - expected).abs() - 2**-8 * expected.abs()
    return float(excess.max().clamp(min=0) / expected.std())


class Layer:
    """Copies of one random layer, packed and as the same values in bf16."""

    def __init__(self, model: Model, format: str) -> None:
        self.model = model
        sizes = [model.sizes(product) for product in PRODUCTS]
        packed = [mxmm.quantize(normal(model.experts, n, k) * k**-0.5, format) for n, k in sizes]
        biases = [normal(model.experts, n) if model.has_biases else None for n, _ in sizes]
        self.packed = _copies(Weights(*packed, *biases))
        self.dense = _copies(Weights(*(w.dequantize(torch.bfloat16) for w in packed), *biases))
        self._experts = torch.arange(model.experts, dtype=torch.int32, device=DEVICE)

    def bytes_in_use(self, routings: list[Routing]) -> int:
        """What a launch must read of the packed experts, on average."""
        in_use = sum(len(routing.ids.unique()) for routing in routings) / len(routings)
        nbytes = sum(part.nbytes for part in self.packed[0] if part is not None)
        return round(nbytes * in_use / self.model.experts)

    def ours(self, x: Tensor, routings: list[Routing], i: int) -> Tensor:
        w, routing = self.packed[i % COPIES], routings[i]
        return mxmm.moe(
            x,
            w.gate_up,
            w.down,
            routing.ids,
            routing.weights,
            gate_up_bias=w.gate_up_bias,
            down_bias=w.down_bias,
            activation=self.model.activation,
        )

    def in_bf16(
        self, function: Callable[..., Tensor], x: Tensor, routings: list[Routing], i: int
    ) -> Tensor:
        """`function` is `torch_layer`, compiled or not."""
        w = self.dense[i % COPIES]
        return function(x, w, routings[i], self._experts, self.model.activation)

    def layer_check(self, x: Tensor, routing: Routing) -> Callable[[Tensor], float]:
        """Measures the error of the layer's result against fp32, in evenly spaced rows."""
        w, rows, top_k = self.packed[0], _checked_rows(x), self.model.top_k
        owners = routing.ids[rows].flatten()
        h = _fp32_product(x[rows].repeat_interleave(top_k, 0), w.gate_up, owners, w.gate_up_bias)
        y = _fp32_product(activate(h, self.model.activation), w.down, owners, w.down_bias)
        expected = (y.view(len(rows), top_k, -1) * routing.weights[rows, :, None]).sum(1)
        return partial(_error, rows, expected)

    def product_check(self, product: str, x: Tensor, routing: Routing) -> Callable[[Tensor], float]:
        """The same for one grouped product."""
        rows = _checked_rows(x)
        owners = routing.ids.flatten().sort().values[rows]
        expected = _fp32_product(x[rows], getattr(self.packed[0], product), owners)
        return partial(_error, rows, expected)
