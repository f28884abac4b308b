"""`from_pretrained` and `save_pretrained`. transformers is imported by the first call."""

import os
from typing import Any

from packaging.version import Version
from torch.nn import Module

from mxmm._tensor.formats import packed_format

SAVED = "saved"


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    activations: str | None = SAVED,
    fuse: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads a quantised transformers checkpoint, with its weights still packed.

    It reads what ModelOpt, compressed-tensors, Quark and `save_pretrained` write, block FP8, and
    gpt-oss's MXFP4.

    Args:
        name_or_path: A folder, or the name of a model on the Hugging Face hub.
        activations: As in `mxmm.linear`, for every packed linear layer. By default each layer has
            the setting that mxmm saved it with; None turns that off. Other producers' calibration
            of activations is not applied.
        fuse: Whether to call `fuse_projections` on the model.
        **kwargs: As in transformers' `from_pretrained`: `dtype`, `device_map`, `revision`, ...

    Returns:
        The model that the config's `architectures` names, with an `mxmm.nn.Linear` for each
        quantised linear layer and an `mxmm.nn.Experts` for each layer's quantised experts.
    """
    if activations not in (None, SAVED):
        packed_format(activations, "activations")
    _require_transformers()
    from mxmm.integrations.transformers.load import load

    return load(os.fspath(name_or_path), activations, fuse, kwargs)


def save_pretrained(
    model: Module,
    save_directory: str | os.PathLike[str],
    *,
    keep_unused: bool = True,
    **kwargs: Any,
) -> None:
    """Saves a transformers model with packed layers, so that `from_pretrained` gives the same bits.

    transformers, vLLM and SGLang get the same values from the folder, or raise. A checkpoint that
    is already in it stays whole until the new one is written and has been seen to load.

    Args:
        model: The model. After `quantize_model` or `from_pretrained`, its own `save_pretrained`
            does the same.
        save_directory: The folder, which is made if need be.
        keep_unused: Whether to give back what a loaded checkpoint held and mxmm doesn't use, such
            as calibration, in that checkpoint's dialect. Without it the dialect is
            compressed-tensors wherever that has the formats.
        **kwargs: As in transformers' `save_pretrained`: `max_shard_size`, `state_dict`, ...
    """
    _require_transformers()
    from mxmm.integrations.transformers.save import save

    save(model, os.fspath(save_directory), keep_unused, kwargs)


def has_transformers() -> bool:
    """Whether a release of transformers that has the interfaces used here is installed."""
    try:
        import transformers
    except ImportError:
        return False
    return Version(transformers.__version__).release >= (5, 17)


def _require_transformers() -> None:
    if not has_transformers():
        raise ImportError(
            "checkpoints need transformers 5.17 or later: pip install 'mxmm[transformers]'"
        )
