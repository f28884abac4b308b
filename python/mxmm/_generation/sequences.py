"""A batch of sequences on its way through a decoder.

Steps come in stretches. For each, the caches get the room that it needs, a table gets a row for
each step with all that depends on the position, and a graph is captured that reads one such row.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from mxmm._generation import attention, prefixes
from mxmm._generation.attention import Spans, attend
from mxmm._generation.cache import Cache, Extent
from mxmm._generation.graphs import capture
from mxmm._generation.layers import Decoder, Layer
from mxmm._ops.generation import merge_spans, rotate

STRETCH = 512  # steps. Capturing takes as long as a few.
_STEPS_WORTH_A_GRAPH = 3
_ALIGNMENT = 4  # of the table's fields, in its 32-bit words


class _Places(NamedTuple):
    """Where some new tokens go and what they see, in the layers of one window."""

    angles: Tensor
    slots: Tensor
    spans: Spans
    spans_each: int  # for each sequence in a step; 0 for a prompt, whose queries aren't grouped


class Sequences:
    """Sequences that are padded on the left to one length.

    Args:
        decoder: The model.
        pads: How many tokens of padding each begins with.
        limit: The most tokens that will go through the model, with all that have.
        past: Each layer's cache of earlier tokens, which is only read.
        forgets: Whether caches may drop the tokens that have left their layer's window.
    """

    def __init__(
        self, decoder: Decoder, pads: list[int], limit: int, past: list[Cache], forgets: bool
    ) -> None:
        self.decoder, self.limit, self.forgets = decoder, limit, forgets
        self.caches = dict(enumerate(past))
        self.length = past[0].extent.end if past else 0
        self._batch = len(pads)
        self._pads = torch.tensor(pads, dtype=torch.int32, device=decoder.device)
        self._is_lone = pads == [0]
        self._stretch: _Stretch | None = None

    def prefill(self, hidden: Tensor, positions: Tensor) -> Tensor:
        """Appends `[batch, tokens, features]`, and returns the logits that follow in fp32."""
        count, last = hidden.shape[1], len(self.decoder.windows) - 1
        hidden, places = hidden.flatten(0, 1), self.places_of(positions)
        for index in range(last + 1):
            hidden = self.prefill_layer(index, hidden, places, only_last=index == last)
        self.length += count
        self._next_positions = positions[:, -1:].expand(self._batch, 1) + 1
        return self.decoder.head()(hidden).float()

    def places_of(self, positions: Tensor) -> dict[int | None, _Places]:
        """For a prompt at these positions, `[batch or 1, tokens]`."""
        count, places = positions.shape[1], {}
        end = self.length + count
        for window in dict.fromkeys(self.decoder.windows):
            extent = self._extent(self.length, count + self._room(end), window)
            origins = self._origins(extent)
            firsts = self._pads.clamp(extent.first, end - 1)
            starts = torch.nn.functional.pad(origins + firsts, (0, 1))
            places[window] = _Places(
                self.decoder.angles(positions, window).expand(self._batch, -1, -1).flatten(0, 1),
                (origins[:, None] + self._range(self.length, end)).flatten(),
                Spans(self._starts(self._batch, count), starts, end - firsts, end - extent.first),
                0,
            )
        return places

    def prefill_layer(
        self, index: int, hidden: Tensor, places: dict[int | None, _Places], only_last: bool = False
    ) -> Tensor:
        """One layer's output for a prompt, or for each sequence's last token alone."""
        layer, window = self.decoder.layer(index), self.decoder.windows[index]
        heads, count = layer.heads, hidden.shape[0] // self._batch
        end = self.length + count
        extent = self._extent(self.length, count + self._room(end), window)
        if index in self.caches:
            cache = self.caches[index].moved_to(extent, self.length)
        else:
            cache = Cache.empty(hidden, self._batch, extent, heads.keys, heads.size)
        rows, spans = cache.rows(), places[window].spans
        queries = _store(layer, hidden, rows, places[window])
        if only_last and count > 1:
            hidden, queries = (t[count - 1 :: count].contiguous() for t in (hidden, queries))
            spans = spans._replace(query_starts=self._starts(self._batch, 1))
        prefix = 0
        if self._is_lone and self.length == 0:
            prefix = prefixes.length_for(min(queries.shape[0], window or end), queries, heads)
        parts = [prefixes.attend_prefix(prefix, queries, *rows, heads)] if prefix else []
        if prefix < queries.shape[0]:
            if prefix:
                queries = queries[prefix:]
                spans = spans._replace(query_starts=self._starts(1, count - prefix))
            out, log_sums = attend(queries, *rows, spans, heads, True, window)
            if heads.sinks is not None:
                out = merge_spans(out, log_sums, heads.sinks, heads.size, 1, 1)
            parts.append(out)
        self.caches[index] = cache.moved_to(self._extent(end, self._room(end), window), end)
        return layer.finish(hidden, parts[0] if len(parts) == 1 else torch.cat(parts))

    def step(self, tokens: Tensor) -> Tensor:
        """Appends a token to each. The logits that follow hold until the next step."""
        if self._stretch is None or self._stretch.is_over():
            self._stretch = None  # it holds the caches that are about to move
            self._stretch = self._begin_stretch(max(1, self._room(self.length)))
        self.length += 1
        return self._stretch.step(tokens)

    def _begin_stretch(self, steps: int) -> "_Stretch":
        decoder, batch = self.decoder, self._batch
        for index, window in enumerate(decoder.windows):
            extent = self._extent(self.length, steps, window)
            self.caches[index] = self.caches[index].moved_to(extent, self.length)
        positions = self._next_positions + self._range(0, steps)
        self._next_positions = self._next_positions + steps
        ends = self._range(self.length + 1, self.length + steps + 1)[:, None, None]
        tables = {}
        for window in dict.fromkeys(decoder.windows):
            index = decoder.windows.index(window)
            heads, cache = decoder.layer(index).heads, self.caches[index]
            origins, firsts = self._origins(cache.extent)[:, None], self._pads[:, None]
            most = min(self.length + steps, window or self.limit)
            if window is not None:
                firsts = firsts.maximum(ends - window)
            each = attention.span_count(decoder.device, cache.keys.dtype, heads, batch, most)
            sizes = (ends - firsts + (each - 1)) // each
            bounds = (firsts + sizes * self._range(0, each + 1)).minimum(ends)
            spans = Spans(
                self._starts(batch * each, heads.queries // heads.keys),
                torch.nn.functional.pad((origins + bounds[..., :-1]).flatten(1), (0, 1)),
                bounds.diff().flatten(1),
                -(-most // each),
            )
            angles = decoder.angles(positions, window).transpose(0, 1)
            slots = (origins + ends - 1).flatten(1)
            tables[window] = _Places(angles, slots, spans, each)
        return _Stretch(decoder, list(self.caches.values()), tables)

    def _room(self, length: int) -> int:
        return max(0, min(self.limit - length, STRETCH))

    def _extent(self, length: int, room: int, window: int | None) -> Extent:
        return Extent.after(length, room, window if self.forgets else None)

    def _range(self, start: int, end: int, step: int = 1) -> Tensor:
        return torch.arange(start, end, step, dtype=torch.int32, device=self.decoder.device)

    def _starts(self, count: int, size: int) -> Tensor:
        return self._range(0, count * size + 1, size)

    def _origins(self, extent: Extent) -> Tensor:
        """The row of a cache that each sequence's token 0 has, or would have."""
        rows = self._batch * extent.capacity
        return self._range(-extent.first, rows - extent.first, extent.capacity)


class _Stretch:
    """Some steps. In `tables`, what changes between them has one more dimension in front."""

    def __init__(
        self, decoder: Decoder, caches: list[Cache], tables: dict[int | None, _Places]
    ) -> None:
        fields = [
            field
            for places in tables.values()
            for field in (places.angles, places.slots, *places.spans[1:3])
        ]
        words = [field.flatten(1).view(torch.int32) for field in fields]
        words = [torch.nn.functional.pad(t, (0, -t.shape[1] % _ALIGNMENT)) for t in words]
        self._table, self._done = torch.cat(words, 1), 0
        self._row = torch.empty_like(self._table[0])
        pieces = self._row.split([t.shape[1] for t in words])
        views = iter(
            piece[: field[0].numel()].view(field.dtype).view(field.shape[1:])
            for piece, field in zip(pieces, fields, strict=True)
        )
        places = {
            window: _Places(
                next(views),
                next(views),
                table.spans._replace(key_starts=next(views), key_counts=next(views)),
                table.spans_each,
            )
            for window, table in tables.items()
        }
        batch, vocabulary = caches[0].keys.shape[0], decoder.head().projection.sizes[0]
        self._tokens = self._row.new_empty(batch, dtype=torch.long)
        self._logits = self._row.new_empty((batch, vocabulary), dtype=torch.float32)
        # This holds every tensor whose address the graph has.
        self._work = partial(_step, decoder, caches, places, self._tokens, self._logits)
        self._run: Callable[[], None] = self._work
        if decoder.device.type == "cuda" and len(self._table) >= _STEPS_WORTH_A_GRAPH:
            self._run = capture(self._work, decoder.device)

    def is_over(self) -> bool:
        return self._done == len(self._table)

    def step(self, tokens: Tensor) -> Tensor:
        # A failed draw gives -1, which the host sees only later. Looking it up would end CUDA.
        self._tokens.copy_(tokens).clamp_(min=0)
        self._row.copy_(self._table[self._done])
        self._done += 1
        self._run()
        return self._logits


def _step(
    decoder: Decoder,
    caches: list[Cache],
    places: dict[int | None, _Places],
    tokens: Tensor,
    logits: Tensor,
) -> None:
    hidden = decoder.embed(tokens)
    for index, (window, cache) in enumerate(zip(decoder.windows, caches, strict=True)):
        layer, rows, here = decoder.layer(index), cache.rows(), places[window]
        heads = layer.heads
        queries = _store(layer, hidden, rows, here).view(-1, heads.keys * heads.size)
        parts, log_sums = attend(queries, *rows, here.spans, heads)
        members = heads.queries // heads.keys
        out = merge_spans(parts, log_sums, heads.sinks, heads.size, here.spans_each, members)
        hidden = layer.finish(hidden, out)
    logits.copy_(decoder.head()(hidden))


def _store(layer: Layer, hidden: Tensor, rows: tuple[Tensor, Tensor], places: _Places) -> Tensor:
    """Puts these tokens' keys and values into the cache, and returns their queries."""
    queries, keys, values = layer.project(hidden)
    heads = layer.heads
    turning = (places.angles, heads.query_norm, heads.key_norm, heads.eps, heads.size)
    return rotate(queries, keys, values, *turning, *rows, places.slots, places.spans_each)
