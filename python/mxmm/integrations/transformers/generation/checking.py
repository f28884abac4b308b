"""Runs a model's own forward on a few tokens, and compares each part of its reading with it."""

import contextlib
import functools
import threading
from typing import Any

import torch
from torch import Tensor

from mxmm._generation.sequences import Sequences
from mxmm.integrations.transformers.generation.modules import require
from mxmm.integrations.transformers.generation.reading import Reading

_TOKENS = 15
_MAKERS = ("transformers", "torch", "peft", "kernels", "mxmm")


def check(reading: Reading) -> None:
    """Raises UnsupportedError if a part differs.

    Every layer gets the input that it had in the model, so rounding errors don't add up.
    """
    for function in dict.fromkeys(reading.functions):
        _require_unpatched(function)
    last_token = reading.body.embed_tokens.num_embeddings - 1
    tokens = torch.linspace(0.1, 0.7, _TOKENS, device=reading.device).mul(last_token).long()
    states, logits = _record(reading, tokens[None])
    require(len(states) == len(reading.windows), "its forward doesn't call each layer once")
    given = [reading.embed(tokens), *(output for _, output in states)]
    positions = torch.arange(_TOKENS, device=reading.device)[None]
    run, shaken_run = (Sequences(reading, [0], _TOKENS, [], forgets=False) for _ in range(2))
    places, eps = run.places_of(positions), torch.finfo(reading.dtype).eps
    shaken_places = {
        window: each._replace(angles=_shaken(each.angles, eps)) for window, each in places.items()
    }
    errors = {}
    for index, (hidden, output) in enumerate(states):
        errors[f"the input of layer {index}"] = _error(given[index], hidden, hidden)
        ours = run.prefill_layer(index, hidden, places)
        shaken = shaken_run.prefill_layer(index, _shaken(hidden, eps), shaken_places)
        errors[f"layer {index}"] = _excess(ours, shaken, output, output - hidden)
    ours, shaken = (reading.head()(each) for each in (given[-1], _shaken(given[-1], eps)))
    errors["the output layer"] = _excess(ours, shaken, logits, logits)
    allowed = 0.03 if reading.dtype.itemsize == 2 else 0.005
    for part, error in zip(errors, torch.stack([*errors.values()]).tolist(), strict=True):
        require(error <= allowed, f"{part} computes something else than expected")


def _require_unpatched(function: Any) -> None:
    """A few tokens would not show a patch that acts only in steps, or on long prompts."""
    while function is not None:
        while isinstance(function, functools.partial):
            function = function.func
        # functools.wraps copies `__module__`, but not the globals.
        names = getattr(function, "__globals__", {"__name__": type(function).__module__})
        home = str(names.get("__name__"))
        require(home.partition(".")[0] in _MAKERS, f"its code has been patched from {home}")
        function = getattr(function, "__wrapped__", None)


def _shaken(values: Tensor, eps: float) -> Tensor:
    """Each off by about one rounding, with no draw from a generator."""
    pattern = torch.arange(values.numel(), device=values.device).view(values.shape).sin()
    return (values * (1 + eps * pattern)).to(values.dtype)


def _excess(ours: Tensor, shaken: Tensor, theirs: Tensor, change: Tensor) -> Tensor:
    """The error that rounding doesn't explain. Large scores and FP8 activations magnify that."""
    return _error(ours, theirs, change) - 2 * _error(ours, shaken, change)


def _error(ours: Tensor, theirs: Tensor, change: Tensor) -> Tensor:
    """Beyond the result's own rounding, as a share of what the part has changed.

    It is the median token's, since rounding may tip a router's choice for some.
    """
    beyond = (ours.float() - theirs).abs() - torch.finfo(theirs.dtype).eps * theirs.float().abs()
    error: Tensor = torch.linalg.vector_norm(beyond.clamp(min=0), dim=-1)
    size: Tensor = torch.linalg.vector_norm(change.float(), dim=-1)
    return (error / size.clamp(min=1e-30)).median()


def _record(reading: Reading, tokens: Tensor) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """The input and output of each layer, and the logits."""
    states, thread = [], threading.get_ident()

    def note(_: Any, args: tuple[Tensor, ...], output: Tensor) -> None:
        if threading.get_ident() == thread:
            states.append((args[0][0], output[0]))

    with contextlib.ExitStack() as hooks:
        for module in dict.fromkeys(reading.modules):
            hooks.enter_context(module.register_forward_hook(note))
        logits = reading.model(input_ids=tokens, use_cache=False, return_dict=True).logits
    return states, logits[0]
