"""Writes a model beside an earlier set of weights, whose pages it shares wherever bytes are equal.

The loader runs in host memory, so the device holds twice only those tensors that differ.
"""

from collections import defaultdict
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress

import msgspec
import torch

from llm_recover.memory.weights import Slab, WeightRegion
from llm_recover.pytorch.device.storage import repoint, storage_at
from llm_recover.pytorch.manifest import StorageRecord
from llm_recover.pytorch.placement import Item, Placement
from llm_recover.pytorch.swap import are_equal, read
from llm_recover.pytorch.writer import ModelWriter

_SAMPLE_BYTES = 256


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
        self._taken_slabs: dict[int, Slab] = {}  # by their ids in the earlier set
        self._on_offer: defaultdict[tuple[int, bytes], list[StorageRecord]] = defaultdict(list)
        with suppress(msgspec.DecodeError):  # of a release whose manifests we cannot read
            for record in msgspec.msgpack.decode(earlier.manifest, type=_EarlierManifest).storages:
                if record.shared and record.slab is not None:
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
            rest = [item for item in items if not (item.record.shared and self._share(item))]
            self._require_room(sum(item.record.size for item in rest))
            Placement(backend, self._region, self._device).place(rest, None)
        return self._peak_bytes()

    def _share(self, item: Item) -> bool:
        """Each earlier storage serves once, so that tensors which were not tied stay so."""
        address = item.storage.data_ptr()
        size = item.record.size
        alike = self._on_offer[self._sample(address, size)]
        for record in alike:
            if are_equal(self._region.backend, address, record.address_in(self._earlier), size):
                alike.remove(record)
                assert record.slab is not None
                slab = self._take(record.slab)
                item.record.slab = slab.id
                item.record.offset = record.offset
                repoint(item.storage, storage_at(slab.address + record.offset, size, self._device))
                self.shared_bytes += size
                return True
        return False

    def _take(self, earlier_id: int) -> Slab:
        if earlier_id not in self._taken_slabs:
            self._taken_slabs[earlier_id] = self._region.share(self._earlier, earlier_id)
        return self._taken_slabs[earlier_id]

    def _sample(self, address: int, size: int) -> tuple[int, bytes]:
        return size, bytes(read(self._region.backend, address, min(size, _SAMPLE_BYTES)))
