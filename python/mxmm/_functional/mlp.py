"""`mlp`: a dense layer of two products, with its norm, activation and residual."""

from torch import Tensor

from mxmm._functional.linear import fuses, multiply_with, out_format_of, rounding_of, weight
from mxmm._functional.operands import autocast, operand
from mxmm._functional.terms import check_layer, check_norm, check_term
from mxmm._ops.layers import fused_mlp, settings
from mxmm._ops.pointwise import activate
from mxmm._tensor.activation import Activation, checked_activation, fields_of
from mxmm._tensor.checks import check_devices, check_is_tensor
from mxmm._tensor.formats import IS_DENSE, check_columns, dense_id
from mxmm._tensor.qtensor import QTensor


def mlp(
    x: Tensor,
    gate_up: Tensor | QTensor,
    down: Tensor | QTensor,
    *,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | Activation = "swiglu",
    activations: str | None = None,
    fast_accum: bool = False,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
) -> Tensor:
    """Computes `residual + activation(norm(x) @ gate_up.T + gate_up_bias) @ down.T + down_bias`.

    The norm, each product with what is added to it, and the activation are each computed in fp32
    and rounded once. Every dense tensor gets a gradient.

    Args:
        x: `[..., H]` in bf16, fp16 or fp32.
        gate_up: `[2I, H]`, a QTensor or a tensor of `x`'s dtype. `[I, H]` without a gate.
        down: `[H, I]`, likewise.
        gate_up_bias: A value for each row of `gate_up`, in bf16, fp16 or fp32.
        down_bias: `[H]`, likewise.
        activation: An `Activation`, or a name. "swiglu", "geglu" and "geglu_tanh" have their gates
            in the first I rows, and "gpt_oss" in the even ones. "silu", "gelu", "gelu_tanh", "relu"
            and "relu2" have none.
        activations: As in `linear`, for the inputs of both products.
        fast_accum: Likewise.
        residual: As in `linear`, with the shape of `x`. It is often `x` itself.
        norm_weight: As in `linear`, for the first product.
        norm_eps: Likewise.

    Returns:
        A tensor of `x`'s shape, in the dtype that `linear` would give.
    """
    biases, rounding = (gate_up_bias, down_bias), (activations, fast_accum)
    return run_mlp(
        x, gate_up, down, *biases, activation, *rounding, residual, norm_weight, norm_eps
    )


def run_mlp(
    x: Tensor,
    gate_up: Tensor | QTensor,
    down: Tensor | QTensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str | Activation = "swiglu",
    activations: str | None = None,
    fast_accum: bool = False,
    residual: Tensor | None = None,
    norm_weight: Tensor | None = None,
    norm_eps: float = 1e-6,
    plans: tuple[list[int] | None, ...] = (),
) -> Tensor:
    """`mlp`, which may be given a plan for each of its products."""
    kind, fields = checked_activation(activation), fields_of(activation)
    check_is_tensor(x, "x")
    format = dense_id(x.dtype, "x")
    if x.ndim == 0:
        raise ValueError("x is a scalar; it needs at least one dimension")
    (first, first_transposed), (second, second_transposed) = (
        weight(gate_up, "gate_up"),
        weight(down, "down"),
    )
    down_shape = down.shape
    check_layer(x.shape[-1], gate_up.shape, down_shape, (gate_up_bias, down_bias), kind, False)
    rounding_of(x, activations, fast_accum)
    check_columns(activations, down_shape[1], "down")
    if norm_weight is not None:
        check_norm(x, norm_weight, norm_eps)
    if residual is not None:
        check_term(residual, "residual", x.shape, "as the output")
    check_devices(
        x,
        "x",
        gate_up=first[0],
        down=second[0],
        gate_up_bias=gate_up_bias,
        down_bias=down_bias,
        residual=residual,
        norm_weight=norm_weight,
    )
    for name, parts in ("gate_up", first), ("down", second):
        if IS_DENSE[parts[3]] and parts[3] != format:
            left, right, _ = autocast(operand(x, "x"), parts)
            if left[3] != right[3]:
                raise TypeError(
                    f"x is {x.dtype} but {name} is {parts[0].dtype}; a dense weight must have "
                    "x's dtype"
                )

    weights = (*first, gate_up_bias, *second, down_bias)
    if not (first_transposed or second_transposed) and fuses(
        activations, x, *weights, residual, norm_weight
    ):
        terms = (residual, norm_weight, 0 if norm_weight is None else norm_eps)
        rest = (out_format_of(format, None, residual), *settings(activations, fast_accum, plans))
        return fused_mlp(x, *weights, *fields, *terms, *rest)

    usual, (first_plan, second_plan) = (None, activations, fast_accum), plans or (None, None)
    norm = (norm_weight, norm_eps)
    y = multiply_with(x, first, first_transposed, gate_up_bias, *usual, None, *norm, first_plan)
    y = activate(y, *fields)
    return multiply_with(
        y, second, second_transposed, down_bias, *usual, residual, None, 0, second_plan
    )
