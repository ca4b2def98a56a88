"""An engine that is about to serve takes the KV cache over, and from then on records it."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.version import __version__ as vllm_version

from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.engine.kv.table import OTHER_PAGES, KvTable
from vllm_recover.kv import adoption, rows
from vllm_recover.kv.pools import Pools
from vllm_recover.kv.recorder import Recorder

BorrowTable = Callable[[int, Mapping[str, Any]], KvTable]  # given the rows and the columns


class Takeover:
    def __init__(self, scheduler: Scheduler, pools: Pools) -> None:
        self.recorder: Recorder | None = None
        self._scheduler: Scheduler = scheduler
        self._pools = pools
        self._phases: dict[str, float] = {}

    def without_keeping(self, timeout: float) -> Promotion:
        with self._timed("back_kv"):
            self._pools.map(timeout)
            self._pools.zero()
        return Promotion(self._phases)

    def keeping(self, timeout: float, verdict: KvVerdict, borrow_table: BorrowTable) -> Promotion:
        manager = self._scheduler.kv_cache_manager
        block_count = manager.block_pool.num_gpu_blocks
        if obstacle := _obstacle(self._scheduler.vllm_config):
            borrow_table(block_count, {}).start_anew({}, lambda: None)  # lest a successor trust it
            return Promotion(self.without_keeping(timeout).phases, why_none_kept=obstacle)

        why_none_kept = None
        with self._timed("back_kv"):
            pools = self._describe(self._pools.map(timeout))
            blocks = rows.BlockRows(borrow_table(block_count, rows.columns()))
            if verdict is not KvVerdict.EMPTY and not blocks.table.is_about(pools):
                why_none_kept = OTHER_PAGES
                verdict = KvVerdict.EMPTY
            if verdict is KvVerdict.EMPTY:
                blocks.table.start_anew(pools, lambda: self._begin_with_nothing(blocks))
        if verdict is KvVerdict.VERIFY:
            with self._timed("verify_kv"):
                adoption.discard_damage(blocks, self._pools)
        with self._timed("adopt_kv"):
            blocks.restore_first_hash()
            kept_tokens = adoption.adopt(blocks, manager)
            self.recorder = Recorder(self._scheduler, blocks, self._pools)
        return Promotion(self._phases, kept_tokens, why_none_kept)

    def _begin_with_nothing(self, blocks: rows.BlockRows) -> None:
        self._pools.zero()
        blocks.save_first_hash()

    def _describe(self, mapped: list[object]) -> dict[str, object]:
        config: VllmConfig = self._scheduler.vllm_config
        cache = config.cache_config
        return {
            "ranks": mapped,
            "vllm": vllm_version,
            "dtypes": [str(config.model_config.dtype), cache.cache_dtype],
            "block sizes": self._scheduler.kv_cache_manager.coordinator.group_block_sizes,
            "hashes": [cache.prefix_caching_hash_algo, config.num_hash_lookahead_tokens],
        }

    @contextmanager
    def _timed(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._phases[phase] = time.perf_counter() - began


def _obstacle(config: VllmConfig) -> str | None:
    if config.model_config.attn_type == "encoder_only":
        return "an encoder has no KV cache"
    if not config.cache_config.enable_prefix_caching:
        return "prefix caching is off, and this model cannot have it for each request alone"
    if config.cache_config.use_replayssm:
        return "ReplaySSM keeps a part of each block's state outside the KV cache"
    if config.aux_output_config.enabled:
        return "the routed experts of each block are kept outside the KV cache"
    return None
