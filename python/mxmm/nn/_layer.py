"""What `nn.Linear` and the sharded layers share: a packed weight in buffers, and its state dict."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from mxmm._functional.linear import multiply
from mxmm._tensor.formats import PACKED, PACKED_IDS, packed_format
from mxmm._tensor.qtensor import PARTS, QTensor, assembled, writable
from mxmm._tensor.sharing import announce
from mxmm.nn._joined import Joined

Layer = TypeVar("Layer", bound="PackedLayer")
Packed = TypeVar("Packed", bound="PackedModule")

BUFFERS = tuple(f"weight_{part}" for part in PARTS)

# Shapes and dtypes are all that a state dict says about its format. These formats would look like
# another one, so each saves its codes under one dtype and loads no other. torch has no 6-bit dtype,
# so the sign of the byte type tells those two apart. Saved files depend on this table.
SAVED_CODE_DTYPES = {
    "fp8_e5m2": torch.float8_e5m2,
    "mxfp8_e5m2": torch.float8_e5m2,
    "mxfp6_e2m3": torch.uint8,
    "mxfp6_e3m2": torch.int8,
}


class PackedModule(torch.nn.Module):
    """Holds weights as buffers, and announces new ones, so that writes to others spare them."""

    def _weights(self) -> Iterable[QTensor]:
        raise NotImplementedError

    def _announce(self) -> None:
        if not torch.compiler.is_compiling():
            announce(self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        self._announce()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call, unused-ignore]
        self._announce()

    def _apply(self: Packed, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Packed:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call, unused-ignore]
        self._announce()
        return self


class PackedLayer(PackedModule):
    """A linear layer with a packed, frozen weight. `nn.Linear` describes the arguments."""

    format: str
    in_features: int
    out_features: int
    weight_codes: Tensor
    weight_scales: Tensor | None
    weight_global_scale: Tensor | None
    bias: torch.nn.Parameter | None
    activations: str | None = None  # also for pickled modules that lack the attribute
    _joined: tuple[Joined, int] | None = None  # its group from fuse_projections, and its place

    def __init__(
        self, weight: QTensor, bias: Tensor | None = None, *, activations: str | None = None
    ) -> None:
        super().__init__()
        self._hold(weight)
        if activations is not None:
            multiple = packed_format(activations, "activations").k_multiple
            if self.in_features % multiple:
                raise ValueError(
                    f"weight has K = {self.in_features}; activations={activations!r} needs a "
                    f"multiple of {multiple}"
                )
        self.activations = activations
        if bias is not None:
            check_bias(bias, self.out_features)
        self.register_parameter("bias", as_parameter(bias))

    @property
    def weight(self) -> QTensor:
        """The weight, sharing this module's buffers: `weight.copy_(...)` refreshes it in place."""
        self._announce()  # fusing and offloading replace buffers unseen
        return QTensor(self.format, self.weight_codes, self.weight_scales, self.weight_global_scale)

    def forward(self, input: Tensor | QTensor) -> Tensor:
        """`mxmm.linear(input, self.weight, self.bias, activations=self.activations)`."""
        # Building a QTensor, or going through Module.__getattr__, would cost as much as the launch.
        buffers: dict[str, Any] = self._buffers
        if self._joined is not None:
            group, index = self._joined
            out = group.output(index, buffers["weight_codes"], input, self.activations)
            if out is not None:
                return out
        weight = (
            buffers["weight_codes"],
            buffers["weight_scales"],
            buffers["weight_global_scale"],
            PACKED_IDS[self.format],
        )
        parameters = self._parameters  # lacks the bias once DataParallel or pruning takes it
        bias = parameters["bias"] if "bias" in parameters else self.bias  # noqa: SIM401
        return multiply(input, weight, False, bias, None, self.activations)

    def extra_repr(self) -> str:
        """The sizes and format, for `print(model)`."""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format}"
        ) + (f", activations={self.activations}" if self.activations else "")

    def _hold(self, weight: QTensor) -> None:
        if not isinstance(weight, QTensor):
            raise TypeError(
                f"weight is a {type(weight).__name__}; it must be a QTensor (Linear.from_linear "
                "quantises a torch.nn.Linear)"
            )
        if len(weight.shape) != 2 or weight.transposed:
            raise ValueError(f"weight is {weight}; it must be a matrix that is not transposed")
        weight = writable(weight, self)
        self.format = weight.format
        self.out_features, self.in_features = weight.shape
        for name, part in zip(BUFFERS, PARTS, strict=True):
            self.register_buffer(name, getattr(weight, part))
        self._rejoin()
        self._announce()

    def _weights(self) -> list[QTensor]:
        return held_weight(self, "weight", vars(self).get("format"))

    def _rejoin(self) -> None:
        if self._joined is not None:
            self._joined[0].join()

    def _apply(self: Layer, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Layer:
        fn = keeping_dtypes(fn, (self._buffers[name] for name in BUFFERS))
        super()._apply(fn, recurse)
        self._rejoin()
        return self

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.format in SAVED_CODE_DTYPES:
            key = f"{prefix}weight_codes"
            destination[key] = destination[key].view(SAVED_CODE_DTYPES[self.format])

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        # torch would load the buffers one by one, casting as it goes. A weight loads whole or not
        # at all, even with strict=False, since one's codes under another's scales are just wrong.
        rest = dict(state_dict)
        try:
            if saved := self._take_parts(rest, prefix):
                if self.bias is not None and f"{prefix}bias" in rest:
                    check_bias(rest[f"{prefix}bias"], self.out_features)
                weight = self._saved_weight(saved, prefix)
                if local_metadata.get("assign_to_params_buffers"):
                    self._hold(weight)
                elif self.weight_codes.is_meta and not weight.codes.is_meta:
                    raise ValueError("the layer is on the meta device; load with assign=True")
                else:
                    self.weight.copy_(weight)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"cannot load {prefix}weight_* as {self.format}: {error}")
            return
        missing: list[str] = []
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing, unexpected_keys, error_msgs
        )
        missing_keys.extend(key for key in missing if key.removeprefix(prefix) not in saved)

    def _take_parts(self, state: dict[str, Any], prefix: str) -> dict[str, Any]:
        """Removes this layer's weight from `state`, and returns its tensors by buffer name.

        They may have the keys of compressed-tensors or Quark, as `save_pretrained` writes them.
        """
        parts = {name: state.pop(prefix + name) for name in BUFFERS if prefix + name in state}
        key = prefix + ("weight_packed" if f"{prefix}weight_packed" in state else "weight")
        if "weight_codes" in parts or key not in state or f"{prefix}weight_scale" not in state:
            return parts
        format, codes = PACKED[self.format], state.pop(key)
        if format.code_bits == 6:
            raise ValueError(f"{key} does not say which FP6 it is; use mxmm.from_pretrained")
        dtype = format.code_dtype if format.code_bits == 8 else torch.uint8
        if codes.dtype != dtype:  # integer weights have the same keys
            raise TypeError(f"{key} is {codes.dtype}; {format.name} needs {dtype}")
        if (divisor := parts.get("weight_global_scale")) is not None:
            parts["weight_global_scale"] = _reciprocal(divisor, self.weight_global_scale)
        scale = state.pop(f"{prefix}weight_scale")
        if format.scale_dtype is None:
            parts = {"weight_global_scale": _as_global_scale(scale)}
        else:
            parts["weight_scales"] = scale
        return {**parts, "weight_codes": codes}

    def _saved_weight(
        self, saved: dict[str, Any], prefix: str, like: tuple[str, tuple[int, ...]] | None = None
    ) -> QTensor:
        """The weight that a state dict holds, if its format and shape are `like` or the layer's."""
        format, shape = like or (self.format, (self.out_features, self.in_features))
        parts = {prefix + name: saved.get(name) for name in BUFFERS}
        needed = [self._buffers[name] is not None for name in BUFFERS]
        return saved_weight(parts, needed, format, shape)


def held_weight(module: torch.nn.Module, name: str, format: str | None) -> list[QTensor]:
    """The weight in the buffers `name_*`, unchecked. A module that is being built has none yet."""
    buffers = vars(module).get("_buffers", {})
    codes, scales, global_scale = (buffers.get(f"{name}_{part}") for part in PARTS)
    return (
        [] if format is None or codes is None else [assembled(format, codes, scales, global_scale)]
    )


def saved_weight(
    parts: dict[str, Any], needed: Sequence[bool], format: str, shape: tuple[int, ...]
) -> QTensor:
    """A weight of this format and shape, from its `PARTS` by key. Absent ones are None."""
    for (key, part), is_needed in zip(parts.items(), needed, strict=True):
        if is_needed and part is None:
            raise ValueError(f"{key} is missing")
    codes, *scales = parts.values()
    weight = QTensor(format, codes, *scales)
    if codes.dtype != SAVED_CODE_DTYPES.get(format, codes.dtype):
        raise TypeError(f"codes is {codes.dtype}; {format} saves {SAVED_CODE_DTYPES[format]}")
    if weight.shape != shape:
        raise ValueError(f"it has shape {list(weight.shape)}, but the layer's is {list(shape)}")
    return weight


def keeping_dtypes(
    fn: Callable[[Tensor], Tensor], tensors: Iterable[Tensor | None]
) -> Callable[[Tensor], Tensor]:
    """`fn`, as `Module._apply` gets it, changed so that it moves these tensors but casts none."""
    packed = set(map(id, tensors))

    def apply(tensor: Tensor) -> Tensor:
        result = fn(tensor)
        if id(tensor) in packed and result.dtype != tensor.dtype:
            return tensor.to(result.device)
        return result

    return apply


def _as_global_scale(saved: Tensor) -> Tensor:
    """In the shape that `quantize` gives it."""
    if saved.numel() == 1:
        return saved.reshape(())
    return saved[:, None] if saved.ndim == 1 else saved


def _reciprocal(divisor: Tensor, held: Tensor | None) -> Tensor:
    """The global scale that was saved as `divisor`. Of two neighbours that fit, `held` wins."""
    divisor = _as_global_scale(divisor)
    if held is None or held.is_meta or held.shape != divisor.shape:
        return divisor.reciprocal()
    held = held.to(divisor.device)
    return torch.where(held.reciprocal() == divisor, held, divisor.reciprocal())


def as_parameter(bias: Tensor | None) -> torch.nn.Parameter | None:
    """A plain tensor becomes a parameter that needs a gradient only if it did."""
    if bias is None or isinstance(bias, torch.nn.Parameter):
        return bias
    return torch.nn.Parameter(bias, bias.requires_grad)


def check_bias(bias: Tensor, *shape: int, name: str = "bias") -> None:
    """Raises unless `bias` is a floating-point tensor of this shape."""
    if not isinstance(bias, Tensor) or not bias.is_floating_point():
        found = bias.dtype if isinstance(bias, Tensor) else f"a {type(bias).__name__}"
        raise TypeError(f"{name} is {found}; it must be a floating-point tensor or None")
    if bias.shape != shape:
        raise ValueError(f"{name} has shape {list(bias.shape)}; it must be {list(shape)}")
