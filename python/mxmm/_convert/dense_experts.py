"""Recognises transformers' dense experts, and swaps those that it can for packed ones."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module, Parameter

from mxmm._convert.dense_linear import has_hooks, parameter_obstacle
from mxmm._tensor.formats import Format
from mxmm._tensor.qtensor import QTensor
from mxmm.nn._experts import PROJECTIONS, Experts, with_row_scales
from mxmm.nn._layer import PackedLayer

_INTERFACE = "transformers.integrations.moe"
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


def standing_in(
    dense: Module, gate_up: QTensor, down: QTensor, kind: type[Experts] = Experts
) -> Experts:
    """The module that replaces `dense`, with these weights and its biases."""
    biases = {f"{name}_bias": dense._parameters.get(f"{name}_proj_bias") for name in PROJECTIONS}
    return kind(gate_up, down, **biases, activation=str(activation_of(dense))).train(dense.training)


def pack_experts(model: Module, names: list[str], quantize: Callable[[Tensor], QTensor]) -> None:
    """Swaps the experts that `model` holds under these names."""
    dense = model.get_submodule(names[0])
    gate_up, down = (quantize(dense_projection(dense, name)) for name in PROJECTIONS)
    gate_up = with_row_scales(gate_up)
    packed = standing_in(dense, gate_up, down)
    shell = copy.copy(dense)
    shell._parameters = {
        name: Parameter(p.new_empty(0), p.requires_grad) for name, p in dense.named_parameters()
    }
    vars(packed)["_shell"] = shell  # no child, as it is no part of the model
    for name in names:
        model.set_submodule(name, packed)
        parts = name.split(".")
        for depth in range(len(parts)):  # a state dict may be loaded into any part of the model
            ancestor = model.get_submodule(".".join(parts[:depth]))
            hooks = ancestor._load_state_dict_pre_hooks.values()
            if all(getattr(hook, "hook", None) is not restore_dense_experts for hook in hooks):
                ancestor.register_load_state_dict_pre_hook(restore_dense_experts)


def restore_dense_experts(model: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Lets a model load what it saved when `quantize_model` packed linear layers only.

    Pickled models refer to this hook by name.
    """
    if _may_be_unquantised(model, state, prefix):
        return
    restored: dict[Module, Module] = {}
    for name, packed in list(model.named_modules(remove_duplicate=False)):
        if isinstance(packed, Experts) and packed._shell is not None:
            dense = restored.get(packed) or _refilled(packed._shell, packed, state, prefix + name)
            if dense is not None:
                restored[packed] = dense
                model.set_submodule(name, dense)
    if restored:
        warnings.warn(
            "the state dict has dense experts, so the model's experts are dense again, in new "
            "memory; quantize_model(..., skip='experts') leaves them so from the start, and "
            "calling it now packs them",
            stacklevel=2,
        )


def _may_be_unquantised(model: Module, state: dict[str, Any], prefix: str) -> bool:
    """Whether `state` may be a dense model's, whose load is to fail with the experts kept."""
    if prefix:  # the hook sees only this module's share of the keys
        return not any(key.endswith("weight_codes") for key in state)
    return any(
        f"{name}.weight" in state and f"{name}.weight_scale" not in state
        for name, layer in model.named_modules()
        if isinstance(layer, PackedLayer)
    )


def _refilled(shell: Module, packed: Experts, state: dict[str, Any], name: str) -> Module | None:
    """`shell` with room for its weights, if `state` has them in the right shapes."""
    parameters: dict[str, Parameter | None] = {}
    for projection, key in zip(PROJECTIONS, _WEIGHTS, strict=True):
        weight, empty = packed._weight(projection), shell.get_parameter(key)
        shape = weight.mT.shape if shell.is_transposed else weight.shape
        if getattr(state.get(f"{name}.{key}"), "shape", None) != shape:
            return None
        parameters[key] = Parameter(
            empty.new_empty(shape, device=weight.device), empty.requires_grad
        )
        if shell.has_bias:
            parameters[f"{key}_bias"] = packed.get_parameter(f"{projection}_bias")
    dense = copy.copy(shell)
    dense._parameters = parameters
    return dense.train(packed.training)


def _uses_interface(module: Module) -> bool:
    # A subclass with a forward of its own has the interface's attributes, but may ignore them.
    return getattr(type(module).forward, "__globals__", {}).get("__name__") == _INTERFACE
