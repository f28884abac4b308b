"""`dequantize_model`: swaps packed modules for dense ones of the same values."""

import copy

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from mxmm._convert.dense_experts import form_of
from mxmm._convert.dense_linear import has_hooks
from mxmm._convert.survey import comes_from
from mxmm._tensor.formats import dense_id
from mxmm.nn import Experts, Linear
from mxmm.nn._dense import linear_base
from mxmm.nn._joined import unwatch
from mxmm.nn._module import PackedModule
from mxmm.nn._variants import SmoothedLinear


def unpack_model(model: Module, dtype: torch.dtype | None) -> None:
    """`dequantize_model`, for a model of no library in particular."""
    if not isinstance(model, Module) or isinstance(model, PackedModule):
        raise TypeError(
            f"model is a {type(model).__name__}; it must be a torch.nn.Module that contains the "
            "packed layers"
        )
    if dtype is not None:
        dense_id(dtype, "dtype")
    names: dict[PackedModule, list[str]] = {}
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, PackedModule):
            if reason := _obstacle(module):
                raise ValueError(f"cannot dequantise {name}: {reason}")
            names.setdefault(module, []).append(name)
    # Beside adapters the base stays frozen.
    trains = not any(comes_from(module, "peft") for module in model.modules())
    shared = {module: _shared_key(module) for module in names}
    made: dict[object, Module] = {}
    while names:  # so that each packed weight is released as it is swapped
        packed, paths = names.popitem()
        dense = _dense(packed, dtype or packed._dtype, trains)
        twin = made.setdefault(shared.pop(packed), dense)
        if twin is not dense and type(twin) is type(dense):
            dense.weight = twin.weight
        for path in paths:
            parent = model.get_submodule(path.rpartition(".")[0])
            if "fan_in_fan_out" in vars(parent):  # how LoRA merges
                vars(parent)["fan_in_fan_out"] = linear_base(dense) is not torch.nn.Linear
            model.set_submodule(path, dense)
    for module in model.modules():
        unwatch(module)


def _obstacle(module: PackedModule) -> str | None:
    if not isinstance(module, Linear | Experts):
        return "it is sharded; load the model whole"
    if isinstance(module, Experts) and module._shell is None:
        return "it replaced no dense module, so there is no class to give it"
    if any(type(weight.codes) is not Tensor for weight in map(module._weight, module._formats)):
        return "FSDP has sharded it; load the model whole"
    if has_hooks(module):
        return "it has hooks, which would be lost; if it is offloaded, load it on one device"
    return None


def _shared_key(module: PackedModule) -> object:
    """The same for layers that are tied."""
    is_plain = isinstance(module, Linear) and not isinstance(module, SmoothedLinear)
    if not is_plain or module._weight("weight").codes.is_meta:
        return id(module)
    return tuple(
        (p.device, p.data_ptr(), p.shape) for p in module._weight("weight")._parts().values()
    )


def _dense(packed: PackedModule, dtype: torch.dtype, trains: bool) -> Module:
    if packed._shell is None:
        features, outputs = reversed(packed._weight("weight").shape)
        dense: Module = torch.nn.Linear(features, outputs, bias=False, device="meta")
    else:
        dense = copy.copy(packed._shell)
        dense._parameters = dict(dense._parameters)
    if isinstance(packed, Experts):
        form = form_of(dense)
        keys = {name: (form.key(name), f"{form.key(name)}_bias") for name in packed._formats}
        transposed = form.is_transposed
    else:
        keys, transposed = {"weight": ("weight", "bias")}, linear_base(dense) is not torch.nn.Linear
    for name, (weight_key, bias_key) in keys.items():
        weight = packed._weight(name)
        if isinstance(packed, SmoothedLinear):
            values = weight.dequantize(torch.float32) * packed.pre_quant_scale
        else:
            values = weight.dequantize(torch.float32 if dtype.itemsize > 4 else dtype)
        values = values.mT if transposed else values
        dense._parameters[weight_key] = Parameter(values.to(dtype).contiguous(), trains)
        bias = getattr(packed, packed._biases[name])
        if bias is not None:
            same = bias.dtype == dtype
            dense._parameters[bias_key] = (
                bias if same else Parameter(bias.detach().to(dtype), bias.requires_grad)
            )
    return dense.train(packed.training)
