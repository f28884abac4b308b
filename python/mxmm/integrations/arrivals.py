"""Packs a model's weights as a library's loader hands them over, one tensor at a time."""

import ctypes
from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from mxmm._checkpoints.tensors import Tensors, is_dense
from mxmm._convert.dense_experts import form_of, is_dense_experts
from mxmm._convert.pack import Batch, Packer
from mxmm._tensor.settings import Settings
from mxmm.nn._experts import PROJECTIONS
from mxmm.nn._module import PackedModule

_MADV_PAGEOUT = 21


class Arrivals:
    """`model` is dense, and on the meta device. Layers that share a scale wait for each other."""

    def __init__(
        self, model: Module, settings: Settings, files: Iterable[str], skipped: Collection[Module]
    ) -> None:
        self.files = {str(Path(file).resolve()) for file in files}
        _check_dense(self.files)
        self.model, self.packer = model, Packer(model, settings, skipped)
        self.awaited: dict[str, tuple[Batch, set[str]]] = {}
        for batch in self.packer.batches:
            keys = {key for names in batch for key in self._keys(names[0])}
            self.awaited |= dict.fromkeys(keys, (batch, keys))
        self.keys = frozenset(self.awaited)

    def _keys(self, name: str) -> list[str]:
        """Packed experts name their biases otherwise, so those must come before the swap too."""
        module = self.model.get_submodule(name)
        held = dict(module.named_parameters()) if is_dense_experts(module) else ["weight"]
        return [f"{name}.{key}" for key in held]

    def receive(self, key: str, tensor: Tensor) -> dict[str, PackedModule]:
        """Takes the tensor for one of `keys`, and returns the modules that are packed now."""
        name, _, attribute = key.rpartition(".")
        module = self.model.get_submodule(name)
        if tensor.shape != (needed := getattr(module, attribute).shape):
            raise ValueError(
                f"{key} has shape {list(tensor.shape)}; the model needs {list(needed)}"
            )
        if getattr(module, attribute).dtype == torch.float32 and self.packer.is_narrow:
            tensor = tensor.float()  # the model itself made this layer wider than the rest
        module._parameters[attribute] = Parameter(tensor)
        del tensor
        batch, missing = self.awaited.pop(key)
        missing.remove(key)
        if missing:
            for projection in PROJECTIONS if is_dense_experts(module) else ():
                if attribute == form_of(module).key(projection):
                    self.packer.pack_ahead(module, projection)
                    release_pages(self.files)
            # In case its partners never come.
            vars(module._parameters[attribute])["_is_hf_initialized"] = True
            return {}
        del module
        self.packer.pack(batch, partial(release_pages, self.files))
        packed = {names[0]: self.model.get_submodule(names[0]) for names in batch}
        return {name: each for name, each in packed.items() if isinstance(each, PackedModule)}

    def finish(self) -> None:
        """Packs the experts of which the files had only a part. The loader made up the rest."""
        for batch, _ in self.awaited.values():
            module = self.model.get_submodule(batch[0][0])
            if any((module, name) in self.packer.ahead for name in PROJECTIONS):
                self.packer.pack(batch)


def release_pages(files: Collection[str]) -> None:
    """The loader maps the files, whose pages would all stay in this process until it ends.

    This advice changes no content, so it is safe for whatever else is in those maps.
    """
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)  # glibc keeps freed blocks of up to 32 MB
    advise = libc.madvise
    advise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for line in Path("/proc/self/maps").read_text(errors="surrogateescape").splitlines():
        addresses, *_, path = line.split(maxsplit=5)
        if path in files:
            start, end = (int(each, 16) for each in addresses.split("-"))
            advise(start, end - start, _MADV_PAGEOUT)


def _check_dense(files: Iterable[str]) -> None:
    """A loader that doesn't know a checkpoint's quantisation would cast its codes as values."""
    for file in map(Path, files):
        if file.suffix == ".safetensors":
            tensors = Tensors(file, mapped=True)
            tensors.add(file)
            for key, tensor in tensors.values.items():
                if key.endswith((".weight", "_packed", "_codes")) and not is_dense(tensor):
                    tensors.refuse(key, "is quantised already; load it without a QuantConfig")
