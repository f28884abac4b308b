"""Converting a model in place, and telling the library that it comes from."""

import sys
from collections.abc import Iterable
from typing import Literal

from torch.nn import Module

from mxmm._convert.pack import Model, pack_model
from mxmm.integrations.pretrained import has_transformers


def quantize_model(
    model: Model,
    format: str,
    *,
    skip: str | Iterable[str] = (),
    recipe: str | None = None,
    global_scale: Literal["tensor", "row"] = "tensor",
    activations: str | None = None,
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
        recipe: As in `mxmm.quantize`.
        global_scale: "tensor" or "row", as in `mxmm.quantize`.
        activations: As in `mxmm.linear`. Experts keep the model's dtype.
        progress: Whether to show a progress bar.
    """
    try:
        pack_model(model, format, skip, recipe, global_scale, activations, progress)
    finally:  # an interrupted call leaves some layers packed
        if "transformers" in sys.modules and has_transformers() and isinstance(model, Module):
            from mxmm.integrations.transformers.methods import adopt, adopt_parents

            adopt(model)
            adopt_parents(model)
    return model
