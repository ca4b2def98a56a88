"""Runs a loader in host memory, and exchanges its weights for the committed ones."""

import ctypes
from collections.abc import Callable

import torch
from torch import nn

from llm_recover.memory.backend import Backend
from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch.device.addresses import AddressSpace, write_links
from llm_recover.pytorch.device.storage import live_tensors, repoint, return_idle_memory, storage_at
from llm_recover.pytorch.graph import reach
from llm_recover.pytorch.graph.reach import ExistingObjects
from llm_recover.pytorch.graph.restore import MismatchError
from llm_recover.pytorch.manifest import ModelRecord, SetManifest, StorageRecord, TensorRecord
from llm_recover.pytorch.provenance import Provenance
from llm_recover.system.units import MIB

_COMPARED_AT_ONCE = 16 * MIB


class Swap:
    """Each weight must equal the committed one. Tensors that are not shared stay the loader's."""

    def __init__(
        self, region: WeightRegion, device: torch.device, manifest: SetManifest, record: ModelRecord
    ) -> None:
        self._region = region
        self._device = device
        self._manifest = manifest
        self._record = record

    def run(self, load: Callable[[], nn.Module], most_pinned: int) -> nn.Module:
        provenance = Provenance(self._device)  # as in the writer, for equal padding
        existing = ExistingObjects()
        if self._device.type != "cuda":
            with provenance:
                model = load()
            relink = self._note_links(provenance, existing)
            self._swap(model)
        else:
            # Imported late: a machine without a GPU need not have the CUDA bindings.
            from llm_recover.memory.cuda import CudaBackend
            from llm_recover.pytorch.device.staging import staged

            assert isinstance(self._region.backend, CudaBackend)
            with staged(self._region.backend, self._device, most_pinned) as pool:
                with pool.active(), provenance:
                    model = load()
                relink = self._note_links(provenance, existing)
                self._swap(model)
        relink()
        return model

    def _note_links(self, provenance: Provenance, existing: ExistingObjects) -> Callable[[], None]:
        """Find the tables of addresses. The returned function mends them after tensors move."""
        # Only new tensors: an earlier one, such as a parked cache, may have no pages to read.
        tensors = [tensor for tensor in live_tensors(self._device) if tensor not in existing]
        storages = [tensor.untyped_storage() for tensor in tensors]
        space = AddressSpace(provenance.taken_addresses, storages)
        private = [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)]
        found = [(tensor.untyped_storage(), space.read_table(tensor)) for tensor in private]

        def relink() -> None:
            for storage, table in found:
                if table and table.links:
                    write_links(storage, table.links, storages.__getitem__)

        return relink

    def _swap(self, model: nn.Module) -> None:
        self._region.backend.synchronize()
        for entry in self._record.entries:
            if entry.what != "tensor":
                continue
            record = self._manifest.tensors[entry.data]
            stored = self._manifest.storages[record.storage]
            if not stored.shared:
                continue
            name = reach.name_of(entry.path)
            own = reach.get_or_none(model, entry.path)
            if not isinstance(own, torch.Tensor) or TensorRecord.of(own, record.storage) != record:
                raise MismatchError(f"this load laid out {name} unlike the published one")
            self._swap_storage(name, own.untyped_storage(), stored)
        return_idle_memory(self._device)

    def _swap_storage(self, name: str, own: torch.UntypedStorage, record: StorageRecord) -> None:
        if record.size == 0:
            return
        address = record.address_in(self._region)
        if own.data_ptr() == address:  # swapped already, for another tensor over it
            return
        backend = self._region.backend
        size = record.size
        if own.nbytes() != size or not are_equal(backend, own.data_ptr(), address, size):
            raise MismatchError(f"this load gave {name} other bytes than the published ones")
        repoint(own, storage_at(address, record.size, self._device))


def are_equal(backend: Backend, first: int, second: int, size: int) -> bool:
    for offset in range(0, size, _COMPARED_AT_ONCE):
        length = min(_COMPARED_AT_ONCE, size - offset)
        if read(backend, first + offset, length) != read(backend, second + offset, length):
            return False
    return True


def read(backend: Backend, address: int, size: int) -> bytearray:
    copy = bytearray(size)
    backend.copy(ctypes.addressof(ctypes.c_char.from_buffer(copy)), address, size)
    return copy
