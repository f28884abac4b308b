"""Sorts layers into kinds by their names, which also works for a checkpoint that doesn't load."""

import re
from typing import Any

from mxmm._convert.dense_experts import is_dense_experts
from mxmm.nn._dense import linear_base

# The first that matches a layer's name decides. Each is searched for between dots.
_PATTERNS = {
    "tower": (
        r"(\w+_)?(vision|visual|vit|vpm|image|video|audio|speech|multi_?modal|mm|modality"
        r"|projector|connector|merger|resampler|perceiver|aligner|qformer)(_\w+)?"
    ),
    "output": r"lm_head|embed_out|cls|classifier|score|qa_outputs",
    "norm": r"\w*(norm|Norm)\w*(?=\.$)|ln(_\w+)?(?=\.$)",
    "router": r"gate|router|shared_expert_gate",
    "experts": r"experts",
    "attention": r"\w*(attn|[aA]ttention)",
    "mlp": r"mlp|ffn|feed_forward|shared_\w+|DenseReluDense|fc\d|intermediate|output",
    "embedding": r"\w*embed\w*|wte|wpe|shared",
}
KINDS = ("embedding", "attention", "mlp", "experts", "router", "norm", "other", "output", "tower")
DENSE_UNLESS_ASKED = ("output", "router", "tower")


def kind_of(layer: str) -> str:
    """One of `KINDS`. A tower is all that leads from pictures or sound to a language model."""
    found = (
        kind for kind, names in _PATTERNS.items() if re.search(rf"\.({names})\.", f".{layer}.")
    )
    return next(found, "other")


def kinds_in(model: Any) -> dict[str, str]:
    """Of the layers that could be packed. All that lies outside a language model leads to it."""
    text = type(model.config.get_text_config())
    parts = [
        each
        for name, each in model.named_modules()
        if name.endswith(".text_model")
        or (hasattr(each, "base_model") and type(getattr(each, "config", None)) is text)
    ]
    inside = {module for part in parts or [model] for module in part.modules()}
    kinds = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if linear_base(module) or is_dense_experts(module):
            kind = "output" if module is model.get_output_embeddings() else kind_of(name)
            kinds[name] = kind if module in inside or kind == "output" else "tower"
    return kinds
