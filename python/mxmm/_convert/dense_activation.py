"""Finds out what dense experts compute between their products, by running it. Names mislead."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor

from mxmm._ops.pointwise import CURVES
from mxmm._tensor.activation import FUNCTIONS, NAMED, Activation

# On both sides of every limit at which a model might clamp, and where a steep SiLU is no ReLU.
_PROBES = (-6e4, -20.0, -7.5, -6.5, -2.0, -0.3, -0.002, 0.02, 0.4, 1.0, 3.0, 6.5, 7.5, 20.0, 6e4)


@dataclass(frozen=True, eq=False, repr=False)
class OwnActivation:
    """The activation of `experts`, in their own code. They need not have their weights."""

    experts: Any
    is_gated: bool

    def __call__(self, rows: Tensor) -> Tensor:
        experts = self.experts
        if self.is_gated and not hasattr(experts, "_apply_gate"):
            gate, up = rows.chunk(2, -1)
            return torch.mul(experts.act_fn(gate), up)
        result: Tensor = experts._apply_gate(rows) if self.is_gated else experts.act_fn(rows)
        return result

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OwnActivation) and type(other.experts) is type(self.experts)

    def __hash__(self) -> int:
        return hash(type(self.experts))

    def __repr__(self) -> str:
        return f"that of {type(self.experts).__name__}"


def recognised(own: OwnActivation) -> str | Activation | OwnActivation:
    """The same function as the kernels know it, by name if it has one; or else `own`."""
    constants = _constants(own.experts)
    near = [sign * 1.01 * constant for constant in constants for sign in (-1, 1)]
    values = torch.tensor([*_PROBES, *near], dtype=torch.float64, device="cpu")
    pairs = torch.cartesian_prod(values, values)
    layouts = {"first": pairs.T, "even": pairs} if own.is_gated else {None: pairs[:, 0]}
    for gates, rows in layouts.items():
        try:
            found = own(rows.reshape(1, -1).clone()).double().flatten()
        except RuntimeError:  # it works only on rows of the model's own width
            break
        for candidate in _candidates(gates, constants) if len(found) == len(pairs) else ():
            if torch.allclose(found, _value(candidate, *pairs.T), 1e-6, 1e-9):
                return next((name for name, each in NAMED.items() if each == candidate), candidate)
    return own


def _constants(experts: Any) -> list[float]:
    """The module's numbers that could be a slope or a limit. Larger ones are sizes."""
    numbers = [value for value in vars(experts).values() if type(value) in (int, float)]
    return sorted({number for number in numbers if 0 < number < 1000})


def _candidates(gates: str | None, constants: list[float]) -> Iterator[Activation]:
    """The simplest first."""
    yield from (each for each in NAMED.values() if each.gates == gates)
    clamps = [(None, False), *product(constants, (False, True))]
    slopes = [1, *(constant for constant in constants if type(constant) is float)]
    for function, (limit, after), offset in product(FUNCTIONS, clamps, (0, 1) if gates else (0,)):
        for slope in slopes if function == "silu" else (1,):
            yield Activation(
                function, gates=gates, slope=slope, limit=limit, limit_after=after, up_offset=offset
            )


def _value(activation: Activation, gate: Tensor, up: Tensor) -> Tensor:
    limit = activation.limit or torch.inf
    gate = gate if activation.limit_after else gate.clamp(max=limit)
    value, _ = CURVES[activation.function](gate, activation.slope)
    value = value.clamp(max=limit) if activation.limit_after else value
    return value * (up.clamp(-limit, limit) + activation.up_offset) if activation.gates else value
