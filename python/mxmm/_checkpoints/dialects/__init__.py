"""Each dialect's config: `rules` reads one, and in those that we write, `describe` makes one."""

from collections.abc import Callable

from mxmm._checkpoints.dialects import compressed_tensors, fp8, gpt_oss, modelopt, native, quark
from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.files import Source
from mxmm._checkpoints.scheme import Rules

CONFIG_KEYS = ("quantization_config", "compression_config")

_READERS: dict[str, Callable[[Entry], Rules]] = {
    "compressed-tensors": compressed_tensors.rules,
    "modelopt": modelopt.rules,
    "fp8": fp8.rules,
    "mxfp8": fp8.rules,
    "quark": quark.rules,
    gpt_oss.METHOD: gpt_oss.rules,
    native.METHOD: native.rules,
}


def read_rules(source: Source) -> Rules:
    """What a checkpoint's configs say about its weights. Raises for any that we cannot run."""
    places = [source.config, source.config["text_config"]]
    config = next(filter(None, (place[key] for place in places for key in CONFIG_KEYS)), None)
    if config:
        for entry in filter(None, (config["moe_quant_algo"], source.config["expert_dtype"])):
            entry.refuse("such experts are DeepSeek-V4's, whose clamped SwiGLU mxmm.moe lacks")
    method = config["quant_method"].value if config else None
    if method in (None, "modelopt"):
        # ModelOpt's own file is complete; older releases put less, or nothing, in config.json.
        if own := source.json(modelopt.CONFIG):
            return modelopt.rules(own["quantization"] or own)
        if config and config["quant_algo"]:
            return modelopt.rules(config)
    if not config:
        return native.rules(Entry(None, source.config.file))
    return config["quant_method"].choose(_READERS, ", and no integer format")(config)
