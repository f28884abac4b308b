"""Whole layers as single ops, which have no gradient. They give the bits of their steps' ops.

Their schemas are in csrc/ops/layers.cpp. Each ends with `settings`.
"""

from typing import Any

from torch import Tensor

from mxmm._ops.define import define_forward
from mxmm._ops.invariance import NONE, current_invariance
from mxmm._tensor.checks import check_devices
from mxmm._tensor.formats import FORMATS

ROUNDINGS = (None, "fp8", "auto")  # the values of `activations` that they take
_DEFAULTS = (False, False, False, NONE)


def settings(activations: str | None, fast_accum: bool, plans: tuple[Any, ...]) -> tuple[Any, ...]:
    """An op's last arguments. Where all are the defaults there are none, which saves host time."""
    found = (activations is not None, activations == "auto", fast_accum, current_invariance())
    return (*found, *plans) if plans or found != _DEFAULTS else ()


def _fake_linear(x: Tensor, w: Tensor, *rest: Any) -> Tensor:
    _, _, w_format, bias, residual, norm_weight, _, out_format = rest[:8]
    check_devices(x, "x", w=w, bias=bias, residual=residual, norm_weight=norm_weight)
    x_k, w_k = x.shape[-1], FORMATS[w_format].columns(w.shape[-1])
    if isinstance(x_k, int) and isinstance(w_k, int) and x_k != w_k:
        raise RuntimeError(f"x has K = {x_k} but w has K = {w_k}")
    return x.new_empty((*x.shape[:-1], w.shape[0]), dtype=FORMATS[out_format].code_dtype)


def _fake_mlp(x: Tensor, *rest: Any) -> Tensor:
    down, out_format = rest[5], rest[19]
    return x.new_empty((*x.shape[:-1], down.shape[0]), dtype=FORMATS[out_format].code_dtype)


def _fake_moe(x: Tensor, *rest: Any) -> Tensor:
    down = rest[5]
    return x.new_empty((x.shape[0], down.shape[1]))


fused_linear = define_forward("_fused_linear", _fake_linear)
fused_mlp = define_forward("_mlp", _fake_mlp)
fused_moe = define_forward("_moe", _fake_moe)
