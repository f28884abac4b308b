"""Chooses the dialect to save a model in, and spells the model's tensors in it."""

import copy
from collections import defaultdict
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from mxmm._checkpoints.dialects import compressed_tensors, gpt_oss, native, quark
from mxmm._checkpoints.origin import Origin
from mxmm._checkpoints.scheme import Group, Scheme
from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor
from mxmm.integrations.transformers.experts.reading import SPELLINGS, UNGATED
from mxmm.integrations.transformers.experts.writing import Writer, apart
from mxmm.integrations.transformers.names import Names
from mxmm.nn._dense import dense_weight, linear_base
from mxmm.nn._experts import Experts
from mxmm.nn._layer import PackedLayer
from mxmm.nn._variants import SmoothedLinear


class Contents:
    """A model's state dict, taken apart into packed `linears`, `experts` and `dense` tensors."""

    def __init__(self, model: PreTrainedModel, state: dict[str, Tensor]) -> None:
        self.model = model
        self.linears: dict[str, QTensor] = {}
        self.activations: dict[str, str | None] = {}
        for name, layer in model.named_modules(remove_duplicate=False):
            if isinstance(layer, PackedLayer):
                self.linears[name] = layer._take_weights(state, f"{name}.")["weight"]
            if isinstance(layer, PackedLayer | Experts):
                self.activations[name] = layer.activations
        self.experts = Writer(model, state)
        for key in model._keys_to_ignore_on_save or ():
            state.pop(key, None)
        # Under the files' names, transformers would no longer know which these are.
        self.dense: dict[str, Tensor] = remove_tied_weights_from_state_dict(state, model)

        with torch.device("meta"):
            built = type(model)(copy.deepcopy(model.config))
        modules = built.named_modules(remove_duplicate=False)
        self.places = {name: layer for name, layer in modules if linear_base(layer)}
        for name, weight in self.linears.items():
            if name not in self.places or dense_weight(self.places[name]).shape != weight.shape:
                raise ValueError(
                    f"{type(model).__name__} has no linear layer {name} of shape "
                    f"{list(weight.shape)}, so from_pretrained could not load it"
                )
        self.experts.check(built)
        self.loading, self.published = Names.for_loading(built, None), Names.for_saving(built)


@dataclass
class Layout:
    """What goes into the files."""

    method: str | None  # None if nothing is packed
    tensors: dict[str, Tensor]  # by the files' keys
    entries: dict[str, Any] = field(default_factory=dict)  # of config.json, by dotted path
    own: dict[str, Any] | None = None  # ModelOpt's file
    weights: dict[str, tuple[Scheme, QTensor]] = field(default_factory=dict)  # by the model's names
    pieces: list[str] = field(default_factory=list)  # those of `weights` that are part of a layer
    is_kept: bool = False  # the dialect and its config are those of the loaded checkpoint
    has_usual_keys: bool = True
    repeated: list[str] = field(default_factory=list)


def as_loaded(contents: Contents, origin: Origin) -> Layout | None:
    """The loaded checkpoint with the model's present values, unless its config has become false."""
    weights = dict(contents.linears)
    for name in origin.joined.keys() & weights.keys():
        whole = weights.pop(name)
        rows = whole.shape[0] // origin.joined[name]
        for place in range(origin.joined[name]):
            weights[f"{name}.{place}"] = apart(whole[place * rows : (place + 1) * rows])
    for name, held in contents.experts.weights.items():
        spelling = next(
            (s for s in (*SPELLINGS, UNGATED) if f"{name}.0.{s[0]}" in origin.weights), None
        )
        if spelling:
            weights |= contents.experts.matrices(name, spelling)
        else:
            weights |= {f"{name}.{projection}": weight for projection, weight in held.items()}
    if not weights or weights.keys() != origin.weights.keys():
        return None
    dense = dict(contents.dense)
    tensors = {origin.keys[key]: dense.pop(key) for key in contents.dense if key in origin.keys}
    for name, weight in weights.items():
        written = origin.weights[name].write(weight, origin.divisors.get(name))
        if written is None:
            return None
        tensors |= written
    tensors |= revert_weight_conversion(contents.model, dense)
    entries = copy.deepcopy(origin.entries)
    if origin.method == compressed_tensors.METHOD:
        for name in contents.linears.keys() - origin.joined.keys():
            for config in entries.values():
                compressed_tensors.name_output_layer(config, origin.weights[name].scheme, name)
    schemes = {name: (origin.weights[name].scheme, weight) for name, weight in weights.items()}
    pieces = [name for name in weights if name.rpartition(".")[0] in origin.joined]
    return Layout(origin.method, tensors, entries, origin.own, schemes, pieces, is_kept=True)


def anew(contents: Contents, original: bool, other_dense: list[str]) -> Layout:
    """In the first dialect that can hold every weight, and if asked under the `original` keys.

    `other_dense` are layers in the files that the model lacks.
    """
    model, experts, state = contents.model, contents.experts, dict(contents.dense)
    if not contents.linears and not experts.layers:
        return Layout(None, revert_weight_conversion(model, state) if original else state)
    names = Names.for_saving(model)
    dialect, matrices = experts.lay_out(_dialect(contents), bool(contents.linears), original, names)
    weights = {name: (dialect.scheme_of(w), w) for name, w in (contents.linears | matrices).items()}
    rename = original and all(_moves_whole(names, name, each[0]) for name, each in weights.items())

    def aliases(layer: str) -> list[str]:
        """Some readers match a config against the model's names, and some against the file's."""
        key = names.in_file(f"{layer.replace('.*.', '.0.')}.weight").final
        in_file = key.rpartition(".")[0] if rename else layer
        return list(dict.fromkeys([layer, in_file.replace("experts.0.", "experts.*.")]))

    layers: dict[tuple[Scheme, str | None, bool], list[str]] = defaultdict(list)
    for name, (scheme, weight) in weights.items():
        state |= {f"{name}.{key}": part for key, part in dialect.write(scheme, weight).items()}
        if name in matrices:
            module, expert, role = name.rsplit(".", 2)
            layers[scheme, None, True] += aliases(f"{module}.*.{role}") if expert == "0" else []
        else:
            layers[scheme, _declared(contents, name), False] += aliases(name)
    for name, weight in {} if matrices else experts.stacked().items():
        scheme = dialect.scheme_of(weight)
        weights[name] = scheme, weight
        layers[scheme, None, False].append(name)
        for suffix, part in dialect.write(scheme, weight).items():
            state[name + suffix.removeprefix("weight")] = part
        if dialect is gpt_oss and f"{name}_bias" in state:
            state[f"{name}_proj_bias"] = state.pop(f"{name}_bias")

    others = [name for name in contents.places if name not in weights]
    others += experts.others(dialect, names)
    groups = [Group(key[0], held, key[1], key[2]) for key, held in layers.items()]
    config = dialect.describe(
        groups, [*(a for name in others for a in aliases(name)), *other_dense]
    )
    return Layout(
        dialect.METHOD,
        revert_weight_conversion(model, state) if rename else state,
        {"quantization_config": config},
        weights=weights,
        has_usual_keys=not original or (rename and experts.keep_their_names(contents.published)),
        repeated=experts.repeated() if matrices else [],
    )


def _dialect(contents: Contents) -> ModuleType:
    if any(isinstance(each, SmoothedLinear) for each in contents.model.modules()):
        return native  # the readers of the others would pass over the input's scales
    # No other dialect says along which axis a Conv1D's weight is packed.
    if all(linear_base(contents.places[name]) is torch.nn.Linear for name in contents.linears):
        for dialect in (compressed_tensors, quark):
            if all(map(dialect.scheme_of, contents.linears.values())):
                return dialect
    return native


def _declared(contents: Contents, layer: str) -> str | None:
    """A layer's `activations`, unless its last block is short, which other readers refuse."""
    activations = contents.activations[layer]
    if activations == "auto":  # other readers would round in every call
        return None
    is_whole = (
        activations and contents.linears[layer].shape[1] % max(PACKED[activations].block, 1) == 0
    )
    return activations if is_whole else None


def _moves_whole(names: Names, layer: str, scheme: Scheme) -> bool:
    """Whether a layer's tensors would all be renamed alike, and none cut or joined."""
    places = set()
    for suffix in {"weight", *scheme.suffixes}:
        _, key, converted = names.in_file(f"{layer}.{suffix}")
        if converted or not key.endswith(f".{suffix}"):
            return False
        places.add(key.removesuffix(suffix))
    return len(places) == 1
