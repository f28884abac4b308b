"""transformers names many models' modules differently from their files. This follows its rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    Transpose,
    WeightConverter,
    WeightRenaming,
    rename_source_key,
)


class Name(NamedTuple):
    """What becomes of a key. If `converted`, its tensor is also cut, joined or permuted."""

    renamed: str  # before any conversion
    final: str
    converted: bool


def spellings(model: PreTrainedModel, name: str) -> list[str]:
    """What a module is called in `model`, and in the same model with or without its head."""
    prefix = f"{model.base_model_prefix}."
    return list(dict.fromkeys([name, name.removeprefix(prefix), prefix + name]))


class Names:
    """Translates keys between a checkpoint and a model."""

    def __init__(self, transforms: Sequence[Any]) -> None:
        self.transforms = transforms
        self.renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self.converters = [each for each in transforms if isinstance(each, WeightConverter)]

    @classmethod
    def for_loading(cls, model: PreTrainedModel, key_mapping: dict[str, str] | None) -> "Names":
        """Those that `model` would apply to a checkpoint."""
        return cls(get_model_conversion_mapping(model, key_mapping))

    @classmethod
    def for_saving(cls, model: PreTrainedModel) -> "Names":
        """The reverse of those that `model` was loaded with."""
        used = getattr(model, "_weight_conversions", None)
        if used is None:
            used = get_model_conversion_mapping(model, add_legacy=False)
        return cls([each.reverse_transform() for each in reversed(used)])

    def in_model(self, key: str, prefix: str, state: dict[str, Any]) -> Name:
        """For a checkpoint's `key`, in a model with this `base_model_prefix` and state dict."""
        renamed, _ = rename_source_key(key, self.renamings, [])
        final, converter = rename_source_key(renamed, [], self.converters, prefix, state)
        if final not in state and key in state:
            return Name(key, key, False)
        return Name(renamed, final, converter is not None)

    def stacks(self, experts: str) -> bool:
        """Whether loading joins a matrix for each expert into the weights of this module."""
        keys = (f"{experts}.0.{role}.weight" for role in ("down_proj", "w2"))
        return any(self.in_model(key, "", {}).converted for key in keys)

    def transposes(self, key: str) -> bool:
        """Whether loading may transpose the tensor under a checkpoint's `key`."""
        return any(isinstance(step, Transpose) for step in self._conversion(key)[0])

    def place_in_rows(self, key: str) -> tuple[int, int] | None:
        """Which of how many it is, if loading only puts this tensor's rows below others'."""
        steps, place, count = self._conversion(key)
        joins = len(steps) == 1 and type(steps[0]) is Concatenate and steps[0].dim == 0
        return (place, count) if joins and count > 1 else None

    def _conversion(self, key: str) -> tuple[list[Any], int, int]:
        """The steps that `key` goes through, its place among their sources, and their number."""
        renamed, _ = rename_source_key(key, self.renamings, [])
        for converter in self.converters:
            if pattern := converter.rename_source_key(renamed)[1]:
                sources = converter.source_patterns
                return converter.operations, sources.index(pattern), len(sources)
        return [], 0, 0

    def in_file(self, key: str) -> Name:
        """For a model's `key`."""
        final, converter = rename_source_key(key, self.renamings, self.converters, reverse=True)
        return Name(key, final, converter is not None)
