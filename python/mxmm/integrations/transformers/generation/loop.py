"""Greedy decoding and sampling, with the device always a step ahead of the host.

Each step is launched as soon as its token has been chosen on the device, and only then does the
host wait to learn whether to stop. Only the model runs ahead. Processors, criteria, the streamer
and the random generator see just the calls that transformers' loop would make.
"""

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList
from transformers.generation.utils import GenerateDecoderOnlyOutput

from mxmm.integrations.transformers.generation.picking import Picker
from mxmm.integrations.transformers.generation.prompt import Prompt


@contextlib.contextmanager
def own_mode() -> Iterator[None]:
    """Capturing under inference mode would leave torch's generator unusable outside it."""
    with torch.inference_mode(False), torch.no_grad():
        yield


class Stopping:
    """A call's criteria. The usual two are judged on the host, which spares the device its time."""

    def __init__(self, criteria: Any) -> None:
        lengths = [each for each in criteria if type(each) is MaxLengthCriteria]
        ends = [each for each in criteria if type(each) is EosTokenCriteria]
        self.max_length = min((each.max_length for each in lengths), default=sys.maxsize // 2)
        self.pads = any(hasattr(each, "eos_token_id") for each in criteria)
        self._others = StoppingCriteriaList(
            each for each in criteria if type(each) not in (MaxLengthCriteria, EosTokenCriteria)
        )
        self._usual: list[Any] = [*lengths, *(EosTokenCriteria(e.eos_token_id.cpu()) for e in ends)]

    def ask(self, input_ids: Tensor, tokens: Tensor, scores: Any) -> None:
        """Has the last tokens sent to the host, with the other criteria's verdict."""
        message = tokens[None]
        if self._others:
            message = torch.stack([tokens, self._others(input_ids, scores).to(tokens.dtype)])
        self._message, self._length = message.to("cpu", non_blocking=True), input_ids.shape[1]
        self._sent = (
            torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None
        )

    def answer(self) -> tuple[Tensor, Tensor]:
        """Those tokens, and which sequences they end."""
        if self._sent is not None:
            self._sent.synchronize()
        tokens = self._message[0].clone()
        if tokens.min() < 0:
            raise RuntimeError("cannot sample: the scores hold NaN or inf, or are all -inf")
        ends = self._message[1:].any(0)
        for criterion in self._usual:  # they read only the length and the last column
            ends |= criterion(tokens[:, None].expand(-1, self._length), None)
        return tokens, ends


def run(
    prompt: Prompt,
    logits: Tensor,
    input_ids: Tensor,
    processors: Any,
    stopping: Stopping,
    config: Any,
    streamer: Any,
) -> Any:
    """What `generate` returns, given the logits after the prompt."""
    sequences, device = prompt.sequences, input_ids.device
    as_dict = config.return_dict_in_generate
    all_scores: list[Tensor] | None = [] if as_dict and config.output_scores else None
    all_logits: list[Tensor] | None = [] if as_dict and config.output_logits else None
    pick = Picker(processors, config.do_sample, all_scores is not None)
    processors = pick.processors
    is_shown = bool(processors) or all_scores is not None or all_logits is not None
    ended, ended_there = torch.zeros(input_ids.shape[0], dtype=torch.bool, device="cpu"), None
    # The first step also captures a graph, which a reader shouldn't have to wait for.
    runs_ahead = streamer is None and logits.is_cuda

    length = sequences.length
    try:
        while True:
            length = sequences.length
            logits = logits.to(device, copy=is_shown)
            scores = processors(input_ids, logits) if processors else logits
            for kept, value in (all_scores, scores), (all_logits, logits):
                if kept is not None:
                    kept.append(value)
            tokens = pick(input_ids, scores)
            if ended_there is not None:
                tokens = torch.where(ended_there, config._pad_token_tensor.to(device), tokens)
            input_ids = torch.cat([input_ids, tokens[:, None]], -1)
            stopping.ask(input_ids, tokens, all_scores and tuple(all_scores))

            # The model reads the ids, not the tokens, since a criterion may have written to them.
            if runs_ahead and input_ids.shape[1] < stopping.max_length:
                with own_mode():
                    logits = sequences.step(input_ids[:, -1])
            seen, ends = stopping.answer()
            if streamer is not None:
                streamer.put(seen)
            has_news = bool((ends & ~ended).any())
            ended |= ends
            if ended.all():
                break
            if has_news and stopping.pads:
                ended_there = ended.to(device, copy=True, non_blocking=True)
            if sequences.length == length:
                with own_mode():
                    logits = sequences.step(input_ids[:, -1])
            runs_ahead = logits.is_cuda
    finally:  # a streamer or Ctrl-C may end the call, and the conversation still go on
        prompt.hand_back(length)

    if streamer is not None:
        streamer.end()
    if not as_dict:
        return input_ids
    fields: dict[str, Any] = {"sequences": input_ids, prompt.cache_key: prompt.cache}
    fields["scores"] = all_scores and tuple(all_scores)
    fields["logits"] = all_logits and tuple(all_logits)
    return GenerateDecoderOnlyOutput(**fields)
