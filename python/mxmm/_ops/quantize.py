"""`quantize`, and the fake kernels of the ops that convert between dense and packed formats."""

from typing import Literal

import torch
from torch import Tensor

from mxmm._ops.autograd import below_autograd, forward_only, needs_gradient
from mxmm._tensor.checks import check_devices, check_is_tensor
from mxmm._tensor.formats import FORMATS, Format, dense_id, packed_format
from mxmm._tensor.parts import check_global_scale, flatten_global_scale, stackable
from mxmm._tensor.qtensor import QTensor, assembled, under_given_scale

_RECIPES = ("amax", "floor", "rceil", "even", "mse")  # in the order of csrc/formats/recipes.h


def quantize(
    x: Tensor,
    format: str,
    *,
    recipe: str | None = None,
    global_scale: Literal["tensor", "row"] | Tensor = "tensor",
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
    """
    codes, scales, computed = quantized_parts(x, format, recipe, global_scale)
    if isinstance(global_scale, Tensor):
        return under_given_scale(format, codes, scales, global_scale, copy=True)
    return assembled(format, codes, scales, computed)


def quantized_parts(
    x: Tensor, format: str, recipe: str | None, global_scale: str | Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The codes and block scales of `quantize`, and the global scale if it computes one."""
    traits = packed_format(format)
    recipe_id = _RECIPES.index(traits.checked_recipe(recipe))
    _check_input(x, traits)
    batch = x.detach()
    if x.ndim > 3:  # the ops take one batch dimension
        batch = batch.flatten(0, -3)

    kept = applied = None
    if isinstance(global_scale, Tensor):
        check_global_scale(global_scale, traits, x, "x")
        applied = flatten_global_scale(global_scale.detach(), x)
    elif not isinstance(global_scale, str) or global_scale not in ("tensor", "row"):
        error = ValueError if isinstance(global_scale, str) else TypeError
        raise error(
            f"global_scale is {global_scale!r}; it must be 'tensor', 'row' or an fp32 tensor"
        )
    elif format == "fp8" and global_scale == "row":
        codes, kept = torch.ops.mxmm._quantize_rows.default(batch, False)
        return _unflatten(codes, x), None, _unflatten(kept, x)
    elif needs_global_scale(traits):
        applied = torch.ops.mxmm._global_scale.default(batch, traits.id, global_scale == "row")
        kept = stackable(_unflatten(applied, x), x)

    codes, scales = torch.ops.mxmm._quantize.default(batch, applied, traits.id, recipe_id)
    scales = _unflatten(scales, x) if traits.scale_bits else None
    return _unflatten(codes, x), scales, kept


def needs_global_scale(format: Format) -> bool:
    """Whether `quantize` computes one. The other formats' block scales span fp32's range."""
    return format.scale_dtype in (None, torch.float8_e4m3fn)


def _check_input(x: Tensor, format: Format) -> None:
    check_is_tensor(x, "x")
    dense_id(x.dtype, "x")
    if x.ndim == 0:
        raise ValueError("x is a scalar; it needs at least one dimension")
    if x.shape[-1] % format.k_multiple:
        raise ValueError(
            f"x has K = {x.shape[-1]}; {format.name} needs a multiple of {format.k_multiple}"
        )


def _unflatten(part: Tensor, x: Tensor) -> Tensor:
    return part.unflatten(0, x.shape[:-2]) if x.ndim > 3 else part


@torch.library.register_fake("mxmm::_global_scale")
def _(x: Tensor, format: int, per_row: bool) -> Tensor:
    if per_row:
        return x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return x.new_empty((x.shape[0], 1, 1) if x.ndim > 2 else (), dtype=torch.float32)


@torch.library.register_fake("mxmm::_quantize")
def _(x: Tensor, global_scale: Tensor | None, format: int, recipe: int) -> tuple[Tensor, Tensor]:
    check_devices(x, "x", global_scale=global_scale)
    traits = FORMATS[format]
    codes = x.new_empty(traits.codes_shape(x.shape), dtype=torch.uint8)
    shape = traits.scales_shape(x.shape) if traits.scale_bits else (0,)
    return codes, x.new_empty(
        shape, dtype=torch.float32 if traits.scale_bits == 32 else codes.dtype
    )


@torch.library.register_fake("mxmm::_quantize_rows")
def _(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    *rows, columns = x.shape
    padded = (columns + 127) // 128 * 128 if interleaved else columns
    codes = x.new_empty((*rows, padded), dtype=torch.uint8)
    return codes, x.new_empty((*rows, 1), dtype=torch.float32)


@torch.library.register_fake("mxmm::_dequantize")
def _(
    codes: Tensor, scales: Tensor | None, global_scale: Tensor | None, format: int, out_format: int
) -> Tensor:
    check_devices(codes, "codes", scales=scales, global_scale=global_scale)
    shape = (*codes.shape[:-1], FORMATS[format].columns(codes.shape[-1]))
    return codes.new_empty(shape, dtype=FORMATS[out_format].code_dtype)


# On the op and not in QTensor.dequantize, so that an exported program raises too.
@torch.library.impl("mxmm::_dequantize", "Autograd")
def _(codes: Tensor, scales: Tensor | None, global_scale: Tensor | None, *formats: int) -> Tensor:
    op, args = torch.ops.mxmm._dequantize.default, (codes, scales, global_scale, *formats)
    if needs_gradient(scales, global_scale):
        return forward_only("QTensor.dequantize", below_autograd, op, *args)
    return below_autograd(op, *args)
