"""How far a language model's predictions lie from another's.

windows = windows_of(tokens)
reference = list(predict(dense, windows))  # without list(), no logits are kept
compare(predict(packed, windows), reference, windows)
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

WINDOW = 512
# Neighbouring tokens err alike, so standard errors are taken over the means of runs this long.
_RUN = 64
_ROWS = 128  # of logits at a time in fp32, since a vocabulary may have 250,000 entries


@dataclass(frozen=True)
class Comparison:
    """Means over the predicted tokens. A standard error is None for fewer than 128 tokens."""

    tokens: int
    kl: float  # of the model from the reference, in nats
    kl_error: float | None
    perplexity: float
    reference_perplexity: float
    perplexity_error: float | None  # of the difference between the two
    agreement: float  # how often both have the same likeliest token


def windows_of(tokens: Tensor, length: int = WINDOW) -> list[Tensor]:
    """Cuts a text's tokens into windows of `length` inputs, each with the token that follows.

    So every token but the first is predicted once, from what precedes it in its window.
    """
    return [tokens[start : start + length + 1] for start in range(0, len(tokens) - 1, length)]


@torch.no_grad()
def predict(model: torch.nn.Module, windows: Iterable[Tensor]) -> Iterator[Tensor]:
    """The logits `[inputs, vocabulary]` of each window, from a model called as transformers' are.

    The windows must be on the device where the model takes its input.
    """
    for window in windows:
        yield model(window[None, :-1], use_cache=False).logits[0]


@torch.no_grad()
def compare(
    logits: Iterable[Tensor], reference: Iterable[Tensor], windows: Iterable[Tensor]
) -> Comparison:
    """Compares two results of `predict`. `reference` may have been kept on another device."""
    parts = []
    for own, right, window in zip(logits, reference, windows, strict=True):
        if own.shape != right.shape:
            raise ValueError(
                f"the logits have shape {list(own.shape)}, and the reference's {list(right.shape)}"
            )
        pieces = zip(own.split(_ROWS), right.split(_ROWS), window[1:].split(_ROWS), strict=True)
        parts += [_by_token(*piece) for piece in pieces]
    if not parts:
        raise ValueError("there is nothing to predict: a text needs at least 2 tokens")
    divergences, losses, reference_losses, agreements = torch.cat(parts, 1).cpu().double()
    perplexity = losses.mean().exp().item()
    return Comparison(
        tokens=len(losses),
        kl=divergences.mean().item(),
        kl_error=_standard_error(divergences),
        perplexity=perplexity,
        reference_perplexity=reference_losses.mean().exp().item(),
        perplexity_error=_standard_error(perplexity * (losses - reference_losses)),
        agreement=agreements.mean().item(),
    )


def _by_token(own: Tensor, right: Tensor, targets: Tensor) -> Tensor:
    """Rows of divergences, of each model's losses, and of 1 where the two agree."""
    right, targets = right.to(own.device), targets.to(own.device)[:, None]
    agreements = own.argmax(1) == right.argmax(1)
    log_q, log_p = (each.float().log_softmax(1) for each in (own, right))
    losses = [-each.gather(1, targets)[:, 0] for each in (log_q, log_p)]
    p = log_p.exp()
    # Some models rule tokens out with a logit of -inf, and 0 * inf is NaN.
    divergences = log_p.sub_(log_q).mul_(p).masked_fill_(p == 0, 0).sum(1)
    return torch.stack([divergences, *losses, agreements.float()])


def _standard_error(values: Tensor) -> float | None:
    runs = len(values) // _RUN
    if runs < 2:
        return None
    return float(values[: runs * _RUN].view(runs, _RUN).mean(1).std() / runs**0.5)
