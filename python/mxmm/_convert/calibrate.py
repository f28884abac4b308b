"""Rounds a model's weights for the inputs that they get from some calibration data."""

import contextlib
import inspect
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from tqdm.auto import tqdm

from mxmm._convert.dense_experts import dense_projection, is_dense_experts
from mxmm._convert.lockstep import blocks_of, in_lockstep, intercepting, moved
from mxmm._convert.pack import Batch, Packer
from mxmm._convert.statistics import FEWEST_ROWS, Moments, Observer, estimate, expert_moments
from mxmm._functional.feedback import Feedback
from mxmm.nn._dense import dense_weight
from mxmm.nn._experts import PROJECTIONS

Inputs = Iterable[Tensor | tuple[Any, ...] | list[Any] | Mapping[str, Any]]
Device = torch.device | str | int


class _Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def mask(self, model: Module) -> Tensor | None:
        """Which of its tokens are no padding, if any is."""
        names = inspect.signature(model.forward).parameters
        mask = (dict(zip(names, self.args, strict=False)) | self.kwargs).get("attention_mask")
        is_padded = isinstance(mask, Tensor) and mask.ndim == 2 and not mask.all()
        return mask.flatten() != 0 if isinstance(mask, Tensor) and is_padded else None


def calibrate(packer: Packer, inputs: Inputs, device: Device | None, progress: bool) -> None:
    """Leaves rounded weights with the packer, in the host's memory. The model stays as it is."""
    model, calls = packer.model, _calls(packer.model, inputs)
    rounder = _Rounder(packer, _checked_device(packer, device))
    observer, blocks = rounder.observer, blocks_of(model)
    masks = [call.mask(model) for call in calls]
    homes: dict[Module, set[Module]] = defaultdict(set)
    for block in blocks:
        for module in block.modules():
            homes[module].add(block)
    # The blocks that each batch waits for, in the model's order.
    places = {name: at for at, (name, _) in enumerate(model.named_modules(remove_duplicate=False))}
    pending = [
        (batch, {block for module in rounder.modules(batch) for block in homes[module]})
        for batch in sorted(packer.batches, key=lambda batch: places[batch[0][0]])
    ]

    def on_turn(turn: int) -> None:
        observer.settle()
        observer.mask = masks[turn]

    def finish(block: Module | None) -> None:
        """Rounds what waits for no other block, or after the last, all that was called."""
        observer.settle()
        for entry in list(pending):
            batch, awaited = entry
            awaited -= {block} if block is not None else awaited
            if not awaited and rounder.has_seen(batch):
                rounder.round(batch)
                pending.remove(entry)
                bar.update()
        rounder.factored = None

    label = f"Calibrating {packer.settings.format}"
    with contextlib.ExitStack() as stack, torch.no_grad():
        bar = stack.enter_context(tqdm(desc=label, total=len(pending), disable=not progress))
        stack.enter_context(_evaluating(model))
        for module in observer.watched:
            stack.enter_context(intercepting(module, partial(observer.see, module)))
        runs = [partial(model, *call.args, **call.kwargs) for call in calls]
        with contextlib.closing(in_lockstep(blocks, runs, rounder.device, on_turn)) as visits:
            while pending and (passed := next(visits, None)) is not None:
                finish(passed)
        finish(None)
    unseen = rounder.unseen + [names[0] for batch, _ in pending for names in batch]
    if unseen:
        warnings.warn(
            f"the calibration inputs give these layers fewer than {FEWEST_ROWS} tokens, so they "
            f"are rounded without: {', '.join(unseen)}",
            stacklevel=4,
        )


class _Rounder:
    """Turns what the observer has seen into the packer's weights."""

    def __init__(self, packer: Packer, device: torch.device | None) -> None:
        self.packer, self.device = packer, device
        self.observer = Observer([each for batch in packer.batches for each in self.modules(batch)])
        self.unseen: list[str] = []
        # The last Hessians, by where they came from, for the next layer that has the same input.
        self.factored: tuple[object, list[Feedback | None]] | None = None

    def modules(self, batch: Batch) -> list[Module]:
        return [self.packer.model.get_submodule(name) for names in batch for name in names]

    def has_seen(self, batch: Batch) -> bool:
        modules = self.modules(batch)
        return modules[0] in self.observer.routed or bool(self.observer.sources(modules))

    def round(self, batch: Batch) -> None:
        modules = self.modules(batch)
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            if is_dense_experts(modules[0]):
                self._round_experts(batch[0][0], modules[0])
            else:
                scale = self.packer.shared_scale(batch)
                for names in batch:
                    self._round_linears(names, scale)
        self.observer.forget(modules)

    def _round_linears(self, names: list[str], scale: Tensor | None) -> None:
        layers = self.modules([names])
        sources = self.observer.sources(layers)
        if not sources:
            self.unseen.append(names[0])
            return
        dense = dense_weight(layers[0]).to(self.device)
        if self.factored is None or self.factored[0] != (sources, dense.device):
            self.factored = None
            groups = zip(*(self.observer.moments[key] for key in sources), strict=True)
            factors = [self._factor(names[0], list(parts), dense.device) for parts in groups]
            self.factored = (sources, dense.device), factors
        weight, factors = self.packer.quantize_under(dense, scale), self.factored[1]
        size = len(dense) // len(factors)
        for group, feedback in enumerate(factors):
            rows = slice(group * size, (group + 1) * size)
            if feedback is not None:
                feedback.improve(dense[rows], weight[rows], self.packer.settings.recipe)
        if None in factors:
            self.unseen.append(names[0])
        self.packer.ahead[layers[0], "weight"] = weight.to("cpu")

    def _round_experts(self, name: str, experts: Module) -> None:
        dense = [dense_projection(experts, each).to(self.device) for each in PROJECTIONS]
        weights = [self.packer.quantize(each) for each in dense]
        for expert, *inputs in expert_moments(experts, self.observer.routed[experts], dense[0]):
            for matrices, weight, moments in zip(dense, weights, inputs, strict=True):
                if feedback := self._factor(name, [moments], matrices.device):
                    feedback.improve(matrices[expert], weight[expert], self.packer.settings.recipe)
        for projection, weight in zip(PROJECTIONS, weights, strict=True):
            self.packer.ahead[experts, projection] = weight.to("cpu")

    def _factor(self, name: str, parts: list[Moments], device: torch.device) -> Feedback | None:
        """None if the rows are too few to go by."""
        hessian = estimate(parts, device)
        if not hessian.isfinite().all():
            raise ValueError(
                f"the calibration inputs give {name} Inf or NaN, or values whose squares overflow; "
                "the model is unchanged"
            )
        is_enough = sum(part.rows for part in parts) >= FEWEST_ROWS
        return Feedback(hessian, self.packer.settings.traits) if is_enough else None


def _checked_device(packer: Packer, device: Device | None) -> torch.device | None:
    for batch in packer.batches:
        if any(each.is_meta for each in packer.model.get_submodule(batch[0][0]).parameters()):
            raise ValueError(f"{batch[0][0]} is on the meta device; calibration needs its weights")
    if device is None:
        return None
    if not isinstance(device, Device) or torch.device(device).type not in ("cpu", "cuda"):
        raise ValueError(f"device is {device!r}; it must be the CPU or a CUDA device")
    return packer.try_on(device)


def _calls(model: Module, inputs: Inputs) -> list[_Call]:
    if isinstance(inputs, Tensor | Mapping | str | bytes) or not isinstance(inputs, Iterable):
        raise TypeError(
            f"calibration is a {type(inputs).__name__}; it must be an iterable of inputs to the "
            "model, such as [batch] or input_ids.split(1)"
        )
    # Or every call would keep the keys and values of all its blocks.
    parameters = inspect.signature(model.forward).parameters
    passes_on = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    caches = hasattr(getattr(model, "config", None), "use_cache")
    usual = {"use_cache": False} if "use_cache" in parameters or (passes_on and caches) else {}
    device = next((each.device for each in model.parameters() if not each.is_meta), None)

    calls = []
    for each in inputs:
        if isinstance(each, Mapping):
            call = _Call((), {**usual, **each})
        elif isinstance(each, Tensor | tuple | list):
            args = (each,) if isinstance(each, Tensor) else tuple(each)
            call = _Call(args, {} if "use_cache" in [*parameters][: len(args)] else usual)
        else:
            raise TypeError(
                f"calibration holds a {type(each).__name__}; each input must be a tensor, a tuple "
                "of arguments or a dict of keywords, so text needs tokenising first"
            )
        calls.append(call if device is None else moved(call, device))
    if not calls:
        raise ValueError("calibration is empty; it needs at least one input to the model")
    return calls


@contextlib.contextmanager
def _evaluating(model: Module) -> Iterator[None]:
    """Dropout would make the bytes random, and batch norms would learn."""
    training = [module for module in model.modules() if module.training]
    # RWKV's first call in this mode divides some weights, which would be saved so.
    unscaled: Any = [m for m in model.modules() if vars(m).get("layers_are_rescaled") is False]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in unscaled:
            module.training = True
            module._rescale_layers()
            module.training = False
        for module in training:
            module.training = True
