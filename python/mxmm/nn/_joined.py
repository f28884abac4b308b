"""Layers that read one input, with their weights side by side so that one call serves them all.

The model's code still calls each layer. The first call computes every output, and the others pick
theirs up if they come with the same, unchanged input during the same forward of their parent.
In any other case a layer computes alone, from its own rows of the same memory.

That bookkeeping takes the host longer than the launches that it saves, so it is done only where the
host's time is spent once: in compiled code, and while a CUDA graph is captured.
"""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mxmm._functional.linear import multiply
from mxmm._ops.arguments import Operand
from mxmm._ops.identity import identity
from mxmm._ops.invariance import current_invariance
from mxmm._ops.tracking import is_exporting, needs_gradient
from mxmm._tensor.formats import DENSE_IDS
from mxmm._tensor.rows import per_row
from mxmm._tensor.torch_internals import (
    is_known,
    is_transformed,
    remove_hooks,
    script_trace,
    set_hooks,
    tensors_held,
)
from mxmm.nn._module import Frozen

Rounding = tuple[str | None, bool]  # a layer's `activations` and `fast_accum`

_JOINED = ("weight_codes", "weight_scales")
_FEW_ROWS = 16
_HOOK_KEY = -1


class _Forward:
    """One running forward of a module that has joined layers."""

    def __init__(self, inputs: list[Tensor]) -> None:
        self.inputs = inputs
        # A group, its input, what else its outputs depend on, and those not yet picked up.
        self.launches: list[tuple[Joined, Tensor, tuple[Any, ...], dict[int, Tensor]]] = []


class _Thread(threading.local):
    def __init__(self) -> None:  # runs in each thread; the tracer misreads a class's default
        self.forward: _Forward | None = None


_thread = _Thread()


def watch(parent: torch.nn.Module) -> None:
    """Lets the joined layers of `parent` know when its forward starts and ends."""
    # register_forward_hook would give each module a key of its own, and torch.compile would then
    # compile each block of a model anew.
    set_hooks(parent, _HOOK_KEY, open_forward, close_forward)


def unwatch(parent: torch.nn.Module) -> None:
    """Undoes `watch`, if that was called."""
    remove_hooks(parent, _HOOK_KEY)


def is_recorded() -> bool:
    """Whether this code runs once, to be replayed without it."""
    if torch.compiler.is_compiling():
        return True
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def open_forward(
    _: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The parent's forward pre-hook."""
    if is_recorded() and not torch.is_grad_enabled() and not is_exporting():
        if not torch.compiler.is_compiling() and torch.is_inference_mode_enabled():
            aliases: dict[int, Tensor] = {}
            args = tuple(_versioned(value, aliases) for value in args)
            kwargs = {name: _versioned(value, aliases) for name, value in kwargs.items()}
        _thread.forward = _Forward([x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)])
    return args, kwargs


def close_forward(*_: Any) -> None:
    """The parent's forward hook."""
    if _thread.forward is not None:
        _thread.forward = None


def _versioned(value: Any, aliases: dict[int, Tensor]) -> Any:
    """An inference tensor's memory as a tensor that counts the writes to it."""
    if type(value) is not Tensor or not value.is_inference() or not _is_plain(value):
        return value
    if id(value) not in aliases:
        with torch.inference_mode(False):
            layout = (value.storage_offset(), value.shape, value.stride())
            aliases[id(value)] = value.new_empty(0).set_(value.untyped_storage(), *layout)
    return aliases[id(value)]


def _is_plain(x: Tensor) -> bool:
    return (
        x.dtype in DENSE_IDS
        and x.layout == torch.strided
        and not x.is_nested
        and not is_transformed()
    )


class Joined:
    """The codes and block scales of some layers in one tensor each, of which theirs are views.

    Global scales and biases stay the layers' own tensors and are read on each call, so that any
    write to them counts. With `has_query`, the first layer is an attention's query projection.
    """

    def __init__(self, layers: Sequence[Any], format: int, has_query: bool) -> None:
        # The layers themselves would make a cycle, and their memory would outlive the model.
        self.buffers = [tensors_held(layer)[1] for layer in layers]
        self.parameters = [tensors_held(layer)[0] for layer in layers]
        self.format, self.has_query = format, has_query
        self.whole: dict[str, Tensor] = {}
        self.views: dict[str, list[Tensor]] = {}
        self.join()

    def join(self) -> None:
        """Moves the layers' weights side by side, unless they are so already or cannot be."""
        if self._is_whole():
            return
        self.whole, self.views = {}, {}
        codes = [parameters["weight_codes"] for parameters in self.parameters]
        if len({each.device for each in codes}) > 1:
            return  # as in the middle of a move
        if not all(issubclass(type(each), torch.nn.Parameter) for each in codes):
            return  # FSDP has sharded them
        whole, views = {}, {}
        with torch.inference_mode(False), torch.no_grad():
            for name in _JOINED:
                parts = [held[name] for held in self._holders(name)]
                if parts[0] is not None:
                    whole[name] = torch.cat(parts)
                    pieces = whole[name].split(list(map(len, parts)))
                    views[name] = [Frozen(t) if t.itemsize == 1 else t.detach() for t in pieces]
            # A scale moves with its codes, since other weights may still hold the old ones.
            factors = [buffers["weight_global_scale"] for buffers in self.buffers]
            factors = [None if factor is None else factor.clone() for factor in factors]
        for buffers, factor in zip(self.buffers, factors, strict=True):
            buffers["weight_global_scale"] = factor
        for name in whole:
            for held, view in zip(self._holders(name), views[name], strict=True):
                held[name] = view
        whole["weight_codes"] = whole["weight_codes"].view(torch.uint8)
        self.whole, self.views = whole, views

    def _holders(self, name: str) -> list[dict[str, Any]]:
        return self.buffers if name in self.buffers[0] else self.parameters

    def output(self, index: int, codes: Tensor, x: Any, rounding: Rounding) -> Tensor | None:
        """The output of the layer at `index`, which holds `codes`, or None if it is to go alone."""
        forward = _thread.forward
        if forward is None or torch.is_grad_enabled() or needs_gradient():
            return None
        if type(x) is not Tensor or x.ndim == 0 or not _is_plain(x):
            return None
        which = identity(x)
        if which is None or not self.whole or codes is not self.views["weight_codes"][index]:
            return None
        autocast = not x.is_meta and torch.is_autocast_enabled(x.device.type)
        dtype = torch.get_autocast_dtype(x.device.type) if autocast else x.dtype
        weights = identity(self.whole["weight_codes"])
        key = (which, weights, dtype, rounding, current_invariance())
        for group, their_x, their_key, outputs in forward.launches:
            if group is self:
                return outputs.pop(index, None) if their_x is x and their_key == key else None

        # A second sequence among the parent's arguments is what keys and values are made from.
        crossed = self.has_query and any(
            other is not x and other.ndim == x.ndim and other.shape[-1] == x.shape[-1]
            for other in forward.inputs
        )
        first = 1 if crossed else 0
        if index < first or not self._can_launch():
            return None
        outputs = dict(enumerate(self._launch(first, x, dtype, rounding), first))
        forward.launches.append((self, x, key, outputs))
        return outputs.pop(index)

    def as_one(self, layers: Sequence[Any]) -> tuple[Operand, Tensor | None] | None:
        """The weight and bias that these layers have now, if they are the whole group.

        Global scales and biases are copies.
        """
        held = [id(tensors_held(layer)[0]) for layer in layers]
        if held != list(map(id, self.parameters)) or not self.whole or not self._can_launch():
            return None
        return self._weight_from(0), self._bias_from(0)

    def _can_launch(self) -> bool:
        device = self.whole["weight_codes"].device
        for parameters in self.parameters:  # pruning and offloading supply a bias only when called
            if "bias" not in parameters:
                return False
            if parameters["bias"] is not None and parameters["bias"].device != device:
                return False
        return self._is_whole() and script_trace() is None

    def _is_whole(self) -> bool:
        """Whether the layers still hold the views, which anyone may have replaced."""
        for name, whole in self.whole.items():
            offset = 0
            for held, view in zip(self._holders(name), self.views[name], strict=True):
                if held[name] is not view:
                    return False
                if not torch.compiler.is_compiling() and not whole.is_meta:
                    if view.data_ptr() != whole.data_ptr() + offset:
                        return False
                    offset += view.nbytes
        return len(self.whole) > 0

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.join()  # pickle parts views from their base, and compiled code could not tell

    def _launch(
        self, first: int, x: Tensor, dtype: torch.dtype, rounding: Rounding
    ) -> list[Tensor]:
        """The outputs of the layers from `first` on."""
        sizes = self._sizes_from(first)
        if not current_invariance() and _compiling_few_rows(x):
            codes, scales = (self._rows_from(first, name) for name in _JOINED)
            assert codes is not None
            factors = [buffers["weight_global_scale"] for buffers in self.buffers[first:]]
            biases = [parameters["bias"] for parameters in self.parameters[first:]]
            # The compiler folds this epilogue into the kernels that read the outputs, whereas
            # gathering the scales would be a kernel of its own.
            weight: Operand = (codes, scales, None, self.format)
            sums = multiply(x, weight, False, None, torch.float32, *rounding).split(sizes, -1)
            return [_finish(*each).to(dtype) for each in zip(sums, factors, biases, strict=True)]
        out = multiply(x, self._weight_from(first), False, self._bias_from(first), None, *rounding)
        ends = itertools.accumulate(sizes)
        return [out[..., end - size : end] for end, size in zip(ends, sizes, strict=True)]

    def _sizes_from(self, first: int) -> list[int]:
        return [view.shape[0] for view in self.views["weight_codes"][first:]]

    def _weight_from(self, first: int) -> Operand:
        codes, scales = (self._rows_from(first, name) for name in _JOINED)
        assert codes is not None
        factors = [buffers["weight_global_scale"] for buffers in self.buffers[first:]]
        factor = per_row(factors, self._sizes_from(first), 1.0)
        return codes, scales, None if factor is None else factor[:, None], self.format

    def _bias_from(self, first: int) -> Tensor | None:
        biases = [parameters["bias"] for parameters in self.parameters[first:]]
        return per_row(biases, self._sizes_from(first), 0.0)

    def _rows_from(self, first: int, name: str) -> Tensor | None:
        whole = self.whole.get(name)
        return whole[self.views[name][0].shape[0] :] if first and whole is not None else whole


def _compiling_few_rows(x: Tensor) -> bool:
    return torch.compiler.is_compiling() and is_known(x.numel() <= _FEW_ROWS * x.shape[-1])


def _finish(sums: Tensor, factor: Tensor | None, bias: Tensor | None) -> Tensor:
    scaled = sums if factor is None else sums * factor.reshape(-1)
    return scaled if bias is None else scaled + bias
