"""What the product op takes."""

from typing import Any, NamedTuple

from torch import Tensor

from mxmm._ops.invariance import NONE

# For each side: codes or dense values, scales, global scale and format id.
Operand = tuple[Tensor, Tensor | None, Tensor | None, int]
# The first fields of a Product, or all. Each one that a call leaves out saves it host time.
Arguments = tuple[Any, ...]


class Product(NamedTuple):
    """`alpha * x @ w.T + bias + beta * c`, in the order of the schema in csrc/ops/product.cpp.

    x is `[..., K]` and w `[N, K]`, or x is `[B, M, K]` and w `[B, N, K]`. A packed x has w's rank
    or less. With `offsets`, x is `[T, K]`, w is `[E, N, K]` and the bias is `[E, N]`.
    """

    x: Tensor
    x_scales: Tensor | None
    x_global_scale: Tensor | None
    x_format: int
    w: Tensor
    w_scales: Tensor | None
    w_global_scale: Tensor | None
    w_format: int
    bias: Tensor | None
    out_format: int
    transposed: bool = False  # w is stored as [..., K, N]
    activations: int | None = None  # the format that each row of a dense x is first quantised to
    invariance: int = NONE
    offsets: Tensor | None = None
    c: Tensor | None = None  # dense, and of the output's shape
    alpha: float = 1  # integers, since torch.compile(dynamic=True) traces twice for a float
    beta: float = 1
    out_global_scale: Tensor | None = None
    plan: list[int] | None = None
    only_if_faster: bool = False  # fp8 activations may be left out
    fast_accum: bool = False  # FP8 sums may stay in the tensor cores


_DEFAULTS = tuple(map(Product._field_defaults.get, Product._fields))


def with_leeway(args: Arguments, activations: str | None, fast_accum: bool) -> Arguments:
    """`args`, with what these settings add to them."""
    if activations != "auto" and not fast_accum:
        return args
    return (*args, *_DEFAULTS[len(args) : -2], activations == "auto", fast_accum)


def is_column_major(tensor: Tensor) -> bool:
    """Whether the fast kernels can read a dense w only as its transpose."""
    return tensor.ndim > 1 and tensor.stride(-1) != 1 and tensor.stride(-2) == 1


def has_row_scales(operand: Operand) -> bool:
    """Whether the global scale differs between the rows of a matrix."""
    scale = operand[2]
    return scale is not None and scale.ndim > 1 and scale.shape[-2] != 1
