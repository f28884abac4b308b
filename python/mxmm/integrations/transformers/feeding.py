"""Loads a packed checkpoint whose files transformers has opened itself, as after `register`.

transformers then places only what comes out of its conversions. So one small tensor of each packed
module is renamed to pass through one of ours, which hands over all of that module's instead.
"""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import Transpose, WeightConverter, WeightRenaming

from mxmm._checkpoints.notes import SAVED
from mxmm._checkpoints.tensors import Tensors
from mxmm.integrations.transformers.job import Job, is_kept_wide
from mxmm.integrations.transformers.source import Source, forget_files

# Keys that no model's own renamings match.
_TAKEN, _TICKET = "mxmm_taken", "mxmm_ticket_"


class FedJob(Job):
    """Its checkpoint is known only once transformers has found the files."""

    def __init__(self) -> None:
        pass

    def prepare(self, model: PreTrainedModel, dtype: torch.dtype, files: list[str]) -> None:
        if not files or not all(str(file).endswith(".safetensors") for file in files):
            raise ValueError("mxmm loads packed weights only from a checkpoint's safetensors files")
        tensors = Tensors(Path(files[0]), mapped=True)
        for file in files:
            tensors.add(Path(file))
        in_files = set(tensors.values)
        super().__init__(Source(str(Path(files[0]).parent), {}).open(tensors), SAVED, None)
        super().prepare(model, dtype, files)
        self.dtype = dtype
        forget_files(model.config)

        self._issue_tickets(in_files)
        ignored = {*(model._keys_to_ignore_on_load_unexpected or ()), _TAKEN}
        vars(model)["_keys_to_ignore_on_load_unexpected"] = ignored

    def _issue_tickets(self, in_files: set[str]) -> None:
        self.renamed = dict.fromkeys(in_files - self.found.keys, _TAKEN)
        self.tickets: dict[str, dict[str, Any]] = {}
        stored = {}
        for name, weight in self.checkpoint.origin.weights.items():
            module = name
            while module not in self.packed:  # an expert's matrix, or a projection of all
                module = module.rpartition(".")[0]
            stored[module] = weight
        for module, tensors in self.packed.items():
            # transformers loads a key that the model has as it is, unless it becomes another such.
            alike = in_files & tensors.keys()
            if len(alike) == len(tensors):
                for key in alike:
                    del self.renamed[key]
                continue
            ticket, weight = f"{_TICKET}{len(self.tickets)}", stored[module]
            smallest = f"{weight.layer}.{weight.scheme.suffixes[-1]}"
            self.renamed |= dict.fromkeys([smallest, *alike], ticket)
            self.tickets[ticket] = tensors

    def conversions(self, usual: list[Any]) -> list[Any]:
        return [_Renaming(self.renamed), _Exchange(self.tickets, self.expected), *usual]

    def finish(self, model: PreTrainedModel) -> None:
        """Also casts the dense tensors that transformers did not, for having been renamed."""
        super().finish(model)
        for key, parameter in model.named_parameters():
            if key in self.found.dense or key not in self.state:
                wide = is_kept_wide(model, key, self.dtype)
                dtype = torch.float32 if wide else self.expected[key].dtype
                if parameter.is_floating_point() and parameter.dtype != dtype:
                    parameter.data = parameter.data.to(dtype)


class _Renaming(WeightRenaming):
    """By a table, since a pattern for each of some 100,000 keys would take minutes."""

    def __init__(self, table: dict[str, str]) -> None:
        super().__init__(_TAKEN, _TAKEN)
        self.table = table

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (self.table[source_key], _TAKEN) if source_key in self.table else (source_key, None)


class _Exchange(WeightConverter):
    """Takes a ticket, which transformers has put on the module's device, for the real tensors."""

    def __init__(self, tickets: dict[str, dict[str, Any]], expected: dict[str, Tensor]) -> None:
        super().__init__(_TICKET, _TICKET, [Transpose()])  # it must have an operation
        self.tickets, self.expected = tickets, expected

    def __deepcopy__(self, memo: dict[int, Any]) -> "_Exchange":
        return _Exchange(self.tickets, self.expected)

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        if source_key not in self.tickets:
            return source_key, None
        return next(iter(self.tickets[source_key])), _TICKET

    def convert(self, layer_name: str, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        device = self.materialize_tensors()[_TICKET][0].device
        tensors = next(each for each in self.tickets.values() if layer_name in each)
        return {k: value[...].to(device, self.expected[k].dtype) for k, value in tensors.items()}
