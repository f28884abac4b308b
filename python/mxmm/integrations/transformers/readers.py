"""Why another reader would get wrong values from a layout, where it would not raise by itself.

This follows transformers 5.17 to 5.27, vLLM 0.36 and SGLang 1.0.
"""

from typing import Any

import torch
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from mxmm._checkpoints.dialects import compressed_tensors, gpt_oss, native, quark
from mxmm._convert.dense_experts import is_dense_experts
from mxmm._convert.joins import joined_layers
from mxmm._tensor.formats import PACKED
from mxmm.integrations.transformers.layout import Contents, Layout

# Beside experts. Engines build these unquantised, whatever the config says.
_ROUTERS = ("gate", "router", "shared_expert_gate")
_UNKNOWN = "transformers does not know how these weights are packed"


def transformers_misreads(layout: Layout, contents: Contents) -> str | None:
    """The reason, if plain transformers would."""
    if layout.method in (None, gpt_oss.METHOD):
        return None
    if layout.method == native.METHOD:
        return _UNKNOWN
    for kind in {type(module).__name__ for module in contents.model.modules()}:
        patch: Any = MODULES_TO_PATCH_FOR_QUANTIZATION.get(kind, {})
        if layout.method in patch.get("quantization_methods", ()):
            return f"transformers expects a matrix for each expert, and would drop a {kind}'s"
    schemes = {scheme for scheme, _ in layout.weights.values()}
    linears = {*contents.linears, *layout.pieces}
    experts = {s for name, (s, _) in layout.weights.items() if name not in linears}
    if any(scheme.codes.endswith("_proj") for scheme in experts):
        return "transformers may pass over the scales of stacked experts"
    for name in contents.experts.layers:
        if not contents.loading.stacks(name):
            return "transformers does not stack this model's experts from a matrix for each"
    if layout.method == compressed_tensors.METHOD:
        formats = {scheme.format for scheme in experts}
        # It takes the scheme of the packed experts, or else of any layer, for all experts.
        narrow = any(PACKED[scheme.format].code_bits < 8 for scheme in experts or schemes)
        modules = contents.model.named_modules()
        if narrow and any(is_dense_experts(m) and contents.loading.stacks(n) for n, m in modules):
            return "transformers drops dense experts that stand beside FP4 or FP6 weights"
        if "nvfp4" in formats:
            return "transformers drops the global scales of NVFP4 experts"
        if "mxfp8" in formats:
            return "transformers takes the scales of MXFP8 experts for plain numbers"
        if len(formats) > 1 and not all(format.startswith("fp8") for format in formats):
            return "transformers reads all experts in one format"
        return None
    if layout.method == quark.METHOD and not experts:
        return None
    if all(scheme.scales == "weight_scale_inv" for scheme in schemes):  # its own fp8 and mxfp8
        return None
    return _UNKNOWN


def engines_misread(layout: Layout, contents: Contents) -> str | None:
    """The reason, if vLLM or SGLang would."""
    if layout.method == compressed_tensors.METHOD and not layout.is_kept:
        if not layout.has_usual_keys:
            return "engines expect the keys of this model's own files, which cannot hold it packed"
        for name in contents.linears:
            parent, _, child = name.rpartition(".")
            if child in _ROUTERS and hasattr(contents.model.get_submodule(parent), "experts"):
                return f"engines never quantise {name}; quantise with skip={child!r}"
    features = {name: weight.shape[-1] for name, (_, weight) in layout.weights.items()}
    for group in joined_layers(features):
        (scheme, first), *others = map(layout.weights.__getitem__, group)
        if layout.method == compressed_tensors.METHOD and any(s != scheme for s, _ in others):
            return f"engines join {', '.join(group)} under one format; quantise them alike"
        scales = [w.global_scale for _, w in (*others, (scheme, first)) if w.format == "nvfp4"]
        values = [torch.ones(1) if g is None else g.cpu().reshape(-1) for g in scales]
        if values and torch.cat(values).unique().numel() > 1:
            return (
                f"engines join {', '.join(group)} under one global scale; quantize_model gives "
                "them one, and refreshing each on its own does not"
            )
    return None
