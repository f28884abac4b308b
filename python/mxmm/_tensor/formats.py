"""The format traits of `_C` as plain Python values, which torch.compile can trace."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mxmm import _C

# torch's own dtypes for each format's codes and scales. Dense formats hold their values as codes.
_DTYPES: dict[str, tuple[torch.dtype, torch.dtype | None]] = {
    "bf16": (torch.bfloat16, None),
    "fp16": (torch.float16, None),
    "fp32": (torch.float32, None),
    "nvfp4": (torch.float4_e2m1fn_x2, torch.float8_e4m3fn),
    "mxfp4": (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu),
    "mxfp8": (torch.float8_e4m3fn, torch.float8_e8m0fnu),
    "fp8": (torch.float8_e4m3fn, None),
    "fp8_e5m2": (torch.float8_e5m2, None),
    "fp8_block": (torch.float8_e4m3fn, torch.float32),
    "fp8_group": (torch.float8_e4m3fn, torch.float32),
    "mxfp6_e2m3": (torch.uint8, torch.float8_e8m0fnu),  # torch has no 6-bit dtype
    "mxfp6_e3m2": (torch.uint8, torch.float8_e8m0fnu),
    "mxfp8_e5m2": (torch.float8_e5m2, torch.float8_e8m0fnu),
}


class Format(NamedTuple):
    """One row of csrc/formats/formats.h. `id` is what the ops take."""

    id: int
    name: str
    code_bits: int
    scale_bits: int  # 0 without block scales
    block: int
    block_rows: int
    k_multiple: int
    dense: bool
    code_dtype: torch.dtype
    scale_dtype: torch.dtype | None

    def columns(self, code_columns: int) -> int:
        """K, given the last dimension of the codes."""
        return code_columns if self.dense else code_columns * 8 // self.code_bits

    @property
    def bits(self) -> float:
        """What one value takes, with its share of the block's scale."""
        return self.code_bits + self.scale_bits / (self.block * self.block_rows or 1)

    @property
    def recipes(self) -> tuple[str, ...]:
        """The ways to choose its scales, the default first."""
        if self.scale_dtype == torch.float8_e8m0fnu:
            return ("even", "floor", "rceil", "mse")
        return ("amax", "mse") if self.scale_bits == 8 else ("amax",)

    def checked_recipe(self, recipe: str | None) -> str:
        """The one that a user named, or the default."""
        if recipe is not None and recipe not in self.recipes:
            raise ValueError(f"recipe is {recipe!r}; {self.name} takes one of {list(self.recipes)}")
        return recipe or self.recipes[0]

    def misfit(self, k: int) -> str | None:
        """Why a layer with `k` input features cannot have this format, or None if it can."""
        if k % self.k_multiple == 0:
            return None
        return f"it has {k} input features, and {self.name} needs a multiple of {self.k_multiple}"

    def check_fits(self, x: torch.Tensor) -> None:
        """Raises unless the rows of `x` can be quantised to this format."""
        if x.ndim == 0:
            raise ValueError("x is a scalar; it needs at least one dimension")
        if x.shape[-1] % self.k_multiple:
            raise ValueError(
                f"x has K = {x.shape[-1]}; {self.name} needs a multiple of {self.k_multiple}"
            )

    def codes_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the packed codes of a tensor of logical `shape`."""
        return (*shape[:-1], shape[-1] * self.code_bits // 8)

    def scales_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the block scales of a tensor of logical `shape`."""
        rows = [(size + self.block_rows - 1) // self.block_rows for size in shape[-2:-1]]
        return (*shape[:-2], *rows, (shape[-1] + self.block - 1) // self.block)


FORMATS = tuple(
    Format(
        index,
        info.name,
        info.code_bits,
        info.scale_bits,
        info.block,
        info.block_rows,
        info.k_multiple,
        info.dense,
        *_DTYPES[info.name],
    )
    for index, info in enumerate(_C.formats)
)
PACKED = {format.name: format for format in FORMATS if not format.dense}
PACKED_IDS = {name: format.id for name, format in PACKED.items()}
IS_DENSE = tuple(format.dense for format in FORMATS)  # by id
DENSE_IDS = {format.code_dtype: format.id for format in FORMATS if format.dense}
ACTIVATIONS = {"auto": PACKED["fp8"], **PACKED}


def packed_format(name: str, argument: str = "format") -> Format:
    """The packed format that a user named in `argument`."""
    if not isinstance(name, str):
        raise TypeError(f"{argument} is {name!r}; it must be one of the strings {list(PACKED)}")
    if name not in PACKED:
        raise ValueError(f"{argument} is {name!r}; it must be one of {list(PACKED)}")
    return PACKED[name]


def activation_format(activations: str) -> Format:
    """What `x` is quantised to under this setting, when it is."""
    if not isinstance(activations, str) or activations not in ACTIVATIONS:
        kind = ValueError if isinstance(activations, str) else TypeError
        raise kind(f"activations is {activations!r}; it must be None or one of {list(ACTIVATIONS)}")
    return ACTIVATIONS[activations]


def check_columns(activations: str | None, k: int, weight: str) -> None:
    """Raises unless `activations` is a setting that suits the K of the weight with this name."""
    if activations is not None and k % (multiple := activation_format(activations).k_multiple):
        raise ValueError(
            f"{weight} has K = {k}; activations={activations!r} needs a multiple of {multiple}"
        )


def dense_id(dtype: torch.dtype, name: str) -> int:
    """The format id of a dense dtype. `name` is the argument to blame."""
    if not isinstance(dtype, torch.dtype) or dtype not in DENSE_IDS:
        raise TypeError(
            f"{name} is {dtype!r}; it must be torch.bfloat16, torch.float16 or torch.float32"
        )
    return DENSE_IDS[dtype]
