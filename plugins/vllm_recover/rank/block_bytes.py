"""Where each block's bytes lie in a worker's KV pool, and what is done to them there."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from typing_extensions import override
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import AsyncModelRunnerOutput

from llm_recover.engine.kv.checksums import block_checksums
from llm_recover.memory import open_backend
from llm_recover.pytorch.device.storage import device_name

# Each long range takes a call for each segment.
_MOST_LONG_RANGES = 64
_SHORTEST_LONG_RANGE = 4


@dataclass(frozen=True, order=True)
class Segment:
    """A part of the pool with `stride` bytes of each block, such as one layer."""

    offset: int
    stride: int


def segments_of(config: KVCacheConfig, layout: KVCacheLayout) -> list[Segment]:
    """For a pool without padding. vLLM's extensible one knows its own."""
    tensors = config.kv_cache_tensors
    if layout.is_block_compact and not layout.is_block_outermost:
        layers = {
            Segment(tensor.offset + layer * tensor.layer_stride, tensor.block_stride)
            for tensor in tensors
            for layer in range(len(tensor.layers))
        }
        return sorted(layers)
    (stride,) = {tensor.block_stride for tensor in tensors}
    offsets = range(0, tensors[0].size, config.num_blocks * stride)
    return [Segment(offset, stride) for offset in offsets]


class BlockBytes:
    def __init__(self, pool: torch.Tensor, segments: Sequence[Segment], blocks: int) -> None:
        self._device = pool.device
        self._backend = open_backend(device_name(pool.device))
        self._address = pool.data_ptr()
        self._segments = segments
        self._blocks = blocks
        self._long_range = max(blocks // _MOST_LONG_RANGES, _SHORTEST_LONG_RANGE)
        self._views = [_view(pool, run, blocks) for run in _even_runs(segments)]

    def zero_all_but(self, kept: list[int]) -> None:
        """`kept` ascend. The host zeroes a range without touching its pages."""
        scattered: list[int] = []
        for gap in _gaps(kept, self._blocks):
            if len(gap) >= self._long_range:
                self._zero_range(gap)
            else:
                scattered += gap
        indices = self._on_device(scattered)
        for view in self._views:
            view.index_fill_(0, indices, 0)
        self._backend.synchronize()

    def checksums(self, blocks: list[int]) -> "list[int] | _OnTheirWay":
        sums = block_checksums(self._views, self._on_device(blocks))
        return _OnTheirWay(sums) if sums.is_cuda else sums.tolist()

    def _zero_range(self, blocks: range) -> None:
        for segment in self._segments:
            address = self._address + segment.offset + blocks.start * segment.stride
            self._backend.zero(address, len(blocks) * segment.stride)

    def _on_device(self, blocks: list[int]) -> torch.Tensor:
        indices = torch.tensor(blocks, dtype=torch.int64, pin_memory=self._device.type == "cuda")
        return indices.to(self._device, non_blocking=True)


class _OnTheirWay(AsyncModelRunnerOutput):
    """vLLM's executors wait for such an answer without holding up the worker's next step."""

    def __init__(self, sums: torch.Tensor) -> None:
        self._sums = sums.to("cpu", non_blocking=True)
        self._arrived = torch.Event(sums.device)
        self._arrived.record()

    @override
    def get_output(self) -> Any:
        self._arrived.synchronize()
        return self._sums.tolist()

    @override
    def get_kv_connector_output(self) -> None:
        return None


def _gaps(kept: list[int], blocks: int) -> list[range]:
    neighbours = itertools.pairwise([-1, *kept, blocks])
    return [range(before + 1, after) for before, after in neighbours if before + 1 < after]


def _even_runs(segments: Sequence[Segment]) -> list[list[Segment]]:
    """Equal segments at equal distances make one view, so that 80 layers take one launch."""
    runs = [[segments[0]]]
    for segment in segments[1:]:
        run = runs[-1]
        is_even = len(run) == 1 or segment.offset - run[-1].offset == _distance(run)
        if is_even and segment.stride == run[0].stride:
            run.append(segment)
        else:
            runs.append([segment])
    return runs


def _distance(run: list[Segment]) -> int:
    return run[1].offset - run[0].offset if len(run) > 1 else 0


def _view(pool: torch.Tensor, run: list[Segment], blocks: int) -> torch.Tensor:
    first = run[0]
    shape = (blocks, len(run), first.stride)
    return pool.view(torch.uint8).as_strided(shape, (first.stride, _distance(run), 1), first.offset)
