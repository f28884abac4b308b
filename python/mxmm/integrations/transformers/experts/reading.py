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
from transformers import PreTrainedConfig, PreTrainedModel

from mxmm._checkpoints.scheme import Scheme
from mxmm._checkpoints.stacking import Piece, stack, with_one_scale
from mxmm._checkpoints.tensors import PER_EXPERT, is_dense
from mxmm._checkpoints.weights import read_weight, redundant
from mxmm._convert.dense_experts import (
    activation_of,
    dense_projection,
    experts_obstacle,
    is_dense_experts,
)
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.state import saved_parts
from mxmm.integrations.transformers.matching import check_dense
from mxmm.integrations.transformers.names import Names, spellings
from mxmm.integrations.transformers.source import Checkpoint
from mxmm.nn._experts import PROJECTIONS

# What files call an expert's gate, up and down projections.
SPELLINGS = (("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2"))

_STACKED = re.compile(r"(.+)\.(?:gate_up|down)(?:_proj)?_(?:blocks|codes|scales)")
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
            elif _QUANTISED.search(key) and self._locate(key.rpartition(".")[0]):
                self.tensors.refuse(
                    key, "is in a layout of experts that mxmm reads only for gpt-oss's own MXFP4"
                )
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
        one = PER_EXPERT.fullmatch(key)
        spelling = next((each for each in SPELLINGS if one and one["projection"] in each), None)
        if one and (spelling is None or dense.has_bias or activation_of(dense) != "swiglu"):
            self.tensors.refuse(
                key,
                "belongs to one expert; mxmm reads those only as gate_proj, up_proj and down_proj, "
                "or w1, w3 and w2, of SwiGLU without biases",
            )
        found = Found({}, {})
        for projection in PROJECTIONS:
            shape = dense_projection(dense, projection).shape
            if spelling:
                roles = spelling[:2] if projection == "gate_up" else spelling[2:]
                weight, parts = self._per_expert(prefix, name, roles, shape)
                filling = {f"{projection}_{part}": value for part, value in parts.items()}
            else:
                weight = self._stacked(prefix, name, projection, shape, key)
                weight, filling = weight.to("meta"), saved_parts(weight, projection)
            found.weights[projection] = weight
            found.state |= filling
            if dense.has_bias:
                found.state[f"{projection}_bias"] = self._bias(prefix, name, projection, key)
        return found

    def _per_expert(
        self, prefix: str, name: str, roles: tuple[str, ...], shape: torch.Size
    ) -> tuple[QTensor, dict[str, Any]]:
        like = (shape[1] // len(roles), shape[2])
        for role in roles:  # saving undoes the conversions that have seen a key
            self.names.in_model(f"{prefix}.0.{role}.weight", "", {})
        pieces = [
            self._piece(f"{prefix}.{expert}.{role}", f"{name}.{expert}.{role}", like)
            for expert in range(shape[0])
            for role in roles
        ]
        if len(roles) == 1 and self.notes.repeated.intersection(spellings(self.model, name)):
            pieces = [piece._replace(weight=with_one_scale(piece.weight)) for piece in pieces]
        return stack(self.tensors, pieces, shape[0])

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
    ) -> QTensor:
        schemes = [
            scheme.of_experts(projection)
            for scheme in self.rules.candidates(spellings(self.model, f"{name}.{projection}"), [])
            if scheme.stacks
        ]
        if len(schemes) == 1:
            scheme: Scheme = schemes[0]
            weight = scheme.read(self.tensors, prefix, shape)
        else:
            scheme, weight = read_weight(self.tensors, key, shape, schemes, self.usage)
        self.origin.remember(f"{name}.{projection}", self.tensors, prefix, scheme)
        for suffix in scheme.suffixes:
            del self.tensors.values[f"{prefix}.{suffix}"]
        return weight

    def _bias(self, prefix: str, name: str, projection: str, beside: str) -> Tensor:
        dense = self.model.get_submodule(name)
        own, key = f"{prefix}.{projection}_bias", f"{prefix}.{projection}_proj_bias"
        key = own if own in self.tensors.values else key
        if key not in self.tensors.values:
            self.tensors.refuse(key, f"is missing; {type(dense).__name__} needs it", beside)
        check_dense(self.tensors, key, dense.get_parameter(f"{projection}_proj_bias"), False)
        self.origin.keys[f"{name}.{projection}_bias"] = key
        return self.tensors.values.pop(key)


def _unfit(reason: str | None) -> str:
    return f"quantises experts that mxmm cannot replace: {reason}"
