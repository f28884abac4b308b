"""transformers names many models' modules differently from their files. This follows its rules."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


class Name(NamedTuple):
    """What becomes of a key. If `converted`, its tensor is also cut, joined or permuted."""

    renamed: str  # before any conversion
    final: str
    converted: bool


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

    def in_file(self, key: str) -> Name:
        """For a model's `key`."""
        final, converter = rename_source_key(key, self.renamings, self.converters, reverse=True)
        return Name(key, final, converter is not None)
