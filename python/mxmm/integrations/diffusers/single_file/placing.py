"""Follows packed weights through diffusers' conversion of keys, and puts them into the model.

The converters cut, join and reorder rows. In place of each packed weight they get a small tensor
whose rows say which weight and row they stand for, so what comes out says what each layer holds.
"""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import Module

from mxmm._checkpoints.tensors import Tensors
from mxmm._convert.dense_linear import bypasses, layer_in_place_of, obstacle, parent_obstacle
from mxmm._convert.pack import place
from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.rows import join_rows
from mxmm._tensor.state import saved_code_dtype
from mxmm.integrations.diffusers.single_file.reading import Stored

_MOST_PADDING = 31


@dataclass
class Placer:
    """One file's `weights` on their way into a model."""

    tensors: Tensors
    weights: list[Stored]
    dtype: torch.dtype
    device: torch.device
    activations: str | None
    has_begun: bool = False

    def stand_ins(self) -> dict[str, Tensor]:
        """By the file's keys. Padding would shift the cuts, so it goes where a bias shows it."""
        result = {}
        for index, stored in enumerate(self.weights):
            count, columns = stored.raw.shape
            bias = self.tensors.values.get(f"{stored.key.removesuffix('weight')}bias")
            if bias is not None and _is_padded(stored.raw, bias.numel(), columns):
                count = bias.numel()
            rows = torch.arange(count, device="cpu")
            result[stored.key] = torch.stack([torch.full_like(rows, index), rows], 1)
        return result

    def place(self, model: Module, state: dict[str, Tensor], in_fp32: Collection[str]) -> None:
        """Takes the stand-ins out of the converted `state`, and leaves dense tensors that fit."""
        self.has_begun = True
        needed, kind = model.state_dict(), type(model).__name__
        stand_ins = {k for k, t in state.items() if (t.dtype, t.shape[1:]) == (torch.int64, (2,))}
        for key in sorted(stand_ins - needed.keys()):
            source = self.weights[int(state[key][0, 0])].key
            self.tensors.refuse(source, f"has no place in {kind}; is `config` this model's?")
        for key in sorted(needed.keys() - state.keys()):
            self.tensors.refuse(key, f"(as diffusers names it) is missing; {kind} needs it")
        for key in sorted(needed.keys() - stand_ins):
            self._check_dense(key, state[key], needed[key])
            if state[key].dtype == torch.float8_e4m3fn:  # which diffusers leaves to the quantiser
                state[key] = state[key].float()
        expanded, unused = {}, {stored.key for stored in self.weights}
        for key in filter(stand_ins.__contains__, needed):
            name = key.rpartition(".")[0]
            weight, sources = self._gathered(key, state.pop(key), needed[key].shape)
            unused -= {each.key for each in sources}
            scales, columns = sources[0].input_scales, needed[key].shape[1]
            dtype = torch.float32 if {*in_fp32} & {*name.split(".")} else self.dtype
            scales = None if scales is None else scales.to(self.device, dtype, copy=True)
            if reason := _obstacle(model, key, weight, scales is not None):
                values = weight.dequantize()[:, :columns]
                state[key], expanded[name] = values if scales is None else values * scales, reason
                continue
            activations = None if any(each.is_wide for each in sources) else self.activations
            try:
                layer = layer_in_place_of(model.get_submodule(name), weight, activations, scales)
            except ValueError as error:
                self.tensors.refuse(sources[0].key, f"cannot be loaded as asked: {error}")
            layer._dtype = dtype
            place(model, name, layer)
        if unused:  # some converters drop the parts of other models, so this is no error
            warnings.warn(
                f"{self.tensors.listing}: diffusers leaves these weights out of {kind}: "
                + ", ".join(sorted(unused)),
                stacklevel=1,
            )
        if expanded:
            listed = "; ".join(f"{name}: {reason}" for name, reason in expanded.items())
            warnings.warn(
                f"{self.tensors.listing}: these weights load dense. {listed}", stacklevel=1
            )

    def _check_dense(self, key: str, tensor: Tensor, needed: Tensor) -> None:
        if needed.is_floating_point() and not tensor.is_floating_point():
            problem = f"is {tensor.dtype}; only a weight can be quantised"
        elif tensor.shape != needed.shape:
            problem = f"has shape {list(tensor.shape)}; the model needs {list(needed.shape)}"
        else:
            return
        named = (name for name, each in self.tensors.values.items() if each is tensor)
        self.tensors.refuse(next(named, f"{key} (as diffusers names it)"), problem)

    def _gathered(self, key: str, rows: Tensor, shape: torch.Size) -> tuple[QTensor, list[Stored]]:
        """The weight that `rows` stands for, which may be padded along K, and whence it came."""
        indices, counts = rows[:, 0].unique_consecutive(return_counts=True)
        sources = [self.weights[index] for index in indices.tolist()]
        runs = rows[:, 1].split(counts.tolist())
        pieces = [s.rows(_as_slice(run), self.device) for s, run in zip(sources, runs, strict=True)]
        first = sources[0]
        try:
            weight = pieces[0] if len(pieces) == 1 else join_rows(pieces)
        except ValueError as error:
            self.tensors.refuse(first.key, f"is a part of {key}, but mxmm {error}")
        if weight.shape != shape and not (len(shape) == 2 and _is_padded(weight, *shape)):
            self.tensors.refuse(
                first.key,
                f"gives {key} the shape {list(weight.shape)}, but the model needs {list(shape)}; "
                "is `config` this model's?",
            )
        for each in sources:
            scales, wanted = each.input_scales, first.input_scales
            if scales is None and wanted is None:
                continue
            if scales is None or wanted is None or not scales.equal(wanted):
                self.tensors.refuse(each.key, f"and {first.key} differ in their pre_quant_scale")
            if len(scales) != shape[1]:
                name = f"{each.key.removesuffix('weight')}pre_quant_scale"
                self.tensors.refuse(name, f"has {len(scales)} numbers for {shape[1]} inputs")
        return replace(weight[: shape[0]]), sources


def _as_slice(rows: Tensor) -> slice | Tensor:
    """A slice leaves the codes in the file's map."""
    return slice(int(rows[0]), int(rows[-1]) + 1) if (rows.diff() == 1).all() else rows


def _is_padded(weight: QTensor, rows: int, columns: int) -> bool:
    """Whether `weight` is a matrix of that shape with some zeros after it."""
    extra = (weight.shape[0] - rows, weight.shape[1] - columns)
    if not (min(extra) >= 0 and 0 < max(extra) <= _MOST_PADDING):
        return False
    values = weight.dequantize()
    return not (values[rows:].any() or values[:, columns:].any())


def _obstacle(model: Module, key: str, weight: QTensor, scales_input: bool) -> str | None:
    """Why the parameter `key` cannot stay packed, or None if it can."""
    name, _, attribute = key.rpartition(".")
    dense, (path, _, child) = model.get_submodule(name), name.rpartition(".")
    if attribute != "weight" or not isinstance(dense, torch.nn.Linear):
        return "it is no linear layer"
    parent = model.get_submodule(path)
    if scales_input and bypasses(parent, child):
        return "its parent would leave out its pre_quant_scale"
    floats = filter(torch.is_floating_point, model.parameters())
    has_float_codes = saved_code_dtype(weight.format).is_floating_point
    if has_float_codes and dense.bias is None and next(floats) is dense.weight:
        return "diffusers would take the dtype of its codes for the model's"
    is_padded = "its rows are padded" if weight.shape[1] != dense.in_features else None
    return obstacle(dense, PACKED[weight.format]) or parent_obstacle(parent, child) or is_padded
