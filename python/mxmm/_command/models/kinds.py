"""Sorts layers into kinds by their names, which also works for a checkpoint that doesn't load."""

import re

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
