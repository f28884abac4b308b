"""The files that belong beside a model's weights: its tokenizer, processors, code and licence."""

import os
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

import huggingface_hub

from mxmm._checkpoints.tensors import CONFIG
from mxmm.integrations.transformers.source import Source

_WEIGHTS = ("safetensors", "ckpt", "gguf", "h5", "msgpack", "ot", "tflite")
# Files with torch's suffixes may also be parts that the model needs, such as voices or a head.
_TORCH = ("bin", "pt", "pth")
_WHOLE = ("pytorch_model", "model", "consolidated", "openvino_model", "ggml", "checkpoint")
_TRAINERS = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")
# Files and folders at the top. Engines would take some for the model, as they do Mistral's params.
_DENSE_COPIES = (
    *(f"*.{suffix}{index}" for suffix in _WEIGHTS for index in ("", ".index.json")),
    *(f"{stem}*.{suffix}*" for stem in (*_WHOLE, *_TRAINERS) for suffix in _TORCH),
    *("*.onnx*", "params.json", "original", "onnx", "openvino", "coreml", "metal", "checkpoint-*"),
    "model*.safetensors*",
)
# Saving writes these.
_REWRITTEN = (CONFIG, "adapter_config.json", "adapter_model.*")


def companions(source: Source) -> tuple[dict[str, Path], list[str]]:
    """The files to copy, by their names in the folder, and the names of what is left out.

    Only the former are downloaded.
    """
    folder = Path(source.config.file).parent
    if Path(source.name).is_dir() or huggingface_hub.is_offline_mode():
        names = [file.relative_to(folder).as_posix() for file in _files_in(folder)]
    else:
        names = huggingface_hub.list_repo_files(source.name, revision=source.options["revision"])
    listing, shards = source.listing()
    wanted, left_out = {}, set()
    for name in sorted({*names} - {listing.name, *shards.values()}):
        parts = PurePosixPath(name).parts
        top, below = parts[0], parts[1:]
        is_hidden = any(part.startswith((".", "__pycache__")) for part in parts)
        if is_hidden or (not below and any(fnmatchcase(top, each) for each in _REWRITTEN)):
            continue
        # Another checkpoint, as of an earlier run, but no part such as a speech tokenizer.
        is_same_model = below and f"{top}/{CONFIG}" in names and _is_same_model(source, top)
        if is_same_model or any(fnmatchcase(top, each) for each in _DENSE_COPIES):
            left_out.add(top)
        elif file := source.find(name):
            wanted[name] = file
    return wanted, sorted(left_out)


def _files_in(folder: Path, *above: Path) -> Iterator[Path]:
    """Unlike `rglob`, it follows links to folders, but none that leads back up."""
    above = (*above, folder.resolve())
    for entry in folder.iterdir():
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not entry.name.startswith("."):
            target = entry.resolve()
            # A file system's lost+found is not readable.
            if os.access(target, os.R_OK) and not any(a.is_relative_to(target) for a in above):
                yield from _files_in(entry, *above)


def _is_same_model(source: Source, subfolder: str) -> bool:
    other = source.json(f"{subfolder}/{CONFIG}")
    return bool(other["architectures"].value == source.config["architectures"].value)
