"""The ops that saved programs of earlier releases hold, as calls of today's.

Their names, arguments and meanings never change. Exported programs hold the short names, and
TorchScript traces those that end in `_forward`. The other ops of both are still in use.
"""

from typing import Any

from torch import Tensor

from mxmm._ops.arguments import Product
from mxmm._ops.define import define_in_terms_of_others
from mxmm._ops.pointwise import recorded_activate
from mxmm._ops.product import recorded_product
from mxmm._tensor.activation import fields_of
from mxmm._tensor.formats import PACKED_IDS, dense_id

_W = "Tensor w, Tensor? w_scales, Tensor? w_global_scale, int w_format"
_OPERANDS = f"Tensor x, Tensor? x_scales, Tensor? x_global_scale, int x_format, {_W}"


def _run(**arguments: Any) -> Any:
    return recorded_product(*Product(**arguments))


def _linear(fp8_activations: bool, **rest: Any) -> Any:
    return _run(activations=PACKED_IDS["fp8"] if fp8_activations else None, **rest)[0]


def _linear_activations(activations: str, **rest: Any) -> Any:
    return _run(activations=PACKED_IDS[activations], **rest)[0]


def _grouped_linear(x: Tensor, **rest: Any) -> Any:
    return _run(x=x, x_scales=None, x_global_scale=None, x_format=dense_id(x.dtype, "x"), **rest)[0]


def _gate(gate_up: Tensor, gpt_oss: bool) -> Tensor:
    return recorded_activate(gate_up, *fields_of("gpt_oss" if gpt_oss else "swiglu"))


define_in_terms_of_others("_gate", "(Tensor gate_up, bool gpt_oss) -> Tensor", _gate)
for _suffix in ("", "_forward"):
    define_in_terms_of_others(
        f"_linear{_suffix}",
        f"({_OPERANDS}, Tensor? bias, int out_format, int[]? plan, bool transposed=False, "
        "bool fp8_activations=False, int invariance=0) -> Tensor",
        _linear,
    )
    define_in_terms_of_others(
        f"_matmul{_suffix}",
        f"({_OPERANDS}, Tensor? bias, Tensor? c, float alpha, float beta, int out_format, "
        "Tensor? out_global_scale, bool transposed, int[]? plan, int invariance=0) "
        "-> (Tensor, Tensor)",
        _run,
    )
    define_in_terms_of_others(
        f"_grouped_linear{_suffix}",
        f"(Tensor x, {_W}, Tensor offsets, Tensor? bias, int out_format, bool transposed, "
        "int[]? plan, int invariance=0) -> Tensor",
        _grouped_linear,
    )
define_in_terms_of_others(
    "_linear_activations",
    f"({_OPERANDS}, Tensor? bias, bool transposed, str activations, int out_format, "
    "int invariance=0) -> Tensor",
    _linear_activations,
)
