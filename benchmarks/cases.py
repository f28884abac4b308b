"""The products that the GPU benchmarks time: their operands, mxmm's call and torch's."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from timing import Call, copies_needed
from torch import Tensor

import mxmm
from mxmm import QTensor
from mxmm._formats import PACKED

Operand = Tensor | QTensor

# Past this, reading the weight is no longer the limit.
DECODE_TOKENS = 16
_DECODE = (1, 4, 8, DECODE_TOKENS)
_EVERY_SIZE = (*_DECODE, 17, 32, 48, 64, 128, 256, 1024, 4096)
_MAIN_SIZES = (64, 256, 4096)


def random_matrix(rows: int, columns: int, format: str = "bf16", scale: str = "tensor") -> Operand:
    values = torch.randn(rows, columns, device="cuda", dtype=torch.bfloat16)
    return values if format == "bf16" else mxmm.quantize(values, format, global_scale=scale)


def random_weights(n: int, k: int, format: str = "bf16", scale: str = "tensor") -> list[Operand]:
    first = random_matrix(n, k, format, scale)
    others = range(copies_needed(first.nbytes) - 1)
    return [first, *(random_matrix(n, k, format, scale) for _ in others)]


def _scaled_mm(x: QTensor, weights: list[QTensor]) -> Call:
    if x.scales is not None:
        # cuBLAS wants the scales of one group of columns next to each other.
        x_scale, w_scales = x.scales.T.contiguous().T, [w.scales.T for w in weights]
    else:
        x_scale, w_scales = x.global_scale, [w.global_scale.t() for w in weights]
    a, *b = (t.codes.view(torch.float8_e4m3fn) for t in (x, *weights))
    return lambda i: torch._scaled_mm(a, b[i].T, x_scale, w_scales[i], out_dtype=torch.bfloat16)


@dataclass(frozen=True)
class Case:
    """One kind of product, and the M at which it is timed by default."""

    w_format: str
    tokens: tuple[int, ...]
    x_format: str = "bf16"
    global_scale: str = "tensor"
    activations: str | None = None
    backward: bool = False

    def weights(self, n: int, k: int) -> list[Operand]:
        return random_weights(n, k, self.w_format, self.global_scale)

    def x(self, m: int, n: int, k: int) -> Operand:
        return random_matrix(m, n if self.backward else k, self.x_format, self.global_scale)

    def ours(self, x: Operand, weights: list[Operand]) -> tuple[Call, int]:
        if self.backward:
            return lambda i: mxmm.matmul(x, weights[i]), len(weights)
        return lambda i: mxmm.linear(x, weights[i], activations=self.activations), len(weights)

    def cublas(self, x: Operand, weights: list[Operand], dense: list[Tensor]) -> tuple[Call, int]:
        """The same product in bf16, or with the same scaling if x is already FP8."""
        if isinstance(x, QTensor):
            return _scaled_mm(x, weights), len(weights)
        product = torch.matmul if self.backward else F.linear
        return lambda i: product(x, dense[i]), len(dense)

    def plan(self, x: Operand, w: Operand) -> str:
        """The kernel's name, a colon, and its tiling."""
        op = "matmul" if self.backward else "linear"
        return mxmm.explain(x, w, activations=self.activations, op=op)


CASES = {
    **{format: Case(format, _EVERY_SIZE) for format in PACKED},
    "bf16": Case("bf16", (*_DECODE, 32, *_MAIN_SIZES)),
    "mxfp4_a8": Case("mxfp4", (*_MAIN_SIZES, 1024), activations="fp8"),
    "fp8_a8": Case("fp8", (*_MAIN_SIZES, 1024), activations="fp8"),
    "fp8xfp8": Case("fp8", (*_DECODE, 32, *_MAIN_SIZES), x_format="fp8"),
    "fp8xfp8_row": Case("fp8", _MAIN_SIZES, x_format="fp8", global_scale="row"),
    "fp8xfp8_block": Case("fp8_block", _MAIN_SIZES, x_format="fp8_group"),
    **{f"{format}_backward": Case(format, _MAIN_SIZES, backward=True) for format in PACKED},
}
