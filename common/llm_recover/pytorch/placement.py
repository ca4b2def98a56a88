"""Gives every storage of a loaded model its place in the weight region."""

from bisect import bisect_left
from collections.abc import Iterator
from typing import NamedTuple

import torch

from llm_recover.memory.backend import Backend
from llm_recover.memory.weights import Slab, WeightRegion
from llm_recover.pytorch.device.pool import WeightPool
from llm_recover.pytorch.device.storage import repoint, return_idle_memory, storage_at
from llm_recover.pytorch.manifest import StorageRecord
from llm_recover.system.units import MIB, round_up

# The slab that is being packed exists twice, so it is closed as soon as it is well filled.
_MIN_SLAB_BYTES = 16 * MIB
_WELL_FILLED = 0.96
_ALIGNMENT = 512  # as torch's CUDA allocator; kernels rely on it


class Item(NamedTuple):
    record: StorageRecord
    storage: torch.UntypedStorage


class Placement:
    def __init__(self, backend: Backend, region: WeightRegion, device: torch.device) -> None:
        self._backend = backend
        self._region = region
        self._device = device

    def place(self, items: list[Item], pool: WeightPool | None) -> None:
        """Afterwards the region holds the items and nothing else, and torch owns none of it."""
        self._backend.synchronize()
        # By address, so that the allocator's segments empty one after another.
        items = sorted(items, key=lambda item: item.storage.data_ptr())
        if pool is not None:
            self._adopt_segments(items, pool)
            self._backend.synchronize()
        unplaced = [item for item in items if item.record.slab is None]
        for batch in _batches(unplaced, self._backend.granularity):
            self._pack(batch)
            return_idle_memory(self._device)
        return_idle_memory(self._device)
        if pool is not None:
            pool.make_rest_private()

    def _adopt_segments(self, items: list[Item], pool: WeightPool) -> None:
        """Keep the segments that are full of weights. The others leave the set, to be emptied."""
        starts = [item.storage.data_ptr() for item in items]
        for slab, live in pool.live_blocks().items():
            first = bisect_left(starts, slab.address)
            stop = bisect_left(starts, slab.address + slab.size)
            weights = [item for item in items[first:stop] if item.record.shared]
            only_weights = live == {item.storage.data_ptr() for item in weights}
            weight_bytes = sum(item.record.size for item in weights)
            if only_weights and weight_bytes >= _WELL_FILLED * slab.size:
                pool.keep(slab)
                for item in weights:
                    self._settle(item, slab, item.storage.data_ptr() - slab.address)
            else:
                # Its other blocks stay where they are, and writable: something may have their
                # addresses. They are private tensors, or such as a cuBLAS workspace.
                self._region.disown(slab)

    def _pack(self, batch: list[Item]) -> None:
        """Copy the items into one new slab."""
        offsets = []
        size = 0
        for item in batch:
            offsets.append(size)
            size += round_up(item.record.size, _ALIGNMENT)
        slab = self._region.allocate(size)
        for item, offset in zip(batch, offsets, strict=True):
            self._backend.copy(slab.address + offset, item.storage.data_ptr(), item.record.size)
        self._backend.synchronize()
        for item, offset in zip(batch, offsets, strict=True):
            self._settle(item, slab, offset)

    def _settle(self, item: Item, slab: Slab, offset: int) -> None:
        """Record the item's place. A shared storage moves there; a private one stays as it is."""
        item.record.slab = slab.id
        item.record.offset = offset
        if item.record.shared:
            repoint(item.storage, storage_at(slab.address + offset, item.record.size, self._device))


def _batches(items: list[Item], granularity: int) -> Iterator[list[Item]]:
    batch: list[Item] = []
    size = 0
    for item in items:
        batch.append(item)
        size += round_up(item.record.size, _ALIGNMENT)
        if size >= max(_MIN_SLAB_BYTES, _WELL_FILLED * round_up(size, granularity)):
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch
