"""Finds a checkpoint's files, in a folder or on the hub."""

from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from transformers import PreTrainedConfig
from transformers.utils.hub import cached_file, cached_files, extract_commit_hash

from mxmm._checkpoints import guards, notes
from mxmm._checkpoints.dialects import CONFIG_KEYS, modelopt, read_rules
from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.notes import Notes
from mxmm._checkpoints.origin import Origin
from mxmm._checkpoints.scheme import Rules
from mxmm._checkpoints.tensors import CONFIG, INDEX, WEIGHTS, Tensors

# What a config says about its files, which is untrue of the loaded model.
_FILE_KEYS = (*CONFIG_KEYS, *notes.CONFIG_KEYS, guards.WEIGHTS_KEY)
HUB_OPTIONS = (
    "cache_dir",
    "force_download",
    "local_files_only",
    "proxies",
    "revision",
    "subfolder",
    "token",
)


@dataclass
class Checkpoint:
    """A checkpoint that is being loaded. Its `origin` grows as its tensors find their places."""

    tensors: Tensors
    rules: Rules
    notes: Notes
    origin: Origin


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

    def fetch(self, names: list[str]) -> None:
        """Downloads these files side by side, ahead of `find`."""
        cached_files(self.name, names, _raise_exceptions_for_missing_entries=False, **self.options)

    def json(self, name: str) -> Entry:
        """A JSON file's object, or an empty entry if there is no such file."""
        file = self.find(name)
        return Entry(None, name) if file is None else Entry.read(file)

    def beside_weights(self) -> Entry:
        """ModelOpt's own config, if there is one. A killed save leaves it in a subfolder."""
        weights = PurePosixPath(guards.named_weights(self.config) or WEIGHTS)
        return self.json(str(weights.with_name(modelopt.CONFIG)))

    def listing(self) -> tuple[Path, dict[str, str]]:
        """The one weight file, or the index of several and the file that it gives each key."""
        named = guards.named_weights(self.config)
        for name in [named] if named else [WEIGHTS, INDEX]:
            if file := self.find(name):
                if file.suffix != ".json":
                    return file, {}
                shards = Entry.read(file)["weight_map"]
                if not shards:
                    shards.refuse("it must give the file of each tensor")
                return file, {key: shard.of(str) for key, shard in shards.items()}
        raise FileNotFoundError(
            f"{self.name} has no {named or f'{WEIGHTS} or {INDEX}'}; mxmm reads only "
            "safetensors files"
        )

    def tensors(self, listing: Path, shards: dict[str, str], mapped: bool) -> Tensors:
        """The tensors of what `listing` returned. If `mapped`, they are views of the files."""
        tensors = Tensors(listing, mapped)
        if not shards:
            tensors.add(listing)
            return tensors
        first_keys = {name: key for key, name in reversed(shards.items())}
        self.fetch(list(first_keys))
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

    def open(self, tensors: Tensors) -> Checkpoint:
        """The checkpoint that has these tensors."""
        own, noted = self.beside_weights(), Notes(self.config)
        rules = read_rules(self.config, own)
        return Checkpoint(tensors, rules, noted, Origin.of(self.config, own, noted))


def forget_files(config: PreTrainedConfig) -> PreTrainedConfig:
    """Removes what `config` says about its files, at any depth, and returns it."""
    for key in _FILE_KEYS:
        vars(config).pop(key, None)
    for part in vars(config).values():
        if isinstance(part, PreTrainedConfig):
            forget_files(part)
    return config
