"""Checks the arguments of `matmul`, and turns them into one call of the op."""

from collections.abc import Sequence
from numbers import Real
from typing import NamedTuple

import torch
from torch import Tensor

from mxmm._functional.batches import Batches, batches_of, without_repeats
from mxmm._functional.operands import autocast, operand, stored
from mxmm._ops.arguments import Operand, Product, has_row_scales
from mxmm._ops.invariance import ROWS_AND_COLUMNS, current_invariance
from mxmm._ops.quantize import needs_global_scale
from mxmm._ops.tracking import needs_gradient
from mxmm._tensor.checks import broadcasts_to, check_devices, check_is_tensor, is_dense, kind_of
from mxmm._tensor.formats import DENSE_IDS, FORMATS, Format, dense_id, packed_format
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.torch_internals import constant, is_known

_WRITTEN_BY_OP = ("nvfp4", "mxfp4", "mxfp8")
# Of two packed operands one is expanded either way. Turning the product round also transposes the
# result, so it pays only if b has few columns and a has several times as many rows.
_NARROW_COLUMNS = 256
_TALL_RATIO = 4


class Call(NamedTuple):
    """What the op is given, and how its output becomes the result."""

    product: Product  # with an fp32 output if the result is to be quantised afterwards
    packed: Format | None  # the result's format
    given_scale: Tensor | None  # and its global scale, as the caller passed it
    computed_scale: str | None  # "tensor" or "row", if the result's global scale is to be computed
    batches: Batches
    rows: int  # of each matrix of the output
    shape: tuple[int, ...]  # of the result
    swapped: bool  # x is b.mT and w is a
    expanded: bool  # x is the dense form of a packed operand


def lower(
    a: Tensor | QTensor,
    b: Tensor | QTensor,
    bias: Tensor | None = None,
    alpha: float = 1,
    c: Tensor | QTensor | None = None,
    beta: float = 1,
    out_dtype: torch.dtype | None = None,
    out_format: str | None = None,
    out_global_scale: Tensor | None = None,
) -> Call:
    """Raises before anything is launched. `x` and `w` don't depend on the options."""
    a_shape, b_shape = checked_shapes(a, b)
    a_vector, b_vector = len(a_shape) == 1, len(b_shape) == 1
    m, n = 1 if a_vector else a_shape[-2], 1 if b_vector else b_shape[-1]
    batch = _batch_shape(a_shape, b_shape)
    shape = (*batch, *a_shape[-2:-1], *(() if b_vector else (n,)))
    x, w = operand(a, "a"), operand(b, "b")
    alpha, beta = _number(alpha, "alpha"), _number(beta, "beta")
    _check_addends(x[0], bias, c, shape, n, b_vector)
    packed = _checked_output(x[0], shape, out_dtype, out_format, out_global_scale)
    out_id = None if out_dtype is None else dense_id(out_dtype, "out_dtype")

    # Both become [..., rows, K], but for a packed one that is stored the other way, "across".
    x, w, default_id = autocast(_matrix(x), _matrix(w))
    x_across = isinstance(a, QTensor) and a.transposed
    w_across = isinstance(b, QTensor) and not b.transposed and not b_vector
    if not isinstance(b, QTensor) and not b_vector:
        w = (w[0].mT, None, None, w[3])
    invariance = current_invariance()
    if invariance:
        # Sizes can't be asked which operand holds the tokens, so either may.
        swapped = isinstance(a, QTensor) and (not isinstance(b, QTensor) or is_known(n == 1))
        invariance = ROWS_AND_COLUMNS if swapped else invariance
    else:
        swapped = isinstance(a, QTensor) and _is_weight(
            m, n, a_shape[-1], not isinstance(b, QTensor)
        )
    if swapped:
        x, w, x_across, w_across = w, x, w_across, x_across
    if FORMATS[w[3]].dense:
        w, w_across = stored(w[0], "b")
    if x_across:
        x = _expanded(x, w[3])
    w = without_repeats(w)
    batches = batches_of(batch, w[0].shape[:-2])
    rows = n if swapped else m

    addend = _addend(c, beta)
    if bias is not None and invariance and (swapped or b_vector):
        # As below, but rounded in one way for any size: torch.add fuses only whole CPU vectors.
        addend = bias if addend is None else bias.float() + addend.float() * beta
        bias, beta = None, 1.0
    elif bias is not None and swapped and n == 1:
        bias = _broadcast(bias, (m,))
    elif bias is not None and (swapped or bias.shape[0] != n):
        # The op's bias would run the other way, so this one takes c's place.
        addend = bias if addend is None else torch.add(bias.float(), addend.float(), alpha=beta)
        bias, beta = None, 1.0
    if addend is not None:
        addend = _broadcast(addend, shape)
        if a_vector or b_vector:
            addend = addend.reshape(*batch, m, n)
        addend = batches.joined(addend.mT if swapped else addend)

    scale = computed = None
    if packed is None:
        out_id = default_id if out_id is None else out_id
    elif out_global_scale is None and needs_global_scale(packed):  # known only after the last sum
        out_id, computed = DENSE_IDS[torch.float32], "row" if invariance else "tensor"
    elif packed.name in _WRITTEN_BY_OP and swapped == b_vector:  # blocks run along the op's rows
        out_id, scale = packed.id, out_global_scale
        if scale is not None and (a_vector or b_vector):
            scale = scale[..., None]
    else:
        out_id = DENSE_IDS[torch.float32]
    if scale is not None:
        scale = batches.row_scales(scale, rows)
    product = Product(
        *batches.left(x), *batches.right(w), bias, out_id, w_across, None, invariance, None,
        addend, alpha, 1 if addend is None else beta, scale,
    )  # fmt: skip
    return Call(
        product, packed, out_global_scale, computed, batches, rows, shape, swapped, x_across
    )


def checked_shapes(a: Tensor | QTensor, b: Tensor | QTensor) -> tuple[torch.Size, torch.Size]:
    """The shapes of two operands that can be multiplied, leaving their batches aside."""
    left, right = operand(a, "a"), operand(b, "b")
    a_shape, b_shape = a.shape, b.shape
    if not a_shape or not b_shape:
        raise _shape_error(a_shape, b_shape, "each needs at least one dimension")
    # A traced call leaves K to the op, for the reason that its fake kernel gives.
    if not torch.compiler.is_compiling() and a_shape[-1] != b_shape[-2 if len(b_shape) > 1 else 0]:
        raise _shape_error(a_shape, b_shape, "the last dimension of a must match the rows of b")
    check_devices(left[0], "a", b=right[0])
    dense = not isinstance(a, QTensor) and not isinstance(b, QTensor)
    if dense and left[3] != right[3] and not _autocasts(left[0]):
        raise TypeError(
            f"a is {left[0].dtype} but b is {right[0].dtype}; two dense operands must share a dtype"
        )
    return a_shape, b_shape


def _autocasts(tensor: Tensor) -> bool:
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def _shape_error(a: Sequence[int], b: Sequence[int], remedy: str) -> ValueError:
    return ValueError(f"a has shape {list(a)} and b has shape {list(b)}; {remedy}")


def _batch_shape(a: torch.Size, b: torch.Size) -> tuple[int, ...]:
    shape = []
    for dim in range(-max(len(a), len(b)), -2):
        left, right = a[dim] if len(a) >= -dim else 1, b[dim] if len(b) >= -dim else 1
        if left != 1 and right != 1 and left != right:
            raise _shape_error(a, b, "each pair of batch dimensions must be equal, or one be 1")
        shape.append(right if left == 1 else left)
    return tuple(shape)


def _number(value: float, name: str) -> float:
    if not isinstance(value, (int, float, Real)):  # the first two are far quicker to test
        raise TypeError(
            f"{name} is a {type(value).__name__}; it must be a real number. A factor on the device "
            "can be a QTensor's global_scale"
        )
    return constant(value)  # which the op takes


def _check_addends(
    a: Tensor,
    bias: Tensor | None,
    c: Tensor | QTensor | None,
    shape: tuple[int, ...],
    n: int,
    b_vector: bool,
) -> None:
    if bias is not None:
        check_is_tensor(bias, "bias", optional=True)
        dense_id(bias.dtype, "bias")
        check_devices(a, "a", bias=bias)
        if bias.shape != (n,) and (not shape or bias.shape != shape[-1:]):
            other = f" or [{shape[-1]}]" if b_vector and shape else ""
            raise RuntimeError(
                f"bias has shape {list(bias.shape)}; it must be [{n}]{other}. Pass any other shape "
                "as c"
            )
    if c is not None:
        check_devices(a, "a", c=operand(c, "c")[0])
        if not broadcasts_to(c.shape, shape):
            raise ValueError(
                f"c has shape {list(c.shape)}; it must broadcast to {list(shape)}, the result's"
            )


def _checked_output(
    a: Tensor,
    shape: tuple[int, ...],
    dtype: torch.dtype | None,
    name: str | None,
    scale: Tensor | None,
) -> Format | None:
    """The result's format, if it is packed."""
    if name is None:
        if scale is not None:
            raise ValueError(
                "out_global_scale was given without out_format; only a packed result has a global "
                "scale. To scale a dense one, use alpha"
            )
        return None
    format = packed_format(name, "out_format")
    if dtype is not None:
        raise ValueError(f"out_format is {name!r} and out_dtype is {dtype}; pass only one of them")
    if not shape or shape[-1] % format.k_multiple:
        raise ValueError(
            f"the result has shape {list(shape)}; out_format={name!r} needs a last dimension that "
            f"is a multiple of {format.k_multiple}"
        )
    if scale is not None:
        if not is_dense(scale) or scale.dtype != torch.float32:
            raise TypeError(
                f"out_global_scale is {kind_of(scale)}; it must be a tensor of torch.float32"
            )
        check_devices(a, "a", out_global_scale=scale)
        if not broadcasts_to(scale.shape, (*shape[:-1], 1)):
            raise ValueError(
                f"out_global_scale has shape {list(scale.shape)}; it must broadcast to "
                f"{[*shape[:-1], 1]}"
            )
    return format


def _is_weight(m: int, n: int, k: int, b_dense: bool) -> bool:
    """Whether a packed `[M, K]` on the left is the operand to read in place."""
    if is_known(m <= n):
        return False
    if not b_dense:
        return is_known(n == 1) or (
            is_known(n <= _NARROW_COLUMNS) and is_known(m >= _TALL_RATIO * n)
        )
    # Transposing the result must move less than expanding a would. An N that varies counts tokens.
    varies = not is_known(n <= 2**31)
    return varies or (is_known(m > n) and not is_known(n > k))


def _matrix(parts: Operand) -> Operand:
    codes, scales, global_scale, format = parts
    if codes.ndim > 1:
        return parts
    return codes[None], None if scales is None else scales[None], global_scale, format


def _expanded(x: Operand, w_format: int) -> Operand:
    """A packed `[..., K, M]` as a dense `[..., M, K]`, in 16 bits where those lose nothing."""
    codes, scales, global_scale, format = x
    traits, other = FORMATS[format], FORMATS[w_format]
    along_sum = has_row_scales(x)
    dtype = other.code_dtype if other.dense else torch.bfloat16
    beyond_fp16 = traits.scale_dtype == torch.float8_e8m0fnu and dtype == torch.float16
    # The CPU multiplies in fp32 anyway, which keeps more of MX's range.
    if along_sum or traits.scale_bits == 32 or beyond_fp16 or codes.device.type == "cpu":
        dtype = torch.float32
    inner, outer = (global_scale, None) if along_sum else (None, global_scale)
    values = QTensor(traits.name, codes, scales, inner, transposed=True).dequantize(dtype)
    return values, None, outer, DENSE_IDS[dtype]


def _addend(c: Tensor | QTensor | None, beta: float) -> Tensor | None:
    if c is None or beta != 0:
        return c.dequantize() if isinstance(c, QTensor) else c
    # Even its NaNs are ignored. A sum of none of it still gives it a gradient, of zeros.
    return c[None][:0].sum() if is_dense(c) and c.requires_grad else None


def _broadcast(addend: Tensor, shape: tuple[int, ...]) -> Tensor:
    if addend.shape == shape:
        return addend
    # In fp32 its gradient is summed before it is rounded.
    return (addend.float() if needs_gradient(addend) else addend).expand(shape)
