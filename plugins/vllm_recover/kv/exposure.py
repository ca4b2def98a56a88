"""Spares the blocks that a peer may still read from an engine that has died.

A prefill server offers a finished prompt's blocks for a while. On one host a peer maps those pages
itself, and they outlive the engine. So a table counts the offers of each block. The next engine
neither zeroes such a block nor hands it out until the offers have expired.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from typing_extensions import override
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.executor import Executor
from vllm.v1.request import Request

from llm_recover.engine.kv.table import KvTable
from vllm_recover.kv.pools import Pools
from vllm_recover.patching import wrap

COLUMNS = {"offers": "i4"}


class ExposedPools(Pools):
    def __init__(self, executor: Executor, table: KvTable) -> None:
        super().__init__(executor)
        self.offers = table.columns["offers"]
        self.spared: list[int] = []
        self._table = table

    @override
    def map(self, timeout: float) -> list[object]:
        mapped = super().map(timeout)
        subject = {"ranks": mapped}
        if not self._table.is_about(subject):
            self._table.start_anew(subject, lambda: None)
        self.spared = np.flatnonzero(self.offers).tolist()
        return mapped

    @override
    def zero(self) -> None:
        if self.spared:
            self.zero_all_but([])
        else:
            super().zero()

    @override
    def zero_all_but(self, kept: list[int]) -> None:
        super().zero_all_but(sorted({*kept, *self.spared}))

    def stop_sparing(self, unfit: set[int]) -> None:
        """The `unfit` blocks are zeroed after all."""
        if unfit:
            super().zero_all_but([block for block in range(len(self.offers)) if block not in unfit])
        self.offers[self.spared] -= 1
        self.spared = []


class Exposure:
    """For a scheduler that has just taken the cache over."""

    def __init__(self, scheduler: Scheduler, pools: ExposedPools, lease_seconds: float) -> None:
        self._pools = pools
        self._manager = scheduler.kv_cache_manager
        self._offered: dict[str, list[int]] = {}  # by request
        self._expiry = time.monotonic() + lease_seconds
        self._held = [self._manager.block_pool.blocks[block] for block in pools.spared]
        self._manager.block_pool.touch(self._held)
        pools.offers[pools.spared] = 1  # the dead engine's count as one
        wrap(scheduler, "_connector_finished", self._note_offer)
        wrap(scheduler, "_free_blocks", self._note_end)
        wrap(scheduler, "schedule", self._release_when_expired)

    def _note_offer(
        self, original: Callable[[Request], tuple[bool, Any]], request: Request
    ) -> tuple[bool, Any]:
        """The answer that names the blocks has not left yet."""
        is_kept_back, offer = original(request)
        if is_kept_back and offer:
            groups = self._manager.get_blocks(request.request_id).blocks
            blocks = [block.block_id for group in groups for block in group if not block.is_null]
            self._offered[request.request_id] = blocks
            self._pools.offers[blocks] += 1
        return is_kept_back, offer

    def _note_end(self, original: Callable[[Request], None], request: Request) -> None:
        if blocks := self._offered.pop(request.request_id, None):
            self._pools.offers[blocks] -= 1
        original(request)

    def _release_when_expired(self, original: Callable[..., object], *args: object) -> object:
        if self._held and time.monotonic() > self._expiry:
            unused = [block for block in self._held if block.ref_cnt == 1]
            self._pools.stop_sparing({block.block_id for block in unused if not block.block_hash})
            self._manager.block_pool.free_blocks(self._held)
            self._held = []
        return original(*args)
