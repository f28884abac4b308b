"""What all packed modules share: how they hold weights, move them, and load them."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from mxmm._tensor.qtensor import PARTS, QTensor, assembled, writable
from mxmm._tensor.sharing import announce, neighbours
from mxmm._tensor.state import saved_code_dtype, saved_weight

Packed = TypeVar("Packed", bound="PackedModule")


class Frozen(Parameter):
    """A parameter that stays without a gradient when a whole model is asked to have them."""

    def __new__(cls, data: Tensor, requires_grad: bool = False) -> Frozen:
        return Tensor._make_subclass(cls, data, False)

    def requires_grad_(self, mode: bool = True) -> Frozen:
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "requires_grad":
            super().__setattr__(name, value)

    def detach(self) -> Frozen:
        return Frozen(self)

    def copy_(self, other: Any, non_blocking: bool = False) -> Any:
        """An average of a byte with itself, as in torch's EMA, may fall just short of it."""
        if isinstance(other, Tensor) and other.is_floating_point() and other.itemsize > 1:
            other = other if self.is_floating_point() else other.round()
        return super().copy_(other, non_blocking)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As a plain parameter, which needs no allow-list. pickle alone cannot load FP8 dtypes."""
        if self.is_floating_point():
            return _unpickled, (self.data.view(torch.uint8), self.dtype)
        return Parameter(self.data, False).__reduce_ex__(protocol)


def _unpickled(data: Tensor, dtype: torch.dtype) -> Frozen:
    return Frozen(data.view(dtype))


class PackedModule(Module):
    """Holds each weight `name` as `name_codes`, `name_scales` and `name_global_scale`.

    Bytes are parameters, since only those are sharded, offloaded and left out of DDP's broadcasts.
    fp32 scales are buffers, which no library casts. Codes have the dtype that they are saved in,
    since libraries put a saved tensor back by converting its values to the parameter's dtype.
    """

    _biases: ClassVar[dict[str, str]]  # the name of each weight's bias
    _formats: dict[str, str]
    _dtype: torch.dtype  # that the dense module would have
    _shell: Module | None = None  # that module without its parameters, if it is of a special class
    _is_loading = False

    def _init_packed(self, dtype: torch.dtype | None) -> None:
        Module.__init__(self)  # and not torch.nn.Linear's, which makes a dense weight
        self._formats, self._dtype = {}, dtype or torch.get_default_dtype()

    def _hold(self, name: str, weight: QTensor) -> None:
        weight = writable(weight, self)
        self._formats[name] = weight.format
        codes = weight.codes.view(saved_code_dtype(weight.format))
        for part, tensor in zip(PARTS, (codes, weight.scales, weight.global_scale), strict=True):
            if tensor is not None and tensor.itemsize == 1:
                self.register_parameter(f"{name}_{part}", Frozen(tensor))
            else:
                self.register_buffer(f"{name}_{part}", tensor)
        self._settle()

    def _hold_bias(self, name: str, bias: Tensor | None, shape: Sequence[int]) -> None:
        """A plain tensor becomes a parameter that needs a gradient only if it did."""
        if bias is not None:
            check_bias(bias, shape, name)
            if not isinstance(bias, Parameter):
                bias = Parameter(bias, bias.requires_grad)
        self.register_parameter(name, bias)

    def _weight(self, name: str) -> QTensor:
        """The weight, over this module's memory."""
        codes, scales, global_scale = (getattr(self, f"{name}_{part}") for part in PARTS)
        format = self._formats[name]
        if scales is not None and f"{name}_scales" not in self._buffers:
            scales = _as_bytes(scales, torch.uint8)
        self._announce()  # fusing and offloading replace tensors unseen
        return assembled(format, _as_bytes(codes, saved_code_dtype(format)), scales, global_scale)

    def _weights(self) -> list[QTensor]:
        """For `sharing`, which may ask while the module is half built or half copied."""
        held = {**vars(self).get("_buffers", {}), **vars(self).get("_parameters", {})}
        parts: dict[str, Any] = {
            name: [held.get(f"{name}_{part}") for part in PARTS]
            for name in vars(self).get("_formats", ())
        }
        return [
            assembled(self._formats[name], *each)
            for name, each in parts.items()
            if each[0] is not None
        ]

    def _announce(self) -> None:
        if not torch.compiler.is_compiling():
            announce(self)

    def _settle(self) -> None:
        """To be called when the module may have new tensors."""
        self._announce()

    def _begin_loading(self: Packed) -> Packed:
        """A library's loader initialises a model's dense weights even as it loads packed ones."""
        self._is_loading = True
        return self

    def _end_loading(self) -> None:
        """The loader has put in tensors of its own making, and may have cast them."""
        vars(self).pop("_is_loading", None)
        for name, format in self._formats.items():
            for part, dtype in (("codes", saved_code_dtype(format)), ("scales", torch.uint8)):
                held = self._parameters.get(f"{name}_{part}")
                if held is not None:
                    self._parameters[f"{name}_{part}"] = Frozen(held.to(dtype))
        self._announce()

    def __setattr__(self, name: str, value: Any) -> None:
        is_bytes = type(value) is Tensor and value.itemsize == 1 and name in self._parameters
        super().__setattr__(name, Frozen(value) if is_bytes else value)
        self._announce()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call, unused-ignore]
        self._freeze()
        self._announce()

    def _freeze(self) -> None:
        """Unpickling, and a move from the meta device, make plain parameters."""
        for key, part in self._parameters.items():
            if type(part) is Parameter and part.itemsize == 1:
                self._parameters[key] = Frozen(part)

    def _apply(self: Packed, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Packed:
        packed = [getattr(self, f"{name}_{part}") for name in self._formats for part in PARTS]
        kept = set(map(id, packed))

        def move_but_cast_none(tensor: Tensor) -> Tensor:
            result = fn(tensor)
            if id(tensor) in kept and result.dtype != tensor.dtype:
                return tensor.to(result.device)
            return result

        dtype = fn(torch.empty(0, dtype=self._dtype, device=packed[0].device)).dtype
        super()._apply(move_but_cast_none, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        self._dtype = dtype
        self._freeze()
        self._settle()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)  # type: ignore[no-untyped-call, unused-ignore]
        for key, part in self._parameters.items():
            if type(part) is Frozen and not keep_vars:
                destination[prefix + key] = Tensor.detach(part)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, metadata: dict[str, Any], *reports: Any
    ) -> None:
        # torch would load the tensors one by one, casting as it goes. The weights load whole or not
        # at all, even with strict=False, since one's codes under another's scales are just wrong.
        strict, missing_keys, unexpected_keys, error_msgs = reports
        rest, assigns = dict(state_dict), metadata.get("assign_to_params_buffers", False)
        own = {f"{prefix}{name}_{part}" for name in self._formats for part in PARTS}
        try:
            self._respell(rest, prefix, assigns)
            taken = own & rest.keys()
            if taken:
                self._load(self._take_weights(rest, prefix), rest, prefix, assigns)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load {self._describe_keys(prefix)}: {error}")
            return
        missing: list[str] = []
        super()._load_from_state_dict(
            rest, prefix, metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys.extend(key for key in missing if key not in taken)

    def _respell(self, state: dict[str, Any], prefix: str, assigns: bool) -> None:
        """Puts the weights under this module's keys if they have others, or raises."""

    def _describe_keys(self, prefix: str) -> str:
        raise NotImplementedError

    def _take_weights(self, state: dict[str, Any], prefix: str) -> dict[str, QTensor]:
        """Removes the weights from `state`. They have this module's formats and shapes."""
        return {name: self._take(name, state, prefix, self._weight(name)) for name in self._formats}

    @staticmethod
    def _take(name: str, state: dict[str, Any], prefix: str, like: QTensor) -> QTensor:
        saved = {f"{prefix}{name}_{p}": state.pop(f"{prefix}{name}_{p}", None) for p in PARTS}
        saved |= {key: Tensor.detach(t) for key, t in saved.items() if isinstance(t, Parameter)}
        needed = [getattr(like, part) is not None for part in PARTS]
        return saved_weight(saved, needed, like.format, like.shape)

    def _load(
        self, weights: dict[str, QTensor], rest: dict[str, Any], prefix: str, assigns: bool
    ) -> None:
        for name, weight in weights.items():
            key = prefix + self._biases[name]
            if key in rest and getattr(self, self._biases[name]) is not None:
                check_bias(rest[key], weight.shape[:-1], self._biases[name])
        if len({weight.device for weight in weights.values()}) > 1:
            raise ValueError("the weights are on different devices")
        if assigns:
            for name, weight in weights.items():
                self._hold(name, weight)
                if isinstance(bias := rest.get(prefix + self._biases[name]), Tensor):
                    self._dtype = bias.dtype
            return
        pairs = [(self._weight(name), weight) for name, weight in weights.items()]
        for held, weight in pairs:
            if held.codes.is_meta != weight.codes.is_meta:
                raise ValueError("only one of the two is on the meta device; load with assign=True")
            if type(held.codes) is not type(weight.codes):
                raise TypeError(
                    f"the module holds a {type(held.codes).__name__} and the state dict a "
                    f"{type(weight.codes).__name__}; for FSDP, use set_model_state_dict"
                )
            if type(held.codes) is Tensor and len(pairs) > 1:
                held._copy_pairs(weight, neighbours(held))  # raises now if the last copy would
        for held, weight in pairs:
            if type(held.codes) is Tensor:
                held.copy_(weight)
            else:  # FSDP's shards, whose memory is their own
                with torch.no_grad():
                    for part, tensor in held._parts().items():
                        tensor.copy_(getattr(weight, part))


def _as_bytes(part: Tensor, dtype: torch.dtype) -> Tensor:
    """A parameter's memory as uint8. The parameter itself would follow the module when it moves."""
    # FSDP's mixed precision casts parameters to 16 bits, which hold any byte's value.
    part = Tensor.detach(part).to(dtype)
    return part if dtype == torch.uint8 else part.view(torch.uint8)


def check_bias(bias: Tensor, shape: Sequence[int], name: str = "bias") -> None:
    """Raises unless `bias` is a floating-point tensor of this shape."""
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        found = bias.dtype if isinstance(bias, Tensor) else f"a {type(bias).__name__}"
        raise TypeError(f"{name} is {found}; it must be a floating-point tensor or None")
    if bias.shape != tuple(shape):
        raise ValueError(f"{name} has shape {list(bias.shape)}; it must be {list(shape)}")


def describe_rounding(activations: str | None, fast_accum: bool) -> str:
    """For the end of a module's `extra_repr`."""
    return f", activations={activations}" * bool(activations) + ", fast_accum=True" * fast_accum


def skip_remedy(prefix: str) -> str:
    """What makes a model whose module `prefix` takes a state dict in which that is dense."""
    pattern = re.sub(r"(?<=\.)\d+(?=\.)", "*", prefix).removesuffix(".")
    return f"to load that, keep it dense with quantize_model(..., skip={pattern!r})"
