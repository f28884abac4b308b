"""Each dialect's config: `rules` reads one, and in those that we write, `describe` makes one."""

from collections.abc import Callable

from mxmm._checkpoints.dialects import compressed_tensors, fp8, gpt_oss, modelopt, native, quark
from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.scheme import Rules

CONFIG_KEYS = ("quantization_config", "compression_config")

_READERS: dict[str, Callable[[Entry], Rules]] = {
    compressed_tensors.METHOD: compressed_tensors.rules,
    modelopt.METHOD: modelopt.rules,
    "fp8": fp8.rules,
    "mxfp8": fp8.rules,
    quark.METHOD: quark.rules,
    gpt_oss.METHOD: gpt_oss.rules,
    native.METHOD: native.rules,
}
METHODS = tuple(_READERS)


def find_config(config: Entry) -> Entry:
    """The part of config.json that describes the quantisation. It is false if there is none."""
    places = [config, config["text_config"]]
    found = (place[key] for place in places for key in CONFIG_KEYS)
    absent = Entry(None, config.file, CONFIG_KEYS[0])
    return next(filter(None, found), absent)


def method_of(config: Entry, own: Entry) -> str:
    """The dialect's name, given config.json and ModelOpt's `own` file."""
    found = find_config(config)
    if found["quant_method"].value in (None, modelopt.METHOD) and (own or found["quant_algo"]):
        return modelopt.METHOD
    if not found or (found["groups"] and not found["quant_method"]):
        return native.METHOD
    found["quant_method"].choose(_READERS, ", and no integer format")
    return found["quant_method"].of(str)


def read_rules(config: Entry, own: Entry) -> Rules:
    """What a checkpoint's configs say about its weights. Raises for any that we cannot run."""
    found = find_config(config)
    method = method_of(config, own)
    if _READERS[method] is fp8.rules:
        return fp8.rules(found, config["expert_dtype"])
    # ModelOpt's own file is complete; older releases put less, or nothing, in config.json.
    return _READERS[method](
        own["quantization"] or own if method == modelopt.METHOD and own else found
    )
