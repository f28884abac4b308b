"""Finds where a model computes `down(activation(gate_up(x)))`, which `mlp` does in fewer launches.

vLLM has no hook for that, and tells a layer nothing of its neighbours. So a hook of torch's gives
the module that holds `down`, and a symbolic trace of that module shows where each result goes.
"""

import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx
from torch.nn import Identity, Module
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear


class Parent:
    """Watches for the module that takes a new layer as its child."""

    def __init__(self, layer: Module) -> None:
        self._layer, self._parents = layer, list[Module]()
        self._hook = register_module_module_registration_hook(self._note)

    def _note(self, parent: Module, name: str, child: Module) -> None:
        if child is self._layer:
            self._parents.append(parent)

    def found(self) -> Module | None:
        """Ends the watch. A layer with several parents may be used in several ways."""
        self._hook.remove()
        return self._parents[0] if len(set(self._parents)) == 1 else None


@dataclass
class Gate:
    """A layer whose result goes only to an activation, the module at `path` in `root`."""

    layer: Any
    activation: str
    root: Module
    path: str

    def remove_activation(self) -> None:
        self.root.set_submodule(self.path, Identity())


class _Call(Module):
    """fx would trace the forward of a root's class, but vLLM gives some instances their own."""

    def __init__(self, module: Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, x: Tensor) -> Any:
        return self.module(x)


class _Tracer(fx.Tracer):
    def is_leaf_module(self, m: Module, module_qualified_name: str) -> bool:
        return isinstance(m, (LinearBase, CustomOp))


def find_gate(parent: Module | None, down: Any) -> Gate | None:
    """The first half of the gated pair that `down` ends, if nothing else sees what lies between."""
    if parent is None or not any(map(_activation_of, parent.modules())):
        return None
    root = _Call(parent)
    try:
        graph = _Tracer().trace(root)
    except Exception:  # it has other arguments, or branches on values
        return None
    calls = {
        node: root.get_submodule(str(node.target))
        for node in graph.nodes
        if node.op == "call_module"
    }

    def source(node: Any) -> Any:
        """The only input of `node`, if that goes nowhere else."""
        if node is None or len(node.all_input_nodes) != 1:
            return None
        (found,) = node.all_input_nodes
        users = [user for user in found.users if user.users or user.target is not operator.getitem]
        return found if users == [node] else None

    activated = source(next((node for node in calls if calls[node] is down), None))
    product = source(activated)
    if product is not None and product.target is operator.getitem and product.args[1] == 0:
        product = source(product)  # from the pair of output and bias
    first: Any = calls.get(product)
    activation = _activation_of(calls.get(activated))
    if (
        activation is None
        or not isinstance(first, MergedColumnParallelLinear)
        or any([*calls.values()].count(each) > 1 for each in (first, calls[activated], down))
        or first.output_partition_sizes != [down.input_size_per_partition] * 2
        or first.input_size != down.output_size
        or first.gather_output
        or first.skip_bias_add
        or not down.input_is_parallel
    ):
        return None
    return Gate(first, activation, root, str(activated.target))


def _activation_of(module: Any) -> str | None:
    if type(module) is GeluAndMul:
        return "geglu_tanh" if module.approximate == "tanh" else "geglu"
    return "swiglu" if type(module) is SiluAndMul else None
