"""`quantize_model`: swaps a model's dense linear layers for packed ones."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Literal, TypeVar

import torch
from torch.nn import Module, TransformerEncoder, TransformerEncoderLayer
from tqdm.auto import tqdm

from mxmm._checkpoints.method import redirect_saving
from mxmm._formats import Format, packed_format
from mxmm._layers import children_read_directly, dense_weight, linear_base, obstacle
from mxmm._quantize import quantize
from mxmm.nn import Linear

Model = TypeVar("Model", bound=Module)


def quantize_model(
    model: Model,
    format: str,
    *,
    skip: str | Iterable[str] = (),
    recipe: str | None = None,
    global_scale: Literal["tensor", "row"] = "tensor",
    activations: str | None = None,
    progress: bool = True,
) -> Model:
    """Swaps each `torch.nn.Linear` and transformers `Conv1D` for an `mxmm.nn.Linear`, in place.

    One warning names the layers that have to stay dense, and why. Bad arguments raise before
    anything has changed. Each dense weight is released as soon as its layer is swapped.

    Args:
        model: The model, which is also returned.
        format: As in `mxmm.quantize`.
        skip: Patterns for the modules to leave alone. A pattern matches whole parts of a dotted
            name, and may hold shell wildcards: "lm_head", "layers.0", "mlp.*_proj".
        recipe: As in `mxmm.quantize`.
        global_scale: "tensor" or "row", as in `mxmm.quantize`.
        activations: As in `mxmm.linear`.
        progress: Whether to show a progress bar.
    """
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
    groups, refused = _survey(model, strictest, _skipped(model, skip))
    # A trial run finds a bad option, or a device that this build cannot serve.
    devices = {dense_weight(model.get_submodule(names[0])).device for names in groups}
    for device in devices | {torch.device("cpu")}:
        trial = torch.ones(1, traits.k_multiple, dtype=torch.float32, device=device)
        quantize(trial, format, recipe=recipe, global_scale=global_scale)
    if refused:
        warnings.warn(_warning(refused), stacklevel=2)

    _leave_fused_paths(model, {name for group in groups for name in group})
    for names in tqdm(groups, f"Quantising to {format}", unit="layer", disable=not progress):
        layers = {name: model.get_submodule(name) for name in names}
        dense = dense_weight(layers[names[0]])
        weight = quantize(dense, format, recipe=recipe, global_scale=global_scale)
        packed = {
            layer: Linear(weight, layer._parameters["bias"], activations=activations).train(
                layer.training
            )
            for layer in layers.values()
        }
        for name, layer in layers.items():
            model.set_submodule(name, packed[layer])
    if groups:
        redirect_saving(model)
    return model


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
