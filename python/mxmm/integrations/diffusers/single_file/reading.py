"""Sorts a single file's tensors into packed weights and dense tensors, under the file's keys."""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from mxmm._checkpoints.entry import Entry
from mxmm._checkpoints.scheme import Scheme
from mxmm._checkpoints.tensors import Tensors, is_dense
from mxmm._checkpoints.weights import INPUT_SCALES
from mxmm._tensor.formats import PACKED
from mxmm._tensor.qtensor import QTensor
from mxmm.integrations.diffusers.single_file.layouts import LAYOUTS, Blocks, Wish, choose_layout

PREFIX = "model.diffusion_model."

_LAYERS = "_quantization_metadata"  # in the header
_MODELOPT = "quantization_config"  # likewise
_MARKER = "comfy_quant"
_OLD_MARKER = "scaled_fp8"
_SCALES = ("weight_scale", "scale_weight")  # the second goes with the old marker
_CALIBRATION = ("input_scale", "scale_input")
_RANGE = "_amax"  # what ModelOpt's quantisers saw, from which the scales were made
_OF_WEIGHT = (*_SCALES, "weight_scale_2", INPUT_SCALES, _MARKER)

_FP8 = {torch.float8_e4m3fn: "fp8", torch.float8_e5m2: "fp8_e5m2"}
_FORMATS = {
    "nvfp4": "nvfp4",
    "mxfp8": "mxfp8",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8_e5m2",
    "fp8": "fp8",  # ModelOpt's names
    "nvfp4_awq": "nvfp4",
}
_WIDE = "full_precision_matrix_mult"
_FIELDS = ("format", _WIDE, "group_size", "orig_dtype", "orig_shape")  # the tensors show the rest


@dataclass(frozen=True)
class Stored:
    """A packed weight, with any padding. Its codes are the file's, in the file's nibble order."""

    key: str
    format: str
    parts: dict[str, Tensor]  # layers would copy what they shared with a live QTensor
    is_high_first: bool
    input_scales: Tensor | None
    is_wide: bool  # whether the file asks that its activations are not rounded

    @property
    def raw(self) -> QTensor:
        """All of it."""
        return QTensor(self.format, **self.parts, transposed=False)

    def rows(self, index: slice | Tensor, device: torch.device) -> QTensor:
        """Those rows, with their scales. A global scale is their own."""
        weight = self.raw[index].to(device)
        codes, scale = weight.codes, weight.global_scale
        if self.is_high_first:
            codes = (codes << 4).bitwise_or_(codes >> 4)
        return replace(weight, codes=codes, global_scale=None if scale is None else scale.clone())


def is_quantised(values: dict[str, Any]) -> bool:
    """Whether a state dict has what these files' packed weights are known by."""
    return any(
        suffix in _OF_WEIGHT or (suffix == "weight" and values[key].dtype in _FP8)
        for key, suffix in ((key, key.rpartition(".")[2]) for key in values)
    )


def read(
    tensors: Tensors, header: dict[str, str], wish: Wish
) -> tuple[dict[str, Stored], dict[str, Tensor]]:
    """The packed weights and the dense tensors."""
    layers: dict[str, set[str]] = defaultdict(set)
    for key in tensors.values:
        layer, _, suffix = key.rpartition(".")
        layers[layer].add(suffix)
    dense = dict(tensors.values)
    old_markers = [dense.pop(key) for key in (_OLD_MARKER, PREFIX + _OLD_MARKER) if key in dense]
    is_all_wide = any(marker.numel() == 2 for marker in old_markers)
    listed = _json(header.get(_LAYERS, "{}"), tensors, _LAYERS)["layers"]
    described = {layer: _description(tensors, listed, layer) for layer in layers if layer}
    schemes: dict[str, Scheme] = {}
    for layer, description in described.items():
        if scheme := _scheme(tensors, layer, layers[layer], description):
            schemes[layer] = scheme
        for suffix in (*_OF_WEIGHT, *_CALIBRATION):
            dense.pop(f"{layer}.{suffix}", None)
    _check_all_or_none_scaled(tensors, schemes, bool(old_markers))
    _check_nothing_inside(tensors, layers, schemes)

    blocks = {layer: _blocks(tensors, layer, s) for layer, s in schemes.items() if s.scales}
    is_high_first = False
    if blocks:
        is_described = any(described[layer] for layer in blocks)
        has_markers = any(_MARKER in layers[layer] for layer in blocks)
        named = _named_layouts(tensors, header, is_described, has_markers)
        has_nibbles = any(scheme.format == "nvfp4" for scheme in schemes.values())
        is_high_first, is_swizzled = choose_layout(
            tensors, [*blocks.values()], has_nibbles, named, wish
        )
        if is_swizzled:
            plain = {b.key: b.unswizzled(tensors.values[b.key]) for b in blocks.values()}
            tensors = replace(tensors, values=tensors.values | plain)

    packed = {}
    for layer, scheme in schemes.items():
        key = f"{layer}.weight"
        shape = _shape(tensors.values[key], scheme)
        weight = scheme.read(tensors, layer, shape)
        input_scales = _input_scales(tensors, layer, shape)
        if len(shape) == 2:
            is_wide = is_all_wide or bool(described[layer][_WIDE])
            swaps = is_high_first and scheme.format == "nvfp4"
            packed[key] = Stored(key, weight.format, weight._parts(), swaps, input_scales, is_wide)
            del dense[key]
        else:  # a convolution's or a norm's
            dense[key] = weight.dequantize()
    return packed, dense


def _json(text: str | bytes, tensors: Tensors, key: str) -> Entry:
    try:
        return Entry(json.loads(text), str(tensors.listing), key)
    except ValueError as error:
        tensors.refuse(key, f"is not valid JSON: {error}")


def _named_layouts(
    tensors: Tensors, header: dict[str, str], is_described: bool, has_markers: bool
) -> list[str]:
    """Those that the file's description leaves open."""
    config = _json(header.get(_MODELOPT, "null"), tensors, _MODELOPT)
    if not config:
        return ["comfyui"] if is_described else [*LAYOUTS]
    # Other tools use that key too, and converters keep their source's header. ModelOpt lists the
    # layers there as ComfyUI does, but writes no markers.
    if config["quant_algo"] and not has_markers:
        return ["modelopt", "modelopt_swizzled"]
    return [*LAYOUTS]


def _description(tensors: Tensors, listed: Entry, layer: str) -> Entry:
    """What ComfyUI is told about a layer. As there, the header comes before a marker tensor."""
    bare, key = layer.removeprefix(PREFIX), f"{layer}.{_MARKER}"
    found = listed[layer] or listed[bare] or listed[PREFIX + bare]
    if not found and key in tensors.values:
        text = tensors.values[key].flatten().view(torch.uint8)
        found = _json(bytes(text.tolist()), tensors, key)
    if isinstance(found.value, str):
        found = replace(found, value={"format": found.value})
    for name, field in found.items():
        if field and name not in _FIELDS:
            field.refuse("mxmm doesn't know this field, which may change what the weight means")
    return found


def _scheme(tensors: Tensors, layer: str, suffixes: set[str], description: Entry) -> Scheme | None:
    """That of the layer's weight, or None if it is dense."""
    key = f"{layer}.weight"
    marks = sorted(suffixes & {*_OF_WEIGHT})
    if "weight" not in suffixes:
        if marks:
            tensors.refuse(key, f"is missing beside {marks[0]}")
        return None
    weight = tensors.values[key]
    name = next((each for each in _SCALES if each in suffixes), _SCALES[0])
    scale = tensors.values.get(f"{layer}.{name}")
    if description:
        format = description["format"].choose(_FORMATS, ", and no integer format")
    elif is_dense(weight):
        for mark in marks:  # old files give every layer a scale
            if not (tensors.values[f"{layer}.{mark}"].float() == 1).all():
                tensors.refuse(f"{layer}.{mark}", f"belongs to a weight that is {weight.dtype}")
        return None
    elif weight.dtype in _FP8:
        has_blocks = scale is not None and not is_dense(scale)
        format = "mxfp8" if has_blocks else _FP8[weight.dtype]
    elif weight.dtype in (torch.uint8, torch.float4_e2m1fn_x2) and marks:
        format = "nvfp4"
    else:
        tensors.refuse(key, f"is {weight.dtype}; mxmm reads only NVFP4, MXFP8 and FP8")

    if PACKED[format].scale_dtype:
        global_scale = "weight_scale_2" if format == "nvfp4" else None
        scheme = Scheme(format, scales=name, global_scale=global_scale)
    elif description or marks or suffixes & {*_CALIBRATION}:
        is_by_row = scale is not None and scale.numel() > 1
        scheme = Scheme(format, global_scale=name, per="row" if is_by_row else "tensor")
    else:
        scheme = Scheme(format)  # the weight was only cast
    if weight.ndim != 2 and (scheme.scales or scheme.per == "row" or weight.ndim == 0):
        tensors.refuse(key, f"has shape {list(weight.shape)}; such {format} must be a matrix")
    if weight.numel() == 0:
        tensors.refuse(key, f"has shape {list(weight.shape)}, and so no values")
    known = {*scheme.suffixes, *_CALIBRATION, INPUT_SCALES, _MARKER, "bias"}
    for suffix in sorted(suffixes - known):
        tensors.refuse(f"{layer}.{suffix}", f"is no part of a layer in {format}")
    return scheme


def _check_all_or_none_scaled(
    tensors: Tensors, schemes: dict[str, Scheme], has_old_marker: bool
) -> None:
    """A lost scale must not be taken as 1."""
    bare = [layer for layer, scheme in schemes.items() if len(scheme.suffixes) == 1]
    for layer in (each for each in bare if tensors.values[f"{each}.weight"].ndim == 2):
        if has_old_marker:
            tensors.refuse(f"{layer}.scale_weight", f"is missing, though the file is {_OLD_MARKER}")
        if len(bare) < len(schemes):
            tensors.refuse(f"{layer}.weight_scale", "is missing, though other layers have one")


def _check_nothing_inside(
    tensors: Tensors, layers: dict[str, set[str]], schemes: dict[str, Scheme]
) -> None:
    """Some tools keep a scale a level further down, where diffusers would pass over it."""
    for inner, suffixes in layers.items():
        scheme = schemes.get(inner.rpartition(".")[0])
        if scheme and not suffixes & {"weight", "bias"}:  # which a real module would have
            for suffix in sorted(suffixes - {_RANGE}):
                tensors.refuse(f"{inner}.{suffix}", f"is no part of a layer in {scheme.format}")


def _shape(codes: Tensor, scheme: Scheme) -> list[int]:
    return [*codes.shape[:-1], PACKED[scheme.format].columns(codes.shape[-1])]


def _blocks(tensors: Tensors, layer: str, scheme: Scheme) -> Blocks:
    key, format = f"{layer}.{scheme.scales}", PACKED[scheme.format]
    codes = tensors.values[f"{layer}.weight"]
    shape = _shape(codes, scheme)
    if codes.dtype not in scheme.code_dtypes:
        need = scheme.code_dtypes[0]
        tensors.refuse(f"{layer}.weight", f"is {codes.dtype}; {format.name} needs {need}")
    if reason := format.misfit(shape[1]):
        tensors.refuse(f"{layer}.weight", f"has shape {list(codes.shape)}: {reason}")
    if key not in tensors.values:
        tensors.refuse(key, f"is missing; {format.name} needs it")
    if (found := tensors.values[key].dtype) not in (format.scale_dtype, torch.uint8):
        tensors.refuse(key, f"is {found}; {format.name} needs {format.scale_dtype}")
    return Blocks(key, *format.scales_shape(shape))


def _input_scales(tensors: Tensors, layer: str, shape: list[int]) -> Tensor | None:
    key = f"{layer}.{INPUT_SCALES}"
    scales = tensors.values.get(key)
    if scales is None:
        return None
    if len(shape) != 2 or scales.ndim != 1 or not is_dense(scales) or not scales.isfinite().all():
        tensors.refuse(key, "must be a finite number for each input of a linear layer")
    return scales
