"""`grouped_linear`."""

from torch import Tensor

from mxmm._functional.linear import operands, rounding_of
from mxmm._functional.operands import stored
from mxmm._ops.arguments import Arguments, with_leeway
from mxmm._ops.groups import with_row_scales_in_x
from mxmm._ops.invariance import current_invariance
from mxmm._ops.product import product
from mxmm._tensor.checks import check_is_tensor
from mxmm._tensor.qtensor import QTensor


def grouped_linear(
    x: Tensor,
    w: Tensor | QTensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    fast_accum: bool = False,
) -> Tensor:
    """Multiplies each group of rows by its own expert: `x[a:b] @ w[e].T + bias[e]`.

    It is one launch for all the experts, and never waits for the device. `x` and the bias get
    gradients. Backward reads the same packed bytes.

    Args:
        x: `[T, K]` in bf16, fp16 or fp32, with its rows sorted by expert.
        w: `[E, N, K]`, a QTensor or a tensor of `x`'s dtype.
        offsets: `[E]` int32 on `x`'s device, the end of each expert's rows, as in `F.grouped_mm`.
            Each counts as at least 0 and the one before it, and at most T.
        bias: `[E, N]`, in bf16, fp16 or fp32.
        activations: As in `linear`.
        fast_accum: Likewise.

    Returns:
        `[T, N]` in `x`'s dtype. Rows past the last offset are zero, without the bias. Under
        `torch.autocast`, dense operands are first cast to the autocast dtype.
    """
    check_blocks_along_sum(w)
    return product(*grouped_arguments(x, w, offsets, bias, activations, fast_accum))[0]


def check_blocks_along_sum(w: Tensor | QTensor) -> None:
    """Raises for a transposed QTensor, which only backward multiplies by."""
    if isinstance(w, QTensor) and w.transposed:
        raise ValueError(
            "w is a transposed QTensor, but grouped_linear sums along the blocks; pass w.mT, which "
            "is [E, N, K] (grouped_linear itself transposes each expert)"
        )


def grouped_arguments(
    x: Tensor,
    w: Tensor | QTensor,
    offsets: Tensor,
    bias: Tensor | None,
    activations: str | None = None,
    fast_accum: bool = False,
) -> Arguments:
    """Checks the arguments of `grouped_linear`, and turns them into those of the op."""
    check_is_tensor(x, "x")
    check_is_tensor(offsets, "offsets")
    if bias is not None:
        check_is_tensor(bias, "bias")
    parts, transposed = stored(w, "w")
    if x.ndim != 2:
        raise ValueError(
            f"x has shape {list(x.shape)}; it must be [T, K], with its rows sorted by expert"
        )
    if parts[0].ndim != 3:
        raise ValueError(
            f"w has shape {list(w.shape)}; it must be [E, N, K], a matrix for each expert"
        )
    left, parts, out_format = operands(x, parts, None)
    quantized = rounding_of(left[0], activations, fast_accum)
    if transposed:
        left, parts = with_row_scales_in_x(left, parts, offsets)
    args = (*left, *parts, bias, out_format, transposed, quantized, current_invariance(), offsets)
    return with_leeway(args, activations, fast_accum)
