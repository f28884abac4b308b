"""Describes a transformers model as it is now, for one call of `generate`."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mxmm._generation.layers import Head, Heads, Layer, Mixture, Mlp, Norm
from mxmm._ops.generation import HEAD_VECTOR, MAX_HEAD_SIZE, MAX_ROUTER_WIDTH, MAX_TOP_K
from mxmm._ops.invariance import thread
from mxmm._tensor.formats import DENSE_IDS
from mxmm._tensor.torch_internals import has_global_hooks, is_autocasting
from mxmm.integrations.peft.weights import wrappers_of
from mxmm.integrations.transformers.generation.modules import (
    UnsupportedError,
    experts,
    forwards_of,
    optional,
    plain,
    projection,
    require,
    router_product,
)


class _Family(NamedTuple):
    """What a model's code decides, and its modules don't show."""

    windows: str | None = None  # "all" layers have the config's, or those that its "types" name
    norm_offset: bool = False  # norms multiply by 1 + weight
    half_angles: bool = False  # the rotary module gives each angle once, and not twice
    angles_by_type: bool = False
    caps_logits: bool = False


_FAMILIES = {
    "gemma": _Family(norm_offset=True),
    "gemma2": _Family("types", norm_offset=True, caps_logits=True),
    "gemma3_text": _Family("types", norm_offset=True, angles_by_type=True, caps_logits=True),
    "gpt_oss": _Family("types", half_angles=True),
    "llama": _Family(),
    "ministral": _Family("types"),
    "mistral": _Family("all"),
    "mixtral": _Family("all"),
    "phi3": _Family("all"),
    "qwen2": _Family("types"),
    "qwen2_moe": _Family("types"),
    "qwen3": _Family("types"),
    "qwen3_moe": _Family("all"),
}
_WITH_VISION = ("gemma3", "mistral3")  # given only text, these are their language models
_ACTIVATIONS = {
    "SiLU": "swiglu",
    "SiLUActivation": "swiglu",
    "GELUActivation": "geglu",
    "GELUTanh": "geglu_tanh",
    "NewGELUActivation": "geglu_tanh",
}
_ATTENTIONS = ("eager", "sdpa", "flex_attention")
_OWN_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
# What the layers' forwards call, by its name in the model's file.
_HELPERS = (
    *("apply_rotary_pos_emb", "_apply_rotary_emb", "rotate_half", "repeat_kv"),
    *("eager_attention_forward", "create_causal_mask", "create_sliding_window_causal_mask"),
)


def body_of(model: Any) -> Any:
    """The module that has the decoder's layers."""
    kind, name = type(model), model.config.model_type
    require(kind.__module__.startswith("transformers.models."), f"{kind.__name__} is custom code")
    if name in _WITH_VISION:
        body = model.model.language_model
        name = body.config.model_type
    else:
        body = getattr(model, "model", None)
    require(name in _FAMILIES and body is not None, f"models of type {name!r} are not covered")
    return body


class Reading:
    """A `Decoder`. Any method may find a reason to raise UnsupportedError.

    `functions` grows to hold those that the ordinary loop would run, once every layer has been
    read. With `setting`, they are all that `checking` depends on.
    """

    def __init__(self, model: Any) -> None:
        self.model, self.body = model, body_of(model)
        self.config = config = self.body.config
        self._family = _FAMILIES[config.model_type]
        self._embedding, self._rotary = self.body.embed_tokens, self.body.rotary_emb
        self._check_surroundings()
        self._table = plain(self._embedding.weight)
        self.device, self.dtype = self._table.device, self._table.dtype
        require(self.device.type in ("cpu", "cuda"), f"it is on {self.device.type}")
        require(self.dtype in DENSE_IDS, f"it is in {self.dtype}")
        self.modules = list(self.body.layers)
        require(0 < len(self.modules) == config.num_hidden_layers, "its config counts other layers")
        self.windows = self._windows()
        outer = (model, model.model, self.body, self._embedding, self._rotary, self.body.norm)
        adapters = map(id, getattr(model, "peft_config", {}).values())
        self.setting = (self.device, self.dtype, self._attention, *adapters)
        self.functions = self._helpers() + forwards_of(outer)
        self.functions += forwards_of([model.lm_head], inside=True)
        self._layers: dict[int, Layer] = {}
        softcap = getattr(model.config, "final_logit_softcapping", None)
        softcap = softcap if self._family.caps_logits else None
        self._head = Head(self._norm(self.body.norm), projection(model.lm_head), softcap)

    def _check_surroundings(self) -> None:
        model, config, embedding = self.model, self.config, self._embedding
        require(not is_autocasting(), "autocast is on")
        require(not thread.invariant, "batch_invariant() is on")
        require(not has_global_hooks(), "torch has hooks for all modules")
        for name in _OWN_METHODS:  # peft puts the class's own back, as an attribute
            function = getattr(getattr(model, name), "__func__", None)
            require(function is getattr(type(model), name), f"its {name} has been replaced")
        self._attention = name = str(config._attn_implementation)
        is_flash = name.startswith(("flash_attention", "kernels-community/")) and "flash" in name
        require(name in _ATTENTIONS or is_flash, f"its attention is {name!r}")
        is_causal = getattr(config, "is_causal", True)
        is_causal &= not getattr(config, "use_bidirectional_attention", False)
        require(is_causal, "its attention is not causal")
        checkpoints = self.body.training and self.body.gradient_checkpointing
        require(not checkpoints, "it is in training mode with checkpointing; call model.eval()")
        is_table = isinstance(embedding, torch.nn.Embedding) and embedding.max_norm is None
        require(is_table, "its embedding has an adapter or a max_norm, or has been replaced")

    def _helpers(self) -> list[Any]:
        names = vars(sys.modules[type(self.body).__module__])
        found = [getattr(type(self.model), name) for name in ("_sample", *_OWN_METHODS)]
        found += [*map(names.get, _HELPERS), names["ALL_ATTENTION_FUNCTIONS"].get(self._attention)]
        return [each for each in found if each is not None]

    def _windows(self) -> list[int | None]:
        if self._family.windows is None:
            return [None] * len(self.modules)
        window = getattr(self.config, "sliding_window", None)
        if self._family.windows == "all":
            windows = [window] * len(self.modules)
        else:
            by_type = {"full_attention": None, "sliding_attention": window}
            types = self.config.layer_types[: len(self.modules)]
            require(set(types) <= by_type.keys(), "it has layers of other types")
            windows = [by_type[each] for each in types]
        require(all(each is None or each > 1 for each in windows), f"its window is {window}")
        return windows

    def angles_change_at(self) -> list[tuple[str, int]]:
        """Each kind of rotary embedding here that depends on the length, and from which on."""
        settings = self.config.rope_parameters
        found = []
        for each in settings.values() if self._family.angles_by_type else [settings]:
            kind = (each or {}).get("rope_type", "default")
            if "dynamic" in kind:
                found.append(("dynamic", self.config.max_position_embeddings))
            elif kind == "longrope":
                found.append((kind, each["original_max_position_embeddings"]))
        return found

    def embed(self, tokens: Tensor) -> Tensor:
        hidden: Tensor = self._embedding(tokens)
        return hidden

    def angles(self, positions: Tensor, window: int | None) -> Tensor:
        kind = "full_attention" if window is None else "sliding_attention"
        cos, sin = self._rotary(self._table, positions, *[kind] * self._family.angles_by_type)
        half = cos.shape[-1] if self._family.half_angles else cos.shape[-1] // 2
        require(half % HEAD_VECTOR == 0, f"it turns {2 * half} values of a head")
        return torch.cat([cos[..., :half], sin[..., :half]], -1).float()

    def head(self) -> Head:
        return self._head

    def layer(self, index: int) -> Layer:
        if index not in self._layers:
            self._layers[index] = self._layer(self.modules[index], index)
        return self._layers[index]

    def _own(self, module: Any) -> Any:
        """`module`, if it is of one of this model's classes."""
        if type(module).__module__ != type(self.body).__module__:
            raise UnsupportedError(f"it has a {type(module).__name__} in place of its own module")
        return module

    def _layer(self, module: Any, index: int) -> Layer:
        self.functions += forwards_of([self._own(module)], inside=True)
        parts = module._modules
        attention = self._own(parts["self_attn"])
        require(attention.layer_idx == index, "its layers are not in the order of their layer_idx")
        names = ["qkv_proj"] if "qkv_proj" in attention._modules else ["q_proj", "k_proj", "v_proj"]
        qkv = projection(*(attention._modules[name] for name in names))
        mlp_norm, output_norms = self._norm(parts["post_attention_layernorm"]), None
        if "pre_feedforward_layernorm" in parts:
            output_norms = (mlp_norm, self._norm(parts["post_feedforward_layernorm"]))
            mlp_norm = self._norm(parts["pre_feedforward_layernorm"])
        mlp = self._own(parts["mlp"])
        layer = Layer(
            self._norm(parts["input_layernorm"]),
            qkv,
            self._heads(attention, sum(qkv.sizes)),
            projection(attention.o_proj),
            mlp_norm,
            self._mixture(mlp) if "experts" in mlp._modules else self._mlp(mlp),
            output_norms,
        )
        first = self._layers.get(0, layer)
        require(first.heads[:3] == layer.heads[:3], "its layers have different numbers of heads")
        return layer

    def _norm(self, module: Any) -> Norm:
        weight = plain(self._own(module).weight)
        if self._family.norm_offset:
            self.functions.append(type(module)._norm)
            return Norm(weight.float() + 1, module.eps)
        return Norm(weight, module.variance_epsilon)

    def _heads(self, module: Any, width: int) -> Heads:
        size, group = module.head_dim, module.num_key_value_groups
        require(size % HEAD_VECTOR == 0 and size <= MAX_HEAD_SIZE, f"its heads have {size} values")
        require(module.is_causal, "its attention is not causal")
        keys = width // (size * (group + 2))
        query_norm, key_norm, eps = None, None, 0.0
        if "q_norm" in module._modules:
            (query_norm, eps), (key_norm, key_eps) = map(self._norm, (module.q_norm, module.k_norm))
            require(eps == key_eps, "its queries and keys have different norms")
        # transformers' SDPA passes over the cap.
        softcap = None if self._attention == "sdpa" else vars(module).get("attn_logit_softcapping")
        vectors = (query_norm, key_norm, optional(module._parameters.get("sinks")))
        query_norm, key_norm, sinks = (None if t is None else t.float() for t in vectors)
        scale = float(module.scaling)
        return Heads(keys * group, keys, size, scale, softcap, query_norm, key_norm, sinks, eps)

    def _mlp(self, module: Any) -> Mlp:
        parts = self._own(module)._modules
        is_joined = "gate_up_proj" in parts
        function = type(parts["activation_fn" if is_joined else "act_fn"]).__name__
        require(function in _ACTIVATIONS, f"its activation is {function}")
        names = ["gate_up_proj"] if is_joined else ["gate_proj", "up_proj"]
        gate_up = projection(*(parts[name] for name in names))
        return Mlp(gate_up, projection(parts["down_proj"]), _ACTIVATIONS[function])

    def _mixture(self, module: Any) -> Mixture:
        parts = module._modules
        wrapped = parts["router" if "router" in parts else "gate"]
        router = self._own(wrappers_of(wrapped)[1])
        product = router_product(wrapped)
        fits = router.top_k <= MAX_TOP_K and product.weight[0].shape[0] <= MAX_ROUTER_WIDTH
        require(fits, "it has too many experts")
        shared = None
        if "shared_expert" in parts:
            shared = (self._mlp(parts["shared_expert"]), projection(parts["shared_expert_gate"]))
        renormalize = bool(vars(router).get("norm_topk_prob", True))
        return Mixture(product, router.top_k, renormalize, experts(parts["experts"]), shared)
