"""Loading and saving transformers models. transformers is imported by the first call, not before.

`files` finds and maps a checkpoint, `dialects` turns its config into `scheme`s, `experts` and
`matching` pair its tensors with a model's layers, and `quantizer` has transformers place them.
`load` runs those steps; `save` and `commit` go the other way.
"""

import os
from typing import Any

from torch.nn import Module

from mxmm._formats import packed_format


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    activations: str | None = None,
    fuse: bool = False,
    **kwargs: Any,
) -> Any:
    """Loads a quantised transformers checkpoint, with its weights still packed.

    It reads what ModelOpt, compressed-tensors, Quark and `save_pretrained` write, block FP8, and
    gpt-oss's MXFP4.

    Args:
        name_or_path: A folder, or the name of a model on the Hugging Face hub.
        activations: As in `mxmm.linear`, for every packed linear layer. Without it, and in
            experts, activations keep the model's dtype, whatever they were calibrated for.
        fuse: Whether to call `fuse_projections` on the model.
        **kwargs: As in transformers' `from_pretrained`: `dtype`, `device_map`, `revision`, ...

    Returns:
        The model that the config's `architectures` names, with an `mxmm.nn.Linear` for each
        quantised linear layer and an `mxmm.nn.Experts` for each layer's quantised experts.
    """
    if activations is not None:
        packed_format(activations, "activations")
    _require_transformers()
    from mxmm._checkpoints.load import load

    return load(os.fspath(name_or_path), activations, fuse, kwargs)


def save_pretrained(model: Module, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
    """Saves a transformers model with packed layers, so that `from_pretrained` gives the same bits.

    The dialect is compressed-tensors wherever that has the formats. A checkpoint that is already
    in the folder stays whole until the new one is.

    Args:
        model: The model. After `quantize_model` or `from_pretrained`, its own `save_pretrained`
            does the same, but only warns of a model that `from_pretrained` could not load.
        save_directory: The folder, which is made if need be.
        **kwargs: As in transformers' `save_pretrained`: `max_shard_size`, `state_dict`, ...
    """
    _require_transformers()
    from mxmm._checkpoints.save import save

    save(model, os.fspath(save_directory), kwargs, strict=True)


def has_transformers() -> bool:
    """Whether a release of transformers that has the interfaces used here is installed."""
    try:
        import transformers
    except ImportError:
        return False
    return tuple(map(int, transformers.__version__.split(".")[:2])) >= (5, 17)


def _require_transformers() -> None:
    if not has_transformers():
        raise ImportError(
            "checkpoints need transformers 5.17 or later: pip install 'mxmm[transformers]'"
        )
