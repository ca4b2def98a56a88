"""A model's weights, kept alive by GMS and shared between processes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from os import PathLike
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch import nn

from llm_recover.errors import RecoverError, UsageError
from llm_recover.gms.client import Lease
from llm_recover.gms.fingerprint import fingerprint
from llm_recover.gms.protocol import SetKey, Want
from llm_recover.memory import open_backend
from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch import manifest
from llm_recover.pytorch.manifest import Kind, Manifest, StorageRecord
from llm_recover.pytorch.placement import Item, Placement
from llm_recover.pytorch.pool import WeightPool
from llm_recover.pytorch.storage import device_name, resolve_device, storage_at

# Tensors outlive the object that mapped them, and so must its lease.
_open: set["SharedWeights"] = set()


class SharedWeights:
    """A lease on the weights that `identity` names: the first process writes, the others read.

    `identity` holds JSON-like facts. It must cover everything that decides the tensors' bytes,
    such as `files_identity` of the checkpoint and the dtype. `want` is "either", "read" or
    "write"; the lease is waited for up to `timeout` seconds.
    """

    def __init__(
        self,
        socket: str | PathLike[str],
        identity: Mapping[str, object],
        device: torch.device | str,
        *,
        want: str = "either",
        timeout: float = 600,
        label: str = "",
    ) -> None:
        self._device = resolve_device(device)
        self._backend = open_backend(device_name(self._device))
        facts = {"identity": identity, "manifest": manifest.VERSION}
        self.key = SetKey(self._backend.device, fingerprint(facts))
        lease = Lease(Path(socket), self.key, Want(want), timeout, label)
        self.is_writer = lease.writable
        self._region = WeightRegion(self._backend, lease)
        self._pool: WeightPool | None = None
        self._manifest = (
            None if self.is_writer else msgspec.msgpack.decode(lease.manifest, type=Manifest)
        )
        self._tensors: dict[str, tuple[Kind, torch.Tensor]] = {}
        _open.add(self)

    @property
    def nbytes(self) -> int:
        """The memory that the set takes in GMS."""
        return self._region.size

    @property
    def metadata(self) -> Mapping[str, Any]:
        """What the writer passed to `publish`."""
        return self._committed().metadata

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Load the model inside this. On a GPU, this thread then allocates straight in GMS."""
        self._check_writing()
        if self._device.type == "cuda":
            self._pool = self._pool or WeightPool(self._backend, self._region, self._device)
        with self._pool.active() if self._pool else nullcontext():
            yield

    def publish(self, model: nn.Module, metadata: Mapping[str, object] | None = None) -> None:
        """Commit the model. From here on its parameters are read-only: writing to one faults."""
        self._check_writing()
        described, storages = manifest.describe(model, self._device)
        described.metadata = dict(metadata or {})
        items = [
            Item(record, storage)
            for record, storage in zip(described.storages, storages, strict=True)
            if record.size and record.host_bytes is None
        ]
        Placement(self._backend, self._region, self._device).place(items, self._pool)
        self._region.commit(msgspec.msgpack.encode(described))
        self._manifest = described

    def tensors(self) -> dict[str, tuple[Kind, torch.Tensor]]:
        """The published tensors by name, with their kinds. Ties and views are as they were."""
        if not self._tensors:
            storages = [self._storage(record) for record in self._committed().storages]
            for record in self._committed().tensors:
                storage = storages[record.storage]
                tensor = torch.empty(0, dtype=getattr(torch, record.dtype), device=storage.device)
                tensor.set_(storage, record.offset, record.shape, record.stride)
                if any(kind == "parameter" for _, kind in record.names):
                    tensor = nn.Parameter(tensor, requires_grad=False)
                self._tensors.update({name: (kind, tensor) for name, kind in record.names})
        return dict(self._tensors)

    def attach(self, model: nn.Module, *, keep_built: bool = False) -> None:
        """Give the published tensors to a model that was built on the meta device.

        With `keep_built`, tensors that already have data stay.
        """
        built = {name for name, _, tensor in manifest.named_tensors(model) if not tensor.is_meta}
        modules = dict(model.named_modules(remove_duplicate=False))
        for name, (kind, tensor) in self.tensors().items():
            path, _, leaf = name.rpartition(".")
            if path not in modules:
                raise RecoverError(f"the published model has a module {path!r}; this one has not")
            if not (keep_built and name in built):
                manifest.install(modules[path], leaf, kind, tensor)
        missing = set(manifest.meta_tensor_names(model)) - set(self._committed().never_loaded)
        if missing:
            raise RecoverError(f"the published model has no data for {', '.join(sorted(missing))}")

    def close(self) -> None:
        """Unmap the weights and end the lease. The shared tensors must not be used again."""
        self._region.close()
        _open.discard(self)

    def _storage(self, record: StorageRecord) -> torch.UntypedStorage:
        if record.host_bytes is not None:
            data = torch.empty(record.size, dtype=torch.uint8, device="cpu")
            data.numpy().data[:] = record.host_bytes
            return data.untyped_storage()
        if record.slab is None:
            return torch.UntypedStorage(0, device=self._device)
        address = self._region.slabs[record.slab].address + record.offset
        storage = storage_at(address, record.size, self._device)
        return storage if record.shared else storage.clone()

    def _committed(self) -> Manifest:
        if self._manifest is None:
            raise UsageError("nothing is published yet: this process is the writer")
        return self._manifest

    def _check_writing(self) -> None:
        if self._manifest is not None:
            raise UsageError("these weights are already published; use `attach`")
