"""diffusers' `fuse_qkv_projections` on packed layers."""

from typing import Any

from torch.nn import Module

from mxmm._tensor.rows import join_rows
from mxmm.nn import Linear
from mxmm.nn._dense import linear_base

# The layers that `fuse_projections` adds to an attention, and those whose rows each has.
_FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}
_DENSE = "dense"


def attentions_of(model: Module) -> list[Any]:
    return [each for each in model.modules() if hasattr(type(each), "fuse_projections")]


def fuse_model(model: Any) -> None:
    """Older models give every attention a fused processor, also one that was passed over."""
    processors = {attention: attention.processor for attention in attentions_of(model)}
    type(model).fuse_qkv_projections(model)
    for attention, processor in processors.items():
        if not _can_fuse(attention):
            attention.set_processor(processor)


def fuse(attention: Any, *args: Any, **kwargs: Any) -> None:
    """diffusers copies the joined rows into a dense layer, which is then swapped too."""
    if not _can_fuse(attention):
        return
    type(attention).fuse_projections(attention, *args, **kwargs)
    for name, sources in _FUSED.items():
        dense = attention._modules.get(name)
        layers = [attention._modules.get(source) for source in sources]
        if linear_base(dense) and all(isinstance(each, Linear) for each in layers):
            weight = join_rows([each._weight("weight") for each in layers])
            rounding = (layers[0].activations, layers[0].fast_accum)
            packed = Linear._in_place_of(dense, weight, dense.bias, *rounding)
            setattr(attention, name, packed)


def _can_fuse(attention: Module) -> bool:
    own = "to_kv" if getattr(attention, "is_cross_attention", False) else "to_qkv"
    for sources in (_FUSED[own], _FUSED["to_added_qkv"]):
        layers = [layer for name in sources if (layer := attention._modules.get(name)) is not None]
        kinds = set(map(_kind, layers))
        if len(kinds) > 1 or None in kinds:
            return False
    return True


def _kind(layer: Module) -> object:
    """What joined layers must share; None if this one is offloaded, or does more than multiply."""
    if any(each.is_meta for each in layer.parameters()) and hasattr(layer, "_hf_hook"):
        return None
    if type(layer) is Linear:
        return layer.format, layer.activations, layer.fast_accum
    return _DENSE if linear_base(layer) else None


def check_fused(attention: Any, _: object) -> None:
    """A forward hook. The fused layers are copies, which an adapter on their sources misses."""
    # Older attentions keep their flag after `unfuse_qkv_projections`, which changes the processor.
    is_newer = hasattr(type(attention), "unfuse_projections")
    if attention.fused_projections if is_newer else "Fused" in type(attention.processor).__name__:
        for name in (*_FUSED["to_qkv"], *_FUSED["to_added_qkv"]):
            if hasattr(getattr(attention, name, None), "base_layer"):
                raise ValueError(
                    f"an adapter was added to {name} after fuse_qkv_projections, and would have "
                    "no effect; call unfuse_qkv_projections. Fusing again passes over such layers"
                )
