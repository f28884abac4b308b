"""Dense and routed layers in float64, the latter one expert at a time and with no sorting."""

import math

import torch

from mxmm import Activation
from support.reference import decode

FUNCTIONS = {
    "silu": lambda g, slope: g * torch.sigmoid(slope * g),
    "gelu": lambda g, _: g / 2 * torch.erfc(-g / math.sqrt(2)),
    "gelu_tanh": lambda g, _: g * torch.sigmoid(math.sqrt(8 / math.pi) * (g + 0.044715 * g**3)),
    "relu": lambda g, _: g.relu(),
    "relu2": lambda g, _: g.relu() ** 2,
}
NAMED = {
    "swiglu": Activation("silu"),
    "geglu": Activation("gelu"),
    "geglu_tanh": Activation("gelu_tanh"),
    "gpt_oss": Activation("silu", gates="even", slope=1.702, limit=7, up_offset=1),
} | {name: Activation(name, gates=None) for name in FUNCTIONS}
# Between them and the names, every field is used with each arrangement of the gates.
SPELLED = {
    "clamped": Activation(limit=3),
    "clamped_after": Activation(limit=0.75, limit_after=True),
    "offset": Activation(slope=1.25, limit=2.5, up_offset=-0.5),
    "even_reglu": Activation("relu", gates="even"),
    "relu6": Activation("relu", gates=None, limit=6),
}
ACTIVATIONS = {name: name for name in NAMED} | SPELLED


def inputs_of(activation):
    """The first product's outputs for each of the second's inputs."""
    return 1 if NAMED.get(activation, activation).gates is None else 2


def _parted(values, gates, absent):
    if gates is None:
        return values, torch.full_like(values, absent)
    return values.tensor_split(2, -1) if gates == "first" else (values[..., ::2], values[..., 1::2])


def _factors(values, activation):
    a = NAMED.get(activation, activation)
    gate, up = _parted(values, a.gates, 1)
    if a.limit is not None:
        gate = gate if a.limit_after else gate.clamp(max=a.limit)
        up = up if a.gates is None else up.clamp(-a.limit, a.limit)
    value = FUNCTIONS[a.function](gate, a.slope)
    return value.clamp(max=a.limit) if a.limit_after else value, up + a.up_offset


def activated(values, activation):
    return torch.mul(*_factors(values, activation))


def normed(x, weight, eps):
    x = x.double()
    return x * (x.square().mean(-1, keepdim=True) + eps) ** -0.5 * weight.double()


def _product(x, error, w, bias, unit):
    """`x @ w.T + bias`, and how far off it may be if x is within `error`."""
    out = x @ w.T + bias
    summing = (w.shape[1] + 8) * 2**-23 * (x.abs() @ w.abs().T + bias.abs())
    return out, (1 + unit) * (error @ w.abs().T + summing) + unit * out.abs()


def _activation(values, error, activation, unit):
    a = NAMED.get(activation, activation)
    value, up = _factors(values, activation)
    gate, (of_gate, of_up) = _parted(values, a.gates, 1)[0], _parted(error, a.gates, 0)
    steepest = 2 * (gate.abs() + of_gate) if a.function == "relu2" else 1.13
    moved = steepest * of_gate * (up.abs() + of_up) + value.abs() * of_up
    return value * up, (1 + unit) * moved + (unit + 2**-18) * (value * up).abs()


def dense_layer(
    x,
    gate_up,
    down,
    gate_up_bias=None,
    down_bias=None,
    activation="swiglu",
    residual=None,
    norm_weight=None,
    norm_eps=1e-6,
):
    """`mlp`'s result, which has gradients, and the error of rounding each step to x's dtype."""
    unit = torch.finfo(x.dtype).eps / 2
    y = x.double() if norm_weight is None else normed(x, norm_weight, norm_eps)
    error = (0 if norm_weight is None else unit + 2**-20) * y.abs()
    gate_up, down = (w.double() if torch.is_tensor(w) else decode(w) for w in (gate_up, down))
    first, second, residual = (
        y.new_zeros(()) if term is None else term.double()
        for term in (gate_up_bias, down_bias, residual)
    )
    y, error = _product(y, error, gate_up, first, unit)
    y, error = _activation(y, error, activation, unit)
    y, error = _product(y, error, down, second + residual, unit)
    return y, (error + 2**-22 * residual.abs()).detach()


def layer(
    x,
    gate_up,
    down,
    expert_ids,
    expert_weights,
    gate_up_bias=None,
    down_bias=None,
    activation="swiglu",
):
    """`moe`'s result, which has gradients, and the error of rounding each step to x's dtype."""
    unit = torch.finfo(x.dtype).eps / 2
    x, weights, gate_up, down = x.double(), expert_weights.double(), decode(gate_up), decode(down)
    first = gate_up.new_zeros(gate_up.shape[:2]) if gate_up_bias is None else gate_up_bias.double()
    second = down.new_zeros(down.shape[:2]) if down_bias is None else down_bias.double()
    out, bound = torch.zeros_like(x), torch.zeros_like(x)
    for expert in range(len(down)):
        tokens, slots = (expert_ids == expert).nonzero().T
        y = x[tokens]
        y, error = _product(y, torch.zeros_like(y), gate_up[expert], first[expert], unit)
        y, error = _activation(y, error, activation, unit)
        y, error = _product(y, error, down[expert], second[expert], unit)
        weight = weights[tokens, slots][:, None]
        out = out.index_add(0, tokens, weight * y)
        error = error + expert_ids.shape[1] * 2**-23 * y.abs()
        bound = bound.index_add(0, tokens, weight.abs() * error)
    return out, ((1 + unit) * bound + unit * out.abs()).detach()
