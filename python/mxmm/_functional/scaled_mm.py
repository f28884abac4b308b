"""`scaled_mm`: the arguments of `F.scaled_mm`, read as the two operands of `linear`.

Every eager call runs this Python, so the usual path looks things up and makes few views.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType

from mxmm._functional.blocked import check_blocked
from mxmm._ops.arguments import Operand
from mxmm._ops.invariance import current_invariance
from mxmm._ops.product import product
from mxmm._ops.refusals import without_backward
from mxmm._ops.tracking import needs_gradient
from mxmm._ops.unblock import BLOCKED, SWIZZLES, unblocked
from mxmm._tensor.checks import check_devices, check_is_tensor, is_dense, kind_of
from mxmm._tensor.formats import DENSE_IDS, PACKED, Format, dense_id

# The format that codes of each dtype have under each recipe for block scales, or under none.
_FORMATS: dict[torch.dtype, dict[str | None, str]] = {
    torch.float8_e4m3fn: {
        None: "fp8",
        "BlockWise1x32": "mxfp8",
        "BlockWise1x128": "fp8_group",
        "BlockWise128x128": "fp8_block",
    },
    torch.float8_e5m2: {None: "fp8_e5m2", "BlockWise1x32": "mxfp8_e5m2"},
    torch.float4_e2m1fn_x2: {"BlockWise1x16": "nvfp4", "BlockWise1x32": "mxfp4"},
}
# By a dtype and the values of its recipes: the format, the block recipe and the global one.
_RECIPES = {
    (dtype, *(getattr(ScalingType, name).value for name in (block, outer) if name)): (
        PACKED[format],
        block,
        outer,
    )
    for dtype, formats in _FORMATS.items()
    for block, format in formats.items()
    for outer in (None, "TensorWise", "RowWise")
    if block or outer
}
# The swizzles that both we and this torch know, by value.
_SWIZZLES: dict[int, str | None] = {
    SwizzleType.NO_SWIZZLE.value: None,
    **{getattr(SwizzleType, name).value: name for name in SWIZZLES if hasattr(SwizzleType, name)},
}
# Under SWIZZLE_MN_K4, 1x128 scales are e8m0. Each then stands for four of an MX format.
_WIDE_MX = {torch.float8_e4m3fn: "mxfp8", torch.float8_e5m2: "mxfp8_e5m2"}
_WIDE_RECIPES = {
    (dtype, ScalingType.BlockWise1x128.value, *key[2:]): (format, "BlockWise1x128", outer)
    for dtype, name in _WIDE_MX.items()
    for key, (format, _, outer) in _RECIPES.items()
    if format.name == name
}
_BLOCKS = {"BlockWise1x16": 16, "BlockWise1x32": 32, "BlockWise1x128": 128}
_LARGEST = {dtype: torch.finfo(dtype).max for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)}


class _Side(NamedTuple):
    """A checked operand, as `[rows, K]`. It holds only views, so nothing has been launched."""

    format: Format
    rows: int
    k: int
    codes: Tensor
    scales: Tensor | None
    layout: tuple[str, int] | None  # the swizzle of `scales`, and the codes under each
    global_scale: Tensor | None


def scaled_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    scale_a: Tensor | list[Tensor],
    scale_recipe_a: ScalingType | list[ScalingType],
    scale_b: Tensor | list[Tensor],
    scale_recipe_b: ScalingType | list[ScalingType],
    swizzle_a: SwizzleType | list[SwizzleType] | None = None,
    swizzle_b: SwizzleType | list[SwizzleType] | None = None,
    bias: Tensor | None = None,
    output_dtype: torch.dtype | None = torch.bfloat16,
    contraction_dim: list[int] | tuple[int, ...] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_mm` with every recipe on every device: `mat_a @ mat_b + bias`.

    Args:
        mat_a: `[M, K]` in float8_e4m3fn or float8_e5m2, or `[M, K/2]` in float4_e2m1fn_x2.
        mat_b: `[K, N]` or `[K/2, N]`, likewise. Column-major codes, `w.t()`, are read in place.
        scale_a: What the codes of `mat_a` are multiplied by. A list holds block scales and a scale
            for the tensor or for each row.
        scale_recipe_a: The `ScalingType` of each. The two operands need not agree.
        scale_b: As `scale_a`.
        scale_recipe_b: As `scale_recipe_a`.
        swizzle_a: The layout of byte scales, such as `SWIZZLE_32_4_4` for that of `to_blocked`.
            Without one they are `[M, K / block]`.
        swizzle_b: Likewise, or `[N, K / block]`.
        bias: N values in bf16, fp16 or fp32.
        output_dtype: bf16, fp16, fp32, or an FP8 dtype, which saturates. None is that of `mat_a`.
        contraction_dim: The dimensions of `mat_a` and `mat_b` that are K; by default `(1, 0)`.
        use_fast_accum: Allows less accurate sums, which no kernel here would gain from.
    """
    a_dim, b_dim = _contracted(contraction_dim)
    scales_a, scales_b = _listed(scale_a), _listed(scale_b)
    a = _side("a", mat_a, a_dim, scales_a, _listed(scale_recipe_a), _listed(swizzle_a))
    b = _side("b", mat_b, b_dim, scales_b, _listed(scale_recipe_b), _listed(swizzle_b))
    if mat_b.device != mat_a.device:
        check_devices(mat_a, "mat_a", mat_b=mat_b)
    k = _padded_k(a, b)
    if bias is not None:
        bias = _checked_bias(bias, mat_a, b.rows)
    dtype = mat_a.dtype if output_dtype is None else output_dtype
    if not isinstance(dtype, torch.dtype) or not (dtype in DENSE_IDS or dtype in _LARGEST):
        raise TypeError(
            f"output_dtype is {output_dtype!r}; it must be one of {[*DENSE_IDS, *_LARGEST]}"
        )

    out_format = DENSE_IDS[torch.float32 if dtype in _LARGEST else dtype]
    invariance = current_invariance()
    args = (*_operand(a, k), *_operand(b, k), bias, out_format, False, None, invariance)
    out = product(*args)[0]
    if dtype in _LARGEST:  # a cast alone would overflow to NaN or Inf
        out = out.clamp(-_LARGEST[dtype], _LARGEST[dtype]).to(dtype)
    # Viewing a narrow dtype as bytes has detached it.
    if needs_gradient(mat_a, mat_b, *scales_a, *scales_b):
        return without_backward("mxmm.scaled_mm", out, mat_a, mat_b, *scales_a, *scales_b)
    return out


def _listed(value: Any) -> Sequence[Any]:
    if isinstance(value, (list, tuple)):
        return value
    return () if value is None else (value,)


def _contracted(dims: Sequence[int]) -> tuple[int, int]:
    if isinstance(dims, (list, tuple)):
        if not dims:
            return 1, 0
        if len(dims) == 2 and all(isinstance(dim, int) and -2 <= dim < 2 for dim in dims):
            return dims[0] % 2, dims[1] % 2
    raise ValueError(
        f"contraction_dim is {dims!r}; it must be empty, or a dimension of mat_a and one of mat_b"
    )


def _side(
    side: str,
    mat: Tensor,
    k_dim: int,
    scales: Sequence[Tensor],
    recipes: Sequence[ScalingType],
    swizzles: Sequence[SwizzleType],
) -> _Side:
    if not is_dense(mat) or mat.dtype not in _FORMATS:
        raise TypeError(
            f"mat_{side} is {kind_of(mat)}; it must be a tensor of one of {list(_FORMATS)}, so "
            "view bytes as one of those"
        )
    if mat.ndim != 2:
        raise ValueError(f"mat_{side} has shape {list(mat.shape)}; it must be a matrix")
    orders = []
    for swizzle in swizzles:
        if type(swizzle) is not SwizzleType:
            raise TypeError(f"swizzle_{side} holds {swizzle!r}; it takes F.SwizzleType's members")
        if (value := swizzle.value) not in _SWIZZLES:
            raise ValueError(
                f"swizzle_{side} holds {swizzle!r}, whose layout mxmm doesn't know; it takes "
                f"{[name or 'NO_SWIZZLE' for name in _SWIZZLES.values()]}"
            )
        orders.append(_SWIZZLES[value])
    order = orders[0] if orders else None
    format, block, outer = _recipes(side, mat.dtype, recipes, order)
    if len(scales) != len(recipes) or len(swizzles) > len(recipes):
        raise ValueError(
            f"scale_{side} has {len(scales)} tensors and swizzle_{side} {len(swizzles)} values; "
            f"they need one for each of the {len(recipes)} in scale_recipe_{side}"
        )

    codes = mat.view(torch.uint8) if k_dim else mat.view(torch.uint8).t()
    rows, columns = codes.shape
    k = format.columns(columns)
    name, block_scales, global_scale, layout = f"scale_{side}", None, None, None
    if block is not None:
        layout = _layout(side, order, block, format)
        _check_scale(scales[0], name, block, format.scale_dtype, mat)
        if layout is None:
            block_scales = _block_scales(scales[0], name, block, format.scales_shape((rows, k)))
        else:
            block_scales = scales[0]
            check_blocked(block_scales, name, rows, (k + layout[1] - 1) // layout[1], *layout)
    if outer is not None:
        _check_scale(scales[-1], name, outer, torch.float32, mat)
        global_scale = _global_scale(scales[-1], name, outer, rows, side == "b" or k_dim == 0)
    return _Side(format, rows, k, codes, block_scales, layout, global_scale)


def _layout(side: str, swizzle: str | None, recipe: str, format: Format) -> tuple[str, int] | None:
    # Code written for torch may pass the 128x4 swizzle with any recipe. fp32 scales never have it.
    if swizzle is None or (swizzle == BLOCKED and format.scale_bits == 32):
        return None
    block = _BLOCKS.get(recipe, 0)
    if block not in SWIZZLES[swizzle]:
        raise ValueError(
            f"swizzle_{side} is {swizzle}, which has no layout for {recipe}; it is for "
            f"{' and '.join(name for name in _BLOCKS if _BLOCKS[name] in SWIZZLES[swizzle])}"
        )
    return swizzle, block


def _recipes(
    side: str, dtype: torch.dtype, recipes: Sequence[ScalingType], swizzle: str | None
) -> tuple[Format, str | None, str | None]:
    key: tuple[Any, ...] = (dtype,)
    for recipe in recipes:
        if type(recipe) is not ScalingType:
            raise TypeError(
                f"scale_recipe_{side} holds {recipe!r}; it takes F.ScalingType's members"
            )
        key += (recipe.value,)
    wide = _WIDE_RECIPES.get(key) if swizzle == "SWIZZLE_MN_K4" else None
    found = wide or _RECIPES.get(key)
    if found is None:
        blocks = " or ".join(block for block in _FORMATS[dtype] if block)
        raise ValueError(
            f"scale_recipe_{side} is {list(recipes)}; {dtype} takes {blocks}, "
            f"which TensorWise or RowWise may follow{' or replace' * (None in _FORMATS[dtype])}"
        )
    return found


def _check_scale(
    scale: Tensor, name: str, recipe: str, dtype: torch.dtype | None, mat: Tensor
) -> None:
    if not is_dense(scale) or not (
        scale.dtype == dtype or (dtype != torch.float32 and scale.dtype == torch.uint8)
    ):
        raise TypeError(f"{name} is {kind_of(scale)}; {recipe} needs a tensor of {dtype}")
    if scale.device != mat.device:
        check_devices(mat, "its matrix", **{name: scale})


def _global_scale(scale: Tensor, name: str, recipe: str, rows: int, may_be_row: bool) -> Tensor:
    if recipe == "TensorWise":
        if scale.numel() != 1:
            raise ValueError(f"{name} has shape {list(scale.shape)}; TensorWise needs one element")
        return scale if scale.ndim <= 2 else scale.reshape(())
    shape = scale.shape
    if shape == (rows, 1):
        return scale
    if shape == (rows,) or (may_be_row and shape == (1, rows)):
        return scale.view(rows, 1)
    needed = [1, rows] if may_be_row else [rows, 1]
    raise ValueError(f"{name} has shape {list(shape)}; RowWise needs {needed}")


def _block_scales(scale: Tensor, name: str, recipe: str, needed: tuple[int, ...]) -> Tensor:
    """Unswizzled scales in the `needed` shape."""
    rows, columns = needed
    if recipe == "BlockWise128x128":
        padded = (columns + 3) // 4 * 4
        fits = scale.shape in ((padded, rows), (columns, rows))
        # Only its strides tell a square of scales from the same one, not yet transposed.
        if not fits or (scale.shape == needed and rows > 1 and scale.stride(0) != 1):
            raise ValueError(
                f"{name} has shape {list(scale.shape)} and strides {scale.stride()}; {recipe} "
                f"needs {[padded, rows]}, the transpose of {list(needed)} row-major scales with or "
                "without padding"
            )
        return (scale if scale.shape[0] == columns else scale[:columns]).t()
    if scale.shape != needed:
        hint = "" if scale.dtype == torch.float32 else ", or SWIZZLE_32_4_4 for the 128x4 layout"
        raise ValueError(
            f"{name} has shape {list(scale.shape)}; {recipe} needs {list(needed)}{hint}"
        )
    return scale if scale.dtype == torch.float32 else scale.view(torch.uint8)


def _padded_k(a: _Side, b: _Side) -> int:
    """torch lets the last 1x32 block be short, and zeros then fill it."""
    if a.k != b.k:
        raise ValueError(f"mat_a has K = {a.k} but mat_b has K = {b.k}; they must be equal")
    multiple = max(a.format.k_multiple, b.format.k_multiple)
    if a.k % multiple == 0:
        return a.k
    if "nvfp4" in (a.format.name, b.format.name):
        raise ValueError(
            f"mat_a and mat_b have K = {a.k}; BlockWise1x16 needs a multiple of {multiple}"
        )
    return (a.k + multiple - 1) // multiple * multiple


def _checked_bias(bias: Tensor, mat_a: Tensor, n: int) -> Tensor:
    check_is_tensor(bias, "bias", optional=True)
    dense_id(bias.dtype, "bias")
    check_devices(mat_a, "mat_a", bias=bias)
    if bias.numel() != n:
        raise ValueError(f"bias has shape {list(bias.shape)}; it must hold N = {n} values")
    return bias if bias.ndim == 1 else bias.reshape(n)


def _operand(side: _Side, k: int) -> Operand:
    format, rows, given_k, codes, scales, layout, global_scale = side
    if k != given_k:
        codes = F.pad(codes, (0, (k - given_k) * format.code_bits // 8))
    if codes.stride(1) != 1:  # the copy costs far less than the kernel that takes any strides
        codes = codes.contiguous()
    if layout is not None and scales is not None:
        block = layout[1]
        scales = unblocked(scales, rows, (k + block - 1) // block, *layout)
        if block != format.block:
            scales = scales.repeat_interleave(block // format.block, 1)[:, : k // format.block]
    return codes, scales, global_scale, format.id
