"""What `nn.Linear` and the sharded layers share: one packed matrix, and the product by it."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from mxmm._functional.linear import multiply
from mxmm._tensor.checks import check_is_flag
from mxmm._tensor.formats import PACKED, PACKED_IDS, check_columns
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.state import saved_code_dtype
from mxmm.nn._joined import Joined
from mxmm.nn._module import PackedModule, describe_rounding, skip_remedy
from mxmm.nn._weight import NOT_DENSE, plain, view_of


class PackedLayer(PackedModule):
    """A linear layer with a packed, frozen weight. `nn.Linear` describes the arguments."""

    _biases: ClassVar[dict[str, str]] = {"weight": "bias"}

    format: str
    in_features: int
    out_features: int
    activations: str | None
    fast_accum: bool
    weight_codes: Tensor
    weight_scales: Tensor | None
    weight_global_scale: Tensor | None
    _joined: tuple[Joined, int] | None = None  # its group from fuse_projections, and its place
    # The model keeps this layer in fp32, and casts the input if it sees a tensor for a weight.
    # Compiled code shows it none.
    _casts_input = False

    def __init__(
        self,
        weight: QTensor,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
        fast_accum: bool = False,
        dtype: torch.dtype | None = None,
    ) -> None:
        if not isinstance(weight, QTensor):
            raise TypeError(
                f"weight is a {type(weight).__name__}; it must be a QTensor (Linear.from_linear "
                "quantises a torch.nn.Linear)"
            )
        if len(weight.shape) != 2 or weight.transposed:
            raise ValueError(f"weight is {weight}; it must be a matrix that is not transposed")
        check_columns(activations, weight.shape[1], "weight")
        check_is_flag(fast_accum, "fast_accum")
        if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype is {dtype!r}; it must be a floating-point dtype")
        self._init_packed(dtype or (bias.dtype if isinstance(bias, Tensor) else weight.dtype))
        self.format, self.activations, self.fast_accum = weight.format, activations, fast_accum
        self.out_features, self.in_features = weight.shape
        self._hold_bias("bias", bias, [self.out_features])
        self._hold("weight", plain(weight))
        self._format_id, self._code_dtype = PACKED_IDS[self.format], saved_code_dtype(self.format)

    @property
    def weight(self) -> Any:
        """A QTensor over this module's memory that is also a tensor of the layer's dtype."""
        if self._is_loading:
            shape = (self.out_features, self.in_features)
            return torch.empty(shape, dtype=self._dtype, device="meta")
        return view_of(self._weight("weight"), self._dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight":
            raise TypeError(f"a packed layer's weight cannot be replaced. {NOT_DENSE}")
        super().__setattr__(name, value)

    def forward(self, input: Tensor | QTensor) -> Tensor:
        """`mxmm.linear` with this layer's weight, bias, `activations` and `fast_accum`."""
        # Building a QTensor, or going through Module.__getattr__, would cost as much as the launch.
        held: dict[str, Any] = self._parameters  # DataParallel and pruning take parameters out
        if self._casts_input and isinstance(input, Tensor):
            input = input.to(self._dtype)
        bias: Any = held["bias"] if "bias" in held else self.bias  # noqa: SIM401
        codes = held.get("weight_codes")
        if codes is None or codes.dtype is not self._code_dtype:
            w = self._weight("weight")
            weight = (w.codes, w.scales, w.global_scale, self._format_id)
            return multiply(input, weight, False, bias, None, self.activations, self.fast_accum)
        if self._joined is not None:
            rounding = (self.activations, self.fast_accum)
            out = self._joined[0].output(self._joined[1], codes, input, rounding)
            if out is not None:
                return out
        buffers = self._buffers
        scales = held["weight_scales"] if "weight_scales" in held else buffers["weight_scales"]
        weight = (codes, scales, buffers["weight_global_scale"], self._format_id)
        return multiply(input, weight, False, bias, None, self.activations, self.fast_accum)

    def extra_repr(self) -> str:
        """The sizes and format, for `print(model)`."""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self.format}"
        ) + describe_rounding(self.activations, self.fast_accum)

    def _settle(self) -> None:
        if self._joined is not None:
            self._joined[0].join()
        super()._settle()

    def _describe_keys(self, prefix: str) -> str:
        return f"{prefix}weight_* as {self.format}"

    def _respell(self, state: dict[str, Any], prefix: str, assigns: bool) -> None:
        """The keys may be compressed-tensors' or Quark's, as `save_pretrained` writes them."""
        key = prefix + ("weight_packed" if f"{prefix}weight_packed" in state else "weight")
        if f"{prefix}weight_codes" in state or key not in state:
            return
        if f"{prefix}weight_scale" not in state:
            if key.endswith("weight") and state[key].itemsize > 1:
                raise ValueError(f"{key} is dense; {skip_remedy(prefix)}")
            return
        format, codes = PACKED[self.format], state.pop(key)
        if format.code_bits == 6:
            raise ValueError(f"{key} does not say which FP6 it is; use mxmm.from_pretrained")
        dtype = format.code_dtype if format.code_bits == 8 else torch.uint8
        if codes.dtype != dtype:  # integer weights have the same keys
            raise TypeError(f"{key} is {codes.dtype}; {format.name} needs {dtype}")
        scale, global_key = state.pop(f"{prefix}weight_scale"), f"{prefix}weight_global_scale"
        if format.scale_dtype is None:
            state[global_key] = _as_global_scale(scale)
        else:
            state[f"{prefix}weight_scales"] = scale
            if global_key in state:
                state[global_key] = _reciprocal(state[global_key], self.weight_global_scale)
        state[f"{prefix}weight_codes"] = codes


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
