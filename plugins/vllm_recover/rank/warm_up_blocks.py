"""The warm-up blocks: the first KV blocks, which alone have pages while a shadow proves itself."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from llm_recover.errors import RecoverError
from vllm_recover.patching import wrap

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
    from vllm.v1.core.kv_cache_utils import FreeKVCacheBlockQueue
    from vllm.v1.kv_cache_interface import KVCacheGroup
    from vllm.v1.request import Request

# Enough for the warm-up requests and the canary.
WARM_UP_TOKENS = 512
# vLLM keeps block 0 for padding, and gives it to no request.
NULL_BLOCKS = 1


def count_blocks(groups: Sequence[KVCacheGroup], config: VllmConfig) -> int:
    """For one request of `WARM_UP_TOKENS` and its drafts, by each group's own account."""
    short = copy.copy(config)
    short.model_config = copy.copy(config.model_config)
    short.model_config.max_model_len = WARM_UP_TOKENS + config.num_lookahead_tokens
    per_request = sum(group.max_allocated_blocks_per_request(short) for group in groups)
    spare = len(groups)  # a partly filled block is copied before it is extended
    return int(per_request + spare + NULL_BLOCKS)


class WarmUpLimit:
    """Keeps a scheduler's block manager to the first `blocks`, until `lift`."""

    def __init__(self, manager: KVCacheManager, blocks: int) -> None:
        self._manager: KVCacheManager = manager
        self._free: FreeKVCacheBlockQueue = manager.block_pool.free_block_queue
        self._withheld = [b for b in self._free.get_all_free_blocks() if b.block_id >= blocks]
        for block in self._withheld:
            self._free.remove(block)
        self._usable_blocks = self._free.num_free_blocks
        wrap(manager, "allocate_slots", self._allocate_or_fail)

    def lift(self) -> None:
        del self._manager.allocate_slots
        self._free.append_n(self._withheld)

    def _allocate_or_fail(
        self,
        original: Callable[..., KVCacheBlocks | None],
        request: Request,
        *args: object,
        **kwargs: object,
    ) -> KVCacheBlocks | None:
        """The scheduler would let a request wait for blocks that nobody is going to free."""
        blocks = original(request, *args, **kwargs)
        if blocks is None and self._free.num_free_blocks == self._usable_blocks:
            raise RecoverError(
                f"a warm-up request of {request.num_tokens} tokens does not fit in the "
                f"{self._usable_blocks} KV blocks that a shadow has before its promotion"
            )
        return blocks
