"""Which bytes of SGLang's pools belong to which page, and which row of the table describes it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.token import TokenToKVPoolAllocator
from sglang.srt.mem_cache.memory_pool import (
    DSATokenToKVPool,
    HybridLinearKVPool,
    MambaPool,
    MHATokenToKVPool,
    MLATokenToKVPool,
)
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from torch import Tensor

from llm_recover.engine.rank.captured_kv import CapturedKv
from llm_recover.system.units import MIB

if TYPE_CHECKING:
    from sglang.srt.mem_cache.kv.state_storage import StateStorage
    from sglang.srt.mem_cache.kv_cache_configurator import KVCacheConfigResult
    from sglang.srt.mem_cache.memory_pool import KVCache

_MOST_STACKED_BYTES = 8 * MIB  # of one page in one view, which bounds a checksum's scratch memory


class NotKeptError(Exception):
    """Its text says why this engine's cache cannot be kept."""


@dataclass(frozen=True, eq=False)
class Pool:
    """The pages that one allocator hands out. Page 0 takes the writes of padding."""

    allocator: Any
    rows: range  # in the table, one for each page
    tensors: list[Tensor]  # bytes, with one row for each page
    stacks: list[Tensor]  # the same bytes in a few views, as pages by layers by bytes


class Layout:
    """The pool of full attention, and at most one other: of sliding windows, or of states."""

    def __init__(self, built: list[KVCacheConfigResult], captured: CapturedKv) -> None:
        self.allocator = built[0].token_to_kv_pool_allocator
        self.page_size: int = self.allocator.page_size
        self.pools: list[Pool] = []
        self.windows: Pool | None = None
        self.states: Pool | None = None
        self.addresses: set[int] = set()  # of the captured tensors that hold the pages
        self._captured = captured
        self._scratch = [pools.req_to_token_pool.req_to_token for pools in built]
        if any(pools.token_to_kv_pool_allocator is not self.allocator for pools in built):
            raise NotKeptError("the draft model has KV slots of its own")
        self._add_token_pools([pools.token_to_kv_pool for pools in built])
        if self.allocator.state is not None:
            self._add_state_pool(self.allocator.state)
        scratch = {_address_of(tensor) for tensor in self._scratch}
        if self.addresses != captured.addresses - scratch:
            raise NotKeptError("its KV pools have tensors besides keys, values and states")

    @property
    def row_count(self) -> int:
        return self.pools[-1].rows.stop if self.pools else 0

    def describe(self) -> object:
        shapes = [[list(tensor.shape) for tensor in pool.stacks] for pool in self.pools]
        return [self.page_size, str(self.allocator.dtype), shapes]

    def _add_token_pools(self, caches: list[Any]) -> None:
        full_allocator = window_allocator = self.allocator
        if type(self.allocator) is SWATokenToKVPoolAllocator and not self.allocator.swa_req_ring:
            full_allocator = self.allocator.full_attn_allocator
            window_allocator = self.allocator.swa_attn_allocator
        if type(full_allocator) not in (TokenToKVPoolAllocator, PagedTokenToKVPoolAllocator):
            raise NotKeptError(
                f"the slots of SGLang's {type(self.allocator).__name__} are not kept"
            )
        by_allocator = defaultdict(list)
        for cache in caches:
            if type(cache) is SWAKVPool:
                by_allocator[full_allocator].append(cache.full_kv_pool)
                by_allocator[window_allocator].append(cache.swa_kv_pool)
            elif type(cache) is HybridLinearKVPool:
                by_allocator[full_allocator].append(cache.full_kv_pool)
            else:
                by_allocator[full_allocator].append(cache)
        self.full = self._add_token_pool(full_allocator, by_allocator[full_allocator])
        if window_allocator is not full_allocator:
            self.windows = self._add_token_pool(window_allocator, by_allocator[window_allocator])

    def _add_token_pool(self, allocator: Any, caches: list[Any]) -> Pool:
        pages = allocator.size // self.page_size + 1
        tensors = [tensor for cache in caches for tensor in self._by_page(cache)]
        if any(len(tensor) < pages for tensor in tensors):
            raise NotKeptError("one of its KV pools has fewer slots than its allocator")
        addresses = {_address_of(tensor) for tensor in tensors}
        if not addresses <= self._captured.addresses:
            raise NotKeptError("a part of its KV pools lies in torch's own memory")
        self.addresses |= addresses
        return self._add_pool(allocator, pages, self._captured.stack(tensors))

    def _by_page(self, cache: KVCache) -> Iterator[Tensor]:
        """A tensor has a row for each token, or already one for each page."""
        if cache.page_size != self.page_size:
            raise NotKeptError("its allocator's pages are not those of its KV pools")
        pages = cache.size // self.page_size + 1
        for tensor in _tensors_of(cache):
            if not tensor.numel():  # of a layer that needs none
                continue
            if len(tensor) not in (pages, pages * self.page_size):
                raise NotKeptError(f"SGLang's {type(cache).__name__} has an unknown layout here")
            yield _as_bytes(tensor, pages)

    def _add_state_pool(self, storage: StateStorage) -> None:
        if self.windows:
            raise NotKeptError("the model has both sliding windows and recurrent states")
        if type(storage.pool) is not MambaPool or storage.ckpt_pool or storage.own_state:
            raise NotKeptError("its recurrent states are not all in SGLang's plain pool")
        cache = storage.pool.mamba_cache
        if isinstance(cache, MambaPool.SpeculativeState):
            drafted = [cache.intermediate_ssm, *cache.intermediate_conv_window]
            self._scratch += [tensor for tensor in drafted if tensor is not None]
        states = [tensor for tensor in (*cache.conv, cache.temporal) if tensor.numel()]
        stacks = [_as_bytes(tensor, *tensor.shape[:2]) for tensor in states]
        self.states = self._add_pool(storage.slots, storage.slots.size + 1, stacks)
        self.addresses.update(_address_of(tensor) for tensor in states)

    def _add_pool(self, allocator: Any, pages: int, stacks: list[Tensor]) -> Pool:
        """Each of `stacks` is layers by pages by bytes."""
        tensors = [layer[:pages] for stack in stacks for layer in stack]
        views = [
            layers[:, :pages].transpose(0, 1)
            for stack in stacks
            for layers in stack.split(max(_MOST_STACKED_BYTES // stack.shape[2], 1))
        ]
        rows = range(self.row_count, self.row_count + pages)
        pool = Pool(allocator, rows, tensors, views)
        self.pools.append(pool)
        return pool


def _tensors_of(cache: Any) -> list[Tensor]:
    if type(cache) is MHATokenToKVPool:
        return [*cache.k_buffer, *cache.v_buffer]
    if type(cache) is MLATokenToKVPool:
        return [*cache.kv_buffer]
    if type(cache) is DSATokenToKVPool:
        return [*cache.kv_buffer, *cache.index_k_with_scale_buffer]
    raise NotKeptError(f"the pages of SGLang's {type(cache).__name__} are not kept")


def _as_bytes(tensor: Tensor, *rows: int) -> Tensor:
    if not tensor.is_contiguous():
        raise NotKeptError("the layers of its KV pools are interleaved")
    return tensor.view(*rows, -1).view(torch.uint8)


def _address_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()
