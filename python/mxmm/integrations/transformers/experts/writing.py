"""Lays a model's packed experts out in the way that a dialect's readers expect."""

from dataclasses import replace
from types import ModuleType
from typing import Any

from torch import Tensor
from torch.nn import Module
from torch.utils.dlpack import from_dlpack

from mxmm._checkpoints.dialects import compressed_tensors, gpt_oss, native
from mxmm._convert.dense_experts import (
    activation_of,
    dense_projection,
    experts_obstacle,
    form_of,
    has_halves,
    is_dense_experts,
)
from mxmm._tensor.qtensor import QTensor
from mxmm.integrations.transformers.experts.reading import SPELLINGS, UNGATED
from mxmm.integrations.transformers.names import Names
from mxmm.nn._dense import linear_base
from mxmm.nn._experts import Experts


class Writer:
    """Takes the weights of every `Experts` in `model` out of `state`."""

    def __init__(self, model: Module, state: dict[str, Tensor]) -> None:
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.layers = {n: each for n, each in self.modules.items() if isinstance(each, Experts)}
        self.weights = {n: each._take_weights(state, f"{n}.") for n, each in self.layers.items()}

    def check(self, dense_model: Module) -> None:
        """Raises unless each stands where the model's own code has such experts."""
        modules = dict(dense_model.named_modules(remove_duplicate=False))
        for name, layer in self.layers.items():
            dense = modules.get(name, dense_model)
            if not (
                is_dense_experts(dense)
                and not experts_obstacle(dense)
                and activation_of(dense) == layer.activation
                and dense_projection(dense, "down").shape == layer.down.shape
                and {layer.gate_up_bias is None, layer.down_bias is None}
                == {not form_of(dense).has_bias}
            ):
                raise ValueError(
                    f"{type(dense_model).__name__} has no experts {name} like {layer}, so "
                    "from_pretrained could not load them"
                )

    def stacked(self) -> dict[str, QTensor]:
        """Each projection of all of a layer's experts, by name."""
        return {
            f"{name}.{key}": w for name, held in self.weights.items() for key, w in held.items()
        }

    def matrices(self, name: str, spelling: tuple[str, ...]) -> dict[str, QTensor]:
        """The gate, up and down of each of a layer's experts, by name."""
        gate_up, down = self.weights[name].values()
        experts, _, half = down.shape
        rows = gate_up.shape[1]
        halves = [gate_up[:, start : start + half] for start in range(0, rows, half)]
        if gate_up.global_scale is not None:
            scales = gate_up.global_scale.expand(experts, rows, 1).unflatten(1, (-1, half))
            if bool((scales == scales[:, :, :1]).all()):  # one for each matrix, spelt out by rows
                halves = [replace(w, global_scale=scales[:, i, :1]) for i, w in enumerate(halves)]
        return {
            f"{name}.{expert}.{role}": apart(weight[expert])
            for expert in range(experts)
            for role, weight in zip(spelling, [*halves, down], strict=True)
        }

    def lay_out(
        self, dialect: ModuleType, has_linears: bool, original: bool, names: Names
    ) -> tuple[ModuleType, dict[str, QTensor]]:
        """The model's dialect, given that of its linear layers, and the matrices to save as such.

        Unless the `original` layout is wanted, the keys stay those of the state dict.
        """
        if not self.layers:
            return dialect, {}
        activations = {layer.activation for layer in self.layers.values()}
        if original and activations == {"gpt_oss"} and not has_linears:
            return gpt_oss if all(map(gpt_oss.scheme_of, self.stacked().values())) else native, {}
        if original and dialect is compressed_tensors and all(map(_splits, self.layers.values())):
            matrices: dict[str, QTensor] = {}
            for name in self.layers:
                matrices |= self.matrices(name, self.spelling(names, name))
            matrices = {name: _by_row(matrix) for name, matrix in matrices.items()}
            if all(map(dialect.scheme_of, matrices.values())):
                return dialect, matrices
        return native, {}

    def keep_their_names(self, names: Names) -> bool:
        """Whether the model's own files call these modules experts, as other readers expect."""
        return all("experts." in names.in_file(f"{name}.down_proj").final for name in self.layers)

    def repeated(self) -> list[str]:
        """The layers for whose down matrices `lay_out` repeats one global scale on every row."""
        downs = {name: held["down"] for name, held in self.weights.items()}
        return [
            name
            for name, down in downs.items()
            if down.format == "fp8" and down.global_scale is not None
            if down.global_scale.numel() <= down.shape[0]
        ]

    def others(self, dialect: ModuleType, names: Names) -> list[str]:
        """The dense modules, other than linear layers, that a config has to exempt."""
        dense = [name for name, module in self.modules.items() if is_dense_experts(module)]
        parents = {name.rpartition(".")[0] for name in (*self.layers, *dense)}
        if dialect is compressed_tensors:  # other tools have a linear layer for each matrix
            dense = [f"{name}.*.{role}" for name in dense for role in self.spelling(names, name)]
        return dense + [
            name  # and one for the router
            for name, module in self.modules.items()
            if name.rpartition(".")[0] in parents
            and "weight" in module._parameters
            and not linear_base(module)
        ]

    def spelling(self, names: Names, experts: str) -> tuple[str, ...]:
        """What the model's files call the gate, up and down of each of these experts."""
        module = self.modules[experts]
        if isinstance(module, Experts):
            has_gate = module.gate_up.shape[1] != module.down.shape[2]
        else:
            has_gate = getattr(module, "has_gate", True)
        is_short = names.in_file(f"{experts}.down_proj").final.endswith(".w2.weight")
        return SPELLINGS[is_short] if has_gate else UNGATED


def _splits(layer: Experts) -> bool:
    """Whether a matrix for each expert's gate, up and down would load back as the same bytes."""
    gate_up, half = layer.gate_up, layer.down.shape[2]
    plain = has_halves(layer.activation, layer._shell) and layer.down_bias is None
    return plain and gate_up[:1, -half:].format == gate_up.format


def _by_row(matrix: QTensor) -> QTensor:
    """Engines run FP8 experts without calibrated activations only if each row has a scale."""
    if matrix.format != "fp8" or matrix.global_scale is None:
        return matrix
    return replace(matrix, global_scale=matrix.global_scale.expand(matrix.shape[0], 1).clone())


def apart(view: QTensor) -> QTensor:
    """The same bytes, no longer known to be views: transformers would copy all those at once."""
    parts: dict[str, Any] = {
        name: part.clone() if name == "global_scale" else from_dlpack(part)
        for name, part in view._parts().items()
    }
    return replace(view, **parts)
