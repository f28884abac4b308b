"""What a checkpoint's configs and headers say, before vLLM has fetched any weight."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor

from mxmm._checkpoints import guards
from mxmm._checkpoints.dialects import modelopt, read_rules
from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.notes import Notes
from mxmm._checkpoints.scheme import Rules, Scheme
from mxmm._checkpoints.tensors import CONFIG, INDEX, PER_EXPERT, Tensors, is_dense
from mxmm._checkpoints.weights import CALIBRATION, INPUT_SCALES, read_weight, redundant
from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor

CACHE_SCALE = re.compile(r"\.(([qkv]|kv)_scale|[qkv]_proj\.output_scale)$")

_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "U8": torch.uint8,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F4": torch.float4_e2m1fn_x2,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "BOOL": torch.bool,
}
_REPEATED = ("weight_zero_point", "weight_shape")
_MATRICES = {"weight", "weight_packed", "weight_codes"}
_STACKED = re.compile(r"(gate_up|up|down)(_proj)?(_blocks|_codes)?")
_LATER_EXPERT = re.compile(r"experts\.[1-9]\d*\.")


@dataclass(frozen=True)
class Stored:
    """How the files hold a packed weight. It can be read once all of `suffixes` have come."""

    scheme: Scheme
    shape: tuple[int, ...]
    extras: tuple[str, ...] = ()

    @property
    def suffixes(self) -> list[str]:
        return [*self.scheme.suffixes, *self.extras]


class Files:
    """A checkpoint's packed `weights` and `experts`, under the files' names for their layers."""

    def __init__(
        self, name: str, json: Callable[[str], Any], headers: Callable[[], dict[str, Any]]
    ) -> None:
        self.name = name
        self.config, self.own = (Entry(json(f), f"{name}/{f}") for f in (CONFIG, modelopt.CONFIG))
        if not self.config:
            raise ValueError(f"{name} has no {CONFIG}; mxmm serves only transformers' layout")
        if guards.named_weights(self.config):
            self.config[guards.WEIGHTS_KEY].refuse(
                "vLLM would not look there. If a save was cut short, load the folder with "
                "mxmm.from_pretrained and save it again"
            )
        self.architecture = str(next(iter(self.config["architectures"].value or ()), ""))
        self.notes, rules = Notes(self.config), self.rules()
        # The first expert stands for the others, of which there may be tens of thousands.
        self.layers: dict[str, dict[str, tuple[torch.dtype, list[int]]]] = defaultdict(dict)
        found = headers()  # of every file in a folder, so also of a second copy in another layout
        listed = (json(INDEX) or {}).get("weight_map", found)
        for key, header in found.items():
            if key in listed and key != "__metadata__" and not _LATER_EXPERT.search(key):
                layer, _, suffix = key.rpartition(".")
                self.layers[layer][suffix] = _layout(header)
        if not self.layers:
            raise ValueError(f"found no safetensors file of {name}; mxmm needs their headers")
        self.waiting: list[tuple[str, Tensor]] = []
        self.weights: dict[str, Stored] = {}
        self.experts: set[str] = set()
        self._survey(rules)
        self._check_dense_experts(found.keys() & listed.keys())
        if not (self.weights or self.experts):
            raise ValueError(
                f"{name} has no packed weights; serve it without --quantization mxmm, or quantise "
                "it with mxmm and save it first"
            )
        keys = (f"{layer}.{suffix}" for layer, held in self.layers.items() for suffix in held)
        self.has_cache_scales = any(map(CACHE_SCALE.search, keys))
        self.names = {layer: layer for layer in (*self.weights, *self.experts)}

    def rules(self) -> Rules:
        """They are not kept, since they cannot be pickled."""
        return read_rules(self.config, self.own)

    def add_names(self, *renamings: Callable[[str], str | None]) -> None:
        """Lets `names` also lead from what each function makes of a name to the files' own."""
        for name, layer in list(self.names.items()):
            for rename in renamings:
                if key := rename(f"{name}.qweight"):  # a suffix that no mapper changes
                    self.names.setdefault(key.removesuffix(".qweight"), layer)

    def tensors(self, layer: str, parts: dict[str, Tensor], waits: bool = False) -> Tensors:
        values = {f"{layer}.{suffix}": part for suffix, part in parts.items()}
        waiting = self.waiting if waits else None
        return Tensors(Path(self.name), mapped=False, values=values, waiting=waiting)

    def refuse(self, key: str, problem: str) -> NoReturn:
        raise ValueError(f"{self.name}: {key} {problem}")

    def read(self, layer: str, stored: Stored, parts: dict[str, Tensor]) -> QTensor:
        """The weight that the tensors `parts` make. `check_scales` must follow."""
        weight = stored.scheme.read(self.tensors(layer, parts, waits=True), layer, stored.shape)
        for suffix in {*parts} & {*_REPEATED} - {*redundant(parts, weight)}:
            self.refuse(
                f"{layer}.{suffix}", "would change the weight, and mxmm has no place for it"
            )
        return self.notes.exact(weight, [layer])

    def check_scales(self) -> None:
        """Raises if a weight that `read` gave has a global scale of Inf or NaN."""
        self.tensors("", {}, waits=True).check_waiting()

    def stored(self, layer: str, schemes: list[Scheme], shape: Sequence[int]) -> Stored:
        """Which of `schemes` a weight of this shape is in. Raises as `from_pretrained` would."""
        parts = self._stand_ins(layer)
        present = [each for scheme in schemes for each in scheme.suffixes if each in parts]
        key = f"{layer}.{present[0] if present else next(iter(parts))}"
        scheme, _ = read_weight(self.tensors(layer, parts), key, shape, schemes, Counter())
        return Stored(scheme, tuple(shape))

    def matrix(self, layer: str, rules: Rules, extras: Sequence[str] = ()) -> Stored:
        """The weight of a linear layer or of one expert, whose shape its codes give."""
        held, schemes = self.layers[layer], rules.candidates([layer], ["Linear"])
        shapes: dict[tuple[int, int], list[Scheme]] = defaultdict(list)
        for scheme in schemes:
            if len(shape := held.get(scheme.codes, (None, []))[1]) == 2:
                shapes[shape[0], PACKED[scheme.format].columns(shape[1])].append(scheme)
        errors = []
        for guess, some in (shapes or {(0, 0): schemes}).items():
            try:
                found = self.stored(layer, some, guess)
            except ValueError as error:
                errors.append(error)
                continue
            extras = [each for each in (*extras, *_REPEATED) if each in held]
            for suffix in held.keys() - {*found.suffixes, *extras, "bias"}:
                if not CALIBRATION.search(f"{layer}.{suffix}"):
                    self.refuse(f"{layer}.{suffix}", "could change the result, and has no place")
            return Stored(found.scheme, found.shape, tuple(extras))
        raise errors[0]

    def _stand_ins(self, layer: str) -> dict[str, Tensor]:
        """Tensors like the layer's, of one element each, which is a valid scale."""
        return {
            suffix: torch.full((dtype.itemsize,), 60, dtype=torch.uint8, device="cpu")
            .view(dtype)[0]
            .expand(shape)
            for suffix, (dtype, shape) in self.layers[layer].items()
        }

    def _survey(self, rules: Rules) -> None:
        for layer in self.layers:
            codes = {each for each, part in self._stand_ins(layer).items() if not is_dense(part)}
            if any(map(_STACKED.fullmatch, codes)):
                self.experts.add(layer)
            elif codes & _MATRICES:
                if one := PER_EXPERT.fullmatch(f"{layer}.weight"):
                    self.experts.add(one["module"])
                else:
                    self.weights[layer] = self.matrix(layer, rules, [INPUT_SCALES])

    def _check_dense_experts(self, keys: Iterable[str]) -> None:
        """vLLM stacks their matrices, and takes the stack for loaded once any of them has come."""
        held: dict[str, set[tuple[int, str]]] = defaultdict(set)
        for one in filter(None, map(PER_EXPERT.fullmatch, keys)):
            if one["suffix"] == "weight" and one["module"] not in self.experts:
                held[one["module"]].add((int(one[0].split(".")[-3]), one["projection"]))
        for module, matrices in held.items():
            experts, projections = zip(*matrices, strict=True)
            needed = itertools.product(range(max(experts) + 1), set(projections))
            for expert, projection in sorted({*needed} - matrices):
                self.refuse(f"{module}.{expert}.{projection}.weight", "is missing")


def is_codes(suffix: str, tensor: Tensor) -> bool:
    """Whether a tensor whose key ends so holds the codes of a packed weight."""
    return not is_dense(tensor) and (suffix in _MATRICES or bool(_STACKED.fullmatch(suffix)))


def _layout(header: dict[str, Any]) -> tuple[torch.dtype, list[int]]:
    dtype, shape = _DTYPES.get(header["dtype"], torch.int64), list(header["shape"])
    if dtype == torch.float4_e2m1fn_x2:  # safetensors counts codes, and torch bytes
        shape[-1] //= 2
    return dtype, shape
