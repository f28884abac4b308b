"""Which layers are run as one matrix, by `fuse_projections` and by engines such as vLLM."""

from collections import defaultdict
from collections.abc import Mapping

# The names that models give to sibling layers. The first of three is a query projection.
SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("q", "k", "v"),
    ("q_lin", "k_lin", "v_lin"),
    ("to_q", "to_k", "to_v"),
    ("wq", "wk", "wv"),
    ("gate_proj", "up_proj"),
    ("wi_0", "wi_1"),
    ("w1", "w3"),
)
# Engines also join these, in the models that have the first.
_IN_ENGINES = (
    ("q_a_proj", "kv_a_proj_with_mqa", "g_proj"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("f_a_proj", "q_proj", "k_proj", "v_proj", "b_proj", "g_a_proj", "g_proj"),
    ("f_b_proj", "g_b_proj"),
    ("wq_a", "wkv"),
    ("wgate", "wkv"),
    ("weights_proj", "wk"),
    ("wq_du", "wk_dv", "wv_dv", "wr_du"),
    ("index_q_proj", "index_k_proj", "index_v_proj"),
    ("add_q_proj", "add_k_proj", "add_v_proj"),
    ("gate_proj", "dense_h_to_4h"),
    ("fc3", "fc1"),
)


def joined_layers(in_features: Mapping[str, int]) -> list[list[str]]:
    """The groups of two or more among these layers, given by name, that an engine joins."""
    families: dict[tuple[str, int], dict[str, str]] = defaultdict(dict)
    for name, features in in_features.items():
        parent, _, child = name.removesuffix(".base_layer").rpartition(".")  # inside an adapter
        families[parent, features][child] = name
    groups = []
    for family in families.values():
        for children in (*(each for each in _IN_ENGINES if each[0] in family), *SIBLINGS):
            if sum(child in family for child in children) > 1:
                group = [family.pop(child) for child in children if child in family]
                groups.append(group)
    return groups
