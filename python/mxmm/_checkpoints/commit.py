"""Replaces the checkpoint in a folder, so that the folder holds a whole one at every moment.

The folder may be a mount point, or hold other files, so it cannot itself be swapped. Instead
config.json, which can name the weights' file, switches readers over in one rename: first to the
new files where they were staged, then, once those are also linked under the usual names, to these.
"""

import contextlib
import errno
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from mxmm._checkpoints import guards
from mxmm._checkpoints.dialects import modelopt
from mxmm._checkpoints.tensors import CONFIG, INDEX, WEIGHTS

_TRANSFORMERS = WEIGHTS.removesuffix(".safetensors")
STAGING_PREFIX = ".mxmm-saving-"


@contextlib.contextmanager
def replacing(folder: Path, stem: str = _TRANSFORMERS) -> Iterator[Path]:
    """Gives an empty folder to write a checkpoint in, and moves that into `folder` at the end.

    `stem` begins the names of the weights' files. Only transformers can be pointed at staged ones.
    """
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; a checkpoint needs a folder")
    folder.mkdir(parents=True, exist_ok=True)
    abandoned = list(folder.glob(f"{STAGING_PREFIX}*"))
    staging = Path(tempfile.mkdtemp(prefix=STAGING_PREFIX, dir=folder))
    try:
        yield staging
        _commit(staging, folder, stem)
        for left in abandoned:  # by killed saves; the config no longer points into any
            shutil.rmtree(left, ignore_errors=True)
    finally:
        if not _points_into(folder / CONFIG, staging):
            shutil.rmtree(staging)


def _commit(staging: Path, folder: Path, stem: str) -> None:
    # Engines find the weights by the index alone, or else take every file. So an index is the last
    # to go and the first to come, and they never take some shards for the whole.
    files = [file for file in staging.iterdir() if file.name != CONFIG]
    files.sort(key=lambda file: (file.suffix != ".json", file.name))
    for file in (*files, staging / CONFIG):
        _flush(file)
    occupied = stem == _TRANSFORMERS and (folder / CONFIG).exists()
    weights = re.compile(rf"{stem}(-\d{{5}}-of-\d{{5}})?\.safetensors(\.index\.json)?")
    if occupied:
        _point_at(staging, folder)
    for old in sorted(folder.iterdir(), key=lambda file: file.suffix == ".json"):
        if old.name == modelopt.CONFIG or weights.fullmatch(old.name):
            old.unlink()
    for file in files:
        (_twin(file) if occupied else file).replace(folder / file.name)
    _flush(folder)
    (staging / CONFIG).replace(folder / CONFIG)
    _flush(folder)


def _point_at(staging: Path, folder: Path) -> None:
    """Makes the checkpoint in `staging` that of `folder`, without moving its weights."""
    weights = staging / WEIGHTS
    if (staging / INDEX).exists():
        index = json.loads((staging / INDEX).read_bytes())
        shards = index["weight_map"]
        index["weight_map"] = {key: f"{staging.name}/{name}" for key, name in shards.items()}
        weights = _written(staging / f"staged.{INDEX}", index)
    config = json.loads((staging / CONFIG).read_bytes())
    guards.point_at(config, f"{staging.name}/{weights.name}")
    interim = _written(staging / f"staged.{CONFIG}", config)
    _flush(staging)
    interim.replace(folder / CONFIG)
    _flush(folder)


def _points_into(config: Path, staging: Path) -> bool:
    return config.is_file() and staging.name.encode() in config.read_bytes()


def _twin(file: Path) -> Path:
    """A second name for a file's bytes."""
    twin = file.with_name(f"twin.{file.name}")
    try:
        os.link(file, twin)
    except OSError:  # object stores and FAT have no hard links
        shutil.copyfile(file, twin)
        _flush(twin)
    return twin


def _written(file: Path, value: object) -> Path:
    file.write_text(json.dumps(value, indent=2), encoding="utf-8")
    _flush(file)
    return file


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot flush a folder
            raise
    finally:
        os.close(descriptor)
