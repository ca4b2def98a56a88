"""Fills a fresh scheduler's radix tree and allocators from the table.

It may be killed at any line. It changes no kept page, and frees a row before it touches its page.
"""

from __future__ import annotations

from array import array
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
import torch.distributed as dist
import xxhash
from sglang.srt.mem_cache.base_prefix_cache import InsertParams
from sglang.srt.mem_cache.unified_cache.component_type import ComponentType
from sglang.srt.runtime_context import get_parallel
from torch import Tensor

from llm_recover.engine.kv.checksums import block_checksums
from sglang_recover.rank import peers
from sglang_recover.rank.kept_kv import chains
from sglang_recover.rank.kept_kv.layout import Layout, Pool
from sglang_recover.rank.kept_kv.namespaces import Namespaces
from sglang_recover.rank.kept_kv.rows import Integers, Rows

if TYPE_CHECKING:
    from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache


class Adoption:
    """Call its methods in their order here, in all ranks at once."""

    def __init__(self, layout: Layout, generations: Tensor, rows: Rows) -> None:
        self._layout = layout
        self._rows = rows
        self._device = generations.device
        self._sealed = rows.sealed()
        self._end = int(self._sealed.max(initial=0)) + 1  # no later row is sealed
        now = generations[: self._end].cpu().numpy()
        self._intact = self._sealed[(rows.own[: self._end] >> 32 == now)[self._sealed]]

    @property
    def clock(self) -> int:
        """A number above every step's and request's in the plan."""
        return self._plan.clock

    def drop_changed_pages(self) -> None:
        matches = []
        for pool in self._layout.pools:
            rows = self._intact[(self._intact >= pool.rows.start) & (self._intact < pool.rows.stop)]
            checksums = block_checksums(pool.stacks, self._upload(rows - pool.rows.start))
            matches.append(rows[checksums.cpu().numpy() == self._rows.checksum[rows]])
        self._intact = np.concatenate(matches)

    def choose(self, namespaces: Namespaces) -> None:
        """Rank 0 plans for all, since ranks whose trees differ would stop agreeing on batches."""
        if peers.are_several():
            self._intact = self._intact_everywhere()
        if get_parallel().pp_size > 1:
            self._intact = self._alike_in_all_stages()
        plan = None
        if peers.is_first():
            plan = chains.plan(self._layout, self._rows, namespaces, self._intact)
        self._plan = cast(chains.Plan, peers.from_first(plan))
        self._tokens = self._rows.tokens.take(self._plan.pages, axis=0)
        if peers.are_several():
            digests = peers.gather(xxhash.xxh3_128_digest(self._tokens.data))
            if len(set(digests)) > 1:  # they have not handed out their slots alike
                self._plan = self._plan._replace(insertions=[])
        self._is_kept = self._plan.is_kept()

    def free_the_rest(self) -> None:
        """Returns with only the kept pages' rows sealed, and only those out of the free lists."""
        is_free = np.ones(self._end, bool)
        is_free[self._plan.pages[self._is_kept]] = False
        for pool in self._layout.pools[1:]:
            companions = self._plan.companions[self._is_kept]
            is_free[companions[companions > 0] + pool.rows.start] = False
        self._rows.free(self._sealed[is_free[self._sealed]])
        self._free: dict[Pool, tuple[Tensor, int]] = {}
        for pool in self._layout.pools:
            known = is_free[pool.rows.start + 1 : pool.rows.stop]
            holes = self._upload(np.flatnonzero(known) + 1)
            self._free[pool] = holes, len(known) + 1
            if pool is self._layout.states:
                pool.allocator.free_slots = _joined(holes, pool.allocator.free_slots, len(known))
            else:
                pool.allocator.free_pages = _joined(holes, pool.allocator.free_pages, len(known))

    def zero_the_rest(self) -> None:
        for pool, (holes, tail) in self._free.items():
            for tensor in pool.tensors:
                tensor[0].zero_()
                tensor.index_fill_(0, holes, 0)
                tensor[tail:].zero_()

    def fill(self, tree: UnifiedRadixCache) -> None:
        """The tree frees pages whose tokens it has already, so recording must have begun."""
        layout = self._layout
        page_size = layout.page_size
        slots = self._slots_of(self._plan.pages)
        if layout.windows:
            has_window = self._is_kept & (self._plan.companions > 0)
            layout.allocator.set_full_to_swa_mapping(
                self._slots_of(self._plan.pages[has_window]),
                self._slots_of(self._plan.companions[has_window]),
            )
        for insertion in self._plan.insertions:
            parts = [slots[p.start * page_size : p.stop * page_size] for p in insertion.path]
            known = insertion.known * page_size
            params = InsertParams(
                key=insertion.namespace.key(self._key_of(insertion.path), tree.tree_core.is_eagle),
                value=torch.cat(parts),
                prev_prefix_len=known,
                inserted_len=known,
            )
            if layout.windows:
                params.set_evicted_seqlen(ComponentType.SWA, insertion.window_start * page_size)
            if layout.states:
                params.mamba_value = torch.tensor([insertion.state], device=self._device)
            result = tree.insert(params)
            if layout.states and result.mamba_exist:
                layout.states.allocator.free(params.mamba_value)

    def _intact_everywhere(self) -> Integers:
        """A row that is intact in every rank of a stage holds the same tokens in each.

        To fill the page anew one rank needs the others' collectives, which they enter only after
        they have freed it too.
        """
        is_intact = np.zeros(self._intact.max(initial=0) + 1, bool)
        is_intact[self._intact] = True
        masks = peers.gather(np.packbits(is_intact))
        shortest = min(len(mask) for mask in masks)
        common = np.bitwise_and.reduce([mask[:shortest] for mask in masks])
        return np.flatnonzero(np.unpackbits(common))

    def _alike_in_all_stages(self) -> Integers:
        """An early stage may have filled a page anew, while a later one still has it as it was."""
        own = torch.from_numpy(self._rows.place[self._intact])
        bounds = torch.stack([own, -own])
        dist.all_reduce(bounds, dist.ReduceOp.MAX, get_parallel().pp_group.cpu_group)
        alike: Integers = self._intact[(bounds[0] == -bounds[1]).numpy()]
        return alike

    def _key_of(self, path: list[slice]) -> array[int]:
        page_size = self._layout.page_size
        key = array("q")
        for part in path:
            key.frombytes(self._tokens[part, :page_size].tobytes())
        key.extend(self._tokens[path[-1].stop - 1, page_size:].tolist())  # a bigram's second
        return key

    def _slots_of(self, pages: Integers) -> Tensor:
        page_size = self._layout.page_size
        if page_size == 1:
            return self._upload(pages)
        offsets = torch.arange(page_size, device=self._device)
        return (self._upload(pages * page_size)[:, None] + offsets).flatten()

    def _upload(self, values: Integers) -> Tensor:
        return torch.from_numpy(values).to(self._device)


def _joined(holes: Tensor, all_pages: Tensor, replaced: int) -> Tensor:
    """A fresh allocator lists every page, in order."""
    return torch.cat([holes, all_pages[replaced:]])
