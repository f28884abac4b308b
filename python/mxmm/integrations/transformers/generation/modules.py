"""Reads the tensors and settings of modules, or says why they have to be called."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from mxmm._convert.dense_experts import (
    activation_of,
    dense_biases,
    dense_projection,
    experts_obstacle,
    form_of,
)
from mxmm._functional.moe import LowRank, run_moe
from mxmm._generation.layers import Adapter, Product, Projection
from mxmm._tensor.formats import dense_id
from mxmm._tensor.torch_internals import forward_hooks, tensors_held
from mxmm.integrations.peft.weights import dense_keys, update_of, wrappers_of
from mxmm.nn import Experts, Linear
from mxmm.nn._experts import PROJECTIONS

_LIBRARIES = ("transformers.", "torch.nn.", "mxmm.nn.", "mxmm.integrations.", "peft.tuners.lora.")
# Where the hooks come from that change no result: ours, and those that serve output_hidden_states.
_IDLE_HOOKS = ("mxmm.nn.", "mxmm.integrations.", "transformers.utils.output_capturing")
_RANDOMNESS = ("p", "attention_dropout", "jitter_noise")


class UnsupportedError(Exception):
    """Why a call has to run the ordinary way."""


def require(condition: object, reason: str) -> None:
    """Raises UnsupportedError unless `condition` holds."""
    if not condition:
        raise UnsupportedError(reason)


def forwards_of(modules: Iterable[Module], inside: bool = False) -> list[Any]:
    """Their classes' `forward` and `__call__`, which must be all that a call of them runs."""
    forwards: list[Any] = []
    found = list(modules)
    for module in found:  # the list grows meanwhile, several times faster than `modules()` walks
        kind, attributes = type(module), vars(module)
        if not kind.__module__.startswith(_LIBRARIES):
            raise UnsupportedError(f"it has a {kind.__name__} from {kind.__module__}")
        if "forward" in attributes:
            raise UnsupportedError(f"a {kind.__name__} has had its forward replaced")
        for hook in forward_hooks(module):
            if not str(getattr(hook, "__module__", "")).startswith(_IDLE_HOOKS):
                raise UnsupportedError(f"a {kind.__name__} has hooks")
        if module.training and any(map(attributes.get, _RANDOMNESS)):
            raise UnsupportedError("it has dropout, and is in training mode; call model.eval()")
        forwards += (kind.forward, kind.__call__)
        if inside:
            found += [child for child in module._modules.values() if child is not None]
    return forwards


def plain(tensor: Any) -> Tensor:
    """`tensor`, unless it is of a class that has its own way to compute."""
    if type(tensor) is not Parameter and type(tensor) is not Tensor:
        raise UnsupportedError(f"a weight is a {type(tensor).__name__}")
    # An alias, so that a graph's memory lasts even if the parameter is given other memory.
    return tensor.detach()


def optional(tensor: Any) -> Tensor | None:
    """`plain`, for a bias."""
    return None if tensor is None else plain(tensor)


def projection(*modules: Any) -> Projection:
    """Of linear layers that read the same input, each perhaps inside a LoRA adapter."""
    layers, adapters = [], []
    for index, module in enumerate(modules):
        lora = sys.modules.get("peft.tuners.lora.layer")
        is_adapted = lora is not None and type(module) is lora.Linear
        layers.append(module.base_layer if is_adapted else module)
        if is_adapted:
            adapters += _adapters(module, index)
    for layer in layers:
        if type(layer) is not Linear and type(layer) is not torch.nn.Linear:
            kind = type(layer)
            raise UnsupportedError(f"a linear layer is a {kind.__name__} from {kind.__module__}")
    joined = _joined(layers)
    products = [joined] if joined is not None else [_product(layer) for layer in layers]
    if joined is None:
        return Projection(products, [product.weight[0].shape[0] for product in products], adapters)
    return Projection(products, [layer.out_features for layer in layers], adapters)


def dense_product(module: Module) -> Product:
    """By its parameters `weight` and `bias`."""
    held = tensors_held(module)[0]
    weight = plain(held["weight"])
    return Product(
        (weight, None, None, dense_id(weight.dtype, "weight")), optional(held.get("bias"))
    )


def _product(layer: Any) -> Product:
    if type(layer) is not Linear:
        return dense_product(layer)
    require(not layer._casts_input, "a packed layer is kept in fp32")
    held, buffers = tensors_held(layer)
    codes, scales = held["weight_codes"], held.get("weight_scales", buffers.get("weight_scales"))
    scales = None if scales is None else Tensor.detach(scales)
    weight = (Tensor.detach(codes), scales, buffers["weight_global_scale"], layer._format_id)
    return Product(weight, optional(held["bias"]), layer.activations, layer.fast_accum)


def _joined(layers: list[Any]) -> Product | None:
    """One product for all, if their weights lie side by side."""
    first = layers[0]
    if len(layers) == 1 or type(first) is not Linear or first._joined is None:
        return None
    group, settings = first._joined[0], (first.activations, first.fast_accum, False)
    for index, layer in enumerate(layers):
        if type(layer) is not Linear or layer._joined != (group, index):
            return None
        if (layer.activations, layer.fast_accum, layer._casts_input) != settings:
            return None
    whole = group.as_one(layers)
    return None if whole is None else Product(*whole, first.activations, first.fast_accum)


def _applied(module: Any) -> list[str]:
    """The adapters that one of peft's layers adds to what its base gives."""
    if module.merged or module.disable_adapters:
        require(not (module.merged and module.disable_adapters), "an adapter has yet to unmerge")
        return []
    names = [name for name in module.active_adapters if name in module.lora_A]
    for name in names:
        down, up = module.lora_A[name], module.lora_B[name]
        is_plain = type(down) is type(up) is torch.nn.Linear and down.bias is None
        is_plain &= name not in module.lora_variant
        require(is_plain, f"the adapter {name!r} is no plain LoRA")
    return names


def _adapters(module: Any, output: int) -> list[Adapter]:
    adapters = []
    for name in _applied(module):
        down, up = module.lora_A[name], module.lora_B[name]
        weights = (plain(down.weight), plain(up.weight), optional(up.bias))
        adapters.append(Adapter(output, *weights, float(module.scaling[name])))
    return adapters


def router_product(module: Any) -> Product:
    """With its adapters added to a copy of the weight, which is small."""
    wrappers, router = wrappers_of(module)
    product = dense_product(router)
    weight = product.weight[0]
    for wrapper in wrappers:
        require(wrapper.parameter_name == "weight", "an adapter covers its router's bias")
        if names := _applied(wrapper):
            weight = weight + plain(sum(map(wrapper.get_delta_weight, names)))
    return product._replace(weight=(weight, *product.weight[1:]))


def experts(module: Any) -> Callable[..., Tensor]:
    """`moe` with the weights, settings and adapters of packed or dense experts."""
    wrappers, module = wrappers_of(module)
    call, updates = _bare_experts(module), {}
    for wrapper in wrappers:
        has_factors = hasattr(wrapper, "get_delta_factors")
        require(has_factors, "an adapter covers the experts, and peft is older than 0.22")
        require(wrapper.parameter_name in dense_keys(module), "an adapter covers the experts' bias")
        for name, update in update_of(wrapper, _applied(wrapper)).items():
            updates[name] = LowRank(*map(plain, update))
    return partial(call, updates=updates)


def _bare_experts(module: Any) -> Callable[..., Tensor]:
    if type(module) is Experts:
        return partial(
            run_moe,
            gate_up=module.gate_up,
            down=module.down,
            gate_up_bias=optional(module.gate_up_bias),
            down_bias=optional(module.down_bias),
            activation=module.activation,
            activations=module.activations,
            fast_accum=module.fast_accum,
        )
    if reason := experts_obstacle(module):
        raise UnsupportedError(f"the experts have to be called: {reason}")
    require(form_of(module).packed is Experts, "the experts take no routes")
    settings: dict[str, Any] = {"activation": activation_of(module)}
    for name in PROJECTIONS:
        settings[name] = plain(dense_projection(module, name))
    settings |= {name: optional(bias) for name, bias in dense_biases(module).items()}
    return partial(run_moe, **settings)
