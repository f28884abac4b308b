"""Packs a checkpoint into a new folder, in memory that doesn't grow with the model.

The dialect and the config depend on every layer, so nothing final can be written before the last.
Each packed weight therefore goes to a scratch file at once, and the model holds a map of that. It
is then saved as any other is, and the pages are let go after each shard.
"""

import dataclasses
import json
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm.auto import tqdm
from transformers import GenerationConfig, PreTrainedModel

from mxmm._checkpoints.tensors import CONFIG, INDEX
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.settings import Settings
from mxmm.integrations.arrivals import release_pages
from mxmm.integrations.transformers.load import load_dense
from mxmm.integrations.transformers.packing import PackingJob
from mxmm.integrations.transformers.quantizer import PackedConfig
from mxmm.integrations.transformers.save import save
from mxmm.integrations.transformers.source import Source


class _Failed(BaseException):
    """Carries an error past transformers, which would note it and go on through the whole model."""


class _SpillingJob(PackingJob):
    """Quantises on `device`, and keeps the results in files in `scratch`."""

    def __init__(self, settings: Settings, device: torch.device, scratch: Path, bar: Any) -> None:
        super().__init__(settings)
        self.device, self.scratch, self.bar = device, scratch.resolve(), bar
        self.spilled: set[str] = set()

    def prepare(self, model: PreTrainedModel, dtype: torch.dtype, files: list[str]) -> None:
        super().prepare(model, dtype, files)
        packer: Any = self.arrivals.packer
        packer.quantize = partial(self._quantize, packer.quantize)
        self.bar.reset(len(self.arrivals.keys))

    def convert(  # type: ignore[override, unused-ignore]
        self, input_dict: dict[str, Any], missing_keys: set[str], **kwargs: Any
    ) -> dict[str, Tensor]:
        count = len(input_dict.keys() & self.arrivals.keys)
        try:
            results = super().convert(input_dict, missing_keys, **kwargs)
        except Exception as error:
            raise _Failed from error
        self.bar.update(count)
        return results

    def _quantize(self, quantize: Callable[..., QTensor], dense: Tensor, **given: Any) -> QTensor:
        given = {name: scale.to(self.device) for name, scale in given.items()}
        weight = quantize(dense.to(self.device), **given).to("cpu")
        parts = {name: part for name, part in weight._parts().items() if name != "global_scale"}
        file = self.scratch / f"{len(self.spilled)}.safetensors"
        save_file(parts, file)
        self.spilled.add(str(file))
        mapped: dict[str, Any] = load_file(file)
        return dataclasses.replace(weight, **mapped)


def load_into(
    scratch: Path, source: Source, settings: Settings, device: torch.device, **options: Any
) -> tuple[PreTrainedModel, set[str]]:
    """The packed model, and the files that its tensors are maps of."""
    with tqdm(desc=f"Quantising to {settings.format}", disable=None) as bar:
        job = _SpillingJob(settings, device, scratch, bar)
        options |= {"quantization_config": PackedConfig(job), "device_map": "cpu"}
        try:
            model, _ = load_dense(source, options)
        except _Failed as failure:
            raise failure.__cause__ or failure from None
    return model, job.spilled | job.arrivals.files


def save_in_shards(
    model: PreTrainedModel, folder: Path, shard_bytes: int, mapped: set[str]
) -> None:
    """`save_pretrained`, but of the `mapped` files only one shard's pages are ever in memory."""

    def write(tensors: dict[str, Tensor], staging: Path) -> None:
        split = split_torch_state_dict_into_shards(tensors, max_shard_size=shard_bytes)
        for name, keys in tqdm(split.filename_to_tensors.items(), "Writing", disable=None):
            release_pages(mapped)
            shard = {key: tensors[key].contiguous() for key in keys}
            save_file(shard, staging / name, {"format": "pt"})
            shutil.copymode(staging / CONFIG, staging / name)  # safetensors lets only its owner in
        release_pages(mapped)
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (staging / INDEX).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")

    if not model.can_generate():
        save(model, str(folder), True, {}, write)
        return
    # transformers loads many a published one that its own saving refuses.
    generation, model.generation_config = model.generation_config, GenerationConfig.from_dict({})
    save(model, str(folder), True, {}, write)
    model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json", keys_to_pop=["compile_config"])
