"""Maps a checkpoint's tensors into memory, and names the file when one has to be refused."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NoReturn

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

_LARGE = 2**20
_NOT_FINITE = "makes the weight Inf or NaN; was the model calibrated?"

PER_EXPERT = re.compile(r"(?P<module>.*experts)\.\d+\.(?P<projection>\w+)\.(?P<suffix>\w+)")


@dataclass
class Tensors:
    """A checkpoint's tensors by key, and the file of each. `listing` is the file that names all."""

    listing: Path
    mapped: bool
    is_trial: bool = False  # the load only shows that it would work, so no weight need be read
    values: dict[str, Tensor] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    # If given, scales wait here for `check_waiting`, since each look at one stalls a GPU.
    waiting: list[tuple[str, Tensor]] | None = None

    def add(self, file: Path) -> None:
        """Adds the tensors of a safetensors file."""
        try:
            with safe_open(file, "pt", backend="mmap" if self.mapped else "pread") as reader:
                keys = reader.offset_keys()
                borrowed = set(filter(PER_EXPERT.fullmatch, keys))
                values = {key: reader.get_tensor(key) for key in keys if key not in borrowed}
            if borrowed:  # likely to be stacked, so they get a map of their own, which can then go
                with safe_open(file, "pt", backend="mmap") as reader:
                    values |= {key: reader.get_tensor(key) for key in keys if key in borrowed}
        except SafetensorError as error:
            raise ValueError(f"{file} {_damage(file)} ({error})") from None
        for key in values.keys() & self.values.keys():
            self.refuse(key, f"is also in {file.name}, so the two are not parts of one checkpoint")
        self.values.update(values)
        self.files.update(dict.fromkeys(values, file))

    def read(
        self, keys: list[str], backend: Literal["pread", "mmap"] = "pread"
    ) -> Iterator[Tensor]:
        """These tensors, one at a time, in memory of their own or in a new map of their files."""
        with ExitStack() as stack:
            readers = {
                file: stack.enter_context(safe_open(file, "pt", backend=backend))
                for file in set(map(self.files.__getitem__, keys))
            }
            for key in keys:
                yield readers[self.files[key]].get_tensor(key)

    def set_aside(self, keys: list[str]) -> dict[str, Tensor]:
        """These tensors, to be kept for saving. Until then, large ones cost no memory."""
        large = [key for key in keys if self.mapped and self.values[key].nbytes >= _LARGE]
        small = sorted({*keys} - {*large})
        return dict(zip(large + small, [*self.read(large, "mmap"), *self.read(small)], strict=True))

    def unmap_experts(self) -> None:
        """Reads the tensors of single experts that are still here, and so lets go of their map."""
        keys = list(filter(PER_EXPERT.fullmatch, self.values))
        self.values.update(zip(keys, self.read(keys), strict=True))

    def check_scale(self, key: str, scale: Tensor) -> None:
        """Refuses `key` unless the fp32 `scale` is finite."""
        if self.waiting is not None:
            self.waiting.append((key, scale.flatten().clone()))  # a sender may reuse its memory
        elif not scale.isfinite().all():
            self.refuse(key, _NOT_FINITE)

    def check_waiting(self) -> None:
        """Checks the scales that wait, with one look for each device, and forgets them."""
        waiting = list(self.waiting or ())
        if self.waiting:
            self.waiting.clear()
        for device in {scale.device for _, scale in waiting}:
            if not torch.cat([s for _, s in waiting if s.device == device]).isfinite().all():
                self.refuse(next(key for key, s in waiting if not s.isfinite().all()), _NOT_FINITE)

    def refuse(self, key: str, problem: str, beside: str | None = None) -> NoReturn:
        """Raises an error that names `key` and its file, or that of the key `beside` it."""
        raise ValueError(f"{self.files.get(beside or key, self.listing)}: {key} {problem}")


def is_dense(tensor: Tensor) -> bool:
    """Whether `tensor` holds values, and not codes."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def _damage(file: Path) -> str:
    """What is wrong with a file that safetensors rejects, since it names no tensor."""
    size = file.stat().st_size
    with file.open("rb") as stream:
        length = stream.read(8)
        if length == b"version ":
            return "is a Git LFS pointer, not the weights; run git lfs pull"
        start = 8 + int.from_bytes(length, "little")
        if start > size:
            return "is truncated inside its header, or is no safetensors file"
        header = stream.read(start - 8)
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        ends = sorted((start + entry["data_offsets"][1], key) for key, entry in entries.items())
    except (ValueError, LookupError, TypeError, AttributeError):
        return "has a damaged header"
    for end, key in ends:
        if end > size:
            return f"is truncated in {key}: it has {size} of its {ends[-1][0]} bytes"
    return "is damaged"
