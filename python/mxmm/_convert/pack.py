"""`quantize_model`: swaps a model's dense linear layers and experts for packed ones."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import partial
from typing import Literal, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, TransformerEncoder, TransformerEncoderLayer
from tqdm.auto import tqdm

from mxmm._convert.dense_experts import (
    dense_projection,
    experts_obstacle,
    is_dense_experts,
    pack_experts,
)
from mxmm._convert.dense_linear import children_read_directly, obstacle
from mxmm._convert.joins import joined_layers
from mxmm._ops.quantize import quantize
from mxmm._tensor.formats import Format, packed_format
from mxmm.nn import Linear
from mxmm.nn._dense import dense_weight, linear_base

Model = TypeVar("Model", bound=Module)

_WRAPPED_BY_PEFT = ("base_layer", "original_module", "base_model", "model")
# The least that a typical weight may be, in units of a shared global scale. Below this, e4m3 codes
# and block scales are subnormal, and lose bits.
_LEAST_TYPICAL = 2.0**-4


def pack_model(
    model: Module,
    format: str,
    skip: str | Iterable[str],
    recipe: str | None,
    global_scale: Literal["tensor", "row"],
    activations: str | None,
    progress: bool,
) -> None:
    """`quantize_model`, for a model of no library in particular."""
    traits = packed_format(format)
    formats = (
        [traits] if activations is None else [traits, packed_format(activations, "activations")]
    )
    strictest = max(formats, key=lambda each: each.k_multiple)
    if not isinstance(model, Module) or linear_base(model):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a torch.nn.Module that contains the "
            "layers (mxmm.nn.Linear.from_linear converts a single one)"
        )
    if not isinstance(global_scale, str):
        raise TypeError(
            f"global_scale is a {type(global_scale).__name__}; it must be 'tensor' or 'row'"
        )
    skipped = _skipped(model, skip) | _adapter_parts(model)
    groups, refused = _survey(model, strictest, skipped)
    experts = _survey_experts(model, traits, skipped, refused)
    pack = partial(quantize, format=format, recipe=recipe, global_scale=global_scale)
    # A trial run finds a bad option, or a device that this build cannot serve.
    devices = {dense_weight(model.get_submodule(names[0])).device for names in groups}
    devices |= {dense_projection(model.get_submodule(names[0]), "down").device for names in experts}
    for device in devices | {torch.device("cpu")}:
        pack(torch.ones(1, traits.k_multiple, dtype=torch.float32, device=device))
    if refused:
        warnings.warn(_warning(refused), stacklevel=3)

    _leave_fused_paths(model, {name for group in groups for name in group})
    features = {names[0]: dense_weight(model.get_submodule(names[0])).shape[1] for names in groups}
    partners = {name: group for group in joined_layers(features) for name in group}
    shared: dict[str, Tensor] = {}
    for names in tqdm(
        groups + experts, f"Quantising to {format}", unit="layer", disable=not progress
    ):
        if names in experts:
            pack_experts(model, names, pack)
            continue
        if names[0] in partners and global_scale == "tensor":
            group = partners[names[0]]
            shared |= _shared_scales(
                {n: dense_weight(model.get_submodule(n)) for n in group}, traits
            )
            for name in group:
                del partners[name]
        layers = {name: model.get_submodule(name) for name in names}
        scale = shared.pop(names[0], global_scale)
        weight = pack(dense_weight(layers[names[0]]), global_scale=scale)
        packed = {
            layer: Linear(weight, layer._parameters["bias"], activations=activations).train(
                layer.training
            )
            for layer in layers.values()
        }
        for name, layer in layers.items():
            model.set_submodule(name, packed[layer])


def _shared_scales(weights: dict[str, Tensor], format: Format) -> dict[str, Tensor]:
    """One global scale for all these weights, unless the largest would drown another."""
    if format.scale_dtype not in (None, torch.float8_e4m3fn):
        return {}
    real = {name: weight.detach() for name, weight in weights.items() if not weight.is_meta}
    own = [torch.ops.mxmm._global_scale(weight, format.id, False).cpu() for weight in real.values()]
    if not own:
        return {}
    scale = torch.stack(own).max()
    for weight, alone in zip(real.values(), own, strict=True):
        rows = torch.linalg.vector_norm(weight, dim=1, dtype=torch.float32)
        typical = rows.square().mean().div(weight.shape[1]).sqrt().cpu()
        if scale > 2 * alone and 0 < typical < _LEAST_TYPICAL * scale:
            return {}
    return {name: scale.to(weight.device, copy=True) for name, weight in real.items()}


def _adapter_parts(model: Module) -> set[Module]:
    """The modules that peft added. They are there to be trained, or merged at full precision."""
    parts: set[Module] = set()
    for module in filter(_is_peft, model.modules()):
        for name, child in module.named_children():
            if name not in _WRAPPED_BY_PEFT:
                parts.update(child.modules())
    return parts


def _is_peft(module: Module) -> bool:
    return any(base.__module__.startswith("peft.") for base in type(module).__mro__)


def _skipped(model: Module, skip: str | Iterable[str]) -> set[Module]:
    patterns = list(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else [skip]
    return {module for pattern in patterns for module in matching(model, pattern, "skip").values()}


def matching(model: Module, pattern: object, argument: str) -> dict[str, Module]:
    """The modules, by name, that a pattern from the user's `argument` matches. There are some."""
    if not isinstance(pattern, str):
        raise TypeError(f"{argument} holds a {type(pattern).__name__}; it takes names and patterns")
    modules = dict(model.named_modules(remove_duplicate=False))
    names = [name for name in modules if name and fnmatchcase(f".{name}.", f"*.{pattern}.*")]
    if not names:
        examples = [name for name, m in modules.items() if linear_base(m) or isinstance(m, Linear)]
        raise ValueError(
            f"{argument} pattern {pattern!r} matches no module; the last linear layers are named "
            f"{examples[-3:]}"
        )
    return {name: modules[name] for name in names}


def _survey(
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
        parent: type = type(modules[parent_name])
        if parent is not TransformerEncoderLayer and child in children_read_directly(parent):
            refused[name] = f"its parent, a {parent.__name__}, reads .weight directly"
        elif reason := obstacle(modules[name], format):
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


def _survey_experts(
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
        if any(_is_peft(model.get_submodule(name.rpartition(".")[0])) for name in names):
            reason = "an adapter wraps them, and packed experts take none"
        if module is model:
            reason = "only the experts inside a model can be swapped"
        if reason:
            refused.update({name or "the model": reason for name in names})
        else:
            groups.append(names)
    return groups


def _warning(refused: dict[str, str]) -> str:
    by_reason = defaultdict(list)
    for name, reason in refused.items():
        by_reason[reason].append(name)
    lines = [f"  {', '.join(names)}: {reason}" for reason, names in by_reason.items()]
    return "\n".join(["quantize_model leaves these layers dense (skip= silences this):", *lines])


def _leave_fused_paths(model: Module, swapped: set[str]) -> None:
    """Turns off torch's fused encoder kernel, which takes dense weights, above swapped layers."""
    for name in swapped:
        parts = name.split(".")
        for depth in range(len(parts)):
            ancestor = model.get_submodule(".".join(parts[:depth]))
            if isinstance(ancestor, TransformerEncoderLayer):
                ancestor.activation_relu_or_gelu = 0
            elif isinstance(ancestor, TransformerEncoder):
                ancestor.use_nested_tensor = False
