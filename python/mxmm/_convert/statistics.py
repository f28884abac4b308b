"""Watches what dense layers and experts are given, and estimates their inputs' second moments."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from mxmm._convert.dense_activation import OwnActivation
from mxmm._convert.dense_experts import dense_biases, form_of, is_dense_experts
from mxmm._convert.dense_linear import groups_of

# Rounding would fit a sample's accidents, so its moments are drawn towards those of independent
# inputs. The diagonal gains these shares of itself and of its median: the first of each pair for
# text unlike the sample, and the second times K / rows. Tuned on SmolLM2-135M's held-out error.
_OF_ITSELF = (0.03, 0.05)
_OF_MEDIAN = (0.15, 0.2)
# From fewer rows, some of SmolLM2-135M's layers came out up to 11% worse than by plain rounding.
FEWEST_ROWS = 64
_EXPERT_ROWS = 8192  # at a time, through an expert's first product


class Moments:
    """The sum of `xᵀx` over rows of `x`. Only the upper triangle is sure to be filled."""

    def __init__(self) -> None:
        self.sum: Tensor | None = None
        self.rows = 0.0

    def add(self, x: Tensor) -> None:
        """`x` is `[rows, K]`."""
        k = x.shape[1]
        if self.sum is None:
            self.sum = x.new_zeros(k, k, dtype=torch.float32)
        self.rows += len(x)
        # Products of 16-bit numbers are exact in tensor cores too.
        is_narrow = x.is_cuda and x.itemsize == 2
        x, step = x if is_narrow else x.float(), max(k // 4, 192)
        with torch.autocast(x.device.type, enabled=False):
            for start in range(0, k, step):
                strip, right = self.sum[start : start + step, start:], x[:, start:]
                if is_narrow:
                    strip += torch.mm(right[:, :step].T, right, out_dtype=torch.float32)
                else:
                    strip.addmm_(right[:, :step].T, right)


def estimate(parts: list[Moments], device: torch.device) -> Tensor:
    """The Hessian to round by, up to a factor, from all these rows."""
    first, *others = (part.sum.to(device) for part in parts if part.sum is not None)
    upper = sum(others, first).triu()
    squares, scarcity = upper.diagonal().clone(), len(upper) / sum(part.rows for part in parts)
    median = squares[squares > 0].median().nan_to_num(1)
    of_itself, of_median = (share + more * scarcity for share, more in (_OF_ITSELF, _OF_MEDIAN))
    hessian = upper + upper.T
    hessian.diagonal().copy_(squares * (1 + of_itself) + median * of_median)
    return hessian


class Routed(NamedTuple):
    """The tokens of one call of some experts."""

    states: Tensor  # [T, H]
    ids: Tensor  # [T, top_k]
    weights: Tensor  # [T, top_k]


class Observer:
    """Keeps moments for linear layers, and for experts the tokens, which take far less memory."""

    def __init__(self, modules: list[Module]) -> None:
        self.watched = {module: inspect.signature(module.forward) for module in modules}
        # By the layers that were given the very same tensor; one for each group of their inputs.
        self.moments: dict[frozenset[Module], list[Moments]] = {}
        self.routed: dict[Module, list[Routed]] = {}
        self.mask: Tensor | None = None  # of the tokens that are no padding, if any is
        self._last: tuple[Tensor, Tensor, set[Module]] | None = None  # x, a copy, and who got it

    def see(self, module: Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for the module's forward."""
        if module in self.watched:
            x, *more = self.watched[module].bind(*args, **kwargs).arguments.values()
            if is_dense_experts(module):
                self._see_experts(module, x, *more[:2])
            else:
                self._see_linear(module, x)
        return forward(*args, **kwargs)

    def settle(self) -> None:
        """Adds the last input, which has waited for other layers to be given it too."""
        if self._last is None:
            return
        (_, x, layers), self._last = self._last, None
        groups = groups_of(next(iter(layers))) or 1
        rows = self._unpadded(x.reshape(-1, groups, x.shape[-1]))
        if len(rows):
            parts = self.moments.setdefault(frozenset(layers), [Moments() for _ in range(groups)])
            for part, inputs in zip(parts, rows.unbind(1), strict=True):
                part.add(inputs)

    def sources(self, layers: list[Module]) -> list[frozenset[Module]]:
        """The keys of `moments` that hold inputs of these layers."""
        return [key for key in self.moments if not key.isdisjoint(layers)]

    def forget(self, modules: list[Module]) -> None:
        """Stops watching these, and frees what no other needs."""
        for module in modules:
            self.watched.pop(module, None)
            self.routed.pop(module, None)
        for key in self.sources(modules):
            if key.isdisjoint(self.watched):
                del self.moments[key]

    def _see_linear(self, layer: Module, x: Tensor) -> None:
        last = self._last
        # The model may have written to x meanwhile.
        if last and last[0] is x and not groups_of(layer) and torch.equal(x, last[1]):
            last[2].add(layer)
            return
        self.settle()
        self._last = x, x.clone(memory_format=torch.contiguous_format), {layer}
        if groups_of(layer):
            self.settle()

    def _see_experts(self, experts: Module, x: Tensor, *routes: Tensor) -> None:
        x = x.reshape(-1, x.shape[-1])
        if routes:
            tokens = Routed(*(self._unpadded(each).clone() for each in (x, *routes)))
        else:  # Llama 4's: each expert gets every token, as zeros unless it is routed there
            each = len(x) // len(experts.get_parameter("down_proj"))
            places = torch.arange(len(x), device=x.device).view(-1, each).T
            places = self._unpadded(places).flatten()
            places = places[(x != 0).any(1)[places]]
            tokens = Routed(x[places], places[:, None] // each, x.new_ones(len(places), 1))
        self.routed.setdefault(experts, []).append(tokens)

    def _unpadded(self, rows: Tensor) -> Tensor:
        if self.mask is None or len(self.mask) != len(rows):
            return rows
        return rows[self.mask.to(rows.device)]


def expert_moments(
    experts: Module, calls: list[Routed], gate_up: Tensor
) -> Iterator[tuple[int, Moments, Moments]]:
    """For each expert that got a token, its number and the moments of its two products' inputs.

    A token counts by its routing weight, as its error will. `calls` is emptied.
    """
    device, bias = gate_up.device, dense_biases(experts)["gate_up_bias"]
    activation = OwnActivation(experts, form_of(experts).has_gate)
    states, ids, weights = (torch.cat(each).to(device) for each in zip(*calls, strict=True))
    calls.clear()
    for expert, matrix in enumerate(gate_up):
        tokens, choices = ((ids == expert) & (weights != 0)).nonzero(as_tuple=True)
        if len(tokens) == 0:
            continue
        shares = weights[tokens, choices, None].float()
        shares /= shares.abs().max()
        first, second = Moments(), Moments()
        for some, share in zip(tokens.split(_EXPERT_ROWS), shares.split(_EXPERT_ROWS), strict=True):
            x = states[some].to(matrix.dtype)
            y = x @ matrix.T if bias is None else x @ matrix.T + bias[expert].to(device)
            first.add((x * share).to(x.dtype))
            second.add((activation(y) * share).to(x.dtype))
        # As many rows of equal weight would tell as much.
        first.rows = second.rows = float(shares.square().sum() ** 2 / shares.pow(4).sum())
        yield expert, first, second
