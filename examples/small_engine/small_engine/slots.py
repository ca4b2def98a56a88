"""Hands out the cache's slots. A free one keeps its tokens, for a request that begins with them."""

import asyncio
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from small_engine.cache import BLOCK


@dataclass
class Slot:
    index: int
    tokens: Sequence[int] = ()  # those that the cache has


class Slots:
    def __init__(self, indices: Iterable[int]) -> None:
        self.reset(indices, {})

    def reset(self, indices: Iterable[int], holding: Mapping[int, Sequence[int]]) -> None:
        """While none is in use. `holding` has the tokens of those that are not empty."""
        self._holding = dict(holding)  # the longest unused comes first
        self._empty = [index for index in indices if index not in holding]
        self._free = asyncio.Semaphore(len(self._holding) + len(self._empty))

    @asynccontextmanager
    async def take(self, tokens: Sequence[int] = ()) -> AsyncIterator[Slot]:
        """The free slot that holds the longest start of `tokens`."""
        async with self._free:
            slot = self._choose(tokens)
            try:
                yield slot
            finally:
                self._give_back(slot)

    def _choose(self, tokens: Sequence[int]) -> Slot:
        shared = {index: _shared_length(held, tokens) for index, held in self._holding.items()}
        if longest := max(shared.values(), default=0):
            best = [index for index, length in shared.items() if length == longest]
            # A longer one may be what another request is about to ask for.
            index = min(best, key=lambda index: len(self._holding[index]))
        elif self._empty:
            return Slot(self._empty.pop())
        else:
            index = next(iter(self._holding))
        del self._holding[index]
        return Slot(index, tokens[:longest])

    def _give_back(self, slot: Slot) -> None:
        if len(slot.tokens) < BLOCK:
            self._empty.append(slot.index)
        else:
            self._holding[slot.index] = slot.tokens


def _shared_length(held: Sequence[int], tokens: Sequence[int]) -> int:
    """In whole blocks: a few common tokens are not worth the loss of a slot's others."""
    length = 0
    for one, other in zip(held, tokens, strict=False):
        if one != other:
            break
        length += 1
    return length - length % BLOCK
