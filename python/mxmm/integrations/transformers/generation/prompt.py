"""Takes in the tensors of a call of `generate`, and hands its cache back."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import (
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    StaticCache,
)

from mxmm._generation.cache import Cache, Extent
from mxmm._generation.sequences import Sequences
from mxmm.integrations.transformers.generation.modules import require
from mxmm.integrations.transformers.generation.reading import Reading

_UNDERSTOOD = {"attention_mask", "position_ids", "inputs_embeds", "use_cache"}


class Prompt:
    """What transformers would pass to the model first. Making one changes nothing.

    Args:
        reading: The model.
        input_ids: As transformers' loop takes them.
        config: Likewise the generation config.
        inputs: Likewise the model's keywords.
        steps: The most steps that will follow the prompt.
    """

    def __init__(
        self, reading: Reading, input_ids: Tensor, config: Any, inputs: dict[str, Any], steps: int
    ) -> None:
        self.cache_key = "cache" if "cache" in inputs else "past_key_values"  # by the release
        cache: Any = inputs.get(self.cache_key)
        self.cache = cache
        require(cache is not None and config.use_cache, "use_cache is off")
        require(not (config.output_attentions or config.output_hidden_states), _STATES)
        for name in inputs.keys() - _UNDERSTOOD - {self.cache_key}:
            require(_is_idle(name, inputs[name]), f"it was given {name}")
        self._reading, self._chunk = reading, config.prefill_chunk_size
        self._is_wanted = config.return_dict_in_generate or hasattr(cache, "_is_user_defined")
        self._batch = input_ids.shape[0]
        forgets = self._check_cache(cache)
        self._past = int(cache.get_seq_length()) if self._is_wanted else 0

        mask, embeds = inputs.get("attention_mask"), inputs.get("inputs_embeds")
        masked = getattr(config, "_mask_length", None) if mask is None else mask.shape[-1]
        given = input_ids if embeds is None else embeds
        # Beside a cache come either all tokens, or the new ones under a mask for all.
        self._new = given[:, self._past :] if masked == given.shape[1] else given
        count = self._new.shape[1]
        length = self._past + count
        require(count and self._batch and masked == length, "its mask and cache don't fit the ids")
        require(embeds is None or not self._chunk, "it was given inputs_embeds in chunks")
        positions = inputs["position_ids"]
        fits = positions.ndim == 2 and positions.shape[0] in (1, self._batch)
        require(fits and positions.shape[1] >= count, "its position_ids don't fit the ids")
        self._positions = positions[:, -count:].to(reading.device)
        self._check_angles(length, steps)
        pads = [0] * self._batch if mask is None else _left_padding(mask, self._batch)
        self.sequences = Sequences(reading, pads, length + steps, self._earlier(), forgets)

    def _check_cache(self, cache: Any) -> bool:
        """Returns whether it drops what has left a window."""
        kind = type(cache)
        require(not getattr(cache, "offloading", False), "its cache is offloaded")
        if kind is StaticCache and not self._is_wanted:
            require(cache.is_sliding == list(map(bool, self._reading.windows)), _OTHER_MODEL)
            return True
        require(kind is DynamicCache, f"its cache is a {kind.__name__}")
        kinds = {type(layer) for layer in cache.layers}
        require(kinds <= {DynamicLayer, DynamicSlidingWindowLayer}, "its cache has other layers")
        records = any(getattr(layer, "record_past", False) for layer in cache.layers)
        require(not records, "its cache records the past")
        windows = [getattr(layer, "sliding_window", None) for layer in cache.layers]
        fits = windows == self._reading.windows or not any(windows)
        require(fits and len(windows) in (0, len(self._reading.windows)), _OTHER_MODEL)
        return any(windows)

    def _check_angles(self, length: int, steps: int) -> None:
        """The steps' angles are worked out together, so one rule must hold for them all."""
        for kind, bound in self._reading.angles_change_at():
            reached = int(self._positions.max()) + 1
            is_short = max(reached, length) + steps <= bound
            is_long = int(self._positions[:, -1].max()) >= bound and not 0 < self._past <= bound
            is_steady = is_short or (kind == "longrope" and is_long and not self._chunk)
            require(is_steady, f"its rotary embedding may change, at {bound} tokens")

    def _earlier(self) -> list[Cache]:
        caches = []
        for index, layer in enumerate(self.cache.layers if self._past else ()):
            keys, values = layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
            window = getattr(layer, "sliding_window", None)
            extent, heads = Extent.after(self._past, 0, window), self._reading.layer(index).heads
            shape = (self._batch, extent.capacity, heads.keys, heads.size)
            require(keys.shape == values.shape == shape, _OTHER_MODEL)
            require(
                (keys.dtype, keys.device) == (self._reading.dtype, self._reading.device), _MOVED
            )
            caches.append(Cache(keys, values, extent))
        return caches

    def prefill(self) -> Tensor:
        """The logits for the first new token."""
        size = self._chunk or self._new.shape[1]
        new = self._new.to(self._reading.device)
        for part, positions in zip(new.split(size, 1), self._positions.split(size, 1), strict=True):
            hidden = part if part.is_floating_point() else self._reading.embed(part)
            require(hidden.dtype == self._reading.dtype, f"inputs_embeds is {hidden.dtype}")
            logits = self.sequences.prefill(hidden, positions)
        return logits

    def hand_back(self, length: int) -> None:
        """Brings transformers' cache to that length, if anyone will see it."""
        caches = self.sequences.caches
        for index in range(len(caches)) if self._is_wanted else ():
            held = caches.pop(index)  # so that only one layer is held twice
            keys, values = held.tokens(max(self._past, held.extent.first), length)
            self.cache.update(keys.transpose(1, 2), values.transpose(1, 2), index)
            if type(self.cache.layers[index]) is DynamicSlidingWindowLayer:
                self.cache.layers[index].cumulative_length = length


_STATES = "attentions or hidden states are asked for"
_OTHER_MODEL = "its cache doesn't fit the model or the batch"
_MOVED = "its cache has another dtype or device"


def _is_idle(name: str, value: Any) -> bool:
    if name == "logits_to_keep":
        return isinstance(value, int)  # any count has the last
    if name == "token_type_ids" and isinstance(value, Tensor):
        return not value.any()  # all text
    if name == "is_causal":
        return value is None or value is True
    return value is None or value is False or (isinstance(value, dict) and not value)


def _left_padding(mask: Tensor, batch: int) -> list[int]:
    require(mask.ndim == 2 and mask.shape[0] == batch, "its mask is not [batch, tokens]")
    is_real = mask.cpu().bool()
    pads = (~is_real).sum(1)
    is_left = torch.equal(is_real, torch.arange(mask.shape[1], device="cpu") >= pads[:, None])
    require(is_left and is_real[:, -1].all(), "it has padding elsewhere than on the left")
    return pads.tolist()
