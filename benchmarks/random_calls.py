"""Draws a valid call from a seed: any pair of formats, dtype, alignment and direction."""

import functools
import math
import random
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import mxmm
from benchmarks import checks
from benchmarks.checks import Check, values
from benchmarks.contest import Entry
from benchmarks.internals import PACKED
from benchmarks.machine import normal
from benchmarks.rivals.pytorch import scaled_mm_arguments
from benchmarks.timing import copies_needed

DENSE = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Folding moves the outputs by 2% of their deviation, and the worst of a million by five times that.
FOLDED_SCALES = 3 / 16
MOST_COPIES = 8


@dataclass(frozen=True)
class Call:
    """`x [M, K]` times a weight with N outputs.

    `op` is "linear", "scaled_mm", "backward" for `matmul(x, w)`, which sums across w's blocks, or
    "left" for `matmul(w, x.mT)`.
    """

    op: str
    x: str
    w: str
    m: int
    n: int
    k: int
    global_scale: Any
    activations: str | None
    bias: bool
    layout: str  # "plain", "shifted w" or "column-major x"

    @property
    def dtype(self) -> torch.dtype:
        return DENSE.get(self.x) or DENSE.get(self.w) or torch.bfloat16

    def _matrix(self, format: str, rows: int, columns: int) -> Any:
        if format in DENSE:
            return normal(rows, columns, dtype=DENSE[format])
        return mxmm.quantize(normal(rows, columns), format, global_scale=self.global_scale)

    def _weight(self) -> Any:
        w = self._matrix(self.w, *((self.k, self.n) if self.op == "backward" else (self.n, self.k)))
        if self.layout != "shifted w":
            return w
        if isinstance(w, Tensor):
            return _shifted(w)
        return mxmm.QTensor(w.format, _shifted(w.codes), w.scales, w.global_scale)

    @property
    def tolerance(self) -> float:
        left = self.activations or self.x
        if left == "fp8" and self.activations and self.w in PACKED:
            return FOLDED_SCALES if PACKED[self.w].scale_bits == 8 else checks.FP8_TENSOR_CORES
        if self.op == "backward" and self.w in PACKED:
            rounds = PACKED[self.w].scale_bits == 32 or self.global_scale == "row"
            return checks.ROUNDED_SCALES if rounds else checks.FP32_SUMS
        bits = [PACKED[name].code_bits for name in (left, self.w) if name in PACKED]
        return checks.FP8_TENSOR_CORES if bits == [8, 8] else checks.FP32_SUMS

    def entries(self) -> tuple[Entry, Entry, str]:
        """Our call, the one that dequantises and then calls torch, and what `explain` says."""
        x = self._matrix(self.x, self.m, self.k)
        x = x.T.contiguous().T if self.layout == "column-major x" else x
        weights = [self._weight()]
        copies = min(copies_needed(weights[0].nbytes), MOST_COPIES)
        weights += [self._weight() for _ in range(copies - 1)]
        bias = normal(self.n, dtype=self.dtype) if self.bias else None
        dense = functools.partial(values, dtype=self.dtype)

        def plainly(i: int) -> Tensor:
            left, right = dense(x), dense(weights[i])
            if self.op == "left":
                return right @ left.T
            return F.linear(left, right.T if self.op == "backward" else right, bias)

        def error(y: Tensor) -> float:
            left = x
            if self.activations:
                by_row = self.activations.replace("fp8_block", "fp8_group")
                left = mxmm.quantize(x, by_row, global_scale="row")
            y = y.T if self.op == "left" else y
            rows, right = checks.spaced_rows(y, 128), values(weights[0])
            expected = values(left)[rows] @ (right if self.op == "backward" else right.T)
            return checks.error(y[rows], expected if bias is None else expected + bias)

        ours, text = self._ours(x, weights, bias)
        return Entry(ours, copies, Check(error, self.tolerance)), Entry(plainly, copies), text

    def _ours(self, x: Any, weights: list[Any], bias: Tensor | None) -> tuple[Any, str]:
        if self.op in ("backward", "left"):
            pairs = [(w, x.mT) if self.op == "left" else (x, w) for w in weights]
            text = mxmm.explain(*pairs[0], op="matmul")
            return lambda i: mxmm.matmul(*pairs[i], bias=bias), text
        text = mxmm.explain(x, weights[0], activations=self.activations)
        if self.op == "scaled_mm":
            calls = [scaled_mm_arguments(x, w) for w in weights]
            return lambda i: mxmm.scaled_mm(*calls[i], bias=bias), text  # type: ignore[misc]
        return lambda i: mxmm.linear(x, weights[i], bias, activations=self.activations), text


def _shifted(tensor: Tensor) -> Tensor:
    """A copy that starts one element into its memory."""
    return tensor.new_empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


def _formats(rng: random.Random, op: str) -> tuple[str, str, str | None]:
    """Those of x and w, and `activations`."""
    if op == "scaled_mm":
        formats = [name for name in PACKED if "fp6" not in name]
        x = rng.choice(formats)
        return x, rng.choice([x, rng.choice(formats)]), None
    packed, dtype = [*PACKED], rng.choices([*DENSE], [3, 2, 1])[0]
    kind = rng.random()
    if kind < 0.25:
        return rng.choice(packed), rng.choice([*packed, dtype]), None
    w = rng.choice([*packed, "nvfp4", "mxfp4", dtype])
    if op == "linear" and kind < 0.5:
        return dtype, w, rng.choice(["fp8", "fp8", "fp8_group", rng.choice(packed)])
    return dtype, w, None


def draw(seed: int, largest: int) -> Call:
    """N and K lie between an eighth of `largest` and it, and M between 1 and half of it."""
    rng = random.Random(seed)
    op = rng.choices(["linear", "backward", "left", "scaled_mm"], [10, 5, 2, 3])[0]
    x, w, activations = _formats(rng, op)

    def size(*formats: str | None) -> int:
        multiple = math.lcm(*(PACKED[name].k_multiple for name in formats if name in PACKED))
        if op == "scaled_mm":
            multiple = math.lcm(multiple, 16)
        multiple = math.lcm(multiple, rng.choice([128, 128, 128, 16, 1]))
        return -(-int(largest / 8 ** rng.random()) // multiple) * multiple

    m = int((largest / 2) ** rng.choice([0, 1, 1, *(rng.random() for _ in range(7))]))
    n, k = (size(w), size(x)) if op == "backward" else (size(), size(x, w, activations))
    layouts = ["shifted w", *["column-major x"] * (x in DENSE)]
    layout = rng.choice(layouts) if op != "scaled_mm" and rng.random() < 0.1 else "plain"
    global_scale = "tensor" if op == "scaled_mm" and "nvfp4" in (x, w) else None
    global_scale = global_scale or rng.choice(["tensor", "tensor", "row"])
    bias = op != "left" and rng.random() < 0.3
    return Call(op, x, w, m, n, k, global_scale, activations, bias, layout)
