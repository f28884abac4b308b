"""A packed weight as parameters of one of vLLM's layers, the same whatever the files' dialect.

No parameter is called `weight`, so code that would take it for a dense one raises. `qweight` is
a name that vLLM's LoRA and MLA layers look for.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from mxmm._ops.invariance import batch_invariant
from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor, assembled

CODES, SCALES, GLOBAL_SCALE = "qweight", "qweight_scales", "qweight_global_scale"
# A one for each row, which takes the rows' way. vLLM doesn't check that packed layers get filled.
ARRIVED = "qweight_arrived"

OTHER_LAYOUT = (
    "For a repository that also has Mistral's layout, pass --config-format hf --load-format hf"
)

# What --load-format dummy fills scales with: its own choice is a NaN in e4m3.
_DUMMY_SCALES = {torch.float8_e4m3fn: 0x38, torch.float8_e8m0fnu: 117}
_DUMMY_FP8 = 0x30


@dataclass(frozen=True)
class Settings:
    """What the user chose for all products."""

    activations: str | None
    is_invariant: bool
    fuses: bool  # whether a gated pair of layers may run as one call

    def mode(self) -> AbstractContextManager[None]:
        return batch_invariant() if self.is_invariant else nullcontext()


@dataclass(frozen=True)
class Packing:
    """One weight of a layer. Each row has its global scale, so joined weights keep theirs."""

    format: str
    has_global_scale: bool
    prefix: str = ""

    def create(self, layer: Module, shape: Sequence[int], loader: Callable[..., Any]) -> None:
        """Gives `layer` the parameters for this rank's part, of `shape`."""
        format = PACKED[self.format]

        def add(name: str, shape: Sequence[int], dtype: torch.dtype, dummy: int | None) -> None:
            add_parameter(layer, self.prefix + name, shape, dtype, loader, dummy_weight_value=dummy)

        for name in (SCALES, GLOBAL_SCALE):
            layer.register_parameter(self.prefix + name, None)
        is_fp8 = format.code_bits == 8
        add(CODES, format.codes_shape(shape), torch.uint8, _DUMMY_FP8 if is_fp8 else None)
        if format.scale_dtype:
            dtype = torch.uint8 if format.scale_bits == 8 else torch.float32
            add(SCALES, format.scales_shape(shape), dtype, _DUMMY_SCALES.get(format.scale_dtype))
        if self.has_global_scale:
            add(GLOBAL_SCALE, (*shape[:-1], 1), torch.float32, None)
        add(ARRIVED, shape[:-1], torch.uint8, 1)
        getattr(layer, self.prefix + ARRIVED).fill_on_reload = True  # with zeros

    def parts(self, weight: QTensor) -> dict[str, Tensor]:
        """What the parameters are to get of `weight`, by their names less the prefix."""
        rows, device = weight.shape[:-1], weight.device
        parts = {CODES: weight.codes, ARRIVED: torch.ones(rows, dtype=torch.uint8, device=device)}
        if weight.scales is not None:
            is_same = weight.format == self.format
            parts[SCALES] = weight.scales if is_same else weight._row_scales(slice(None))
        if self.has_global_scale:
            one = torch.ones((), dtype=torch.float32, device=device)
            scale = one if weight.global_scale is None else weight.global_scale
            parts[GLOBAL_SCALE] = scale.expand(*rows, 1).contiguous()
        return parts

    def weight(self, layer: Module) -> QTensor:
        """It is never kept, since offloading and reloading replace the parameters."""
        codes, scales, scale = (
            getattr(layer, self.prefix + n) for n in (CODES, SCALES, GLOBAL_SCALE)
        )
        return assembled(self.format, codes, scales, scale)

    def check_arrived(self, layer: Module, name: str, rows: int) -> None:
        if (count := int(getattr(layer, self.prefix + ARRIVED).count_nonzero())) < rows:
            raise ValueError(
                f"{name} got only {count} of its {rows} packed rows. Either the weights lack the "
                "others, or this model's code in vLLM loads them in a way of its own, which mxmm "
                f"does not support. {OTHER_LAYOUT}"
            )


def add_parameter(
    layer: Module,
    name: str,
    shape: Sequence[int],
    dtype: torch.dtype,
    loader: Callable[..., Any],
    **notes: Any,
) -> None:
    """A parameter of zeros, which padding keeps, with the attributes that vLLM's loaders read."""
    parameter = Parameter(torch.zeros(tuple(shape), dtype=dtype), requires_grad=False)
    vars(parameter).update(notes, weight_loader=loader)
    layer.register_parameter(name, parameter)


def common_format(formats: set[str], keeps_blocks: bool) -> str | None:
    """The one that holds rows of all these, if any. Cut blocks need a scale for each row."""
    if formats <= {"fp8_block", "fp8_group"}:
        return "fp8_block" if keeps_blocks and formats == {"fp8_block"} else "fp8_group"
    return next(iter(formats)) if len(formats) == 1 else None
