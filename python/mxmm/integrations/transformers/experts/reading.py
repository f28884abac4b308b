"""Finds a checkpoint's packed experts, in any layout, and the modules that they belong to."""

import copy
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig, PreTrainedModel

from mxmm._checkpoints.dialects import modelopt
from mxmm._checkpoints.scheme import Scheme
from mxmm._checkpoints.stacking import Piece, stack, stacked_parts, with_one_scale
from mxmm._checkpoints.tensors import PER_EXPERT, is_dense
from mxmm._checkpoints.weights import read_weight, redundant
from mxmm._convert.dense_experts import (
    activation_of,
    dense_projection,
    experts_obstacle,
    form_of,
    has_halves,
    is_dense_experts,
)
from mxmm._tensor.qtensor import QTensor
from mxmm.integrations.transformers.matching import check_dense
from mxmm.integrations.transformers.names import Names, spellings
from mxmm.integrations.transformers.source import Checkpoint
from mxmm.nn._experts import PROJECTIONS, with_row_scales

# What files call an expert's gate, up and down projections.
SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))
UNGATED = ("up_proj", "down_proj")

_STACKED = re.compile(r"(.+)\.(?:gate_up|down)(?:_proj)?_(?:blocks|codes|scales)")
# Codes under the key of the dense parameter, and the dialects that store experts so.
_IN_PLACE = re.compile(r"(.+)\.(?:gate_up|up|down)_proj(_scale_inv|_weight_scale)?")
_IN_PLACE_METHODS = (modelopt.METHOD, "fp8", "mxfp8")
_QUANTISED = re.compile(r"experts\..*(weight_scale|_scale_inv|_packed|_blocks|_scales|\.scale$)")


@dataclass
class Found:
    """One module's weights, on the meta device, and what will fill its state dict."""

    weights: dict[str, QTensor]
    state: dict[str, Any]


def refuse_before_download(
    model_class: type[PreTrainedModel], config: PreTrainedConfig, keys: Iterable[str], index: Path
) -> None:
    """Raises if an index lists quantised experts, and none of the model's could hold them."""
    if key := next(filter(_QUANTISED.search, keys), None):
        with torch.device("meta"):
            model = model_class(copy.deepcopy(config))
        reasons = [experts_obstacle(each) for each in model.modules() if is_dense_experts(each)]
        if reasons and all(reasons):
            raise ValueError(f"{index}: {key} {_unfit(reasons[0])}")


class Reader:
    """Takes the packed experts out of `tensors`. `model` is still dense and on the meta device."""

    def __init__(self, model: PreTrainedModel, checkpoint: Checkpoint, names: Names) -> None:
        self.model, self.names, self.state = model, names, model.state_dict()
        self.tensors, self.rules = tensors, rules = checkpoint.tensors, checkpoint.rules
        self.notes, self.origin = checkpoint.notes, checkpoint.origin
        self.unused: list[str] = []
        self.layers: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for key, tensor in tensors.values.items():
            layer, _, suffix = key.rpartition(".")
            self.layers[layer][suffix] = tensor
        self.usage = Counter(suffix for held in self.layers.values() for suffix in held)
        self.suffixes = {suffix for scheme in rules.schemes for suffix in scheme.suffixes}

    def take_all(self) -> dict[str, Found]:
        """By the model's name for the module. The tensors that are left belong elsewhere."""
        telling: dict[str, str] = {}  # for each module in the files, a key that shows it is packed
        for key, tensor in self.tensors.values.items():
            if parts := _STACKED.fullmatch(key):
                telling.setdefault(parts[1], key)
            elif parts := PER_EXPERT.fullmatch(key):
                suffix = parts["suffix"]
                if not is_dense(tensor) if suffix == "weight" else suffix in self.suffixes:
                    telling.setdefault(parts["module"], key)
            elif (parts := _IN_PLACE.fullmatch(key)) and (parts[2] or not is_dense(tensor)):
                telling.setdefault(parts[1], key)
        found = {}
        for prefix, key in telling.items():
            if name := self._locate(prefix):
                if name in found:
                    self.tensors.refuse(key, f"is a second tensor for {name}")
                found[name] = self._take(prefix, name, key)
        self.origin.unused |= self.tensors.set_aside(self.unused)
        for key in self.unused:
            del self.tensors.values[key]
        if found or not self.tensors.mapped:
            self.tensors.unmap_experts()
        return found

    def _locate(self, prefix: str) -> str | None:
        """The model's name for the dense experts that the files call `prefix`, if it has them."""
        key = self.names.in_model(f"{prefix}.down_proj", self.model.base_model_prefix, self.state)
        name = key.final.rpartition(".")[0]
        fits = key.final in self.state and is_dense_experts(self.model.get_submodule(name))
        return name if fits else None

    def _take(self, prefix: str, name: str, key: str) -> Found:
        dense = self.model.get_submodule(name)
        if reason := experts_obstacle(dense):
            self.tensors.refuse(key, _unfit(reason))
        form, spelling = form_of(dense), self._spelling(dense, key)
        found = Found({}, {})
        for projection in PROJECTIONS:
            shape = dense_projection(dense, projection).shape
            if spelling:
                roles = spelling[:-1] if projection == "gate_up" else spelling[-1:]
                weight, parts = self._per_expert(prefix, name, roles, shape, projection == "down")
            else:
                piece = self._stacked(prefix, name, projection, shape, key)
                weight, parts = piece.weight.to("meta"), stacked_parts(self.tensors, piece)
            found.weights[projection] = weight
            found.state |= {f"{projection}_{part}": value for part, value in parts.items()}
            if form.has_bias:
                found.state[f"{projection}_bias"] = self._bias(prefix, name, projection, key)
        return found

    def _spelling(self, dense: Module, key: str) -> tuple[str, ...] | None:
        """What the files call an expert's matrices, if `key` belongs to one of those."""
        one, form = PER_EXPERT.fullmatch(key), form_of(dense)
        if one is None:
            return None
        spellings = SPELLINGS if form.has_gate else (UNGATED,)
        spelling = next((each for each in spellings if one["projection"] in each), None)
        if spelling is None or form.has_bias or not has_halves(activation_of(dense), dense):
            self.tensors.refuse(
                key,
                "belongs to one expert; mxmm reads those only as gate_proj, up_proj and down_proj, "
                "or w1, w3 and w2, and only if they have no biases and gate is not interleaved",
            )
        return spelling

    def _per_expert(
        self, prefix: str, name: str, roles: tuple[str, ...], shape: torch.Size, is_down: bool
    ) -> tuple[QTensor, dict[str, Any]]:
        like = (shape[1] // len(roles), shape[2])
        for role in roles:  # saving undoes the conversions that have seen a key
            self.names.in_model(f"{prefix}.0.{role}.weight", "", {})
        pieces = [
            self._piece(f"{prefix}.{expert}.{role}", f"{name}.{expert}.{role}", like)
            for expert in range(shape[0])
            for role in roles
        ]
        if is_down and self.notes.repeated.intersection(spellings(self.model, name)):
            pieces = [piece._replace(weight=with_one_scale(piece.weight)) for piece in pieces]
        return stack(self.tensors, pieces, shape[0], by_row=not is_down)

    def _piece(self, layer: str, name: str, shape: tuple[int, int]) -> Piece:
        held, names = self.layers[layer], [*spellings(self.model, name), layer]
        schemes = self.rules.candidates(names, ["Linear"])
        suffix = next((each for each in held if each == "weight" or each in self.suffixes), None)
        if suffix is None:
            codes = schemes[0].codes if schemes else "weight"
            self.tensors.refuse(f"{layer}.{codes}", "is missing; the layer has this expert")
        if set(held) == {"weight"} and is_dense(held["weight"]):
            self.tensors.refuse(f"{layer}.weight", "is dense; a layer's experts are all or none")
        scheme, weight = read_weight(self.tensors, f"{layer}.{suffix}", shape, schemes, self.usage)
        self.origin.remember(name, self.tensors, layer, scheme)
        self.unused += [f"{layer}.{suffix}" for suffix in redundant(held, weight)]
        for suffix in scheme.suffixes:
            del self.tensors.values[f"{layer}.{suffix}"]
        return Piece(layer, scheme, self.notes.exact(weight, names))

    def _stacked(
        self, prefix: str, name: str, projection: str, shape: torch.Size, key: str
    ) -> Piece:
        names = [*spellings(self.model, f"{name}.{projection}"), prefix]
        schemes = self.rules.candidates(names, [])
        if is_in_place := _IN_PLACE.fullmatch(key):
            if self.origin.method not in _IN_PLACE_METHODS:
                self.tensors.refuse(
                    key, f"is in a layout of experts that {self.origin.method} lacks"
                )
            parameter = form_of(self.model.get_submodule(name)).key(projection)
            is_turned = self._is_turned(prefix, name)
            schemes = [scheme.beside_parameter(parameter, is_turned) for scheme in schemes]
            key = f"{prefix}.{parameter}"
            if key not in self.tensors.values:
                self.tensors.refuse(key, "is missing; the layer has this weight", is_in_place[0])
        else:
            schemes = [scheme.of_experts(projection) for scheme in schemes if scheme.stacks]
        if len(schemes) == 1:
            scheme: Scheme = schemes[0]
            weight = scheme.read(self.tensors, prefix, shape)
        else:
            scheme, weight = read_weight(self.tensors, key, shape, schemes, self.usage)
        self.origin.remember(f"{name}.{projection}", self.tensors, prefix, scheme)
        for suffix in scheme.suffixes:
            del self.tensors.values[f"{prefix}.{suffix}"]
        if is_in_place and projection == "gate_up":
            weight = with_row_scales(weight)
        return Piece(prefix, scheme, weight)

    def _is_turned(self, prefix: str, name: str) -> bool:
        """Whether the files hold `[E, K, N]`.

        Qwen3-VL's do, though its module doesn't, and transformers takes either. One of its two
        weights may be square, so the other has to decide for both.
        """
        dense = self.model.get_submodule(name)
        form = form_of(dense)
        if form.is_transposed or not self.names.transposes(f"{prefix}.down_proj"):
            return form.is_transposed
        held = self.layers[prefix]
        return any(
            held[key].shape[1:2] != dense.get_parameter(key).shape[1:2]
            for key in map(form.key, PROJECTIONS)
            if key in held
        )

    def _bias(self, prefix: str, name: str, projection: str, beside: str) -> Tensor:
        dense = self.model.get_submodule(name)
        parameter = f"{form_of(dense).key(projection)}_bias"
        own, key = f"{prefix}.{projection}_bias", f"{prefix}.{parameter}"
        key = own if own in self.tensors.values else key
        if key not in self.tensors.values:
            self.tensors.refuse(key, f"is missing; {type(dense).__name__} needs it", beside)
        check_dense(self.tensors, key, dense.get_parameter(parameter), False)
        self.origin.keys[f"{name}.{projection}_bias"] = key
        return self.tensors.values.pop(key)


def _unfit(reason: str | None) -> str:
    return f"quantises experts that mxmm cannot replace: {reason}"
