"""Recognises dense linear layers, and what keeps one from being swapped for a packed one."""

import dis
import functools
import inspect
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn import Module

from mxmm._tensor.formats import DENSE_IDS, PACKED, Format
from mxmm._tensor.qtensor import QTensor
from mxmm.nn._dense import dense_weight, linear_base
from mxmm.nn._linear import Linear
from mxmm.nn._variants import BlockDiagonalLinear, SmoothedLinear

# What a subclass may redefine and still compute the same thing.
_HARMLESS_METHODS = {"__init__", "__repr__", "extra_repr", "reset_parameters"}
_DESCRIBING = {"dtype", "device"}
_VIEW_HAS = {*_DESCRIBING, "shape", "size", "linear", "T", "mT", "t", "transpose", "chunk", "split"}
_PRODUCTS = {"linear", "matmul", "mm", "addmm", "multi_head_attention_forward", "@"}
_PRODUCTS.add("BINARY_MATRIX_MULTIPLY")  # @ in Python 3.10
RESCALED = "RWKV rescales its weight in place"
_RWKVS = {("RwkvSelfAttention", "output"), ("RwkvFeedForward", "value")}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def has_hooks(layer: Module) -> bool:
    """Whether a call of `layer` runs more than its class's forward."""
    return "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in _HOOKS)


def runs_forward_of(module: Module, name: str) -> bool:
    """Whether the forward of `module` is that of transformers' class `name`."""
    owner = next(base for base in type(module).__mro__ if "forward" in vars(base))
    return (owner.__module__.partition(".")[0], owner.__name__) == ("transformers", name)


def groups_of(linear: Module) -> int | None:
    """How many inputs a block-diagonal layer has, or None for any other."""
    is_grouped = runs_forward_of(linear, "DeepseekV4GroupedLinear") and linear.bias is None
    return vars(linear)["n_groups"] if is_grouped else None


def layer_in_place_of(
    dense: Module, weight: QTensor, activations: str | None, input_scales: Tensor | None = None
) -> Linear:
    """The layer that replaces `dense`, with this weight and its bias.

    `input_scales` are for a layer that has no groups.
    """
    groups = groups_of(dense)
    if reason := _misfit_of_groups(dense, PACKED[weight.format]):
        raise ValueError(reason)
    kind = BlockDiagonalLinear if groups else Linear if input_scales is None else SmoothedLinear
    layer = kind._in_place_of(dense, weight, dense._parameters["bias"], activations)
    if groups:
        vars(layer)["n_groups"] = groups
    if input_scales is not None:
        layer.register_buffer("pre_quant_scale", input_scales)
    return layer


def _misfit_of_groups(linear: Module, format: Format) -> str | None:
    groups = groups_of(linear)
    if groups and (len(dense_weight(linear)) // groups) % max(format.block_rows, 1):
        return f"a block of {format.name} would cover rows of two of its {groups} groups"
    return None


def obstacle(linear: Module, format: Format | None = None) -> str | None:
    """Why a packed layer could not stand in for `linear`, or None if it could."""
    classes = type(linear).__mro__
    is_known = groups_of(linear) or runs_forward_of(linear, "FalconLinear")
    harmless = _HARMLESS_METHODS | ({"forward"} if is_known else set())
    for subclass in classes[: classes.index(linear_base(linear) or object)]:
        for name, member in vars(subclass).items():
            if name not in harmless and (inspect.isroutine(member) or isinstance(member, property)):
                return f"its class {subclass.__name__} defines {name}"
    if has_hooks(linear):
        return "it has hooks, which would be lost"
    if linear._buffers or linear._modules or set(linear._parameters) != {"weight", "bias"}:
        return "it holds more than a weight and a bias"
    if format and (reason := _misfit_of_groups(linear, format)):
        return reason
    k = dense_weight(linear).shape[-1] if isinstance(linear.weight, Tensor) else 0
    return parameter_obstacle(linear, "weight", k, format)


def parameter_obstacle(module: Module, name: str, k: int, format: Format | None) -> str | None:
    """Why the parameter `name`, which has `k` input features, could not be packed."""
    kind = type(getattr(module, name))
    if kind is not torch.nn.Parameter:
        return f"its {name} is a {kind.__name__}, not a plain parameter"
    for tensor in module.parameters():
        if tensor.dtype not in DENSE_IDS:
            return f"it is {tensor.dtype}, not bf16, fp16 or fp32"
    return None if format is None else format.misfit(k)


def parent_obstacle(parent: Module, child: str) -> str | None:
    """Why `parent` might not work if that linear layer were packed, or None if it should.

    Finding out by running the model would be too late, with the dense weight gone.
    """
    if type(parent) is torch.nn.TransformerEncoderLayer:  # only its fused path reads any
        return None
    if (type(parent).__name__, child) in _RWKVS:
        return RESCALED
    kind: type = type(parent)
    uses = _uses_of_weights(kind).get(child, set())
    # The view of a Conv1D's weight is its transpose.
    known = _VIEW_HAS if linear_base(getattr(parent, child)) is torch.nn.Linear else _DESCRIBING
    if uses <= known:
        return None
    return f"its parent, a {type(parent).__name__}, reads .weight for more than a product"


def bypasses(parent: Module, child: str) -> bool:
    """Whether `parent` may compute with that layer's weight, without calling the layer."""
    kind: type = type(parent)
    return not _uses_of_weights(kind).get(child, set()) <= _DESCRIBING


@functools.cache
def _uses_of_weights(parent: type) -> dict[str, set[str]]:
    """For each `child.weight` that a forward method mentions, the attributes that it then reads.

    A weight that is passed on whole counts as "linear" if the method has a product to give it to.
    """
    uses = defaultdict(set)
    for name, method in inspect.getmembers(parent, inspect.isfunction):
        if "forward" in name:
            code = list(dis.get_instructions(inspect.unwrap(method)))
            code.append(code[-1])  # so that the last instruction has one after it
            names = {str(each.argval) for each in code} | {each.argrepr for each in code}
            names |= {each.opname for each in code}
            whole = "linear" if names & _PRODUCTS and "einsum" not in names else "unknown"
            for owner, weight, after, last in zip(code, code[1:], code[2:], code[3:], strict=False):
                if owner.opname == weight.opname == "LOAD_ATTR" and weight.argval == "weight":
                    if after.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                        uses[owner.argval].add(after.argval)
                    elif last.argval != "Tensor":  # as in isinstance(weight, torch.Tensor)
                        uses[owner.argval].add(whole)
    return uses
