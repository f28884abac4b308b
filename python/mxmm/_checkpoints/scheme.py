"""How a dialect stores a packed weight: the names, dtypes and shapes of its tensors."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import torch
from torch import Tensor

from mxmm._checkpoints.tensors import Tensors
from mxmm._tensor.checks import broadcasts_to
from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor
from mxmm._tensor.state import saved_code_dtype

STATE_DICT_CODES = "weight_codes"

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)  # fp32 holds these


@dataclass(frozen=True)
class Scheme:
    """The format of a weight, and the suffix of each of its tensors after the layer's name."""

    format: str
    codes: str = "weight"
    scales: str | None = None
    global_scale: str | None = None
    per: Literal["tensor", "row", "either", "expert"] = "tensor"  # what one global scale covers
    divides: bool = False  # whether the stored global scale is the reciprocal of ours
    stacks: bool = False  # whether it also holds all of a layer's experts as one weight
    repeats: int = 1  # how many of the format's blocks one stored scale covers
    is_turned: bool = False  # whether codes and block scales are stored transposed

    def of_experts(self, projection: str) -> "Scheme":
        """For the experts' "gate_up" or "down", which stands where a layer's says "weight"."""
        codes, scales, global_scale = (
            suffix and suffix.replace("weight", projection, 1)
            for suffix in (self.codes, self.scales, self.global_scale)
        )
        return replace(self, codes=str(codes), scales=scales, global_scale=global_scale)

    def beside_parameter(self, parameter: str, is_turned: bool) -> "Scheme":
        """For all experts' codes under the key of their dense `parameter`, with scales beside."""
        scales, global_scale = (
            suffix and f"{parameter}_{suffix.replace('weight_scale_inv', 'scale_inv')}"
            for suffix in (self.scales, self.global_scale)
        )
        return replace(
            self,
            codes=parameter,
            scales=scales,
            global_scale=global_scale,
            per="expert" if self.per == "tensor" else self.per,
            is_turned=is_turned,
        )

    @property
    def suffixes(self) -> list[str]:
        """Those of the tensors that this scheme has."""
        return [suffix for suffix in (self.codes, self.scales, self.global_scale) if suffix]

    @property
    def code_dtypes(self) -> tuple[torch.dtype, ...]:
        """The dtypes that the codes may have; the first is the one to write."""
        format = PACKED[self.format]
        if self.codes.endswith("_codes"):
            return (saved_code_dtype(self.format),)
        if format.code_bits == 8:  # plain bytes would be integer weights
            return (format.code_dtype,)
        return tuple(dict.fromkeys([torch.uint8, torch.int8, format.code_dtype]))

    def read(self, tensors: Tensors, layer: str, shape: Sequence[int]) -> QTensor:
        """The weight of logical `shape` under the name `layer`. Codes are not copied."""
        format = PACKED[self.format]
        need = f"{self.format} weights of shape {list(shape)} need"
        keys = [f"{layer}.{suffix}" for suffix in self.suffixes]
        for key in keys:
            if key not in tensors.values:
                beside = next((other for other in keys if other in tensors.values), None)
                tensors.refuse(key, f"is missing; {need} it", beside)

        def part(suffix: str, dtypes: Sequence[torch.dtype], *shapes: Sequence[int]) -> Tensor:
            """The tensor, in the first of `shapes`."""
            key = f"{layer}.{suffix}"
            tensor = tensors.values[key]
            if tensor.dtype not in dtypes:
                tensors.refuse(key, f"is {tensor.dtype}; {need} {' or '.join(map(str, dtypes))}")
            if self.is_turned and suffix != self.global_scale:
                turned = [*shapes[0][:-2], shapes[0][-1], shapes[0][-2]]
                if list(tensor.shape) != turned:
                    tensors.refuse(key, f"has shape {list(tensor.shape)}; {need} {turned}")
                return tensor.mT
            if tensor.shape not in map(tuple, shapes):
                tensors.refuse(key, f"has shape {list(tensor.shape)}; {need} {list(shapes[0])}")
            return tensor.reshape(shapes[0])

        if self.codes.endswith("_blocks"):  # gpt-oss gives each block's bytes a dimension
            codes = part(self.codes, self.code_dtypes, [*format.scales_shape(shape), 16]).flatten(
                -2
            )
        else:
            codes = part(self.codes, self.code_dtypes, format.codes_shape(shape))
        scales = global_scale = None
        if self.scales and format.scale_dtype:
            *_, rows, columns = plain = format.scales_shape(shape)
            if format.scale_dtype == torch.float32:
                spellings: list[Sequence[int]] = [plain]
                if len(shape) == 2:  # ModelOpt's
                    spellings += [[rows, 1, columns, 1], *([[]] if rows * columns == 1 else [])]
                scales = part(self.scales, _FLOATS, *spellings).float()
            else:
                stored = [*plain[:-1], -(-columns // self.repeats)]
                scales = part(self.scales, [format.scale_dtype, torch.uint8], stored)
                if self.repeats > 1:
                    scales = scales.view(torch.uint8).repeat_interleave(self.repeats, -1)
                    scales = scales[..., :columns].contiguous()
        if self.global_scale:
            key = f"{layer}.{self.global_scale}"
            found = tensors.values[key].shape
            shapes: dict[str, list[Sequence[int]]] = {
                "tensor": [[], [1], [1, 1]],
                "row": [[*shape[:-1], 1], shape[:-1], [*shape[:-2], 1, shape[-2]]][: len(shape)],
                "expert": _by_expert(found, shape, "gate_up" in self.codes and not self.is_turned),
                "either": [found if broadcasts_to(found, (*shape[:-1], 1)) else [*shape[:-1], 1]],
            }
            if self.is_turned and self.per == "row" and tuple(found[2:]) == (1,):
                tensors.refuse(key, f"has shape {list(found)}, so it scales inputs, not outputs")
            global_scale = part(self.global_scale, _FLOATS, *shapes[self.per]).float()
            if self.per == "expert" and global_scale.shape[1:2] == (2,):
                global_scale = global_scale.repeat_interleave(shape[1] // 2, 1)
            if self.divides:
                divisor, global_scale = global_scale, global_scale.reciprocal()
                tensors.check_scale(key, divisor * global_scale)  # finite only if both are
            else:
                tensors.check_scale(key, global_scale)
        return QTensor(self.format, codes.view(torch.uint8), scales, global_scale)

    def write(
        self, weight: QTensor, one_scale: Sequence[int], row_scales: Sequence[int]
    ) -> dict[str, Tensor]:
        """The tensors by suffix. The global scale gets the shape `one_scale` or `row_scales`."""
        parts = {self.codes: weight.codes.view(self.code_dtypes[0])}
        if self.scales and weight.scales is not None:
            dtype = PACKED[self.format].scale_dtype
            typed = dtype == torch.float8_e4m3fn  # e8m0 scales are plain bytes in every dialect
            parts[self.scales] = weight.scales.view(dtype) if dtype and typed else weight.scales
        if self.global_scale:
            scale = weight.global_scale
            scale = torch.ones((), dtype=torch.float32) if scale is None else scale.cpu()
            scale = scale.reciprocal() if self.divides else scale
            parts[self.global_scale] = scale.reshape(row_scales if self.per == "row" else one_scale)
        return parts


def _by_expert(found: Sequence[int], shape: Sequence[int], has_gate: bool) -> list[Sequence[int]]:
    """The spellings of one scale for all experts, for each, or for each one's gate and up."""
    if math.prod(found) == 1:
        return [[], found]
    if has_gate and list(found) == [shape[0], 2, 1]:
        return [found]
    return [[shape[0], 1, 1], [shape[0], 1], [shape[0]]]


@dataclass
class Group:
    """Packed layers that a saved config describes together."""

    scheme: Scheme
    layers: list[str]  # under every name that a reader may know them by
    activations: str | None = None
    of_experts: bool = False  # each name is that of all experts' projection, with "*" for the index


# Whether a rule covers a layer, given one of the layer's names and the names of its classes.
Matcher = Callable[[str, Collection[str]], bool]


@dataclass
class Rules:
    """What a config says of each layer's scheme, most specific first.

    Ignore lists are no part of it. Each dialect matches them its own way and real ones misfire
    ("mlp.gate" catches "mlp.gate_proj"), whereas the tensors always show which layers are packed.
    """

    rules: list[tuple[Matcher, list[Scheme]]] = field(default_factory=list)

    def add(self, schemes: list[Scheme], matcher: Matcher = lambda name, classes: True) -> None:
        """Adds a rule. Several schemes are spellings of one, which the tensors tell apart."""
        self.rules.append((matcher, schemes))

    @property
    def schemes(self) -> list[Scheme]:
        """Every scheme that the config mentions."""
        return list(dict.fromkeys(scheme for _, schemes in self.rules for scheme in schemes))

    def candidates(self, names: Collection[str], classes: Collection[str]) -> list[Scheme]:
        """The schemes of the first rule for a packed layer, or all of them if there is none."""
        for matcher, schemes in self.rules:
            if any(matcher(name, classes) for name in names):
                return schemes
        return self.schemes


def block_scaled(format: str, codes: str = "weight", scales: str = "weight_scale") -> Scheme:
    """The scheme, common to most dialects, of a format that has only block scales."""
    return Scheme(format, codes, scales)


def scheme_among(schemes: Iterable[Scheme], weight: QTensor) -> Scheme | None:
    """The first of `schemes` that can hold the matrix `weight`."""
    scale = weight.global_scale
    per = "row" if scale is not None and scale.numel() > 1 else "tensor"
    for scheme in schemes:
        if (scheme.format, scheme.per) == (weight.format, per):
            if scale is None or (scheme.global_scale and not scheme.divides):
                return scheme
            if scheme.divides and scale.reciprocal().isfinite().all():
                return scheme
    return None
