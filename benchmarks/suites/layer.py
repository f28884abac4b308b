"""A Llama layer without its attention: two norms, four products, the gate and two residuals.

`ratio` is its time over that of the four products alone, back to back. `torch` is the layer with
torch's own ops between those products.
"""

import argparse
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

import mxmm
from benchmarks import checks, flags, timing
from benchmarks.contest import Entry, duel
from benchmarks.internals import PACKED
from benchmarks.machine import normal
from benchmarks.rows import Row, with_slowdown

COLUMNS = [
    *("format", "activations", "m", "ratio", "mxmm_us", "bare_us", "torch_us"),
    *("mxmm_error", "torch_error", "fault"),
]
EPS = 1e-5


class Weights(NamedTuple):
    qkv: Any
    out: Any
    gate_up: Any
    down: Any
    norms: tuple[Tensor, Tensor]


def add_flags(parser: argparse.ArgumentParser) -> None:
    flags.formats(parser, ["bf16", *PACKED], ["nvfp4", "bf16"])
    flags.tokens(parser, [1, 16, 64, 2048])
    add = parser.add_argument
    add("--hidden", type=flags.count, default=4096, help="the default is Llama-3.1-8B's")
    add("--inner", type=flags.count, default=14336, help="likewise")


def random_layers(format: str, hidden: int, inner: int) -> list[Weights]:
    """Copies of one, enough to outgrow L2."""
    shapes = [(hidden * 3 // 2, hidden), (hidden, hidden), (2 * inner, hidden), (hidden, inner)]
    dense = [normal(n, k) * k**-0.5 for n, k in shapes]
    held: list[Any] = dense if format == "bf16" else [mxmm.quantize(w, format) for w in dense]
    layer = Weights._make([*held, (1 + normal(hidden) / 8, 1 + normal(hidden) / 8)])
    copies = timing.copies_needed(sum(w.nbytes for w in held))
    return [pytree.tree_map_only(Tensor, torch.clone, layer) for _ in range(copies)]


def fused(x: Tensor, w: Weights, activations: str | None) -> Tensor:
    """The queries stand in for what attention would give."""
    qkv = mxmm.linear(x, w.qkv, norm_weight=w.norms[0], norm_eps=EPS, activations=activations)
    x = mxmm.linear(qkv[:, : x.shape[1]], w.out, residual=x, activations=activations)
    terms: dict[str, Any] = {"residual": x, "norm_weight": w.norms[1], "norm_eps": EPS}
    return mxmm.mlp(x, w.gate_up, w.down, activations=activations, **terms)


def by_torch(x: Tensor, w: Weights, linear: Any) -> Tensor:
    qkv = linear(F.rms_norm(x, x.shape[1:], w.norms[0].to(x.dtype), EPS), w.qkv)
    x = x + linear(qkv[:, : x.shape[1]], w.out)
    gate, up = linear(F.rms_norm(x, x.shape[1:], w.norms[1].to(x.dtype), EPS), w.gate_up).chunk(
        2, 1
    )
    return torch.add(x, linear(F.silu(gate) * up, w.down))


def _row(layers: list[Weights], m: int, activations: str | None) -> Row:
    x, inner = (normal(m, size) for size in layers[0].down.shape)
    linear = partial(mxmm.linear, activations=activations)

    def bare(i: int) -> list[Tensor]:
        return [linear(each, w) for each, w in zip((x, x, x, inner), layers[i][:4], strict=True)]

    rows = checks.spaced_rows(x, 48)
    expected = by_torch(x[rows].float(), layers[0], lambda x, w: x @ checks.values(w).T)
    allowed = checks.FP8_LAYER if activations else checks.LAYER
    check = checks.Check(lambda y: checks.error(y[rows], expected), allowed)
    rivals = {
        "bare": Entry(bare, len(layers)),
        "torch": Entry(lambda i: by_torch(x, layers[i], linear), len(layers), check),
    }
    ours = Entry(lambda i: fused(x, layers[i], activations), len(layers), check)
    return with_slowdown(duel(ours, rivals, rounds=5, launches=12 if m <= 256 else 3), "bare")


def measure(args: argparse.Namespace) -> Iterator[Row]:
    layers = {format: random_layers(format, args.hidden, args.inner) for format in args.formats}
    # Few tokens come first, since large products lower the card's clock for a while.
    for m, format in itertools.product(sorted(set(args.tokens)), layers):
        yield {"format": format, "m": m} | _row(layers[format], m, None)
        if format != "bf16":  # "auto" leaves dense weights alone
            yield {"format": format, "activations": "auto", "m": m} | _row(
                layers[format], m, "auto"
            )
