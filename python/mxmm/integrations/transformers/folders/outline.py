"""A checkpoint on the hub as far as a trial load reads it, without a download of its weights."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub

from mxmm.integrations.transformers.source import Source

_SMALL = 64  # bytes. Loading checks the values of such tensors: global scales, and shapes.
_BLOCK = 2**17
_LONGEST_HEADER = 10**8  # that safetensors reads


class Outline(Source):
    """Its weights' files are stand-ins in `scratch`, unless they are on this machine already."""

    def __init__(self, name: str, options: dict[str, Any], scratch: Path) -> None:
        self.scratch = scratch
        super().__init__(name, options)

    def fetch(self, names: list[str]) -> None:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self.find, names))

    def find(self, name: str) -> Path | None:
        is_local = Path(self.name).is_dir() or huggingface_hub.is_offline_mode()
        if is_local or not name.endswith(".safetensors"):
            return super().find(name)
        revision = self.options["revision"]
        cached = huggingface_hub.try_to_load_from_cache(self.name, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        file = self.scratch / name.replace("/", " ")
        if not file.exists():
            hub = huggingface_hub.HfFileSystem()
            try:
                with hub.open(
                    f"{self.name}/{name}", revision=revision, block_size=_BLOCK
                ) as remote:
                    copy_outline(remote, remote.size, file)
            except FileNotFoundError:
                return None
        return file


def copy_outline(remote: Any, size: int, file: Path) -> None:
    """Makes a sparse file with the header of a safetensors file, and its smallest tensors."""
    with file.open("wb") as local:
        length = remote.read(8)
        header = remote.read(min(int.from_bytes(length, "little"), _LONGEST_HEADER))
        local.write(length + header)
        try:
            entries = json.loads(header)
            entries.pop("__metadata__", None)
            spans = sorted(entry["data_offsets"] for entry in entries.values())
        except (ValueError, LookupError, TypeError, AttributeError):
            spans = []  # the loader says what is wrong with it
        for start, end in spans:
            if end - start <= _SMALL:
                for stream in (remote, local):
                    stream.seek(8 + len(header) + start)
                local.write(remote.read(end - start))
        local.truncate(size)
