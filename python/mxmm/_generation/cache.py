"""One layer's keys and values, in memory that stays put for as long as a graph is replayed."""

from typing import NamedTuple

from torch import Tensor


class Extent(NamedTuple):
    """The tokens of each sequence that a cache has room for, padding included."""

    first: int
    end: int

    @classmethod
    def after(cls, length: int, room: int, window: int | None) -> "Extent":
        """For `room` tokens more than `length`, and those that they can see."""
        return cls(0 if window is None else max(0, length - window + 1), length + room)

    @property
    def capacity(self) -> int:
        return self.end - self.first


class Cache(NamedTuple):
    """Both tensors are `[batch, capacity, heads, head size]`."""

    keys: Tensor
    values: Tensor
    extent: Extent

    @classmethod
    def empty(cls, like: Tensor, batch: int, extent: Extent, heads: int, size: int) -> "Cache":
        shape = (batch, extent.capacity, heads, size)
        return cls(like.new_empty(shape), like.new_empty(shape), extent)

    def tokens(self, first: int, end: int) -> tuple[Tensor, Tensor]:
        """Views of their keys and values."""
        held = slice(first - self.extent.first, end - self.extent.first)
        return self.keys[:, held], self.values[:, held]

    def moved_to(self, extent: Extent, length: int) -> "Cache":
        """A cache with that extent, which has what this one holds of the first `length` tokens."""
        if extent == self.extent:
            return self
        batch, _, heads, size = self.keys.shape
        other = Cache.empty(self.keys, batch, extent, heads, size)
        kept = (extent.first, length)
        for new, old in zip(other.tokens(*kept), self.tokens(*kept), strict=True):
            new.copy_(old)
        return other

    def rows(self) -> tuple[Tensor, Tensor]:
        """Both as matrices, with a row for each token of each sequence."""
        width = self.keys.shape[2] * self.keys.shape[3]
        return self.keys.view(-1, width), self.values.view(-1, width)
