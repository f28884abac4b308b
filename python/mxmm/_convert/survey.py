"""Finds the modules of a model that can be packed, and says why others cannot."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch.nn import Module

from mxmm._convert.dense_experts import experts_obstacle, is_dense_experts
from mxmm._convert.dense_linear import RESCALED, obstacle, parent_obstacle
from mxmm._tensor.formats import Format
from mxmm._tensor.settings import Settings
from mxmm.nn._dense import linear_base

_WRAPPED_BY_PEFT = ("base_layer", "original_module", "base_model", "model")


@dataclass
class Survey:
    """Modules by name. Those in one inner list are one module, or share their weight."""

    linears: list[list[str]]
    experts: list[list[str]]
    refused: dict[str, str]  # the reason for each
    reserved: list[str]  # linear layers that another library needs dense

    def warning(self) -> str:
        """Names those that were refused."""
        by_reason = defaultdict(list)
        for name, reason in self.refused.items():
            by_reason[reason].append(name)
        lines = [f"  {', '.join(names)}: {reason}" for reason, names in by_reason.items()]
        return "\n".join(
            ["quantize_model leaves these layers dense (skip= silences this):", *lines]
        )


def survey(model: Module, settings: Settings, also_skipped: Collection[Module] = ()) -> Survey:
    """Changes nothing."""
    skipped = {m for pattern in settings.skip for m in matching(model, pattern, "skip").values()}
    skipped.update(also_skipped)
    reserved = _reserved(model) - skipped
    linears, refused = _linears(model, settings.strictest, skipped | reserved)
    experts = _experts(model, settings.traits, skipped | reserved, refused)
    names = [name for name, m in model.named_modules() if m in reserved and linear_base(m)]
    names += [name for name, reason in refused.items() if reason == RESCALED]
    return Survey(linears, experts, refused, names)


def matching(model: Module, pattern: object, argument: str) -> dict[str, Module]:
    """The modules, by name, that a pattern from the user's `argument` matches. There are some."""
    if not isinstance(pattern, str):
        raise TypeError(f"{argument} holds a {type(pattern).__name__}; it takes names and patterns")
    modules = dict(model.named_modules(remove_duplicate=False))
    names = [name for name in modules if name and fnmatchcase(f".{name}.", f"*.{pattern}.*")]
    if not names:
        examples = [
            n for n, m in modules.items() if linear_base(m) or isinstance(m, torch.nn.Linear)
        ]
        raise ValueError(
            f"{argument} pattern {pattern!r} matches no module; the last linear layers are named "
            f"{examples[-3:]}"
        )
    return {name: modules[name] for name in names}


def comes_from(module: Module, package: str) -> bool:
    """Whether the module's class, or one that it derives from, belongs to `package`."""
    return any(base.__module__.startswith(f"{package}.") for base in type(module).__mro__)


def _reserved(model: Module) -> set[Module]:
    parts: set[Module] = set()
    for module in model.modules():
        if comes_from(module, "peft"):  # its own layers are there to be trained
            for name, child in module.named_children():
                parts.update(() if name in _WRAPPED_BY_PEFT else child.modules())
        elif comes_from(module, "sentence_transformers"):  # which saves its own without a config
            parts.update(filter(linear_base, module.children()))
    return parts


def _linears(
    model: Module, format: Format, skipped: set[Module]
) -> tuple[list[list[str]], dict[str, str]]:
    """The names of the layers to swap, grouped by shared weight, and why others must stay."""
    modules = dict(model.named_modules(remove_duplicate=False))
    holders: dict[int, list[str]] = defaultdict(list)  # the modules that hold each parameter
    for name, parameter in model.named_parameters(remove_duplicate=False):
        holders[id(parameter)].append(name.rpartition(".")[0])

    wanted = [
        name for name, layer in modules.items() if linear_base(layer) and layer not in skipped
    ]
    refused = {}
    for name in wanted:
        parent_name, _, child = name.rpartition(".")
        parent, layer = modules[parent_name], modules[name]
        if reason := parent_obstacle(parent, child) or obstacle(layer, format):
            refused[name] = reason

    # A packed copy beside a weight that stays dense would only add memory, and break the tie.
    able = set(wanted) - set(refused)
    groups: dict[tuple[int, type | None], list[str]] = defaultdict(list)
    for name in filter(able.__contains__, wanted):
        weight = id(modules[name].weight)
        if others := [holder for holder in holders[weight] if holder not in able]:
            refused[name] = f"its weight is tied to {others[0] or 'the model'}, which stays dense"
        else:
            groups[weight, linear_base(modules[name])].append(name)
    return list(groups.values()), refused


def _experts(
    model: Module, format: Format, skipped: set[Module], refused: dict[str, str]
) -> list[list[str]]:
    """The names of each experts module to swap. Adds those that must stay to `refused`."""
    found = defaultdict(list)
    holders = defaultdict(set)
    for name, module in model.named_modules(remove_duplicate=False):
        if is_dense_experts(module) and module not in skipped:
            found[module].append(name)
        for parameter in module.parameters(recurse=False):
            holders[id(parameter)].add(module)
    groups = []
    for module, names in found.items():
        reason = experts_obstacle(module, format)
        if any(len(holders[id(each)]) > 1 for each in module.parameters(recurse=False)):
            reason = "its weights are tied to another module's"
        if not all(_takes_wrappers(model, name) for name in names):
            reason = "an adapter wraps them that is no LoRA on their weights, from peft 0.22 on"
        if module is model:
            reason = "only the experts inside a model can be swapped"
        if reason:
            refused.update({name or "the model": reason for name in names})
        else:
            groups.append(names)
    return groups


def _takes_wrappers(model: Module, name: str) -> bool:
    """Whether all that peft has put round these experts can do without their dense weights."""
    while name and comes_from(parent := model.get_submodule(name.rpartition(".")[0]), "peft"):
        if not hasattr(parent, "get_delta_factors") or str(parent.parameter_name).endswith("bias"):
            return False
        name = name.rpartition(".")[0]
    return True
