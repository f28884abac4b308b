"""`quantize`."""

from typing import Literal

from torch import Tensor

from mxmm._functional.feedback import improved
from mxmm._ops.quantize import quantized_parts
from mxmm._tensor.checks import check_is_tensor
from mxmm._tensor.formats import dense_id, packed_format
from mxmm._tensor.parts import check_global_scale
from mxmm._tensor.qtensor import QTensor, assembled, under_given_scale


def quantize(
    x: Tensor,
    format: str,
    *,
    recipe: str | None = None,
    global_scale: Literal["tensor", "row"] | Tensor = "tensor",
    hessian: Tensor | None = None,
) -> QTensor:
    """Rounds `x` to a block-scaled format, with the same bytes on the CPU and the GPU.

    A block that holds Inf or NaN decodes as NaN; without block scales, only that element does.
    Like a cast to an integer type, the result is detached from autograd.

    Args:
        x: `[..., N, K]` or `[K]`, in fp32, bf16 or fp16. K is a multiple of 16 for nvfp4 and of 32
            for the MX formats.
        format: "nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "fp8",
            "fp8_e5m2", "fp8_block" or "fp8_group".
        recipe: How block scales are chosen: "floor", "rceil" or "even" (the default) for the MX
            formats, "amax" for the others. In nvfp4 and the MX formats, "mse" searches for the
            scale with the least squared error.
        global_scale: "tensor" computes one for each matrix and "row" one for each row, in nvfp4,
            fp8 and fp8_e5m2; the other formats need none and get none. In any format, an fp32
            tensor that broadcasts to `[..., N, 1]` is used, and the result has a copy. Where it is
            not positive and finite, the result is NaN.
        hessian: For a weight, the `[K, K]` mean of `inputs.T @ inputs`, or its diagonal `[K]`, or
            `[..., K, K]` with one for each matrix. Codes, and without a `recipe` block scales too,
            are then chosen for the least error in the layer's outputs. The bytes may then differ
            between devices.
    """
    if hessian is not None:
        plain = quantize(x, format, recipe=recipe, global_scale=global_scale)
        return improved(x, plain, recipe, hessian)
    traits = packed_format(format)
    recipe = traits.checked_recipe(recipe)
    check_is_tensor(x, "x")
    dense_id(x.dtype, "x")
    traits.check_fits(x)
    if isinstance(global_scale, Tensor):
        check_global_scale(global_scale, traits, x, "x")
        codes, scales, _ = quantized_parts(x, traits, recipe, global_scale, False)
        return under_given_scale(format, codes, scales, global_scale, copy=True)
    if not isinstance(global_scale, str) or global_scale not in ("tensor", "row"):
        error = ValueError if isinstance(global_scale, str) else TypeError
        raise error(
            f"global_scale is {global_scale!r}; it must be 'tensor', 'row' or an fp32 tensor"
        )
    return assembled(format, *quantized_parts(x, traits, recipe, None, global_scale == "row"))
