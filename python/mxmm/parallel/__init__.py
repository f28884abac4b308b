"""Tensor parallelism: packed layers of which each rank of a device mesh holds one shard."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from mxmm._convert.dense_linear import has_hooks
from mxmm._convert.pack import Model
from mxmm._convert.survey import matching
from mxmm._ops.tracking import needs_gradient
from mxmm._tensor.checks import is_dense
from mxmm._tensor.formats import ACTIVATIONS, PACKED, dense_id
from mxmm._tensor.qtensor import PARTS, QTensor
from mxmm._tensor.state import saved_parts
from mxmm.nn import Linear
from mxmm.nn._layer import PackedLayer
from mxmm.nn._module import check_bias
from mxmm.nn._weight import plain
from mxmm.parallel._collectives import Exchange, ShardedProduct

__all__ = ["ColumnParallelLinear", "RowParallelLinear", "parallelize"]

_SHARD_KEY = "weight_shard"


class _Shard(PackedLayer):
    """A layer that holds `sizes[rank]` of the whole weight's rows, or of its columns.

    It is no `Linear`, or peft would add an adapter that the sums over ranks leave out.
    """

    _dim: ClassVar[int]  # of the weight, that is cut

    def __init__(
        self,
        weight: QTensor,
        bias: Tensor | None,
        mesh: DeviceMesh,
        sizes: Sequence[int] | None,
        activations: str | None,
        fast_accum: bool,
    ) -> None:
        rounding: dict[str, Any] = {"activations": activations, "fast_accum": fast_accum}
        dtype = PackedLayer(weight, bias, **rounding)._dtype  # checks them
        weight = plain(weight)
        _check_mesh(mesh)
        self.sizes = _sizes(weight, self._dim, mesh.size(), sizes, activations)
        self.mesh, self._rank = mesh, mesh.get_local_rank()
        self._whole = weight.to("meta")
        device = "meta" if weight.codes.is_meta else mesh.device_type
        with torch.inference_mode(False):  # or backward could not use the shard
            if bias is not None:
                bias = torch.nn.Parameter(_own(self._cut_bias(bias), device), bias.requires_grad)
            super().__init__(self._cut(weight, device), bias, **rounding, dtype=dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, rank={self._rank}, sizes={self.sizes}"

    @property
    def _range(self) -> slice:
        start = sum(self.sizes[: self._rank])
        return slice(start, start + self.sizes[self._rank])

    def _cut(self, weight: QTensor, device: torch.device | str) -> QTensor:
        """This rank's part of a whole weight, in memory of its own."""
        part = _columns(weight, self._range) if self._dim else weight[self._range]
        parts = {name: _own(tensor, device) for name, tensor in part._parts().items()}
        return QTensor(part.format, **parts, transposed=False)

    def _cut_bias(self, bias: Tensor) -> Tensor:
        return bias if self._dim else bias[self._range]

    def _product(self, x: Tensor) -> Tensor:
        if not x.is_meta and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        weight = self._weight("weight")
        parts = (weight.codes, weight.scales, weight.global_scale)
        options = (
            self.format,
            self.activations,
            self.fast_accum,
            self._dim == 1,
            self.mesh.get_group(),
        )
        apply: Callable[..., Tensor] = ShardedProduct.apply
        return apply(x, self.bias, *parts, *options)

    def _exchange(self, x: Tensor, gathers: bool) -> Tensor:
        apply: Callable[..., Tensor] = Exchange.apply
        return apply(x, gathers, self.sizes, self._rank, self.mesh.get_group())

    def _shard_id(self) -> list[int]:
        return [self._dim, self._range.start, self._range.stop]

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        # The ranks' shards look alike, so nothing else would keep one from loading another's.
        destination[prefix + _SHARD_KEY] = torch.tensor(self._shard_id(), device="cpu")

    def _describe_keys(self, prefix: str) -> str:
        return f"{prefix}weight_* as {self._whole.format}"

    def _respell(self, state: dict[str, Any], prefix: str, assigns: bool) -> None:
        """Replaces an unsharded layer's tensors by this rank's parts of them."""
        shard = state.pop(prefix + _SHARD_KEY, None)
        if shard is not None:
            if shard.tolist() != self._shard_id():
                raise ValueError(
                    f"it is the shard {shard.tolist()} (dimension, start, stop), but this rank "
                    f"holds {self._shard_id()}; load this rank's own state dict, or a whole one"
                )
            return
        super()._respell(state, prefix, assigns)
        if f"{prefix}bias" in state:
            bias = state[f"{prefix}bias"]
            check_bias(bias, self._whole.shape[:1])
            state[f"{prefix}bias"] = _own(self._cut_bias(bias), self._device_for(bias, assigns))
        if any(f"{prefix}weight_{part}" in state for part in PARTS):
            whole = self._take("weight", state, prefix, self._whole)
            part = self._cut(whole, self._device_for(whole.codes, assigns))
            state |= saved_parts(part, f"{prefix}weight")

    def _device_for(self, saved: Tensor, assigns: bool) -> torch.device | str:
        return self.mesh.device_type if assigns and not saved.is_meta else saved.device


class ColumnParallelLinear(_Shard):
    """A packed layer of which each rank computes some output features, from the whole input.

    Args:
        weight: The whole weight, anywhere. This rank's rows are copied to the mesh's device.
        bias: The whole bias.
        mesh: A one-dimensional device mesh, such as `mesh["tp"]`.
        gather_output: Whether every rank gets all the output features, and not only its own.
        sizes: Each rank's number of output features. By default they are as even as can be.
        activations: As in `mxmm.linear`.
        fast_accum: Likewise.
    """

    _dim = 0

    def __init__(
        self,
        weight: QTensor,
        bias: Tensor | None = None,
        *,
        mesh: DeviceMesh,
        gather_output: bool = False,
        sizes: Sequence[int] | None = None,
        activations: str | None = None,
        fast_accum: bool = False,
    ) -> None:
        super().__init__(weight, bias, mesh, sizes, activations, fast_accum)
        self.gather_output = gather_output

    def forward(self, input: Tensor | QTensor) -> Tensor:
        """Takes `[..., K]`, the same on every rank."""
        if isinstance(input, Tensor) and needs_gradient(input):
            out = self._product(input)
        else:
            out = super().forward(input)
        return self._exchange(out, True) if self.gather_output else out


class RowParallelLinear(_Shard):
    """A packed layer of which each rank takes some input features. All get the whole output.

    Args:
        weight: The whole weight, anywhere. This rank's columns are copied to the mesh's device.
        bias: The whole bias, which every rank holds and which is added once.
        mesh: A one-dimensional device mesh, such as `mesh["tp"]`.
        split_input: Whether the input has all the features, and not only this rank's.
        sizes: Each rank's number of input features. By default whole blocks are dealt out evenly.
        activations: As in `mxmm.linear`. Each rank quantises its own features.
        fast_accum: As in `mxmm.linear`.
    """

    _dim = 1

    def __init__(
        self,
        weight: QTensor,
        bias: Tensor | None = None,
        *,
        mesh: DeviceMesh,
        split_input: bool = False,
        sizes: Sequence[int] | None = None,
        activations: str | None = None,
        fast_accum: bool = False,
    ) -> None:
        super().__init__(weight, bias, mesh, sizes, activations, fast_accum)
        self.split_input = split_input

    def forward(self, input: Tensor | QTensor) -> Tensor:
        """Takes `[..., sizes[rank]]`, or with `split_input` `[..., K]`, the same on every rank."""
        if not is_dense(input):
            raise TypeError(f"input is a {type(input).__name__}; it must be a dense tensor")
        dense_id(input.dtype, "input")
        features = self._whole.shape[1] if self.split_input else self.in_features
        if input.shape[-1:] != (features,):
            raise ValueError(
                f"input has shape {list(input.shape)}; with split_input={self.split_input} and "
                f"sizes={self.sizes}, rank {self._rank} needs {features} features"
            )
        return self._product(self._exchange(input, False) if self.split_input else input)


_STYLES: dict[str, tuple[type[ColumnParallelLinear | RowParallelLinear], dict[str, Any]]] = {
    "column": (ColumnParallelLinear, {}),
    "column_gather": (ColumnParallelLinear, {"gather_output": True}),
    "row": (RowParallelLinear, {}),
    "row_split": (RowParallelLinear, {"split_input": True}),
}


def parallelize(model: Model, mesh: DeviceMesh, plan: Mapping[str, str]) -> Model:
    """Swaps packed layers for this rank's shards of them, in place. If it raises, nothing changed.

    A "column" layer is cut in the proportions of a "row" layer of the same parent, if the input
    features of that are as many as its own outputs, or a multiple as in grouped-query attention.

    Args:
        model: The model, the same on every rank, which is also returned.
        mesh: A one-dimensional device mesh, such as `mesh["tp"]`.
        plan: "column", "column_gather", "row" or "row_split", by patterns as in the `skip` of
            `quantize_model`.
    """
    _check_mesh(mesh)
    if not isinstance(model, torch.nn.Module) or not isinstance(plan, Mapping):
        raise TypeError(
            f"model is a {type(model).__name__} and plan a {type(plan).__name__}; they must be a "
            "torch.nn.Module and a dict such as {'up_proj': 'column', 'down_proj': 'row'}"
        )
    styles = _styles(model, plan)
    layers: dict[str, Any] = {name: model.get_submodule(name) for name in styles}
    sizes = {}
    partners: dict[tuple[str, int], tuple[int, ...]] = {}  # row layers' cuts, by parent and K
    for name in sorted(styles, key=lambda name: styles[name] != "row"):
        layer, dim = layers[name], _STYLES[styles[name]][0]._dim
        key = (name.rpartition(".")[0], layer.weight.shape[dim])
        try:
            given = _like_partner(partners, *key) if styles[name] == "column" else None
            sizes[name] = _sizes(layer.weight, dim, mesh.size(), given, layer.activations)
        except ValueError as error:
            raise ValueError(f"cannot shard {name}: {error}") from None
        if styles[name] == "row":
            partners[key] = sizes[name]
    for name, style in styles.items():
        layer, (kind, options) = layers.pop(name), _STYLES[style]
        rounding = {"activations": layer.activations, "fast_accum": layer.fast_accum}
        shard = kind(layer.weight, layer.bias, mesh=mesh, sizes=sizes[name], **rounding, **options)
        model.set_submodule(name, shard.train(layer.training))
    return model


def _like_partner(
    partners: Mapping[tuple[str, int], tuple[int, ...]], parent: str, features: int
) -> list[int] | None:
    """A column layer's sizes, if it feeds a row layer. Others would pair the wrong heads."""
    fed = [k for owner, k in partners if owner == parent and features and k % features == 0]
    if not fed:
        return None
    cuts, groups = partners[parent, min(fed)], min(fed) // features
    if any(size % groups for size in cuts):
        raise ValueError(
            f"the row layer beside it is cut into {list(cuts)} at its blocks, and {features} "
            "features cannot be cut in those proportions; use 'column_gather' and 'row_split'"
        )
    return [size // groups for size in cuts]


def _styles(model: torch.nn.Module, plan: Mapping[str, str]) -> dict[str, str]:
    """The style of each layer that the plan names."""
    styles: dict[str, str] = {}
    for pattern, style in plan.items():
        if style not in _STYLES:
            raise ValueError(f"plan[{pattern!r}] is {style!r}; it must be one of {list(_STYLES)}")
        for name, layer in matching(model, pattern, "plan").items():
            if type(layer) is not Linear:
                raise TypeError(
                    f"plan pattern {pattern!r} matches {name}, a {type(layer).__module__}."
                    f"{type(layer).__name__}; it may match only unsharded mxmm.nn.Linear layers"
                )
            if layer._joined is not None:
                raise ValueError(f"{name} is fused; call fuse_projections after parallelize")
            if has_hooks(layer):
                raise ValueError(f"{name} has hooks, which would be lost; add them afterwards")
            if styles.setdefault(name, style) != style:
                raise ValueError(f"plan makes {name} both {styles[name]!r} and {style!r}")
    return styles


def _check_mesh(mesh: DeviceMesh) -> None:
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"mesh is a {type(mesh).__name__}; it must be a DeviceMesh")
    if mesh.ndim != 1:
        raise ValueError(f"mesh has {mesh.ndim} dimensions; pass one of them, such as mesh['tp']")


def _sizes(
    weight: QTensor, dim: int, ranks: int, given: Sequence[int] | None, activations: str | None
) -> tuple[int, ...]:
    """How much of a weight's dimension each rank holds."""
    format, total = PACKED[weight.format], weight.shape[dim]
    unit = 1
    if dim == 1:
        unit = max(format.block, ACTIVATIONS[activations].k_multiple if activations else 1)
    elif given is None and total > (ranks - 1) * format.block_rows:
        unit = format.block_rows  # other cuts give each row a copy of its block's scale
    if given is None:
        blocks = -(-total // unit)
        if blocks < ranks:
            raise ValueError(
                f"{weight} has {blocks} blocks of {unit} along dimension {dim}, too few for "
                f"{ranks} ranks"
            )
        given = [(blocks // ranks + (rank < blocks % ranks)) * unit for rank in range(ranks - 1)]
        given.append(total - sum(given))
    if (
        len(given) != ranks
        or not all(isinstance(size, int) and size > 0 for size in given)
        or sum(given) != total
        or any(size % unit for size in given[:-1])
    ):
        raise ValueError(
            f"sizes is {given}; it must be {ranks} positive integers that add up to {total}, all "
            f"but the last a multiple of {unit}"
        )
    return tuple(given)


def _columns(weight: QTensor, picked: slice) -> QTensor:
    """A view of some columns, which start at a block."""
    format = PACKED[weight.format]
    edges = (picked.start, picked.stop)
    codes = weight.codes[:, slice(*(format.codes_shape([k])[0] for k in edges))]
    scales = weight.scales
    if scales is not None:
        scales = scales[:, slice(*(format.scales_shape([k])[0] for k in edges))]
    return QTensor(weight.format, codes, scales, weight.global_scale)


def _own(tensor: Tensor, device: torch.device | str) -> Tensor:
    return tensor.detach().to(device, copy=True, memory_format=torch.contiguous_format)
