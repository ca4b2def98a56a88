"""A KV cache in parkable memory, for an engine that has no such cache of its own."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from llm_recover.engine.kv.pages import KvPages
from llm_recover.engine.lifeline import Lifeline
from llm_recover.errors import RecoverError
from llm_recover.pytorch import ParkableBuffer
from llm_recover.system.units import round_up


class ParkableKv:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._buffers: dict[int, ParkableBuffer] = {}
        self._warm_up_spans: defaultdict[int, list[range]] = defaultdict(list)

    @property
    def nbytes(self) -> int:
        return sum(buffer.tensor.nbytes for buffer in self._buffers.values())

    def allocate(self, nbytes: int) -> torch.Tensor:
        """Bytes without pages. They read as zeros once they have some."""
        buffer = ParkableBuffer(nbytes, self._device)
        self._buffers[buffer.tensor.data_ptr()] = buffer
        return buffer.tensor

    def add_warm_up_pages(self, layers: Iterable[torch.Tensor], blocks: int, of: int) -> None:
        """Add the first `blocks` of each layer, whose first dimension holds `of` blocks in all."""
        for layer in filter(torch.Tensor.numel, layers):
            base = layer.untyped_storage().data_ptr()
            if base not in self._buffers:
                raise RecoverError("the engine keeps a KV tensor where it cannot be parked")
            row_count = round_up(len(layer) * blocks, of) // of
            rows = layer[:row_count]
            start = rows.data_ptr() - base
            self._warm_up_spans[base].append(range(start, start + _extent_bytes(rows)))

    def back_warm_up_pages(self) -> None:
        for base, spans in self._warm_up_spans.items():
            self._buffers[base].back(spans)

    def park(self) -> None:
        for buffer in self._buffers.values():
            buffer.park()

    def serving_pages(self, lifeline: Lifeline) -> KvPages:
        """For the whole cache. They are not yet mapped."""
        regions = [buffer._region for buffer in self._buffers.values()]
        return KvPages(lifeline, {region: [range(region.size)] for region in regions})


def _extent_bytes(view: torch.Tensor) -> int:
    """From its first element to the end of its last, with whatever its strides skip."""
    axes = zip(view.shape, view.stride(), strict=True)
    last_element = sum((length - 1) * stride for length, stride in axes)
    return (last_element + 1) * view.element_size()
