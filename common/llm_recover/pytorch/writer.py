"""Puts one model after another into a region, and commits them together."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext

import msgspec
import torch
from torch import nn

from llm_recover.memory.weights import WeightRegion
from llm_recover.pytorch import manifest, outline
from llm_recover.pytorch.placement import Item, Placement
from llm_recover.pytorch.pool import WeightPool
from llm_recover.pytorch.provenance import Provenance
from llm_recover.pytorch.reach import Older


class Writer:
    _older: Older | None
    _built: outline.Outline | None

    def __init__(self, region: WeightRegion, device: torch.device) -> None:
        self._region, self._device = region, device
        self._manifest = manifest.Manifest()
        self._begin_model()

    @contextmanager
    def loading(self) -> Iterator[None]:
        self._older = self._older or Older()
        with self._pool.active() if self._pool else nullcontext(), self._provenance:
            yield

    def note_built(self, model: nn.Module) -> None:
        """Between building and loading. With this, the Python state that loading sets travels."""
        self._built = outline.outline(model, self._older)

    @property
    def saw_it_built(self) -> bool:
        return self._built is not None

    def add(self, model: nn.Module, metadata: Mapping[str, object]) -> None:
        older = self._older if self._older and model not in self._older else None
        storages = manifest.describe(
            self._manifest,
            model,
            self._device,
            older=older,
            built=self._built,
            is_derived=self._provenance.is_derived,
        )
        self._manifest.models[-1].metadata = dict(metadata)
        items = [Item(*pair) for pair in storages if pair[0].size and pair[0].host_bytes is None]
        Placement(self._region.backend, self._region, self._device).place(items, self._pool)
        self._begin_model()

    def commit(self) -> None:
        self._region.commit(msgspec.msgpack.encode(self._manifest))

    def _begin_model(self) -> None:
        region, device = self._region, self._device
        self._pool = WeightPool(region.backend, region, device) if device.type == "cuda" else None
        self._provenance = Provenance(device)
        self._older = self._built = None
