"""Finds a checkpoint's files, in a folder or on the hub, and maps its tensors into memory."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers.utils.hub import cached_file, cached_files, extract_commit_hash

from mxmm._checkpoints.entry import Entry

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"

PER_EXPERT = re.compile(r"(?P<module>.*experts)\.\d+\.(?P<projection>\w+)\.(?P<suffix>\w+)")

HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


class Source:
    """A folder or a hub name, with its `config`. `options` are any of `HUB_OPTIONS`."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        if Path(name).is_file():
            raise NotADirectoryError(f"{name} is a file; pass the folder that holds {CONFIG}")
        self.name, self.options = name, dict(options)
        file = self.find(CONFIG)
        if file is None:
            raise FileNotFoundError(f"{name} has no {CONFIG}, so it is no transformers checkpoint")
        self.config = Entry.read(file)
        # Every file comes from one commit, even if the branch moves during the download.
        if commit := extract_commit_hash(str(file), None):
            self.options["revision"] = commit

    def find(self, name: str) -> Path | None:
        """The local path of a file, downloaded if need be, or None if there is no such file."""
        path = cached_file(
            self.name, name, _raise_exceptions_for_missing_entries=False, **self.options
        )
        return None if path is None else Path(path)

    def json(self, name: str) -> Entry:
        """A JSON file's object, or an empty entry if there is no such file."""
        file = self.find(name)
        return Entry(None, name) if file is None else Entry.read(file)

    def listing(self) -> tuple[Path, dict[str, str]]:
        """The one weight file, or the index of several and the file that it gives each key."""
        named = self.config["transformers_weights"]
        for name in [named.of(str)] if named else [WEIGHTS, INDEX]:
            if file := self.find(name):
                if file.suffix != ".json":
                    return file, {}
                shards = Entry.read(file)["weight_map"]
                if not shards:
                    shards.refuse("it must give the file of each tensor")
                return file, {key: shard.of(str) for key, shard in shards.items()}
        raise FileNotFoundError(
            f"{self.name} has no {named.value or f'{WEIGHTS} or {INDEX}'}; mxmm reads only "
            "safetensors files"
        )

    def tensors(self, listing: Path, shards: dict[str, str], mapped: bool) -> "Tensors":
        """The tensors of what `listing` returned. If `mapped`, they are views of the files."""
        tensors = Tensors(listing, mapped)
        if not shards:
            tensors.add(listing)
            return tensors
        first_keys = {name: key for key, name in reversed(shards.items())}
        cached_files(  # downloads them side by side
            self.name, list(first_keys), _raise_exceptions_for_missing_entries=False, **self.options
        )
        files = {}
        for name, key in sorted(first_keys.items()):
            if (file := self.find(name)) is None:
                raise FileNotFoundError(f"{listing} puts {key} in {name}, which is missing")
            files[name] = file
            tensors.add(file)
        for key, name in shards.items():
            if key not in tensors.values:
                raise ValueError(f"{files[name]}: {key} is missing, though {listing.name} lists it")
        return tensors


@dataclass
class Tensors:
    """A checkpoint's tensors by key, and the file of each. `listing` is the file that names all."""

    listing: Path
    mapped: bool
    values: dict[str, Tensor] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)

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

    def read(self, keys: list[str]) -> Iterator[Tensor]:
        """These tensors, read one at a time into memory of their own."""
        with ExitStack() as stack:
            readers = {
                file: stack.enter_context(safe_open(file, "pt", backend="pread"))
                for file in set(map(self.files.__getitem__, keys))
            }
            for key in keys:
                yield readers[self.files[key]].get_tensor(key)

    def unmap_experts(self) -> None:
        """Reads the tensors of single experts that are still here, and so lets go of their map."""
        keys = list(filter(PER_EXPERT.fullmatch, self.values))
        self.values.update(zip(keys, self.read(keys), strict=True))

    def refuse(self, key: str, problem: str, beside: str | None = None) -> NoReturn:
        """Raises an error that names `key` and its file, or that of the key `beside` it."""
        raise ValueError(f"{self.files.get(beside or key, self.listing)}: {key} {problem}")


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
