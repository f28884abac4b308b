"""Recognises quantised mixture-of-experts weights, which no layer of ours can hold."""

import re
from collections.abc import Iterable
from pathlib import Path

from mxmm._checkpoints.entry import Entry

_REASON = "mxmm cannot load quantised mixture-of-experts layers"
_PACKED_EXPERT = re.compile(
    r"(^|\.)experts\..*(weight_scale|_scale_inv|_packed|_blocks|_scales|\.scale$)"
)


def refuse_expert_config(model_config: Entry, config: Entry) -> None:
    """Raises if the config alone shows that experts are quantised."""
    if config["quant_method"].value == "mxfp4":
        config["quant_method"].refuse(f"that quantises only experts, and {_REASON}")
    for entry in (config["moe_quant_algo"], model_config["expert_dtype"]):
        if entry:
            entry.refuse(_REASON)


def refuse_expert_keys(keys: Iterable[str], file: Path) -> None:
    """Raises if a key is part of a quantised expert. An index shows that before any download."""
    for key in filter(_PACKED_EXPERT.search, keys):
        raise ValueError(f"{file}: {key} belongs to an expert; {_REASON}")
