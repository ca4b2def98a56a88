"""Writes a model beside an earlier set of weights, whose pages it shares wherever bytes are equal.

The loader runs in host memory, so the device holds twice only those tensors that differ.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress

import msgspec
import torch

from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch.device.storage import repoint, storage_at
from llm_recover.pytorch.manifest import StorageRecord
from llm_recover.pytorch.placement import Item, Placement
from llm_recover.pytorch.swap import are_equal, read
from llm_recover.pytorch.writer import ModelWriter

_SAMPLE_BYTES = 256
# Pages are shared by the slab. One equal norm must not keep a slab of outdated matrices for good.
_LEAST_EQUAL_SHARE = 0.9

_Pair = tuple[Item, StorageRecord]  # a new storage, and an earlier one with its bytes


class _EarlierManifest(msgspec.Struct):
    storages: list[StorageRecord]


class SuccessorWriter(ModelWriter):
    """`require_room` gets the bytes that are about to take new pages, and may raise."""

    def __init__(
        self,
        region: WeightRegion,
        device: torch.device,
        earlier: WeightRegion,
        most_pinned: int,
        require_room: Callable[[int], None],
    ) -> None:
        super().__init__(region, device)
        self.shared_bytes = 0
        self._earlier = earlier
        self._most_pinned = most_pinned
        self._require_room = require_room
        self._staging = ExitStack()
        self._peak_bytes: Callable[[], int] = lambda: 0
        self._weight_bytes: Counter[int] = Counter()  # by the earlier slab
        self._on_offer: defaultdict[tuple[int, bytes], list[StorageRecord]] = defaultdict(list)
        with suppress(msgspec.DecodeError):  # of a release whose manifests we cannot read
            for record in msgspec.msgpack.decode(earlier.manifest, type=_EarlierManifest).storages:
                if record.shared and record.slab is not None:
                    self._weight_bytes[record.slab] += record.size
                    self._on_offer[self._sample(record.address_in(earlier), record.size)].append(
                        record
                    )

    def _allocating(self) -> AbstractContextManager[object]:
        if self._device.type != "cuda":
            return nullcontext()
        # Imported late: a machine without a GPU need not have the CUDA bindings.
        from llm_recover.memory.cuda import CudaBackend
        from llm_recover.pytorch.device.staging import staged

        backend = self._region.backend
        assert isinstance(backend, CudaBackend)
        pool = self._staging.enter_context(staged(backend, self._device, self._most_pinned))
        self._peak_bytes = lambda: pool.peak_bytes
        return pool.active()

    def _place(self, items: list[Item]) -> int:
        backend = self._region.backend
        with self._staging:
            backend.synchronize()
            for slab_id, pairs in self._find_equal(items).items():
                equal_bytes = sum(record.size for _, record in pairs)
                if equal_bytes >= _LEAST_EQUAL_SHARE * self._weight_bytes[slab_id]:
                    self._share(slab_id, pairs)
            rest = [item for item in items if item.record.slab is None]
            self._require_room(sum(item.record.size for item in rest))
            Placement(backend, self._region, self._device).place(rest, None)
        return self._peak_bytes()

    def _find_equal(self, items: list[Item]) -> dict[int, list[_Pair]]:
        """By the earlier slab. Each storage there serves once, so that no new ties arise."""
        backend = self._region.backend
        found = defaultdict(list)
        for item in (item for item in items if item.record.shared):
            address = item.storage.data_ptr()
            alike = self._on_offer[self._sample(address, item.record.size)]
            for record in alike:
                if are_equal(backend, address, record.address_in(self._earlier), record.size):
                    assert record.slab is not None
                    found[record.slab].append((item, record))
                    alike.remove(record)
                    break
        return found

    def _share(self, earlier_id: int, pairs: list[_Pair]) -> None:
        slab = self._region.share(self._earlier, earlier_id)
        for item, record in pairs:
            item.record.slab = slab.id
            item.record.offset = record.offset
            repoint(
                item.storage, storage_at(slab.address + record.offset, record.size, self._device)
            )
            self.shared_bytes += record.size

    def _sample(self, address: int, size: int) -> tuple[int, bytes]:
        return size, bytes(read(self._region.backend, address, min(size, _SAMPLE_BYTES)))
