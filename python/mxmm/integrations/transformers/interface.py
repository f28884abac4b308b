"""Checks that transformers, whose minor releases change them, has the members that we lean on.

An import that fails speaks for itself. But a hook of ours that transformers has renamed would never
be called, and a model could load or generate wrongly in silence.
"""

import importlib

from mxmm.integrations.libraries import unsupported

# By class: what we override, and the private names that we use. A bar joins names of one member.
LOADING = {
    "quantizers.base.HfQuantizer": (
        "_process_model_after_weight_loading",
        "get_quantize_ops",
        "is_compileable",
        "is_serializable",
        "is_trainable",
        "param_element_size",
        "param_needs_quantization",
        "preprocess_model",
        "update_attn_implementation|update_tp_plan",
        "update_dtype",
        "update_weight_conversions",
    ),
    "utils.quantization_config.QuantizationConfigMixin": ("to_dict",),
    "core_model_loading.ConversionOps": ("convert",),
    "core_model_loading.MergeModulelist": ("convert",),
    "core_model_loading.WeightRenaming": ("rename_source_key", "reverse_transform", "was_used"),
    "core_model_loading.WeightConverter": ("convert", "materialize_tensors", "rename_source_key"),
    "modeling_utils.PreTrainedModel": (
        "_keep_in_fp32_modules",
        "_keep_in_fp32_modules_strict",
        "_keys_to_ignore_on_load_unexpected",
        "_keys_to_ignore_on_save",
        "_tied_weights_keys",
    ),
}
GENERATING = {
    "generation.utils.GenerationMixin": ("_extract_generation_mode_kwargs", "_sample"),
    "generation.configuration_utils.GenerationConfig": ("_get_default_generation_params",),
}


def require_members(classes: dict[str, tuple[str, ...]]) -> None:
    """Raises ImportError, naming all that the installed release lacks."""
    missing = []
    for path, members in classes.items():
        module, _, name = path.rpartition(".")
        held = dir(getattr(importlib.import_module(f"transformers.{module}"), name, None))
        missing += [f"{name}.{each}" for each in members if set(each.split("|")).isdisjoint(held)]
    if missing:
        raise unsupported("transformers", f"it lacks {', '.join(missing)}")
