"""Humming (`humming-kernels`) as a rival, on mxmm's bytes and with its own choice of kernel.

It repacks each weight once, which is not timed. Quantising activations is.
"""

import functools
import json
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import humming
import torch
from cases import CASES, random_matrix
from humming.config import LayerConfig
from humming.forward import humming_forward, may_quant_input
from humming.kernel.humming import HummingKernel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_layer_config, transform_humming_tensors
from humming.tune import get_heuristics_config
from timing import Call
from torch import Tensor

from mxmm import QTensor
from mxmm._formats import PACKED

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
NAMES = (*_SCHEMAS, "mxfp4_a8")


def _tensors(w: QTensor) -> dict[str, Tensor]:
    scales = [] if w.scales is None else [w.scales.view(PACKED[w.format].scale_dtype)]
    scales += [] if w.global_scale is None else [w.global_scale.view(-1)]
    names = ("weight", "weight_scale", "weight_scale_2")
    return dict(zip(names, (w.codes.view(torch.int32), *scales), strict=False))


@functools.cache
def _layer(name: str, n: int, k: int, experts: int = 0) -> LayerConfig:
    case = CASES[name]
    inputs = HummingInputSchema(a_dtype="float8e4m3" if case.activations else "bfloat16")
    # Its kernels need whole tiles.
    options = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128, "torch_dtype": torch.bfloat16}
    return prepare_layer_config(n, k, _SCHEMAS[case.w_format], inputs, experts, **options)


def _tuning(layer: LayerConfig, m: int) -> str:
    """The heuristics' choice for this M alone; by default a first call compiles that of every M."""
    return json.dumps(get_heuristics_config(layer, shape_m=m, gemm_type=_gemm_type(layer)))


def _gemm_type(layer: LayerConfig) -> str:
    return "grouped_contiguous" if layer.num_experts else "dense"


def _compute_config(layer: LayerConfig) -> str | None:
    return json.dumps({"gemm_type": _gemm_type(layer)}) if layer.num_experts else None


def compile_all(
    cells: Iterable[tuple[str, int, int, int] | tuple[str, int, int, int, int]],
) -> None:
    """Compiles what the cells (name, N, K, M), and E if grouped, need, on every core.

    A failure is left for the cell itself to meet again and record.
    """

    def gemm(name: str, n: int, k: int, m: int, experts: int = 0) -> None:
        layer = _layer(name, n, k, experts)
        HummingKernel.prepare_kernels(layer.to_str(), _compute_config(layer), _tuning(layer, m))

    def repacker_and_quantiser(name: str, k: int) -> None:
        rival = Humming(name, [random_matrix(256, k, CASES[name].w_format)])
        x = random_matrix(1, k)
        rival.call(x)
        rival.multiplied(x)

    cells = [cell for cell in cells if cell[0] in NAMES]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for name, k in {(name, k) for name, _, k, *_ in cells}:
            pool.submit(repacker_and_quantiser, name, k)
        # Neighbouring M often share a kernel, and two threads would wait for one compilation.
        for cell in sorted(cells, key=lambda cell: -cell[3]):
            pool.submit(gemm, *cell)


class Humming:
    """Humming's product with each of `weights`."""

    def __init__(self, name: str, weights: list[QTensor]) -> None:
        self._name, self._weights = name, weights
        self._locks = torch.zeros(
            humming.ops.get_stream_k_locks_numel(), dtype=torch.int32, device="cuda"
        )

    @property
    def _layer(self) -> LayerConfig:
        *experts, n, k = self._weights[0].shape
        return _layer(self._name, n, k, *experts)

    @functools.cached_property
    def _repacked(self) -> list[dict[str, Tensor]]:
        return [transform_humming_tensors(self._layer, _tensors(w)) for w in self._weights]

    def call(self, x: Tensor) -> tuple[Call, int]:
        layer, repacked = self._layer, self._repacked
        options = {"locks": self._locks, "tuning_config": _tuning(layer, len(x))}
        return lambda i: humming_forward(layer, x, **repacked[i], **options), len(repacked)

    def grouped_call(self, x: Tensor, offsets: list[Tensor]) -> Call:
        """The product with `offsets[i]`, by weights of `[E, N, K]`. Only the call can fail."""
        starts = [torch.nn.functional.pad(ends, (1, 0)).long() for ends in offsets]

        def call(i: int) -> Tensor:
            layer = self._layer
            return humming_forward(
                layer,
                x,
                **self._repacked[i % len(self._weights)],
                expert_layout=starts[i],
                locks=self._locks,
                compute_config=_compute_config(layer),
                tuning_config=_tuning(layer, len(x)),
            )

        return call

    def multiplied(self, x: Tensor) -> Tensor | QTensor:
        """What Humming multiplies in place of `x`. Its quantiser may break ties unlike mxmm's."""
        codes, scale = may_quant_input(self._layer, x)
        if scale is None:
            return x
        rounded = QTensor("fp8", codes, None, scale.view(-1, 1))
        torch.testing.assert_close(rounded.dequantize(), x.float(), rtol=2**-4, atol=2**-10)
        return rounded
