"""The description of a set's models that is committed with their bytes."""

from typing import Any

import torch
from msgspec import Struct
from torch import nn

from llm_recover.errors import UsageError
from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch.device.addresses import AddressLink, AddressSpace
from llm_recover.pytorch.device.storage import bytes_of
from llm_recover.pytorch.graph import outline, reach
from llm_recover.pytorch.graph.outline import Built, Entry, Line
from llm_recover.pytorch.graph.reach import ExistingObjects, MemberKind, ObjectPath
from llm_recover.pytorch.provenance import Provenance
from llm_recover.system.units import MIB

# Part of every fingerprint, so that no reader ever meets a manifest of another version.
VERSION = 3

# Below this, a tensor that is no parameter is cheap to copy and may be a scale that is updated.
_SMALLEST_DERIVED_WEIGHT = MIB


class StorageRecord(Struct):
    size: int
    shared: bool = False  # mapped read-only; otherwise each process has a copy that it may write
    slab: int | None = None
    offset: int = 0
    host_bytes: bytes | None = None  # for what a model on a GPU keeps on the CPU
    links: list[AddressLink] = []  # to other storages of the manifest
    has_foreign_addresses: bool = False  # then a reader cannot use a copy

    def address_in(self, region: WeightRegion) -> int:
        assert self.slab is not None
        return region.slabs[self.slab].address + self.offset


class TensorRecord(Struct):
    storage: int  # an index among the manifest's storages
    dtype: str
    shape: list[int]
    stride: list[int]
    offset: int
    is_parameter: bool

    @classmethod
    def of(cls, tensor: torch.Tensor, storage: int) -> "TensorRecord":
        return cls(
            storage=storage,
            dtype=str(tensor.dtype).removeprefix("torch."),
            shape=list(tensor.shape),
            stride=list(tensor.stride()),
            offset=int(tensor.storage_offset()),
            is_parameter=isinstance(tensor, nn.Parameter),
        )


class ModelRecord(Struct):
    entries: list[Entry]
    never_loaded: list[ObjectPath]  # on the meta device even in the writer
    built: list[Entry]  # the tensors before loading, to compare with a reader's
    metadata: dict[str, Any] = {}
    peak_bytes: int = 0  # the most memory that loading it held at once


class SetManifest(Struct):
    storages: list[StorageRecord] = []
    tensors: list[TensorRecord] = []
    models: list[ModelRecord] = []


def describe(
    manifest: SetManifest,
    model: nn.Module,
    device: torch.device,
    *,
    existing: ExistingObjects | None,
    built: Built | None,
    provenance: Provenance,
) -> dict[int, torch.UntypedStorage]:
    """Add the model to the manifest. Returns its storages by index; they are yet to be placed.

    Weights are shared: parameters, and large tensors that were computed from them. Engines write
    to the others after loading (KV scales, workspaces), so those stay private.
    """
    found = outline.what_travels(model, existing, built)
    for edge in reach.global_tensors(model, existing):
        found.append(Line(Entry(edge.path, edge.kind, "tensor"), edge))
    for entry, edge in found:
        if entry.what == "tensor" and not edge.value.is_meta:
            _check_plain(reach.name_of(entry.path), edge.value, device)
    as_built = built.entries.values() if built else []
    built_tensors = [entry for entry in as_built if entry.what == "tensor"]
    record = ModelRecord(entries=[], never_loaded=[], built=built_tensors)
    recorder = _TensorRecorder(manifest, device, provenance)
    for entry, edge in found:
        if entry.what == "tensor":
            if edge.value.is_meta:
                record.never_loaded.append(entry.path)
                continue
            entry.data = recorder.add(edge.value, entry.kind)
        record.entries.append(entry)
    manifest.models.append(record)
    _mark_addresses(manifest, found, recorder.storages, provenance)
    return recorder.storages


class _TensorRecorder:
    """Adds one model's tensors and their storages to the manifest, each once."""

    def __init__(self, manifest: SetManifest, device: torch.device, provenance: Provenance) -> None:
        self._manifest = manifest
        self._device = device
        self._provenance = provenance
        self.storages: dict[int, torch.UntypedStorage] = {}  # by index in the manifest
        self._storage_index_by_id: dict[int, int] = {}
        self._tensor_index_by_id: dict[int, int] = {}

    def add(self, tensor: torch.Tensor, kind: MemberKind) -> int:
        """Returns the tensor's index in the manifest."""
        storage = tensor.untyped_storage()
        is_on_device = tensor.device == self._device
        storage_index = self._add_storage(storage, is_on_device)
        is_parameter = kind == "parameter" and tensor.numel() > 1
        is_large = storage.nbytes() >= _SMALLEST_DERIVED_WEIGHT
        is_derived_weight = is_large and self._provenance.is_derived(storage)
        if is_on_device and (is_parameter or is_derived_weight):
            self._manifest.storages[storage_index].shared = True
        if id(tensor) not in self._tensor_index_by_id:
            self._tensor_index_by_id[id(tensor)] = len(self._manifest.tensors)
            self._manifest.tensors.append(TensorRecord.of(tensor, storage_index))
        return self._tensor_index_by_id[id(tensor)]

    def _add_storage(self, storage: torch.UntypedStorage, is_on_device: bool) -> int:
        if id(storage) not in self._storage_index_by_id:
            index = len(self._manifest.storages)
            self._storage_index_by_id[id(storage)] = index
            self.storages[index] = storage
            host_bytes = None if is_on_device else bytes_of(storage).numpy().tobytes()
            self._manifest.storages.append(StorageRecord(storage.nbytes(), host_bytes=host_bytes))
        return self._storage_index_by_id[id(storage)]


def _mark_addresses(
    manifest: SetManifest,
    found: list[Line],
    storages: dict[int, torch.UntypedStorage],
    provenance: Provenance,
) -> None:
    """Note which plain values and private storages hold addresses of this process."""
    space = AddressSpace(provenance.taken_addresses, storages.values())
    indices = list(storages)  # in the manifest, for each storage that `space` searches
    unread = {index for index in storages if not manifest.storages[index].shared}
    for entry, edge in found:
        if entry.what == "value" and space.is_in_value(edge.value):
            entry.what = "address"
            entry.data = None
        elif entry.what == "tensor" and not edge.value.is_meta:
            index = manifest.tensors[entry.data].storage
            if index in unread and (table := space.read_table(edge.value)):
                unread.remove(index)
                record = manifest.storages[index]
                record.links = [link._replace(target=indices[link.target]) for link in table.links]
                record.has_foreign_addresses = table.has_foreign


def _check_plain(name: str, tensor: torch.Tensor, device: torch.device) -> None:
    if tensor.layout != torch.strided or tensor.is_quantized:
        raise UsageError(f"{name} cannot be shared: it is not a plain strided tensor")
    if tensor.device not in (device, torch.device("cpu")):
        raise UsageError(f"{name} cannot be shared: it is on {tensor.device}, not on {device}")
