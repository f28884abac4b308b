"""Where vLLM's code for a model renames or rearranges tensors on their way to its layers.

Such code knows tensors by the names that vLLM's own methods use. It would pass over our parameters,
or move codes and leave their scales, and nothing would fail.
"""

import re

from torch import Tensor

from mxmm.integrations.vllm.files import Files, Stored

# What vLLM's layers join. Some models leave these out of their `packed_modules_mapping`.
JOINED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
_QUERY_OR_KEY = re.compile(r"(?!vision).*self_attn\.[qk]_proj")
_MISTRALS_OWN = re.compile(r".*\.w[qk]")
_TEXT = "language_model."


def _is(files: Files, *families: str) -> bool:
    return files.architecture.startswith(families)


def _moves_whole_rows(stored: Stored) -> bool:
    """Whether Llama 4's reordering takes along all that belongs to a row."""
    scheme = stored.scheme
    by_row = {scheme.codes, scheme.scales, scheme.per != "tensor" and scheme.global_scale}
    known = {"weight", "weight_packed", "weight_scale", None, False}
    return by_row <= known and scheme.format != "fp8_block" and scheme.repeats == 1


def check(files: Files) -> None:
    """Refuses packed queries and keys whose rows vLLM reorders for its rotary embedding."""
    for name, stored in files.weights.items():
        is_mixed_up: object
        if _is(files, "Llama4"):
            is_mixed_up = _QUERY_OR_KEY.fullmatch(name) and not _moves_whole_rows(stored)
        elif _is(files, "K2Horizon", "MuseSpark"):
            is_mixed_up = _QUERY_OR_KEY.fullmatch(name)
        else:
            is_mixed_up = _is(files, "Mistral", "Ministral") and _MISTRALS_OWN.fullmatch(name)
        if is_mixed_up:
            files.refuse(name, "is in a form whose rows vLLM would mix up; leave q and k dense")


def add_names(files: Files) -> None:
    """Llama 4's weights are seen with and without the name of its text model."""
    if _is(files, "Llama4"):
        files.add_names(
            lambda key: _TEXT + key.removeprefix(_TEXT), lambda k: k.removeprefix(_TEXT)
        )


def is_early(files: Files, name: str) -> bool:
    """Whether Llama 4's text model has yet to reorder this weight. It then comes by again."""
    return _is(files, "Llama4") and name.startswith(_TEXT) and bool(_QUERY_OR_KEY.fullmatch(name))


def stored_key(files: Files, key: str) -> str:
    """Undoes Llama 4's renaming of the scales of stacked experts."""
    for theirs, own in (("w13", "gate_up_proj"), ("w2", "down_proj")) * _is(files, "Llama4"):
        key = key.replace(f".experts.{theirs}_", f".experts.{own}_")
    return key


def is_read_back(name: str) -> bool:
    """Whether latent attention gets the layer's values by giving it an identity matrix."""
    return name.endswith(".kv_b_proj")


def as_dense_files_hold(files: Files, name: str, weight: Tensor) -> Tensor:
    """GPT-2's are `[K, N]`."""
    return weight.T if _is(files, "GPT2") and re.search(r"\.c_(attn|proj|fc)$", name) else weight
