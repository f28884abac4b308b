"""Opens the checkpoint that an argument names."""

import warnings
from pathlib import Path
from typing import Any

from mxmm.integrations.pretrained import from_pretrained
from mxmm.integrations.transformers.source import Source


def checked(kind: type[Source], name: str, revision: str | None, *more: Any) -> Source:
    """A transformers checkpoint. The hub's own errors for a mistyped folder are long."""
    if not Path(name).exists() and (name.startswith((".", "/")) or name.count("/") > 1):
        raise FileNotFoundError(f"there is no folder {name}")
    try:
        source = kind(name, {"revision": revision} if revision else {}, *more)
    except OSError as error:
        if Path(name).exists():
            raise
        reason = str(error).partition("\n")[0]
        raise OSError(f"{name} is no folder, and the hub did not give it: {reason}") from None
    if source.config["_class_name"] and not source.config["architectures"]:
        raise ValueError(f"{name} is a diffusers model; the command takes those of transformers")
    return source


def load(source: Source, **options: Any) -> Any:
    """The model, dense or packed."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* has no packed weights")
        return from_pretrained(source.name, **source.options, **options)
