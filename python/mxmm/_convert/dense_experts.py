"""Recognises transformers' dense experts, and what keeps them from being packed."""

from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from mxmm._convert.dense_activation import OwnActivation, recognised
from mxmm._convert.dense_linear import has_hooks, parameter_obstacle, runs_forward_of
from mxmm._tensor.activation import AnyActivation, checked_activation
from mxmm._tensor.formats import Format
from mxmm._tensor.qtensor import QTensor
from mxmm.nn._dense import shell_of
from mxmm.nn._experts import PROJECTIONS, Experts
from mxmm.nn._variants import UnroutedExperts


class Form(NamedTuple):
    """How dense experts hold their weights, and the class that is called as they are."""

    is_transposed: bool  # [E, K, N]
    has_gate: bool
    has_bias: bool
    packed: type[Experts]

    def key(self, projection: str) -> str:
        """The parameter that holds "gate_up" or "down"."""
        return "up_proj" if projection == "gate_up" and not self.has_gate else f"{projection}_proj"


def form_of(experts: Any) -> Form:
    """For experts that have no obstacle."""
    if _is_unrouted(experts):
        return Form(is_transposed=True, has_gate=True, has_bias=False, packed=UnroutedExperts)
    return Form(experts.is_transposed, experts.has_gate, experts.has_bias, Experts)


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
    form = form_of(experts)
    weight: Tensor = getattr(experts, form.key(name))
    return weight.mT if form.is_transposed else weight


def experts_obstacle(experts: Module, format: Format | None = None) -> str | None:
    """Why packed experts could not stand in for these, or None if they could."""
    kind = type(experts).__name__
    if not _uses_interface(experts) and not _is_unrouted(experts):
        return f"{kind} does not compute through transformers' experts interface"
    form = form_of(experts)
    weights = list(map(form.key, PROJECTIONS))
    biases = [f"{name}_bias" for name in weights] if form.has_bias else []
    if set(experts.state_dict()) != {*weights, *biases} or any(
        getattr(experts, flag, False) for flag in ("has_post_expert_norm", "_is_expert_parallel")
    ):
        return f"{kind} has more than two projections and their biases, or is sharded"
    if has_hooks(experts):
        return "it has hooks, which would be lost"
    for name in PROJECTIONS:
        k = dense_projection(experts, name).shape[-1]
        if reason := parameter_obstacle(experts, form.key(name), k, format):
            return reason
    return None


def activation_of(experts: Module) -> AnyActivation:
    """What `experts` computes between its projections, as `moe` takes it."""
    return recognised(OwnActivation(shell_of(experts), form_of(experts).has_gate))


def has_halves(activation: AnyActivation, dense: Module | None) -> bool:
    """Whether the gates' rows, if there are any, all come before the ups'."""
    if callable(activation):
        return bool(getattr(dense, "is_concatenated", False))
    return checked_activation(activation).gates != "even"


def dense_biases(experts: Module) -> dict[str, Any]:
    """By the names of `moe`'s arguments."""
    key = form_of(experts).key
    return {f"{name}_bias": experts._parameters.get(f"{key(name)}_bias") for name in PROJECTIONS}


def standing_in(dense: Module, gate_up: QTensor, down: QTensor, activations: str | None) -> Experts:
    """The module that replaces `dense`, with these weights and its biases."""
    kind = form_of(dense).packed
    packed = kind(gate_up, down, **dense_biases(dense), activation=activation_of(dense))
    packed._follow(activations)
    vars(packed).update(_shell=shell_of(dense), _dtype=dense_projection(dense, "down").dtype)
    return packed.train(dense.training)


def _is_unrouted(module: Module) -> bool:
    return runs_forward_of(module, "Llama4TextExperts") and not _uses_interface(module)


def _uses_interface(module: Module) -> bool:
    """Whether the forward that `module` runs is that of transformers' interface.

    Its decorator wraps both these methods. A subclass with a forward of its own has the interface's
    attributes, but may ignore them.
    """
    owner = vars(next(base for base in type(module).__mro__ if "forward" in vars(base)))
    is_wrapped = all(hasattr(owner.get(name), "__wrapped__") for name in ("__init__", "forward"))
    return is_wrapped and "is_transposed" in vars(module)
