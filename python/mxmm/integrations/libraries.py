"""Which model libraries are there, and telling them about mxmm."""

import importlib
import sys
from types import ModuleType

from packaging.version import Version

_OLDEST = {"transformers": "5.17", "diffusers": "0.43"}
_NEWEST_TESTED = {"transformers": "5.27", "diffusers": "0.43"}


def is_usable(library: str) -> bool:
    """Whether a release that is new enough is installed."""
    try:
        installed = Version(importlib.import_module(library).__version__)
    except ImportError:
        return False
    return installed.release >= Version(_OLDEST[library]).release


def unsupported(library: str, reason: str) -> ImportError:
    """For a release that has changed what mxmm uses."""
    return ImportError(
        f"mxmm cannot use {library} {sys.modules[library].__version__}: {reason}. Upgrade mxmm, or "
        f"go back to a tested release: pip install '{library}=={_NEWEST_TESTED[library]}.*'"
    )


def integration(library: str, module: str) -> ModuleType:
    """One of our modules for that library."""
    if not is_usable(library):
        raise ImportError(
            f"this needs {library} {_OLDEST[library]} or later: pip install 'mxmm[{library}]'"
        )
    try:
        return importlib.import_module(f"mxmm.integrations.{library}.{module}")
    except ImportError as error:
        if (error.name or "").partition(".")[0] != library:
            raise
        raise unsupported(library, error.msg) from error


def in_use(module: str) -> list[ModuleType]:
    """That module of ours, for each library that the program has imported."""
    return [
        integration(each, module) for each in _OLDEST if each in sys.modules and is_usable(each)
    ]


def register() -> None:
    """Has transformers' and diffusers' own loaders keep quantised checkpoints packed.

    From then on their `from_pretrained`, and so `pipeline`, peft's auto classes and
    sentence-transformers, load through mxmm every checkpoint whose config it can read. So does
    diffusers' `from_single_file` with ComfyUI's and Black Forest Labs' files. Others load as
    before. Calling it again changes nothing.
    """
    importlib.import_module("mxmm.integrations.peft.adoption").watch_tuners()
    if is_usable("diffusers"):
        integration("diffusers", "single_file.loading").claim_single_files()
    if is_usable("transformers") or not is_usable("diffusers"):
        integration("transformers", "quantizer").claim_dialects()
