"""Converting a model in place, and telling the library that it comes from."""

import contextlib
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal

import torch
from torch.nn import Module

from mxmm._convert.calibrate import Device, Inputs, calibrate
from mxmm._convert.dequantize import unpack_model
from mxmm._convert.pack import Model, pack_model
from mxmm._convert.survey import comes_from
from mxmm._tensor.settings import Settings
from mxmm.integrations.libraries import in_use, integration, is_usable


def quantize_model(
    model: Model,
    format: str,
    *,
    skip: str | Iterable[str] = (),
    recipe: str | None = None,
    global_scale: Literal["tensor", "row"] = "tensor",
    activations: str | None = None,
    calibration: Inputs | None = None,
    device: Device | None = None,
    progress: bool = True,
) -> Model:
    """Swaps each `torch.nn.Linear` and transformers `Conv1D` for an `mxmm.nn.Linear`, in place.

    The stacked experts of transformers' mixture-of-experts models become `mxmm.nn.Experts`.
    Layers that engines join, such as q, k and v, share a global scale. Adapters stay dense.
    One warning names the layers that have to stay dense, and why. Bad arguments raise before
    anything has changed. Each dense weight is released as soon as its layer is swapped.

    Args:
        model: The model, which is also returned.
        format: As in `mxmm.quantize`.
        skip: Patterns for the modules to leave alone. A pattern matches whole parts of a dotted
            name, and may hold shell wildcards: "lm_head", "layers.0", "mlp.*_proj".
        recipe: As in `mxmm.quantize`, but the default in nvfp4 is "mse".
        global_scale: "tensor" or "row", as in `mxmm.quantize`.
        activations: As in `mxmm.linear`, for linear layers and experts.
        calibration: Inputs to the model, each a tensor, a tuple of arguments or a dict of keywords.
            Every layer is then rounded for the inputs that it gets from them, as with `hessian` in
            `mxmm.quantize`. The model changes only once all its layers are rounded.
        device: Where calibration runs, on a copy of one block at a time. So a GPU can serve a model
            that lies on the CPU. By default each block runs where it lies.
        progress: Whether to show a progress bar.
    """
    settings = Settings(
        format, skip=skip, recipe=recipe, global_scale=global_scale, activations=activations
    )
    ahead = None
    if calibration is not None:
        ahead = partial(calibrate, inputs=calibration, device=device, progress=progress)
    elif device is not None:
        raise ValueError(f"device is {device!r}, which is for calibration, but there is none")
    with _converting(model):
        pack_model(model, settings, progress and ahead is None, ahead)
    return model


def dequantize_model(model: Model, dtype: torch.dtype | None = None) -> Model:
    """Swaps packed modules for dense ones of the same values, in place, inside adapters too.

    Args:
        model: The model, which is also returned.
        dtype: Of the new modules. The default is each layer's own, which follows `model.float()`.
            Only fp32 holds the values of every format exactly.
    """
    with _converting(model):
        unpack_model(model, dtype)
    return model


def optimize(model: Model) -> Model:
    """Makes a transformers model's `generate`, and so its pipelines, fast. It works in place.

    Greedy decoding and sampling then run fused layers over a static cache, and on a GPU replay each
    step as a CUDA graph. Nothing is compiled, and every call reads the model as it is then. A call
    that cannot be sped up runs the ordinary way, and the logger "mxmm" says why, once. The model's
    forward, its state dict and its saved files don't change.

    Packed q/k/v and gate/up weights move side by side, so call this before capturing graphs of
    your own.

    Args:
        model: A model that can generate, or a module that holds one, as peft's models do. It is
            also returned.
    """
    if not isinstance(model, Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    integration("transformers", "generation.entry").optimize(model)
    return model


@contextlib.contextmanager
def _converting(model: Module) -> Iterator[None]:
    parts = model.modules() if isinstance(model, Module) else ()
    if any(comes_from(part, "transformers") for part in parts) and is_usable("transformers"):
        integration("transformers", "quantizer")  # may refuse the release, so before any swap
    try:
        yield
    finally:  # an interrupted call leaves some layers swapped
        for library in in_use("adoption") if isinstance(model, Module) else ():
            library.converted(model)
