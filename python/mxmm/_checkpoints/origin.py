"""What a loaded model remembers of its checkpoint, so that saving can give all of it back."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from mxmm._checkpoints import guards
from mxmm._checkpoints.dialects import compressed_tensors, find_config, method_of, native
from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.notes import Notes
from mxmm._checkpoints.scheme import Scheme
from mxmm._checkpoints.tensors import Tensors
from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor


@dataclass(frozen=True)
class Stored:
    """How the files held one packed weight."""

    layer: str
    scheme: Scheme
    layouts: dict[str, tuple[torch.dtype, torch.Size]]  # by suffix

    @classmethod
    def of(cls, tensors: Tensors, layer: str, scheme: Scheme) -> Stored:
        """For the weight that `scheme` reads under the name `layer`."""
        parts = {suffix: tensors.values[f"{layer}.{suffix}"] for suffix in scheme.suffixes}
        return cls(layer, scheme, {key: (part.dtype, part.shape) for key, part in parts.items()})

    def write(self, weight: QTensor, divisor: Tensor | None) -> dict[str, Tensor] | None:
        """The tensors by key, or None if they cannot hold `weight`. `divisor` was in the files."""
        scheme, scales, scale = self.scheme, weight.scales, weight.global_scale
        if (weight.format, scheme.format) == ("fp8_group", "fp8_block") and scales is not None:
            scales = _every(scales, PACKED[scheme.format].block_rows)
            if scales is None:
                return None
        elif weight.format != scheme.format:
            return None
        if scheme.repeats > 1 and scales is not None:
            columns = _every(scales.movedim(-1, 0), scheme.repeats)
            scales = None if columns is None else columns.movedim(0, -1).contiguous()
        parts = {scheme.codes: weight.codes, scheme.scales: scales}
        if scheme.is_turned:
            parts = {key: part.mT.contiguous() for key, part in parts.items() if part is not None}
        if scheme.global_scale and scale is not None:
            rows = scale.cpu().expand(*weight.shape[:-1], 1).reshape(-1, 1)
            count = self.layouts[scheme.global_scale][1].numel()
            scale = _every(rows, len(rows) // count)
            scale = None if scale is None else scale.clone(memory_format=torch.contiguous_format)
            if scale is not None and scheme.divides:
                # Two divisors can have one reciprocal.
                unchanged = divisor is not None and divisor.float().reciprocal() == scale
                scale = divisor if unchanged else scale.reciprocal()
            parts[scheme.global_scale] = scale
        elif scale is not None:
            return None
        written = {}
        for suffix, (dtype, shape) in self.layouts.items():
            part = parts.get(suffix)
            if part is None or part.numel() != shape.numel():
                return None
            written[f"{self.layer}.{suffix}"] = _as(part, dtype).reshape(shape)
        return written


def _every(rows: Tensor, step: int) -> Tensor | None:
    """Every `step`th row, if the rows between them only repeat it."""
    picked = rows[::step]
    return picked if torch.equal(picked.repeat_interleave(step, 0)[: len(rows)], rows) else None


def _as(part: Tensor, dtype: torch.dtype) -> Tensor:
    if part.dtype == torch.uint8:
        return part.view(dtype)
    narrow = part.to(dtype)  # scales that came in 16 bits or fewer, unless they have changed
    return narrow if torch.equal(narrow.float(), part.float()) else part


@dataclass
class Origin:
    """Layers and tensors are under the model's names, but for `unused`, which has none."""

    method: str
    entries: dict[str, Any]  # of config.json that describe the quantisation, by dotted path
    own: dict[str, Any] | None  # ModelOpt's file
    is_ours: bool  # a new description would say all that this one does
    earlier: dict[str, Any] | None  # `description`, from before a save that changed the dialect
    weights: dict[str, Stored] = field(default_factory=dict)
    divisors: dict[str, Tensor] = field(default_factory=dict)
    joined: dict[str, int] = field(default_factory=dict)  # layers made of several: `name.0` and on
    keys: dict[str, str] = field(default_factory=dict)  # of dense tensors that were only renamed
    unused: dict[str, Tensor] = field(default_factory=dict)
    has_adapter: bool = False  # in the same folder

    @classmethod
    def of(cls, config: Entry, own: Entry, notes: Notes) -> Origin:
        """For config.json and ModelOpt's `own` file. Reading the tensors fills in the rest."""
        method, found = method_of(config, own), find_config(config)
        entries = {found.key: guards.unguarded(found.of(dict))} if found else {}
        if notes.entry:
            is_ours = not notes.entry["kept"]
        elif method == compressed_tensors.METHOD:
            is_ours = compressed_tensors.says_only_weights(found.value)
        else:
            is_ours = method == native.METHOD
        earlier = notes.entry["source"]
        return cls(method, entries, own.value, is_ours, earlier.of(dict) if earlier else None)

    def remember(self, name: str, tensors: Tensors, layer: str, scheme: Scheme) -> None:
        """Notes that the model's weight `name` is the files' `layer`."""
        self.weights[name] = Stored.of(tensors, layer, scheme)
        if scheme.divides:
            self.divisors[name] = tensors.values[f"{layer}.{scheme.global_scale}"].clone()

    @property
    def description(self) -> dict[str, Any] | None:
        """What the producer's configs said, by the name of each."""
        if self.is_ours:
            return self.earlier
        return self.entries | ({"hf_quant_config": self.own} if self.own else {})

    @property
    def kv_cache(self) -> dict[str, Any]:
        """The entries of those that describe a quantised KV cache."""
        configs = [each.get("quantization", each) for each in (self.description or {}).values()]
        members = (member for config in configs for member in config.items())
        return {key: value for key, value in members if key.startswith("kv_cache") and value}

    @property
    def kv_cache_scheme(self) -> dict[str, Any] | None:
        """That entry in compressed-tensors' terms, where it has them."""
        scheme = self.kv_cache.get("kv_cache_scheme")
        return scheme if isinstance(scheme, dict) else None
