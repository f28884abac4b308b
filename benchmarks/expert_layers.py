"""The layers of experts that suites time: weights, routing, mxmm's calls, torch's and checks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

import mxmm
from benchmarks import checks
from benchmarks.checks import Check
from benchmarks.contest import Entry
from benchmarks.internals import grouped_linear_with_plan
from benchmarks.machine import normal

# Launches take the routings in turn, and the copies of the weights too: one token's experts would
# otherwise still be in L2 when a later launch draws some of them again.
ROUTINGS = 8
COPIES = 4
PRODUCTS = ("gate_up", "down")
_CHECKED_ROWS = 48


class Model(NamedTuple):
    """The sizes of a layer, and the format that is timed by default."""

    experts: int
    top_k: int
    hidden: int
    inner: int
    activation: Any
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

    gate_up: Any
    down: Any
    gate_up_bias: Tensor | None
    down_bias: Tensor | None


class Routing(NamedTuple):
    """`[T, top_k]` experts and their weights, and the ends of the groups that they make."""

    ids: Tensor
    weights: Tensor
    offsets: Tensor


def random_routings(model: Model, tokens: int) -> list[Routing]:
    def routing() -> Routing:
        logits, ids = normal(tokens, model.experts, dtype=torch.float32).topk(model.top_k)
        counts = ids.flatten().bincount(minlength=model.experts)
        return Routing(ids, logits.softmax(-1).bfloat16(), counts.cumsum(0, dtype=torch.int32))

    return [routing() for _ in range(ROUTINGS)]


def _activate(h: Tensor, activation: str) -> Tensor:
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
    y = F.grouped_mm(_activate(h, activation), w.down.mT, offs=offsets)
    if w.down_bias is not None:
        y += w.down_bias.index_select(0, owners)
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    routes = y.index_select(0, places).view(tokens, top_k, -1)
    return (routes * routing.weights[..., None]).sum(1)


def _copies(*parts: Any) -> list[Weights]:
    return [pytree.tree_map_only(Tensor, torch.clone, Weights(*parts)) for _ in range(COPIES)]


def _fp32_product(x: Tensor, w: Any, owners: Tensor, bias: Tensor | None = None) -> Tensor:
    """Each row of x by the expert that owns it."""
    out = x.new_empty(len(x), w.shape[1], dtype=torch.float32)
    for expert in owners.unique().tolist():
        rows = (owners == expert).nonzero()[:, 0]
        out[rows] = x[rows].float() @ w[expert].dequantize().T
    return out if bias is None else out + bias[owners]


class Layer:
    """Copies of one random layer, packed and as the same values in bf16."""

    def __init__(self, model: Model, format: str) -> None:
        self.model = model
        sizes = [model.sizes(product) for product in PRODUCTS]
        packed = [mxmm.quantize(normal(model.experts, n, k) * k**-0.5, format) for n, k in sizes]
        biases = [normal(model.experts, n) if model.has_biases else None for n, _ in sizes]
        self.packed = _copies(*packed, *biases)
        self.dense = _copies(*(w.dequantize(torch.bfloat16) for w in packed), *biases)
        self._experts = torch.arange(model.experts, dtype=torch.int32, device=packed[0].device)

    def bytes_in_use(self, routings: list[Routing]) -> int:
        """What a launch must read of the packed experts, on average."""
        in_use = sum(len(routing.ids.unique()) for routing in routings) / len(routings)
        nbytes = sum(part.nbytes for part in self.packed[0] if part is not None)
        return round(nbytes * in_use / self.model.experts)

    def moe(
        self, x: Tensor, ids: Tensor, weights: Tensor, copy: int = 0, activations: str | None = None
    ) -> Tensor:
        parts = self.packed[copy]._asdict()
        options = {
            "expert_ids": ids,
            "expert_weights": weights,
            "activation": self.model.activation,
        }
        return mxmm.moe(x, **parts, **options, activations=activations)

    def ours(self, x: Tensor, routings: list[Routing], activations: str | None = None) -> Entry:
        w, rows, top_k = self.packed[0], checks.spaced_rows(x, _CHECKED_ROWS), self.model.top_k
        owners = routings[0].ids[rows].flatten()
        h = _fp32_product(x[rows].repeat_interleave(top_k, 0), w.gate_up, owners, w.gate_up_bias)
        y = _fp32_product(_activate(h, self.model.activation), w.down, owners, w.down_bias)
        expected = (y.view(len(rows), top_k, -1) * routings[0].weights[rows, :, None]).sum(1)
        check = Check(
            lambda y: checks.error(y[rows], expected),
            checks.FP8_LAYER if activations else checks.LAYER,
        )
        return Entry(
            lambda i: self.moe(x, *routings[i][:2], i % COPIES, activations), ROUTINGS, check
        )

    def in_bf16(
        self, function: Callable[..., Tensor], x: Tensor, routings: list[Routing], i: int
    ) -> Tensor:
        """`function` is `torch_layer`, compiled or not."""
        w = self.dense[i % COPIES]
        return function(x, w, routings[i], self._experts, self.model.activation)


class Product:
    """One of a layer's two grouped products, without its bias."""

    def __init__(self, layer: Layer, name: str, routings: list[Routing]) -> None:
        self.x = normal(routings[0].ids.numel(), layer.model.sizes(name)[1])
        self.packed = [getattr(weights, name) for weights in layer.packed]
        self.dense = [getattr(weights, name) for weights in layer.dense]
        self.offsets = [routing.offsets for routing in routings]
        rows = checks.spaced_rows(self.x, _CHECKED_ROWS)
        owners = routings[0].ids.flatten().sort().values[rows]
        expected = _fp32_product(self.x[rows], self.packed[0], owners)
        self.check = Check(lambda y: checks.error(y[rows], expected), checks.FP32_SUMS)

    def _entry(self, function: Callable[..., Tensor], weights: list[Any]) -> Entry:
        def call(i: int) -> Tensor:
            return function(self.x, weights[i % COPIES], self.offsets[i])

        return Entry(call, ROUTINGS, self.check)

    def ours(self, plan: list[int] | None = None) -> Entry:
        return self._entry(partial(grouped_linear_with_plan, plan=plan), self.packed)

    def in_bf16(self) -> Entry:
        return self._entry(lambda x, w, ends: F.grouped_mm(x, w.mT, offs=ends), self.dense)
