"""One process's mappings of a GMS allocation set."""

import os
from contextlib import closing
from dataclasses import dataclass

from llm_recover.errors import GmsError
from llm_recover.gms.client import Lease
from llm_recover.memory.backend import Access, Backend, map_and_release
from llm_recover.system.units import round_up


@dataclass(frozen=True)
class Slab:
    """An allocation of the set, and where this process maps it."""

    id: int
    address: int
    size: int


class WeightRegion:
    """Writable under a write lease until `commit`; read-only from then on, and for readers.

    The region owns its lease. `detach` gives up pages and lease but keeps the addresses, so
    that tensors and captured graphs are valid again after `attach`.
    """

    def __init__(self, backend: Backend, lease: Lease) -> None:
        self.backend = backend
        self._lease: Lease | None = None
        self._mapped: set[int] = set()
        self.slabs: dict[int, Slab] = {}
        self.manifest = b""
        if lease.writable:
            self._lease = lease
        else:
            self.attach(lease)

    @property
    def size(self) -> int:
        return sum(slab.size for slab in self.slabs.values())

    def allocate(self, size: int, slab_id: int | None = None) -> Slab:
        size = round_up(size, self.backend.granularity)
        slab_id, descriptor = self._held().allocate(size, slab_id)
        try:
            self._map(self._reserve(slab_id, size), descriptor, Access.READ_WRITE)
        except BaseException:
            self._held().free(slab_id)
            self._forget(slab_id)
            raise
        finally:
            os.close(descriptor)
        return self.slabs[slab_id]

    def share(self, other: "WeightRegion", slab_id: int) -> Slab:
        """Make the pages of another set's slab a part of this set too. They stay read-only."""
        size = other.slabs[slab_id].size
        memory = other._held().descriptor_of(slab_id)
        try:
            own_id, descriptor = self._held().allocate(size, memory=memory)
        finally:
            os.close(memory)
        try:
            self._map(self._reserve(own_id, size), descriptor, Access.READ)
        finally:
            os.close(descriptor)
        return self.slabs[own_id]

    def free(self, slab: Slab) -> None:
        self.backend.synchronize()
        self._forget(slab.id)
        self._held().free(slab.id)

    def disown(self, slab: Slab) -> None:
        """Take a slab out of the set. It stays mapped and writable, as private memory."""
        self._held().free(slab.id)
        self._mapped.remove(slab.id)
        del self.slabs[slab.id]

    def commit(self, manifest: bytes) -> None:
        self.backend.synchronize()
        for slab in self.slabs.values():
            self.backend.set_access(slab.address, slab.size, Access.READ)
        self._held().commit(manifest)
        self.manifest = manifest

    def attach(self, lease: Lease) -> None:
        """Map a committed set, at the kept addresses if there are any. All or nothing."""
        if self._lease is not None:
            raise GmsError("the region is already attached")
        self._lease = lease
        try:
            if lease.writable or not self._fits_kept_addresses(lease):
                raise GmsError("the set in GMS is not laid out like the one that was detached")
            with closing(lease.descriptors()) as descriptors:
                for slab_id, descriptor in descriptors:
                    slab = self.slabs.get(slab_id) or self._reserve(slab_id, lease.sizes[slab_id])
                    self._map(slab, descriptor, Access.READ)
        except BaseException:
            self.detach()
            raise
        self.manifest = lease.manifest

    def detach(self) -> None:
        if self._mapped:
            self.backend.synchronize()
        for slab in self.slabs.values():
            self._unmap(slab)
        if self._lease is not None:
            self._lease.close()
            self._lease = None

    def close(self) -> None:
        self.detach()
        for slab_id in list(self.slabs):
            self._forget(slab_id)

    def _fits_kept_addresses(self, lease: Lease) -> bool:
        if not self.slabs:
            return True
        kept_sizes = {slab.id: slab.size for slab in self.slabs.values()}
        return kept_sizes == lease.sizes and self.manifest == lease.manifest

    def _held(self) -> Lease:
        if self._lease is None:
            raise GmsError("the region is detached")
        return self._lease

    def _reserve(self, slab_id: int, size: int) -> Slab:
        self.slabs[slab_id] = Slab(slab_id, self.backend.reserve(size), size)
        return self.slabs[slab_id]

    def _map(self, slab: Slab, descriptor: int, access: Access) -> None:
        handle = self.backend.import_fd(descriptor)
        map_and_release(self.backend, slab.address, slab.size, handle, access)
        self._mapped.add(slab.id)

    def _unmap(self, slab: Slab) -> None:
        if slab.id in self._mapped:
            self.backend.unmap(slab.address, slab.size)
            self._mapped.remove(slab.id)

    def _forget(self, slab_id: int) -> None:
        if slab := self.slabs.pop(slab_id, None):
            self._unmap(slab)
            self.backend.unreserve(slab.address, slab.size)
