"""A layer's `.weight`: a QTensor that model code can use as it would the dense tensor.

Products, transposes, and cuts and joins of rows run on the packed bytes. Nothing else does, and it
raises: expanding the weight unasked would undo the saving without a word.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from mxmm._functional.linear import linear
from mxmm._functional.matmul import matmul
from mxmm._tensor.checks import check_traceable, refuse_unscaled
from mxmm._tensor.qtensor import PARTS, QTensor, assembled
from mxmm._tensor.rows import join_rows
from mxmm._tensor.torch_internals import as_plain_tensors

aten = torch.ops.aten

NOT_DENSE = (
    "Its dequantize() gives the values, and its copy_() takes new packed ones. To make the model "
    "dense, as an adapter needs to be merged, call mxmm.dequantize_model(model); to leave one "
    "layer dense, name it in quantize_model's skip."
)


def view_of(packed: QTensor, dtype: torch.dtype, needs_scaled_input: bool = False) -> Any:
    """`packed`, as a weight of this dtype. Products by one that needs a scaled input raise."""
    if torch.compiler.is_compiling():  # no tracer can make a tensor that has no memory
        parts = (packed.codes, packed.scales, packed.global_scale)
        traced = _TracedWeight(packed.format, *parts, transposed=packed.transposed)
        traced._fill(packed, dtype, needs_scaled_input)
        return traced
    return _wrapped(packed, dtype, needs_scaled_input)


def plain(value: Any) -> Any:
    """The QTensor behind a weight. Anything else is returned as it is."""
    if not isinstance(value, _View):
        return value
    if value._needs_scaled_input:
        refuse_unscaled()
    return value._packed


def _refuse(action: object) -> NoReturn:
    raise TypeError(f"this weight is packed, and does not support {action}. {NOT_DENSE}")


class _View(QTensor):
    """The methods of a tensor that a packed weight has."""

    _view_dtype: torch.dtype

    def _fill(self, packed: QTensor, dtype: torch.dtype, needs_scaled_input: bool) -> None:
        for name in ("format", *PARTS, "transposed"):
            object.__setattr__(self, name, getattr(packed, name))
        object.__setattr__(self, "_parent", packed._parent or packed)
        object.__setattr__(self, "_view_dtype", dtype)
        object.__setattr__(self, "_needs_scaled_input", needs_scaled_input)

    def _like(self, packed: QTensor, dtype: torch.dtype | None = None) -> Any:
        # A weight that was passed into compiled code is a tensor there, and so are its views.
        stays_tensor = isinstance(self, Tensor) and not torch.compiler.is_dynamo_compiling()
        view = _wrapped if stays_tensor else view_of
        return view(packed, dtype or self._view_dtype, self._needs_scaled_input)

    @property
    def _packed(self) -> QTensor:
        check_traceable(self)
        parts = (self.codes, self.scales, self.global_scale)
        return assembled(self.format, *parts, transposed=self.transposed, parent=self._parent)

    @property
    def dtype(self) -> torch.dtype:
        """The layer's, which follows `half()` and the like."""
        return self._view_dtype

    @property
    def data(self) -> Any:
        return self

    @data.setter
    def data(self, _: Any) -> None:
        _refuse("new .data, so an adapter cannot be merged into it")

    @property
    def mT(self) -> Any:
        return self._like(self._packed.mT)

    T = mT

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        packed: QTensor = plain(self)
        return packed.dequantize(dtype)

    def t(self) -> Any:
        return self.mT

    def transpose(self, dim0: int, dim1: int) -> Any:
        return self if dim0 % 2 == dim1 % 2 else self.mT

    def detach(self) -> Any:
        return self

    def contiguous(self, **_: Any) -> Any:
        return self

    def clone(self, **_: Any) -> Any:
        parts = {name: part.clone() for name, part in self._parts().items()}
        return self._like(QTensor(self.format, **parts, transposed=self.transposed))

    def to(self, *args: Any, non_blocking: bool = False, **kwargs: Any) -> Any:
        """A dtype only relabels it: the bytes are the same in any."""
        target = self.codes.new_empty(0, dtype=self._view_dtype).to(*args, **kwargs)
        if not target.is_floating_point():
            _refuse(f"a cast to {target.dtype}")
        return self._like(self._packed.to(target.device, non_blocking=non_blocking), target.dtype)

    def float(self) -> Any:
        return self.to(torch.float32)

    def half(self) -> Any:
        return self.to(torch.float16)

    def bfloat16(self) -> Any:
        return self.to(torch.bfloat16)

    def __getitem__(self, index: Any) -> Any:
        picked = self._packed[index]
        return self._like(picked) if len(picked.shape) == 2 else picked

    def split(self, split_size: int | Sequence[int], dim: int = 0) -> tuple[Any, ...]:
        if dim % 2 or self.transposed:
            _refuse("a cut through its blocks")
        rows = self.shape[0]
        if isinstance(split_size, int):
            split_size = [min(split_size, rows - start) for start in range(0, rows, split_size)]
        if sum(split_size) != rows:
            raise ValueError(f"split sizes {list(split_size)} must add up to {rows} rows")
        ends = itertools.accumulate(split_size)
        return tuple(self[end - size : end] for end, size in zip(ends, split_size, strict=True))

    def chunk(self, chunks: int, dim: int = 0) -> tuple[Any, ...]:
        return self.split(-(-self.shape[0] // chunks), dim)

    def __matmul__(self, other: Any) -> Any:
        return _matmul(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _matmul(other, self)

    # Python would turn an error from torch's own operators into a bare "unsupported operand".
    def _arithmetic(self, _: Any) -> NoReturn:
        _refuse("arithmetic, so an adapter cannot be merged into it")

    __add__ = __radd__ = __iadd__ = __sub__ = __rsub__ = __isub__ = _arithmetic
    __mul__ = __rmul__ = __imul__ = __truediv__ = __rtruediv__ = __itruediv__ = _arithmetic


class _TracedWeight(_View):
    """The weight under `torch.compile` and `torch.export`, which need only its methods."""

    ndim, requires_grad = 2, False

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return 2

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is F.multi_head_attention_forward:  # which the tracer does not enter
            return func(*map(_expanded, args), **{k: _expanded(v) for k, v in kwargs.items()})
        if func is Tensor.matmul and torch.compiler.is_dynamo_compiling():
            return _matmul_either_way(*args)
        if func not in _FUNCTIONS:
            _refuse(func)
        return _FUNCTIONS[func](*args, **(kwargs or {}))


class Weight(_View, Tensor):  # type: ignore[misc, override]
    """The weight in eager code: a tensor without memory of its own."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return QTensor(*args, **kwargs)  # for dataclasses.replace

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func in _FUNCTIONS:
            return _FUNCTIONS[func](*args, **(kwargs or {}))
        with as_plain_tensors():
            return func(*args, **(kwargs or {}))

    @classmethod
    def __torch_dispatch__(  # type: ignore[override, unused-ignore]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        """What torch's own functions, such as attention's, do with it."""
        packet, kwargs = func.overloadpacket, kwargs or {}
        if packet in _OPERATORS:
            with torch.no_grad():  # autograd has seen the call already
                return _OPERATORS[packet](*args, **kwargs)
        if packet in _FACTORIES:
            like = args[0].codes.new_empty((), dtype=args[0].dtype).expand(args[0].shape)
            return func(like, *args[1:], **kwargs)
        result = func.decompose(*args, **kwargs)
        return _refuse(packet) if result is NotImplemented else result

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        labels = (self._view_dtype, self._needs_scaled_input)
        return list(self._parts()), (self.format, self.transposed, *labels)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Any], context: tuple[Any, ...], *_: Any) -> Any:
        format, transposed, *labels = context
        return _wrapped(QTensor(format, **parts, transposed=transposed), *labels)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _wrapped, (self._packed, self._view_dtype, self._needs_scaled_input)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._like(copy.deepcopy(self._packed, memo))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override, unused-ignore]
        return f"{QTensor.__repr__(self)[:-1]}, dtype={self._view_dtype})"


def _wrapped(packed: QTensor, dtype: torch.dtype, needs_scaled_input: bool = False) -> Weight:
    shape = packed.shape
    strides = (1, shape[0]) if packed.transposed else (shape[1], 1)
    weight: Weight = Tensor._make_wrapper_subclass(
        Weight, shape, strides, dtype=dtype, device=packed.device
    )
    weight._fill(packed, dtype, needs_scaled_input)
    return weight


def _expanded(value: Any) -> Any:
    return value.dequantize(value.dtype) if isinstance(value, _View) else value


def _linear(input: Any, weight: Any, bias: Tensor | None = None) -> Tensor:
    if isinstance(weight, QTensor) and weight.transposed:
        return matmul(plain(input), plain(weight).mT, bias=bias)
    return linear(plain(input), plain(weight), bias)


def _matmul(input: Any, other: Any) -> Tensor:
    dtype = input.dtype if isinstance(input, _View) and isinstance(other, _View) else None
    return matmul(plain(input), plain(other), out_dtype=dtype)


def _matmul_either_way(x: Any, weight: Any) -> Tensor:
    """Dynamo passes the operands of `weight @ x` in the same order as those of `x @ weight`."""
    may_be_left = weight.shape[1] == x.shape[-2 if x.ndim > 1 else 0]
    if may_be_left and x.shape[-1] == weight.shape[0]:
        raise RuntimeError(
            "torch.compile does not say on which side of @ this packed weight stands, and both "
            "fit; write torch.matmul or F.linear instead"
        )
    return _matmul(weight, x) if may_be_left else _matmul(x, weight)


def _addmm(input: Any, mat1: Any, mat2: Any, *, beta: float = 1, alpha: float = 1) -> Tensor:
    return matmul(plain(mat1), plain(mat2), c=plain(input), alpha=alpha, beta=beta)


def _cat(tensors: Sequence[Any], dim: int = 0) -> Any:
    if dim % 2 or not all(isinstance(each, _View) for each in tensors):
        _refuse("a join with dense tensors, or along its blocks")
    return tensors[0]._like(join_rows([plain(each) for each in tensors]))


def _copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
    """Into a dense tensor, where the caller has asked for the values by making room for them."""
    if isinstance(target, _View):
        return target.copy_(source)
    return target.copy_(source.dequantize(), non_blocking)


def _method(name: str) -> Callable[..., Any]:
    return lambda weight, *args, **kwargs: getattr(weight, name)(*args, **kwargs)


def _alias(weight: _View) -> Any:
    return weight._like(weight._packed)


def _to_copy(weight: _View, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return weight.to(device=device, dtype=dtype)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    Tensor.__rmatmul__: lambda other, input: _matmul(input, other),
    **dict.fromkeys([torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.mm, Tensor.mm], _matmul),
    **dict.fromkeys([torch.addmm, Tensor.addmm], _addmm),
    **dict.fromkeys([torch.cat, torch.concat], _cat),
    Tensor.copy_: _copy,
    **{getattr(torch, name): _method(name) for name in ("t", "transpose", "chunk", "clone")},
    torch.split: _method("split"),
}
_OPERATORS: dict[Any, Callable[..., Any]] = {
    aten.mm: _matmul,
    aten.addmm: _addmm,
    aten.copy_: _copy,
    aten.t: _method("t"),
    aten.transpose: lambda weight, *dims: _alias(weight.transpose(*dims)),
    aten.permute: lambda weight, dims: _alias(weight.mT if dims[0] % 2 else weight),
    aten.clone: _method("clone"),
    aten.detach: _alias,
    aten.alias: _alias,
    aten._to_copy: _to_copy,
}
_FACTORIES = {
    getattr(aten, name)
    for kind in ("empty", "zeros", "ones", "full")
    for name in (f"new_{kind}", f"{kind}_like")
}
