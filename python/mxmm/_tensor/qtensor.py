"""QTensor: the codes and scales of a block-scaled tensor, as a checkpoint holds them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from mxmm._tensor import indexing
from mxmm._tensor.checks import Packed
from mxmm._tensor.copying import copy_pairs
from mxmm._tensor.formats import PACKED, dense_id, packed_format
from mxmm._tensor.parts import check_global_scale, checked_part, flatten_global_scale, stackable
from mxmm._tensor.sharing import announce, fixed_scales, is_capturing, neighbours
from mxmm._tensor.torch_internals import pytree

PARTS = ("codes", "scales", "global_scale")

# A format whose blocks span rows, and the one that has the same scales for each row.
_ROW_WISE = {"fp8_block": "fp8_group"}


@dataclass(frozen=True, eq=False, repr=False)
class QTensor(Packed):
    """A tensor whose values are `code * block scale * global scale`.

    It wraps the tensors that it is given and copies nothing. Bytes may come as uint8, int8 or the
    format's own narrow dtype, and are held as uint8 views. Blocks run along K, the last dimension
    (the last but one if `transposed`).

    Args:
        format: "nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8", "mxfp8_e5m2", "fp8",
            "fp8_e5m2", "fp8_block" or "fp8_group".
        codes: The packed elements, `[..., N, K * bits / 8]`, a little-endian bit stream.
        scales: The block scales, if the format has them.
        global_scale: An optional fp32 multiplier that broadcasts to `[..., N, 1]`.
    """

    format: str
    codes: Tensor
    scales: Tensor | None = None
    global_scale: Tensor | None = None
    transposed: bool = field(default=False, kw_only=True)
    # Notes for copy_, which few instances have. They are no fields.
    _parent: ClassVar[QTensor | None] = None  # of which this is a view, in all its parts
    _needs_scaled_input: ClassVar[bool] = False  # it is the weight of a layer that scales x first
    _cut_from: ClassVar[tuple[QTensor, Any] | None] = (
        None  # the fp8_block that has its codes, where
    )
    _borrows: ClassVar[bool] = False  # whether its global scale is a caller's, and so read-only
    _scale_origin: ClassVar[Tensor | None] = None  # what a captured graph copies that scale from

    def __post_init__(self) -> None:
        format = packed_format(self.format)
        codes = checked_part(self.codes, "codes", format.code_dtype, format, self.codes)
        if not isinstance(self.transposed, bool):
            raise TypeError(f"transposed is {self.transposed!r}; it must be True or False")
        if codes.ndim < 1 + self.transposed:
            raise ValueError(
                f"codes has shape {list(codes.shape)}; a QTensor needs at least one dimension, "
                "and a transposed one two"
            )
        object.__setattr__(self, "codes", codes)
        shape = (*codes.shape[:-1], format.columns(codes.shape[-1]))
        if format.code_bits == 6 and codes.shape[-1] % 3:
            raise ValueError(
                f"codes has shape {list(codes.shape)}; {format.name} packs four codes into three "
                "bytes, so a row has 3 * K / 4 bytes, with K a multiple of 32"
            )
        if shape[-1] % format.k_multiple:
            raise ValueError(
                f"codes of shape {list(codes.shape)} hold K = {shape[-1]}; {format.name} needs a "
                f"multiple of {format.k_multiple}"
            )
        if format.scale_dtype is not None:
            scales = checked_part(self.scales, "scales", format.scale_dtype, format, codes)  # type: ignore[arg-type]
            if scales.shape != format.scales_shape(shape):
                raise ValueError(
                    f"scales has shape {list(scales.shape)}; {format.name} codes of shape "
                    f"{list(codes.shape)} need {list(format.scales_shape(shape))}"
                )
            object.__setattr__(self, "scales", scales)
        elif self.scales is not None:
            raise ValueError(
                f"scales was given, but {format.name} has no block scales; pass a scale for the "
                "tensor or for each row as global_scale"
            )
        if self.global_scale is not None:
            check_global_scale(self.global_scale, format, codes, "codes")
        if not torch.compiler.is_compiling():
            announce(self)

    @property
    def shape(self) -> torch.Size:
        """The logical shape, in elements."""
        sizes = list(self.codes.shape)
        sizes[-1] = PACKED[self.format].columns(sizes[-1])
        if self.transposed:
            sizes[-2], sizes[-1] = sizes[-1], sizes[-2]
        return torch.Size(sizes)

    @property
    def device(self) -> torch.device:
        """The device of the codes and scales."""
        return self.codes.device

    @property
    def dtype(self) -> torch.dtype:
        """fp32, which `dequantize` gives by default."""
        return torch.float32

    @property
    def nbytes(self) -> int:
        """The size of the codes and scales together."""
        return sum(part.numel() * part.element_size() for part in self._parts().values())

    @property
    def mT(self) -> QTensor:
        """The same tensors, read with the last two dimensions swapped."""
        parts = (self.codes, self.scales, self.global_scale)
        if self.codes.ndim < 2:
            return QTensor(self.format, *parts, transposed=True)  # which refuses a vector
        return assembled(self.format, *parts, transposed=not self.transposed, parent=self)

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> QTensor:
        """The same values on `device`. Nothing is copied if they are there already."""
        if not isinstance(device, torch.device | str | int):
            raise TypeError(
                f"device is {device!r}; QTensor.to takes a device, and dequantize(dtype) gives a "
                "dense tensor"
            )
        parts = {
            name: part.to(device=device, non_blocking=non_blocking)
            for name, part in self._parts().items()
        }
        if parts["codes"] is self.codes:
            return self
        return QTensor(self.format, **parts, transposed=self.transposed)

    def copy_(self, other: QTensor) -> QTensor:
        """Overwrites the codes and scales in place, so that captured CUDA graphs see `other`.

        `other` has the same format and shape, on any device, and a global scale that broadcasts
        to this one's. Weights that share the codes get the new values too, and no others change:
        a scale that would spoil one must stay as it is. If this raises, nothing has been written.
        """
        others = neighbours(self)
        pairs = self._copy_pairs(other, others)
        # This mode may write to every kind of tensor: parameters, and those made under it.
        with torch.inference_mode():
            for target, source in pairs:
                target.copy_(source)
            if not is_capturing(self.codes):  # a graph could outlive their memory
                for each in others:
                    if each._cut_from is not None and each.scales is not None:
                        whole, rows = each._cut_from
                        each.scales.copy_(whole._row_scales(rows))
        return self

    def __getitem__(self, index: Any) -> QTensor:
        """Indexes leading dimensions and rows as a tensor would; integers and slices give views.

        Cutting fp8_block off a multiple of 128 rows gives fp8_group, with a copy of the scales
        that `copy_` into the whole keeps up to date.
        """
        rows = indexing.row_index(index, self.shape, self.transposed)
        format, scales, global_scale = self.format, self.scales, self.global_scale
        codes, copies = self.codes[rows], indexing.gives_copy(rows)
        if scales is not None and format in _ROW_WISE and self.codes.ndim > 1:
            count, block_rows = self.codes.shape[-2], PACKED[format].block_rows
            blocks = indexing.block_index(rows, count, block_rows)
            if blocks is not None:
                scales = scales[blocks]
            else:
                format, scales = _ROW_WISE[format], self._row_scales(rows).clone()
        elif scales is not None:
            scales = scales[rows]
        if global_scale is not None:
            global_scale = indexing.index_global_scale(global_scale, rows, self.codes.shape)
        is_cut = format != self.format and not copies
        if is_cut and torch.compiler.is_compiling():  # copy_ would not learn of the result
            codes, global_scale, is_cut, copies = codes.clone(), _cloned(global_scale), False, True
        parent = None if copies or is_cut else self
        picked = assembled(
            format, codes, scales, global_scale, transposed=self.transposed, parent=parent
        )
        if is_cut:
            vars(picked)["_cut_from"] = (self, rows)
        return picked

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values as a dense tensor of fp32, bf16 or fp16."""
        out_format = dense_id(dtype, "dtype")
        codes, scales, global_scale = self.codes, self.scales, self.global_scale
        if codes.ndim > 3:  # the op takes one batch dimension
            if global_scale is not None:
                global_scale = flatten_global_scale(global_scale, codes)
            codes = codes.flatten(0, -3)
            scales = None if scales is None else scales.flatten(0, -3)
        out: Tensor = torch.ops.mxmm._dequantize.default(
            codes, scales, global_scale, PACKED[self.format].id, out_format
        )
        if self.codes.ndim > 3:
            out = out.unflatten(0, self.codes.shape[:-2])
        return out.mT if self.transposed else out

    def __repr__(self) -> str:
        if not isinstance(self.codes, Tensor):  # tree_map can put anything in the leaves
            return f"QTensor({self.format!r}, {self._parts()})"
        flag = ", transposed=True" if self.transposed else ""
        return f"QTensor({self.format!r}, shape={list(self.shape)}, device='{self.device}'{flag})"

    def _parts(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in PARTS if getattr(self, name) is not None}

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("format", *PARTS, "transposed")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        announce(self)

    def _weights(self) -> list[QTensor]:
        return [self]

    def _root(self) -> QTensor:
        root = self
        while root._parent is not None:
            root = root._parent
        return root

    def _row_scales(self, rows: Any) -> Tensor:
        """The block scales of some rows, with one for each row."""
        assert self.scales is not None
        each = self.scales.repeat_interleave(PACKED[self.format].block_rows, -2)
        return each[..., : self.codes.shape[-2], :][rows]

    def _copy_pairs(self, other: QTensor, others: list[QTensor]) -> list[tuple[Tensor, Tensor]]:
        """What `copy_` writes to what, checked so that no write can fail."""
        if not isinstance(other, QTensor):
            raise TypeError(
                f"other is a {type(other).__name__}; copy_ takes a QTensor, such as "
                f"mxmm.quantize(other, {self.format!r})"
            )
        if (self.format, self.shape, self.transposed) != (
            other.format,
            other.shape,
            other.transposed,
        ):
            raise ValueError(f"cannot copy {other} into {self}; format and shape must be the same")
        return copy_pairs(self, other, others)


QTensor.__module__ = "mxmm"  # what pickles name, such as an exported program's example inputs


def assembled(
    format: str,
    codes: Tensor,
    scales: Tensor | None,
    global_scale: Tensor | None,
    *,
    transposed: bool = False,
    parent: QTensor | None = None,
) -> QTensor:
    """A QTensor of parts that are known to fit. Checking them would take as long as the op.

    With `parent`, they are views of its parts.
    """
    if torch.compiler.is_compiling():
        tensor = QTensor(format, codes, scales, global_scale, transposed=transposed)
        object.__setattr__(tensor, "_parent", parent)
        return tensor
    tensor = object.__new__(QTensor)
    fields = tensor.__dict__
    fields["format"], fields["transposed"] = format, transposed
    fields["codes"], fields["scales"], fields["global_scale"] = codes, scales, global_scale
    if parent is None:
        announce(tensor)
    else:  # which stands for its views
        fields["_parent"] = parent._parent or parent
    return tensor


def under_given_scale(
    format: str, codes: Tensor, scales: Tensor | None, given: Tensor, *, copy: bool
) -> QTensor:
    """New codes under a caller's global scale, which no write to the result may reach."""
    given = stackable(given, codes)
    if torch.compiler.is_compiling():  # the compiler drops a copy that it doesn't return
        return assembled(format, codes, scales, given.clone())
    tensor = assembled(format, codes, scales, given.clone() if copy else given)
    if not copy:
        tensor.__dict__["_borrows"] = True
    elif is_capturing(given):
        tensor.__dict__["_scale_origin"] = given
    return tensor


def writable(weight: QTensor, owner: object) -> QTensor:
    """What the module `owner` is to hold: `weight`, or a copy if loading could not overwrite it.

    The codes are copied too, or other weights would have them under the old scales.
    """
    if torch.compiler.is_compiling() or not fixed_scales(weight, neighbours(weight, owner)):
        return weight
    with torch.inference_mode(weight.codes.is_inference()):
        parts = (weight.codes.clone(), _cloned(weight.scales), _cloned(weight.global_scale))
    return assembled(weight.format, *parts)


def _cloned(part: Tensor | None) -> Tensor | None:
    return None if part is None else part.clone()


def _flatten(tensor: QTensor) -> tuple[list[Tensor], tuple[Any, ...]]:
    parts = tensor._parts()
    return list(parts.values()), (tensor.format, tensor.transposed, *parts)


def _flatten_with_keys(tensor: QTensor) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
    keyed = [(pytree.GetAttrKey(name), part) for name, part in tensor._parts().items()]
    return keyed, _flatten(tensor)[1]


def _unflatten(leaves: Iterable[Any], context: tuple[Any, ...]) -> QTensor:
    # Unchecked, since tracers and tree_map fill a tree with things other than tensors.
    format, transposed, *names = context
    parts = dict(zip(names, leaves, strict=True))
    tensor = object.__new__(QTensor)
    object.__setattr__(tensor, "format", format)
    object.__setattr__(tensor, "transposed", transposed)
    for name in PARTS:
        object.__setattr__(tensor, name, parts.get(name))
    if not torch.compiler.is_compiling():
        announce(tensor)
    return tensor


pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="mxmm.QTensor",
    to_dumpable_context=list,
    from_dumpable_context=tuple,
    flatten_with_keys_fn=_flatten_with_keys,
)
