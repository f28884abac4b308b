"""The norm before a product and the activation between two, with fake kernels and gradients."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from mxmm._ops.define import Gradient, define
from mxmm._tensor.activation import FUNCTIONS, GATES
from mxmm._tensor.checks import check_devices


def _fake_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    check_devices(x, "x", norm_weight=weight)
    return x.new_empty(x.shape)


def _remember_norm(ctx: Any, _: Tensor, x: Tensor, weight: Tensor, eps: float) -> None:
    ctx.eps = eps
    ctx.needs_x, ctx.needs_weight, _ = ctx.needs_input_grad
    ctx.save_for_backward(x, weight)


def _norm_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    x, weight = ctx.saved_tensors
    wide, grad, grads = x.float(), grad.float(), {}
    factor = torch.rsqrt(wide.square().mean(-1, keepdim=True) + ctx.eps)
    unit = wide * factor
    if ctx.needs_x:
        scaled = grad * weight
        grads["x"] = (factor * (scaled - unit * (scaled * unit).mean(-1, keepdim=True))).to(x.dtype)
    if ctx.needs_weight:
        grads["weight"] = (grad * unit).sum_to_size(weight.shape).to(weight.dtype)
    return grads


def _times_sigmoid(g: Tensor, argument: Tensor, steepness: Tensor | float) -> tuple[Tensor, Tensor]:
    sigmoid = torch.sigmoid(argument)
    value = g * sigmoid
    return value, sigmoid + value * (1 - sigmoid) * steepness


def _gelu(g: Tensor, _: float) -> tuple[Tensor, Tensor]:
    below = 0.5 * torch.erfc(g * -math.sqrt(0.5))
    return g * below, below + g * torch.exp(-0.5 * g * g) / math.sqrt(2 * math.pi)


def _gelu_tanh(g: Tensor, _: float) -> tuple[Tensor, Tensor]:
    scale, square = math.sqrt(8 / math.pi), 0.044715 * g * g
    return _times_sigmoid(g, scale * g * (1 + square), scale * (1 + 3 * square))


# Each function's value and derivative, given the gates and the slope.
CURVES: dict[str, Callable[[Tensor, float], tuple[Tensor, Tensor]]] = {
    "silu": lambda g, slope: _times_sigmoid(g, slope * g, slope),
    "gelu": _gelu,
    "gelu_tanh": _gelu_tanh,
    "relu": lambda g, _: (g.relu(), (g > 0).float()),
    "relu2": lambda g, _: (g.relu().square(), 2 * g.relu()),
}


def _fake_activate(gate_up: Tensor, function: int, gates: int, *_: Any) -> Tensor:
    inputs = 1 if GATES[gates] is None else 2
    return gate_up.new_empty((*gate_up.shape[:-1], gate_up.shape[-1] // inputs))


def _remember_activate(ctx: Any, _: Tensor, gate_up: Tensor, *fields: Any) -> None:
    ctx.fields = fields
    ctx.save_for_backward(gate_up)


def _activate_backward(ctx: Any, grad: Tensor) -> dict[str, Tensor]:
    (gate_up,) = ctx.saved_tensors
    function, arrangement, slope, limit, limit_after, up_offset = ctx.fields
    gates = ups = gate_up.float()
    if GATES[arrangement] == "first":
        gates, ups = gates[..., : grad.shape[-1]], ups[..., grad.shape[-1] :]
    elif GATES[arrangement] == "even":
        gates, ups = gates[..., 0::2], ups[..., 1::2]

    clamped = gates if limit is None or limit_after else gates.clamp(max=limit)
    value, derivative = CURVES[FUNCTIONS[function]](clamped, slope)
    for_gates = grad * derivative
    if limit is not None:
        for_gates = for_gates.masked_fill((value if limit_after else gates) > limit, 0)
    if GATES[arrangement] is None:
        return {"gate_up": for_gates.to(gate_up.dtype)}

    for_ups = grad * (value.clamp(max=limit) if limit_after else value)
    if limit is not None:
        for_ups, ups = for_ups.masked_fill(ups.abs() > limit, 0), ups.clamp(-limit, limit)
    parts = (for_gates * (ups + up_offset) if up_offset else for_gates * ups), for_ups
    both = torch.stack(parts, -2 if GATES[arrangement] == "first" else -1)
    return {"gate_up": both.flatten(-2).to(gate_up.dtype)}


# Over the last dimension of x.
rms_norm = define("_rms_norm", _fake_norm, Gradient(_remember_norm, _norm_backward))
# Of [..., 2I], or of [..., I] without gates. It takes an Activation's `fields`.
activate = define("_activate", _fake_activate, Gradient(_remember_activate, _activate_backward))
# The op with its backward, whoever calls it.
recorded_activate: Callable[..., Tensor] = torch.ops.mxmm._activate.default
