"""From logits to tokens. The usual ways to sample are one kernel, which draws as torch does."""

import functools
from typing import Any

import torch
from torch import Tensor
from transformers import (
    LogitsProcessorList,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from mxmm._generation.graphs import capturing
from mxmm._ops.generation import MAX_CANDIDATES, pick_tokens

_WARPERS = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper)  # in the kernel's order


class Picker:
    """Stands in for the last processors, if nobody is to see the scores that they would give.

    The caller runs `processors`, which are the others.
    """

    def __init__(self, processors: Any, samples: bool, shows_scores: bool) -> None:
        self._samples = samples
        self._warpers: dict[type, Any] = {}
        rest = list(processors)
        for kind in reversed(_WARPERS) if samples and not shows_scores else ():
            if rest and type(rest[-1]) is kind:
                self._warpers[kind] = rest.pop()
        self.processors = LogitsProcessorList(rest) if self._warpers else processors

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """A token for each row of what `processors` gave."""
        is_usual = scores.dtype == torch.float32 and scores.ndim == 2 and scores.is_contiguous()
        is_usual &= scores.device.type in ("cpu", "cuda")
        if not self._samples:
            return pick_tokens(scores, None, 1.0, 1, 1.0) if is_usual else scores.argmax(-1)
        settings = self._settings()
        with capturing:
            if settings is not None and is_usual and _draws_by_race(scores.device):
                return pick_tokens(scores, torch.empty_like(scores).exponential_(), *settings)
            for warper in reversed(self._warpers.values()):
                scores = warper(input_ids, scores)
            return torch.multinomial(scores.softmax(-1), 1).squeeze(1)

    def _settings(self) -> tuple[float, int, float] | None:
        """The kernel's, if it can do the work. A processor may have changed them in this step."""
        found: dict[str, Any] = {"temperature": 1.0, "top_k": 0, "top_p": 1.0}
        for warper in self._warpers.values():
            found |= vars(warper)
            if found.get("filter_value", -torch.inf) != -torch.inf:
                return None
            if found.get("min_tokens_to_keep", 1) != 1:
                return None
        temperature, top_k, top_p = found["temperature"], found["top_k"], found["top_p"]
        fits = 0 < top_k <= MAX_CANDIDATES and 1e-6 < temperature < 1e6 and 0 <= top_p <= 1
        return (temperature, top_k, top_p) if fits else None


@functools.cache
def _draws_by_race(device: torch.device) -> bool:
    """Whether torch.multinomial takes the share that is the largest multiple of its noise."""
    theirs, ours = (torch.Generator(device).manual_seed(0) for _ in range(2))
    shares = torch.linspace(1, 2, 1 << 16, dtype=torch.float32, device=device).expand(4, -1).clone()
    expected = torch.multinomial(shares, 1, generator=theirs).squeeze(1)
    found = (shares / torch.empty_like(shares).exponential_(generator=ours)).argmax(-1)
    return torch.equal(found, expected) and torch.equal(ours.get_state(), theirs.get_state())
