"""Entries of a config that make one reader raise, where it would otherwise get wrong values.

Each is something that only that reader looks at, and says why, since the error may quote it.
"""

import copy
from typing import Any

from mxmm._checkpoints.entry import Entry

# transformers alone takes the weights' file from this key, and refuses a name that is no such file.
WEIGHTS_KEY = "transformers_weights"
_SEPARATOR = " -- "
_ENGINE_GROUP = "refused_by_vllm_and_sglang"


def stop_transformers(config: dict[str, Any], reason: str) -> None:
    """Changes the content of config.json."""
    config[WEIGHTS_KEY] = f"{_SEPARATOR}{reason}; load it with mxmm.from_pretrained"


def point_at(config: dict[str, Any], weights: str) -> None:
    """Names the weights' file in the content of config.json, and keeps transformers stopped."""
    config[WEIGHTS_KEY] = weights + config.get(WEIGHTS_KEY, "")


def named_weights(config: Entry) -> str:
    """The file that config.json names as that of the weights, if any."""
    return config[WEIGHTS_KEY].of(str).partition(_SEPARATOR)[0] if config[WEIGHTS_KEY] else ""


def stop_engines(config: dict[str, Any], reason: str) -> None:
    """Changes a compressed-tensors config. vLLM and SGLang refuse a group without weights."""
    target = reason.replace("re:", "re ")
    config["config_groups"][_ENGINE_GROUP] = {"targets": [target], "weights": None}


def refusals(config: Entry, quantization: Entry) -> dict[str, str]:
    """Why each reader is stopped, given config.json and its quantization_config."""
    weights = config[WEIGHTS_KEY].of(str) if config[WEIGHTS_KEY] else ""
    targets = quantization["config_groups"][_ENGINE_GROUP]["targets"].elements()
    reasons = {
        "transformers": weights.partition(_SEPARATOR)[2],
        "vLLM and SGLang": targets[0].of(str) if targets else "",
    }
    return {reader: reason for reader, reason in reasons.items() if reason}


def unguarded(config: dict[str, Any]) -> dict[str, Any]:
    """A copy of a quantization_config, as it was before `stop_engines`."""
    config = copy.deepcopy(config)
    if _ENGINE_GROUP in (config.get("config_groups") or ()):
        del config["config_groups"][_ENGINE_GROUP]
    return config
