"""A new folder that holds a finished checkpoint, or nothing that a loader would take for one."""

import contextlib
import shutil
from collections.abc import Iterator
from pathlib import Path

from mxmm._checkpoints.commit import STAGING_PREFIX, replacing
from mxmm._checkpoints.tensors import CONFIG


def check_is_empty(folder: Path) -> None:
    """What a killed run left doesn't count, nor what a fresh file system has."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file; the destination must be a folder")
    for entry in sorted(folder.iterdir()) if folder.exists() else ():
        if not entry.name.startswith(STAGING_PREFIX) and entry.name != "lost+found":
            raise FileExistsError(
                f"{folder} holds {entry.name}; the destination must be new or empty"
            )


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """Gives a hidden folder to write in. Its files then move to `folder`, config.json last."""
    check_is_empty(folder)
    is_new, finished = not folder.exists(), list[Path]()
    try:
        with replacing(folder) as staging:
            yield staging
            check_is_empty(folder)  # hours may have passed
            finished = [folder / entry.name for entry in staging.iterdir()]
    finally:
        for moved in finished if not (folder / CONFIG).exists() else ():
            if moved.is_dir():
                shutil.rmtree(moved)
            else:
                moved.unlink(missing_ok=True)
        if is_new and folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()
