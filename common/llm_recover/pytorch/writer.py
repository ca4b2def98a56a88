"""Puts one model after another into a region, and commits them together."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

import msgspec
import torch
from torch import nn

from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch import manifest
from llm_recover.pytorch.device.addresses import write_links
from llm_recover.pytorch.device.pool import WeightPool
from llm_recover.pytorch.graph.outline import Built
from llm_recover.pytorch.graph.reach import ExistingObjects
from llm_recover.pytorch.manifest import ModelRecord
from llm_recover.pytorch.placement import Item, Placement
from llm_recover.pytorch.provenance import Provenance


class ModelWriter:
    _existing: ExistingObjects | None
    _built: Built | None
    _pool: WeightPool | None

    def __init__(self, region: WeightRegion, device: torch.device) -> None:
        self._region = region
        self._device = device
        self._manifest = manifest.SetManifest()
        self._begin_model()

    @contextmanager
    def loading(self) -> Iterator[None]:
        if self._existing is None:
            self._existing = ExistingObjects()
        with self._allocating(), self._provenance:
            yield

    def note_built(self, model: nn.Module) -> None:
        """Between building and loading. With this, the Python state that loading sets travels."""
        self._built = Built(model, self._existing)

    @property
    def saw_it_built(self) -> bool:
        return self._built is not None

    def add(self, model: nn.Module, metadata: Mapping[str, object]) -> ModelRecord:
        existing = self._existing
        if existing is not None and model in existing:
            existing = None  # it was built before `loading`, so its own parts are among them
        storages = manifest.describe(
            self._manifest,
            model,
            self._device,
            existing=existing,
            built=self._built,
            provenance=self._provenance,
        )
        record = self._manifest.models[-1]
        record.metadata = dict(metadata)
        items = [Item(self._manifest.storages[index], own) for index, own in storages.items()]
        on_device = [item for item in items if item.record.size and item.record.host_bytes is None]
        peak_bytes = self._place(on_device)
        for stored, table in items:
            if stored.links:
                write_links(table, stored.links, storages.__getitem__)
        loaded_bytes = sum(item.record.size for item in items)
        record.peak_bytes = max(loaded_bytes, peak_bytes)
        self._begin_model()
        return record

    def commit(self) -> None:
        self._region.commit(msgspec.msgpack.encode(self._manifest))

    def _allocating(self) -> AbstractContextManager[object]:
        """On a GPU the loader allocates straight in GMS."""
        if self._device.type != "cuda":
            return nullcontext()
        self._pool = self._pool or WeightPool(self._region.backend, self._region, self._device)
        return self._pool.active()

    def _place(self, items: list[Item]) -> int:
        """Returns the most that loading has held at once, if that is known."""
        Placement(self._region.backend, self._region, self._device).place(items, self._pool)
        return self._pool.peak_bytes if self._pool else 0

    def _begin_model(self) -> None:
        self._pool = None
        self._provenance = Provenance(self._device)
        self._existing = None
        self._built = None
