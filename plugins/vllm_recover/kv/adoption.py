"""Fills an empty prefix cache from the table. A kill at any line leaves the table true."""

import time

import numpy as np
from numpy.typing import NDArray
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_manager import KVCacheManager

from vllm_recover.kv.pools import Pools
from vllm_recover.kv.rows import IN_USE, BlockRows


def discard_damage(rows: BlockRows, pools: Pools) -> None:
    """Leaves only the blocks that match their checksums. A NaN in any other could pass a mask."""
    rows.withdraw(rows.sealed_without_checksum())
    sealed = rows.sealed()
    if not len(sealed):
        pools.zero()
        return
    found = pools.start_checksums(sealed.tolist())()
    rows.withdraw(sealed[found != rows.checksums[sealed]])
    pools.zero_all_but(rows.sealed().tolist())


def adopt(rows: BlockRows, manager: KVCacheManager) -> int:
    """Returns the tokens that are cached now, in the KV cache group that has the most."""
    kept = _in_order_of_eviction(rows)
    rows.used[kept[rows.used[kept] == IN_USE]] = time.time_ns()
    _fill(manager.block_pool, rows, kept)
    block_sizes = manager.coordinator.group_block_sizes
    blocks_by_group = np.bincount(rows.groups_of(kept), minlength=len(block_sizes))
    return int(max(blocks_by_group * block_sizes))


def _in_order_of_eviction(rows: BlockRows) -> NDArray[np.intp]:
    """The least recently used first, and of those the deepest. So running streams come last."""
    sealed = rows.sealed()
    order: NDArray[np.intp] = np.lexsort((-rows.tokens[sealed], rows.used[sealed]))
    return sealed[order]


def _fill(pool: BlockPool, rows: BlockRows, kept: NDArray[np.intp]) -> None:
    cached = [pool.blocks[block_id] for block_id in kept.tolist()]
    keys = rows.keys[kept].tolist()
    insert = pool.cached_block_hash_to_block.insert
    unqueue = pool.free_block_queue.remove
    for block, key, tokens in zip(cached, keys, rows.tokens[kept].tolist(), strict=True):
        block.block_hash = key
        block.block_hash_num_tokens = tokens
        insert(key, block)
        unqueue(block)
    pool.free_block_queue.append_n(cached)
