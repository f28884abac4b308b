"""Recognises transformers' dense experts, and what keeps them from being packed."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from mxmm._convert.dense_linear import has_hooks, parameter_obstacle
from mxmm._tensor.formats import Format
from mxmm._tensor.qtensor import QTensor
from mxmm.nn._dense import shell_of
from mxmm.nn._experts import PROJECTIONS, Experts

_WEIGHTS = [f"{name}_proj" for name in PROJECTIONS]
# On both sides of every limit at which a model might clamp.
_PROBES = (-6e4, -20.0, -7.5, -6.5, -2.0, -0.3, 0.4, 1.0, 3.0, 6.5, 7.5, 20.0, 6e4)


def is_dense_experts(module: Module) -> bool:
    """Whether `module` holds many experts' matrices as its own parameters, in whatever way."""
    name = type(module).__name__
    named = "Expert" in name and not name.endswith(("Router", "Gate", "Linear"))
    return (
        not isinstance(module, Experts)
        and (named or _uses_interface(module))
        and any(p is not None and p.ndim > 1 for p in module._parameters.values())
    )


def dense_projection(experts: Module, name: str) -> Tensor:
    """The weight "gate_up" or "down" as `[E, N, K]`. gpt-oss stores the transpose."""
    weight: Tensor = getattr(experts, f"{name}_proj")
    return weight.mT if experts.is_transposed else weight


def experts_obstacle(experts: Module, format: Format | None = None) -> str | None:
    """Why packed experts could not stand in for these, or None if they could."""
    kind = type(experts).__name__
    if not _uses_interface(experts):
        return f"{kind} does not compute through transformers' experts interface"
    if not experts.has_gate:
        return f"{kind} has no gate, and mxmm.moe needs one"
    biases = [f"{name}_bias" for name in _WEIGHTS] if experts.has_bias else []
    if set(experts.state_dict()) != {*_WEIGHTS, *biases} or any(
        getattr(experts, flag, False) for flag in ("has_post_expert_norm", "_is_expert_parallel")
    ):
        return f"{kind} has more than two projections and their biases, or is sharded"
    if has_hooks(experts):
        return "it has hooks, which would be lost"
    if activation_of(experts) is None:
        return f"{kind} has an activation that mxmm.moe lacks: it is neither SwiGLU nor gpt-oss's"
    for name in PROJECTIONS:
        k = dense_projection(experts, name).shape[-1]
        if reason := parameter_obstacle(experts, f"{name}_proj", k, format):
            return reason
    return None


def activation_of(experts: Any) -> str | None:
    """moe's name for what `experts` computes between its projections. Names would mislead."""
    values = torch.tensor(_PROBES, dtype=torch.float64, device="cpu")
    pairs = torch.cartesian_prod(values, values)
    gate, up = pairs.T
    low = gate.clamp(max=7)
    forms = {
        "swiglu": (pairs.T, F.silu(gate) * up),
        "gpt_oss": (pairs, (up.clamp(-7, 7) + 1) * low * torch.sigmoid(1.702 * low)),
    }
    for name, (rows, expected) in forms.items():
        found = experts._apply_gate(rows.reshape(1, -1).clone()).double().flatten()
        if found.shape == expected.shape and torch.allclose(found, expected, 1e-6, 1e-9):
            return name
    return None


def standing_in(dense: Module, gate_up: QTensor, down: QTensor, activations: str | None) -> Experts:
    """The module that replaces `dense`, with these weights and its biases."""
    biases: dict[str, Any] = {
        f"{name}_bias": dense._parameters.get(f"{name}_proj_bias") for name in PROJECTIONS
    }
    packed = Experts(gate_up, down, **biases, activation=str(activation_of(dense)))
    packed._follow(activations)
    vars(packed).update(_shell=shell_of(dense), _dtype=dense_projection(dense, "down").dtype)
    return packed.train(dense.training)


def _uses_interface(module: Module) -> bool:
    """Whether the forward that `module` runs is that of transformers' interface.

    Its decorator wraps both these methods. A subclass with a forward of its own has the interface's
    attributes, but may ignore them.
    """
    owner = vars(next(base for base in type(module).__mro__ if "forward" in vars(base)))
    is_wrapped = all(hasattr(owner.get(name), "__wrapped__") for name in ("__init__", "forward"))
    return is_wrapped and "is_transposed" in vars(module)
