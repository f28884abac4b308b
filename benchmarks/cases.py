"""The dense products that suites time: shapes, operands, mxmm's call and its check."""

from dataclasses import dataclass
from typing import Any

import mxmm
from benchmarks import checks
from benchmarks.checks import Check, Operand
from benchmarks.contest import Entry
from benchmarks.internals import PACKED
from benchmarks.machine import normal
from benchmarks.timing import copies_needed

# (N, K) of the linear layers of Llama 8B and 70B, with q/k/v and gate/up fused.
SHAPES = [(4096, 4096), (6144, 4096), (28672, 4096), (4096, 14336), (57344, 8192), (8192, 28672)]
OTHER_SHAPES = [
    (37888, 3584),  # Qwen2.5-7B, gate/up
    (5120, 25600),  # Qwen3-32B, down
    (2112, 7168),  # DeepSeek-V3, the fused first projections of attention
    (24576, 1536),  # DeepSeek-V3, the second one of q
    (5120, 2880),  # gpt-oss, q/k/v
    (2880, 4096),  # gpt-oss, attention's output
    (9216, 3072),  # FLUX.1, q/k/v
    (3072, 12288),  # FLUX.1, the MLP's output
    (1280, 8192),  # Llama 70B over eight GPUs, q/k/v
    (8192, 3584),  # Llama 70B over eight GPUs, down
]
ODD_TOKENS = [1, 13, 41, 100, 451, 3001]
# Past this, reading the weight is no longer the limit.
DECODE_TOKENS = 16
_DECODE = (1, 4, 8, DECODE_TOKENS)
_EVERY_SIZE = (*_DECODE, 17, 32, 48, 64, 128, 256, 1024, 4096)
_MAIN_SIZES = (64, 256, 4096)
_PREFILL = (*_MAIN_SIZES, 1024)
_ROUNDED = ("nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp8", "fp8", "fp8_block")


def random_matrix(rows: int, columns: int, format: str = "bf16", scale: Any = "tensor") -> Any:
    """A tensor in "bf16", and otherwise a QTensor."""
    values = normal(rows, columns)
    return values if format == "bf16" else mxmm.quantize(values, format, global_scale=scale)


def random_weights(n: int, k: int, format: str = "bf16", scale: str = "tensor") -> list[Any]:
    first = random_matrix(n, k, format, scale)
    others = range(copies_needed(first.nbytes) - 1)
    return [first, *(random_matrix(n, k, format, scale) for _ in others)]


@dataclass(frozen=True)
class Case:
    """One kind of product, and the M at which it is timed by default."""

    w_format: str
    tokens: tuple[int, ...] = ()
    x_format: str = "bf16"
    global_scale: str = "tensor"
    activations: str | None = None
    backward: bool = False
    fast_accum: bool = False

    def weights(self, n: int, k: int) -> list[Any]:
        return random_weights(n, k, self.w_format, self.global_scale)

    def x(self, m: int, n: int, k: int) -> Any:
        return random_matrix(m, n if self.backward else k, self.x_format, self.global_scale)

    @property
    def tolerance(self) -> float:
        """The error that mxmm's documented numerics allow."""
        if self.backward:
            rounds = self.w_format in ("fp8_block", "fp8_group")
            return checks.ROUNDED_SCALES if rounds else checks.FP32_SUMS
        if self.activations:
            return checks.RIVALS if self.fast_accum else checks.LONG_RUNS
        bits = [PACKED[name].code_bits for name in (self.x_format, self.w_format) if name in PACKED]
        return checks.FP8_TENSOR_CORES if bits == [8, 8] else checks.FP32_SUMS

    @property
    def rounding(self) -> dict[str, Any]:
        return {"activations": self.activations, "fast_accum": self.fast_accum}

    def check(self, x: Any, w: Any) -> Check:
        plan = self.plan(x, w) if self.activations else ""
        if self.activations and (self.activations != "auto" or "quantised" in plan):
            x = mxmm.quantize(x, self.activations.replace("auto", "fp8"), global_scale="row")

        def error(y: Any) -> float:
            right = checks.folded(w) if "folded" in plan else w
            return checks.product_error(y, x, right, self.backward)

        return Check(error, self.tolerance)

    def ours(self, x: Operand, weights: list[Any]) -> Entry:
        def call(i: int) -> object:
            if self.backward:
                return mxmm.matmul(x, weights[i])
            return mxmm.linear(x, weights[i], **self.rounding)

        return Entry(call, len(weights), self.check(x, weights[0]))

    def plan(self, x: Operand, w: Operand) -> str:
        """The kernel's name, a colon, and its tiling."""
        op: Any = "matmul" if self.backward else "linear"
        return mxmm.explain(x, w, **self.rounding, op=op)


CASES = {
    **{format: Case(format, _EVERY_SIZE) for format in PACKED},
    "bf16": Case("bf16", (*_DECODE, 32, *_MAIN_SIZES)),
    **{f"{format}_a8": Case(format, _PREFILL, activations="fp8") for format in _ROUNDED},
    **{
        f"{format}_a8_fast": Case(format, _PREFILL, activations="fp8", fast_accum=True)
        for format in _ROUNDED[:-1]  # fp8_block's sums must leave the tensor cores to be scaled
    },
    "nvfp4_auto": Case("nvfp4", (16, 32, 128, *_PREFILL), activations="auto"),
    "fp8xfp8": Case("fp8", (*_DECODE, 32, *_MAIN_SIZES), x_format="fp8"),
    "fp8xfp8_row": Case("fp8", _MAIN_SIZES, x_format="fp8", global_scale="row"),
    "fp8xfp8_block": Case("fp8_block", _MAIN_SIZES, x_format="fp8_group"),
    **{f"{format}_backward": Case(format, _MAIN_SIZES, backward=True) for format in PACKED},
}
