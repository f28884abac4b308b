"""The ops that convert between dense and packed formats."""

from typing import Any

import torch
from torch import Tensor

from mxmm._ops.arguments import Operand
from mxmm._ops.define import Gradient, define
from mxmm._ops.refusals import NO_BACKWARD, NO_PACKED_GRADIENT, refusal, refused_gradients
from mxmm._ops.tracking import is_exporting
from mxmm._tensor.checks import check_devices
from mxmm._tensor.formats import FORMATS, PACKED, Format
from mxmm._tensor.parts import flatten_global_scale, stackable

RECIPES = ("amax", "floor", "rceil", "even", "mse")  # in the order of csrc/formats/recipes.h
# Codes, block scales, and the global scale if one was computed.
Parts = tuple[Tensor, Tensor | None, Tensor | None]


def quantized_parts(
    x: Tensor, format: Format, recipe: str | None, given: Tensor | None, per_row: bool
) -> Parts:
    """`quantize` on checked arguments, under the `given` global scale or else a computed one."""
    batch = x.detach()
    if x.ndim > 3:  # the ops take one batch dimension
        batch = batch.flatten(0, -3)

    kept = applied = None
    if given is not None:
        applied = flatten_global_scale(given.detach(), x)
    elif format.name == "fp8" and per_row:
        codes, kept = _quantize_rows(batch, False)
        return _unflatten(codes, x), None, _unflatten(kept, x)
    elif needs_global_scale(format):
        applied = computed_global_scale(batch, format.id, per_row)
        kept = stackable(_unflatten(applied, x), x)

    recipe_id = RECIPES.index(recipe or format.recipes[0])
    codes, scales = _quantize(batch, applied, format.id, recipe_id)
    return _unflatten(codes, x), _unflatten(scales, x) if format.scale_bits else None, kept


def quantized_by_row(x: Tensor, activations: int) -> Operand:
    """What the product op makes of `x`. A block of fp8_block with one row is one of fp8_group."""
    name = FORMATS[activations].name
    format = PACKED["fp8_group" if name == "fp8_block" else name]
    return *quantized_parts(x, format, None, None, True), format.id


def packed_result(y: Tensor, format: Format, given: Tensor | None, per_row: bool) -> Parts:
    """`quantized_parts` of an fp32 product that the op did not pack."""
    if not is_exporting():
        return quantized_parts(y, format, None, given, per_row)
    codes, scales, scale = _pack_result(y, format.name, given, per_row)
    has_scale = given is None and needs_global_scale(format)
    return codes, scales if format.scale_bits else None, scale if has_scale else None


def needs_global_scale(format: Format) -> bool:
    """Whether `quantize` computes one. The other formats' block scales span fp32's range."""
    return format.scale_dtype in (None, torch.float8_e4m3fn)


def _unflatten(part: Tensor, x: Tensor) -> Tensor:
    return part.unflatten(0, x.shape[:-2]) if x.ndim > 3 else part


def _fake_global_scale(x: Tensor, format: int, per_row: bool) -> Tensor:
    if per_row:
        return x.new_empty((*x.shape[:-1], 1), dtype=torch.float32)
    return x.new_empty((x.shape[0], 1, 1) if x.ndim > 2 else (), dtype=torch.float32)


def _fake_quantize(
    x: Tensor, global_scale: Tensor | None, format: int, recipe: int
) -> tuple[Tensor, Tensor]:
    check_devices(x, "x", global_scale=global_scale)
    traits = FORMATS[format]
    codes = x.new_empty(traits.codes_shape(x.shape), dtype=torch.uint8)
    shape = traits.scales_shape(x.shape) if traits.scale_bits else (0,)
    return codes, x.new_empty(
        shape, dtype=torch.float32 if traits.scale_bits == 32 else codes.dtype
    )


def _fake_quantize_rows(x: Tensor, interleaved: bool) -> tuple[Tensor, Tensor]:
    *rows, columns = x.shape
    padded = (columns + 127) // 128 * 128 if interleaved else columns
    codes = x.new_empty((*rows, padded), dtype=torch.uint8)
    return codes, x.new_empty((*rows, 1), dtype=torch.float32)


def _fake_dequantize(
    codes: Tensor, scales: Tensor | None, global_scale: Tensor | None, format: int, out_format: int
) -> Tensor:
    check_devices(codes, "codes", scales=scales, global_scale=global_scale)
    shape = (*codes.shape[:-1], FORMATS[format].columns(codes.shape[-1]))
    return codes.new_empty(shape, dtype=FORMATS[out_format].code_dtype)


def _remember_dequantize(
    ctx: Any, _: Tensor, codes: Tensor, scales: Any, global_scale: Any, *formats: int
) -> None:
    parts = {"codes": codes, "scales": scales, "global_scale": global_scale}
    ctx.refusals = {
        name: refusal(part, NO_BACKWARD.format("QTensor.dequantize"))
        for (name, part), is_needed in zip(parts.items(), ctx.needs_input_grad, strict=False)
        if is_needed
    }


def _pack(y: Tensor, format: str, global_scale: Tensor | None, per_row: bool) -> tuple[Tensor, ...]:
    parts = quantized_parts(y, PACKED[format], None, global_scale, per_row)
    return tuple(y.new_empty(0) if part is None else part for part in parts)


def _refuse_packing(*_: Any) -> Any:
    raise RuntimeError(NO_PACKED_GRADIENT)


computed_global_scale = define("_global_scale", _fake_global_scale)
_quantize = define("_quantize", _fake_quantize)
_quantize_rows = define("_quantize_rows", _fake_quantize_rows)
# QTensor, which lies a layer below, calls this one by its name.
define("_dequantize", _fake_dequantize, Gradient(_remember_dequantize, refused_gradients))
# In an exported program, quantize would detach the product and drop a gradient that matmul refuses.
_pack_result = define(
    "_pack_result",
    _pack,
    Gradient(_refuse_packing, _refuse_packing),
    schema="(Tensor y, str format, Tensor? global_scale, bool per_row) -> (Tensor, Tensor, Tensor)",
    kernel=_pack,
)
