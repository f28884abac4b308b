"""Humming (`humming-kernels`) as a rival, on mxmm's bytes and with its own choice of kernel.

It repacks each weight once, which is not timed. Quantising activations is.
"""

import functools
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import humming
import torch
from humming.forward import humming_forward, may_quant_input
from humming.kernel.humming import HummingKernel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_layer_config, transform_humming_tensors
from humming.tune import get_heuristics_config
from torch import Tensor

from benchmarks.cases import CASES, random_matrix
from benchmarks.checks import RIVALS, Check, Operand, product_error
from benchmarks.contest import Entry
from benchmarks.internals import PACKED
from mxmm import QTensor

VERSION = humming.__version__

_E8M0_BLOCKS = {"bs_dtype": "float8e8m0", "weight_scale_group_size": 32}
_SCHEMAS = {
    "nvfp4": HummingWeightSchema(
        b_dtype="float4e2m1",
        bs_dtype="float8e4m3",
        weight_scale_group_size=16,
        weight_scale_2_type="tensor",
    ),
    "mxfp4": HummingWeightSchema(b_dtype="float4e2m1", **_E8M0_BLOCKS),
    "mxfp6_e2m3": HummingWeightSchema(b_dtype="float6e2m3", **_E8M0_BLOCKS),
    "mxfp6_e3m2": HummingWeightSchema(b_dtype="float6e3m2", **_E8M0_BLOCKS),
    "mxfp8_e5m2": HummingWeightSchema(b_dtype="float8e5m2", **_E8M0_BLOCKS),
    "mxfp8": HummingWeightSchema(b_dtype="float8e4m3", **_E8M0_BLOCKS),
    "fp8": HummingWeightSchema(
        b_dtype="float8e4m3", bs_dtype="float32", weight_scale_type="tensor"
    ),
    "fp8_block": HummingWeightSchema(
        b_dtype="float8e4m3", weight_scale_group_size=128, weight_scale_group_size_n=128
    ),
}
NAMES = (*_SCHEMAS, "mxfp4_a8_fast", "fp8_a8")


def _tensors(w: Any) -> dict[str, Tensor]:
    scales = [] if w.scales is None else [w.scales.view(PACKED[w.format].scale_dtype)]
    scales += [] if w.global_scale is None else [w.global_scale.view(-1)]
    names = ("weight", "weight_scale", "weight_scale_2")
    return dict(zip(names, (w.codes.view(torch.int32), *scales), strict=False))


@functools.cache
def _layer(name: str, n: int, k: int, experts: int) -> Any:
    case = CASES[name]
    inputs = HummingInputSchema(a_dtype="float8e4m3" if case.activations else "bfloat16")
    # Its kernels need whole tiles.
    options = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128, "torch_dtype": torch.bfloat16}
    return prepare_layer_config(n, k, _SCHEMAS[case.w_format], inputs, experts, **options)


@functools.cache
def _configs(name: str, n: int, k: int, experts: int, m: int) -> dict[str, str | None]:
    """The heuristics' choice for this M alone; by default a first call compiles that of every M."""
    kind = "grouped_contiguous" if experts else "dense"
    tuning = get_heuristics_config(_layer(name, n, k, experts), shape_m=m, gemm_type=kind)
    compute = json.dumps({"gemm_type": kind}) if experts else None
    return {"compute_config": compute, "tuning_config": json.dumps(tuning)}


def compile_all(cells: Iterable[tuple[Any, ...]]) -> None:
    """Compiles what the cells (name, N, K, M), and E if grouped, need, on every core.

    A failure is left for the cell itself to meet again and record.
    """

    def gemm(name: str, n: int, k: int, m: int, experts: int = 0) -> None:
        configs = _configs(name, n, k, experts, m).values()
        HummingKernel.prepare_kernels(_layer(name, n, k, experts).to_str(), *configs)

    def repacker_and_quantiser(name: str, k: int) -> None:
        rival = Humming(name, [random_matrix(256, k, CASES[name].w_format)])
        rival.repacked  # noqa: B018  (computing it compiles)
        rival.multiplied(random_matrix(1, k))

    cells = [cell for cell in cells if cell[0] in NAMES]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for name, k in {(name, k) for name, _, k, *_ in cells}:
            pool.submit(repacker_and_quantiser, name, k)
        # Neighbouring M often share a kernel, and two threads would wait for one compilation.
        for cell in sorted(cells, key=lambda cell: -cell[3]):
            pool.submit(gemm, *cell)


class Humming:
    """Humming's product with each of `weights`. Only calls and checks can fail."""

    def __init__(self, name: str, weights: list[QTensor]) -> None:
        *experts, n, k = weights[0].shape
        self._key, self._weights = (name, n, k, sum(experts)), weights
        locks = humming.ops.get_stream_k_locks_numel()
        self._locks = torch.zeros(locks, dtype=torch.int32, device="cuda")

    @functools.cached_property
    def repacked(self) -> list[dict[str, Tensor]]:
        return [transform_humming_tensors(_layer(*self._key), _tensors(w)) for w in self._weights]

    def _call(self, x: Tensor, i: int, **options: Any) -> Any:
        options |= self.repacked[i % len(self._weights)] | _configs(*self._key, len(x))
        return humming_forward(_layer(*self._key), x, locks=self._locks, **options)

    def linear(self, x: Tensor) -> Entry:
        check = Check(lambda y: product_error(y, self.multiplied(x), self._weights[0]), RIVALS)
        return Entry(functools.partial(self._call, x), len(self._weights), check)

    def grouped(self, x: Tensor, offsets: list[Tensor], check: Check) -> Entry:
        starts = [torch.nn.functional.pad(ends, (1, 0)).long() for ends in offsets]
        return Entry(lambda i: self._call(x, i, expert_layout=starts[i]), len(starts), check)

    def multiplied(self, x: Tensor) -> Operand:
        """What Humming multiplies in place of `x`. Its quantiser may break ties unlike mxmm's."""
        codes, scale = may_quant_input(_layer(*self._key), x)
        if scale is None:
            return x
        rounded = QTensor("fp8", codes, None, scale.view(-1, 1))
        torch.testing.assert_close(rounded.dequantize(), x.float(), rtol=2**-4, atol=2**-10)
        return rounded
