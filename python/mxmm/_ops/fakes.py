"""The product ops' fake kernels, which give tracers the shapes of their results."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxmm._ops.invariance import NONE
from mxmm._tensor.checks import check_devices
from mxmm._tensor.formats import DENSE_IDS, FORMATS


def _fake(
    x: Tensor,
    x_scales: Tensor | None,
    x_global_scale: Tensor | None,
    x_format: int,
    w: Tensor,
    w_scales: Tensor | None,
    w_global_scale: Tensor | None,
    w_format: int,
    bias: Tensor | None,
    out_format: int,
    plan: Sequence[int] | None,
    transposed: bool = False,
    fp8_activations: bool = False,
    invariance: int = NONE,
) -> Tensor:
    check_devices(x, "x", w=w, w_scales=w_scales, w_global_scale=w_global_scale, bias=bias)
    if x.ndim == 0:
        raise RuntimeError("x is a scalar; it needs at least one dimension")
    x_k = FORMATS[x_format].columns(x.shape[-1])
    n, w_k = w.shape[-2], FORMATS[w_format].columns(w.shape[-1])
    if transposed:
        n, w_k = w_k, n
    # Symbolic sizes are left to the real op. Equating them would make x's K a multiple of a size
    # that backward may never see, on which Inductor's cache lookup fails.
    if isinstance(x_k, int) and isinstance(w_k, int) and x_k != w_k:
        raise RuntimeError(f"x has K = {x_k} but w has K = {w_k}")
    return x.new_empty((*x.shape[:-1], n), dtype=FORMATS[out_format].code_dtype)


def _fake_matmul(*args: Any) -> tuple[Tensor, Tensor]:
    c, _, _, out_format, out_global_scale, transposed, plan = args[9:16]
    check_devices(args[0], "x", c=c, out_global_scale=out_global_scale)
    format = FORMATS[out_format]
    dense_format = out_format if format.dense else DENSE_IDS[torch.float32]
    product_args: Any = (*args[:9], dense_format, plan, transposed)
    out = _fake(*product_args)
    if format.dense:
        return out, out.new_empty(0, dtype=torch.uint8)
    codes = out.new_empty(format.codes_shape(out.shape), dtype=torch.uint8)
    return codes, codes.new_empty(format.scales_shape(out.shape))


torch.library.register_fake("mxmm::_matmul", _fake_matmul)
torch.library.register_fake("mxmm::_matmul_forward", _fake_matmul)
torch.library.register_fake("mxmm::_linear", _fake)
torch.library.register_fake("mxmm::_linear_forward", _fake)
