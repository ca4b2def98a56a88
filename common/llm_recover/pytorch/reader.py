"""Gives one committed model's weights to a model of this process.

`attach` fills a model that was built on the meta device. `load_and_swap` is for a model that cannot
be rebuilt so: it runs the ordinary loader, and then exchanges the weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import msgspec
import torch
from torch import nn

from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch.device.addresses import write_links
from llm_recover.pytorch.device.storage import bytes_of, storage_at
from llm_recover.pytorch.graph import reach
from llm_recover.pytorch.graph.ignore_writes import IgnoreWrites
from llm_recover.pytorch.graph.outline import Entry
from llm_recover.pytorch.graph.reach import ExistingObjects, MemberKind
from llm_recover.pytorch.graph.restore import MismatchError, Restoration
from llm_recover.pytorch.manifest import SetManifest, StorageRecord, TensorRecord
from llm_recover.pytorch.swap import Swap


class ModelReader:
    """For one model. A private tensor that it has made on the device stays, and never moves."""

    def __init__(self, region: WeightRegion, device: torch.device, index: int) -> None:
        self._region = region
        self.device = device
        self._manifest = msgspec.msgpack.decode(region.manifest, type=SetManifest)
        if index >= len(self._manifest.models):
            raise MismatchError(f"only {index} model(s) were published")
        self._model = self._manifest.models[index]
        self.metadata = self._model.metadata
        self.peak_bytes = self._model.peak_bytes
        self._entries = [entry for entry in self._model.entries if entry.what == "tensor"]
        # Storages and tensors are known by their indices in the manifest.
        self._storages: dict[int, torch.UntypedStorage] = {}
        self._own: set[int] = set()  # the storages that the model itself has made
        self._tensors: dict[int, torch.Tensor] = {}
        self._restoration: Restoration | None = None

    def tensors(self) -> dict[str, tuple[MemberKind, torch.Tensor]]:
        """The model's tensors by name, but for those that hold addresses of the writer's."""
        found = {
            reach.name_of(entry.path): (entry.kind, self._tensor(entry.data))
            for entry in self._entries
            if entry.path[:1] == reach.MODEL and self._can_supply(entry)
        }
        self._write_links()
        return found

    def require_built_alike(self, model: nn.Module) -> None:
        """Flags outside the fingerprint may size a buffer, and then the writer's would not do."""
        for entry in self._model.built:
            own = reach.get_or_none(model, entry.path)
            if reach.is_dense(own) and [str(own.dtype), *own.shape] != entry.data:
                raise MismatchError(f"its {reach.name_of(entry.path)} is built differently")

    @contextmanager
    def processing_again(self, model: nn.Module, existing: ExistingObjects) -> Iterator[None]:
        """Before `attach`, for an engine's code that derives the rest from the final weights.

        The model has its parameters and buffers. Copies over the shared ones are dropped.
        """
        self._begin(model, keep_built=False).watch_values(existing)
        for entry in self._entries:
            if entry.kind in ("parameter", "buffer") and self._can_supply(entry):
                with suppress(LookupError):  # its module may be yet to come
                    reach.put(model, entry.path, entry.kind, self._tensor(entry.data))
        with IgnoreWrites(self._shared_spans()):
            yield

    def attach(self, model: nn.Module, existing: ExistingObjects | None, keep_built: bool) -> None:
        """Give the published tensors and Python state to a model built on the meta device.

        With `keep_built`, private tensors that it has made since then keep their contents.
        """
        from_the_start = {entry.path for entry in self._model.built}

        def choose(entry: Entry, own: object) -> torch.Tensor:
            may_stay = keep_built and entry.path not in from_the_start
            self._adopt(entry, own, keep_contents=may_stay)
            is_private = not self._stored(entry).shared
            if may_stay and is_private and isinstance(own, torch.Tensor) and not own.is_meta:
                return own
            if not self._can_supply(entry):
                name = reach.name_of(entry.path)
                raise MismatchError(f"the published {name} holds addresses, which cannot travel")
            return self._tensor(entry.data)

        self._begin(model, keep_built).apply(choose)
        self._write_links()
        edges = reach.walk(model, existing)
        empty = {edge.path for edge in edges if reach.is_dense(edge.value) and edge.value.is_meta}
        empty -= set(self._model.never_loaded)
        if missing := sorted(map(reach.name_of, empty)):
            raise MismatchError(f"the published model has no data for {', '.join(missing)}")

    def take_published_contents(self, model: nn.Module) -> None:
        """After `attach`: copy the writer's contents over the private tensors.

        What an engine derives from final weights need not be what loading gave. A tensor keeps its
        own contents only if they are addresses, or if its layout differs from the writer's.
        """
        spans = self._shared_spans()
        for entry in self._entries:
            record = self._manifest.tensors[entry.data]
            stored = self._stored(entry)
            own = reach.get_or_none(model, entry.path)
            has_addresses = stored.links or stored.has_foreign_addresses
            if stored.shared or has_addresses or not stored.size or not reach.is_dense(own):
                continue
            storage = own.untyped_storage()
            is_alike = TensorRecord.of(own, record.storage) == record
            is_writable = not any(storage.data_ptr() in span for span in spans)
            if is_alike and is_writable and storage.nbytes() == stored.size:
                bytes_of(storage).copy_(bytes_of(self._published(stored)))

    def load_and_swap(self, load: Callable[[], nn.Module], most_pinned: int) -> nn.Module:
        return Swap(self._region, self.device, self._manifest, self._model).run(load, most_pinned)

    def _shared_spans(self) -> list[range]:
        slabs = self._region.slabs.values()
        return [range(slab.address, slab.address + slab.size) for slab in slabs]

    def _begin(self, model: nn.Module, keep_built: bool) -> Restoration:
        """Takes note of the model as it was built."""
        if self._restoration is None:
            self._restoration = Restoration(model, self._model.entries, self.device)
            for entry in self._entries:
                self._adopt(entry, reach.get_or_none(model, entry.path), keep_built)
        return self._restoration

    def _adopt(self, entry: Entry, own: object, keep_contents: bool) -> None:
        """Use the memory of `own` for a private storage: something may have its address."""
        record = self._manifest.tensors[entry.data]
        stored = self._stored(entry)
        if stored.shared or record.storage in self._storages or not reach.is_dense(own):
            return
        assert isinstance(own, torch.Tensor)
        device = self.device if stored.host_bytes is None else torch.device("cpu")
        if own.device != device or TensorRecord.of(own, record.storage) != record:
            return
        storage = own.untyped_storage()
        is_taken = any(storage is self._storages[index] for index in self._own)
        if is_taken or storage.nbytes() != stored.size:
            return
        if stored.size and not keep_contents and not stored.has_foreign_addresses:
            bytes_of(storage).copy_(bytes_of(self._published(stored)))  # loading may have set it
        self._storages[record.storage] = storage
        self._tensors[entry.data] = own
        self._own.add(record.storage)

    def _can_supply(self, entry: Entry) -> bool:
        is_own = self._manifest.tensors[entry.data].storage in self._own
        return is_own or not self._stored(entry).has_foreign_addresses

    def _write_links(self) -> None:
        for index, table in list(self._storages.items()):
            if links := self._manifest.storages[index].links:
                write_links(table, links, self._storage)

    def _stored(self, entry: Entry) -> StorageRecord:
        index: int = entry.data
        return self._manifest.storages[self._manifest.tensors[index].storage]

    def _tensor(self, index: int) -> torch.Tensor:
        if index not in self._tensors:
            record = self._manifest.tensors[index]
            storage = self._storage(record.storage)
            tensor = torch.empty(0, dtype=getattr(torch, record.dtype), device=storage.device)
            tensor.set_(storage, record.offset, record.shape, record.stride)
            if record.is_parameter:
                tensor = nn.Parameter(tensor, requires_grad=False)
            self._tensors[index] = tensor
        return self._tensors[index]

    def _storage(self, index: int) -> torch.UntypedStorage:
        if index not in self._storages:
            stored = self._manifest.storages[index]
            storage = self._published(stored)
            self._storages[index] = storage if stored.shared else storage.clone()
        return self._storages[index]

    def _published(self, stored: StorageRecord) -> torch.UntypedStorage:
        """A storage with the writer's bytes, which must not be written."""
        if stored.host_bytes is not None:
            data = torch.empty(stored.size, dtype=torch.uint8, device="cpu")
            data.numpy().data[:] = stored.host_bytes
            return data.untyped_storage()
        if stored.slab is None:
            return torch.UntypedStorage(0, device=self.device)
        return storage_at(stored.address_in(self._region), stored.size, self.device)
