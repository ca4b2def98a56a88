"""Gives one committed model's weights to a model of this process, in either of two ways."""

import ctypes
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import msgspec
import torch
from torch import nn

from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch import outline, reach
from llm_recover.pytorch.ignore_writes import IgnoreWrites
from llm_recover.pytorch.manifest import Manifest, StorageRecord, TensorRecord
from llm_recover.pytorch.outline import Entry, MismatchError
from llm_recover.pytorch.provenance import Provenance
from llm_recover.pytorch.reach import Kind, Older
from llm_recover.pytorch.storage import repoint, return_idle_memory, storage_at
from llm_recover.units import MIB

_COMPARED_AT_ONCE = 16 * MIB


class Reader:
    def __init__(self, region: WeightRegion, device: torch.device, index: int) -> None:
        self._region, self.device = region, device
        self._manifest = msgspec.msgpack.decode(region.manifest, type=Manifest)
        if index >= len(self._manifest.models):
            raise MismatchError(f"only {index} model(s) were published")
        self._model = self._manifest.models[index]
        self.metadata = self._model.metadata
        self._storage = functools.cache(self._open_storage)
        self._tensor = functools.cache(self._open_tensor)

    @property
    def nbytes(self) -> int:
        tensors = (
            self._manifest.tensors[e.data] for e in self._model.entries if e.what == "tensor"
        )
        return sum(self._manifest.storages[index].size for index in {t.storage for t in tensors})

    def tensors(self) -> dict[str, tuple[Kind, torch.Tensor]]:
        return {
            reach.name_of(entry.path): (entry.kind, self._tensor(entry.data))
            for entry in self._model.entries
            if entry.what == "tensor" and entry.path[:1] == reach.MODEL
        }

    def require_built_alike(self, model: nn.Module) -> None:
        """Flags outside the fingerprint may size a buffer, and then the writer's would not do."""
        for entry in self._model.built:
            with suppress(LookupError):
                own = reach.get(model, entry.path)
                if reach.is_dense(own) and [str(own.dtype), *own.shape] != entry.data:
                    raise MismatchError(f"its {reach.name_of(entry.path)} is built differently")

    def attach_parameters(self, model: nn.Module) -> None:
        """And buffers, for an engine that derives the rest from them before `attach`."""
        for entry in self._model.entries:
            if entry.what == "tensor" and entry.kind in ("parameter", "buffer"):
                with suppress(LookupError):  # its module may be yet to come
                    reach.put(model, entry.path, entry.kind, self._tensor(entry.data))

    def ignoring_writes(self) -> AbstractContextManager[object]:
        """For post-processing that runs again, and copies its results over the final ones."""
        spans = [range(s.address, s.address + s.size) for s in self._region.slabs.values()]
        return IgnoreWrites(spans)

    def attach(self, model: nn.Module, older: Older | None, keep_built: bool) -> None:
        """To a model that was built on the meta device.

        With `keep_built`, private tensors that it has made since then stay its own.
        """
        from_the_start = {entry.path for entry in self._model.built}

        def choose(entry: Entry, own: object) -> torch.Tensor:
            is_shared = self._manifest.storages[self._manifest.tensors[entry.data].storage].shared
            may_stay = keep_built and not is_shared and entry.path not in from_the_start
            if may_stay and isinstance(own, torch.Tensor) and not own.is_meta:
                return own
            return self._tensor(entry.data)

        outline.restore(model, self._model.entries, self.device, choose)
        edges = reach.walk(model, older)
        empty = {edge.path for edge in edges if reach.is_dense(edge.value) and edge.value.is_meta}
        if missing := sorted(map(reach.name_of, empty - set(self._model.never_loaded))):
            raise MismatchError(f"the published model has no data for {', '.join(missing)}")

    def load_and_swap(self, load: Callable[[], nn.Module]) -> nn.Module:
        """Load in host memory, and exchange each weight for the committed one, which must be equal.

        Tensors that are not shared stay the loader's own.
        """
        if self.device.type != "cuda":
            return self._swap(self._load(load))
        from llm_recover.memory.cuda import CudaBackend
        from llm_recover.pytorch.staging import staged

        assert isinstance(self._region.backend, CudaBackend)
        with staged(self._region.backend, self.device) as pool:
            with pool.active():
                model = self._load(load)
            return self._swap(model)

    def _load(self, load: Callable[[], nn.Module]) -> nn.Module:
        with Provenance(self.device):  # as in the writer, for equal padding
            return load()

    def _swap(self, model: nn.Module) -> nn.Module:
        self._region.backend.synchronize()
        for entry in self._model.entries:
            record = self._manifest.tensors[entry.data] if entry.what == "tensor" else None
            if record is None or not self._manifest.storages[record.storage].shared:
                continue
            name, own = reach.name_of(entry.path), None
            with suppress(LookupError):
                own = reach.get(model, entry.path)
            if not isinstance(own, torch.Tensor) or TensorRecord.of(own, record.storage) != record:
                raise MismatchError(f"this load laid out {name} unlike the published one")
            self._swap_storage(name, own.untyped_storage(), self._manifest.storages[record.storage])
        return_idle_memory(self.device)
        return model

    def _swap_storage(self, name: str, own: torch.UntypedStorage, record: StorageRecord) -> None:
        if not record.size or own.data_ptr() == (address := self._address(record)):
            return
        if own.nbytes() != record.size or not self._equal(own.data_ptr(), address, record.size):
            raise MismatchError(f"this load gave {name} other bytes than the published ones")
        repoint(own, storage_at(address, record.size, self.device))

    def _equal(self, first: int, second: int, size: int) -> bool:
        for offset in range(0, size, _COMPARED_AT_ONCE):
            copies = [bytearray(min(_COMPARED_AT_ONCE, size - offset)) for _ in range(2)]
            for copy, address in zip(copies, (first, second), strict=True):
                target = ctypes.addressof(ctypes.c_char.from_buffer(copy))
                self._region.backend.copy(target, address + offset, len(copy))
            if copies[0] != copies[1]:
                return False
        return True

    def _open_tensor(self, index: int) -> torch.Tensor:
        record = self._manifest.tensors[index]
        storage = self._storage(record.storage)
        tensor = torch.empty(0, dtype=getattr(torch, record.dtype), device=storage.device)
        tensor.set_(storage, record.offset, record.shape, record.stride)
        return nn.Parameter(tensor, requires_grad=False) if record.is_parameter else tensor

    def _open_storage(self, index: int) -> torch.UntypedStorage:
        record = self._manifest.storages[index]
        if record.host_bytes is not None:
            data = torch.empty(record.size, dtype=torch.uint8, device="cpu")
            data.numpy().data[:] = record.host_bytes
            return data.untyped_storage()
        if record.slab is None:
            return torch.UntypedStorage(0, device=self.device)
        storage = storage_at(self._address(record), record.size, self.device)
        return storage if record.shared else storage.clone()

    def _address(self, record: StorageRecord) -> int:
        assert record.slab is not None
        return self._region.slabs[record.slab].address + record.offset
