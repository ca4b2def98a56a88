"""What recording the KV cache adds to vLLM's scheduler, and how long adopting it takes.

Runs the real asynchronous scheduler with no model, so the workers' checksums are not in it. Times
are this thread's CPU time. Exits with status 1 if a target is missed.
"""

import argparse
import gc
import random
import sys
import time
from collections import deque
from statistics import median

import numpy as np

from harness.vllm_scheduler import Lender, NoPools, make_request, make_scheduler, output_of
from llm_recover.contract.kv import KvVerdict
from llm_recover.engine.kv.table import SEALED
from vllm_recover.kv.rows import BlockRows
from vllm_recover.kv.takeover import Takeover

MAX_SHARE_OF_SCHEDULER = 0.01
MAX_ADOPTION_SECONDS = 0.1

BLOCK, BLOCKS, STREAMS, STEP_TOKENS = 16, 100_000, 55, 8192
PROMPT_TOKENS, OUTPUT_TOKENS = range(500, 4000), range(200, 1000)
STEPS, ADOPTIONS = 6000, 7


def new_scheduler():
    options = {"max_num_batched_tokens": STEP_TOKENS, "max_num_seqs": 64, "async_scheduling": True}
    return make_scheduler(BLOCKS, BLOCK, **options)


def full_table() -> Lender:
    """Every block is sealed, and they were last used in no order."""
    lender = Lender()
    Takeover(new_scheduler(), NoPools()).keeping(0, KvVerdict.EMPTY, lender)
    rows, chance = BlockRows(lender.table), random.Random(0)
    rows.keys[1:] = [chance.randbytes(32) + bytes(4) for _ in range(1, BLOCKS)]
    rows.used[:] = np.arange(BLOCKS) // 256 * 7919 % 401
    rows.tokens[:] = (np.arange(BLOCKS) % 256 + 1) * BLOCK
    rows.checksums[:] = 1
    lender.table.state[1:] = SEALED
    return lender


def adoption_seconds(lender: Lender) -> float:
    takeover = Takeover(new_scheduler(), NoPools())
    gc.freeze()  # as vLLM has by then
    began = time.thread_time()
    promotion = takeover.keeping(0, KvVerdict.KEEP, lender)
    seconds = time.thread_time() - began
    assert promotion.kept_tokens == (BLOCKS - 1) * BLOCK
    return seconds


class Load:
    """A constant number of streams, on a pool in which each new block evicts an old one."""

    def __init__(self, is_recorded: bool) -> None:
        self.seconds = 0.0
        self._scheduler = new_scheduler()
        self._chance = random.Random(0)
        self._in_flight = deque()
        Takeover(self._scheduler, NoPools()).keeping(0, KvVerdict.KEEP, full_table())
        if not is_recorded:
            remove_recorder(self._scheduler)

    def step(self) -> None:
        scheduler, chance = self._scheduler, self._chance
        while len(scheduler.requests) < STREAMS:
            name = str(chance.getrandbits(64))
            prompt = [chance.randrange(40_000)] * chance.choice(PROMPT_TOKENS)
            scheduler.add_request(make_request(name, prompt, chance.choice(OUTPUT_TOKENS), BLOCK))
        began = time.thread_time()
        step = scheduler.schedule()
        seconds = time.thread_time() - began
        sampled = {
            name: [] if scheduler.requests[name].is_prefill_chunk else [1]
            for name in step.num_scheduled_tokens
        }
        self._in_flight.append((step, output_of(sampled)))
        if len(self._in_flight) > 1:
            began = time.thread_time()
            scheduler.update_from_output(*self._in_flight.popleft())
            seconds += time.thread_time() - began
        self.seconds += seconds


def remove_recorder(scheduler) -> None:
    pool = scheduler.kv_cache_manager.block_pool
    for owner in (scheduler, pool, pool.cached_block_hash_to_block):
        for name in [name for name in vars(owner) if callable(getattr(type(owner), name, None))]:
            delattr(owner, name)


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    lender = full_table()
    adoption = median(adoption_seconds(lender) for _ in range(ADOPTIONS))
    print(f"adopting {BLOCKS - 1:,} blocks: {adoption * 1e3:.0f} ms")

    stock, recorded = Load(is_recorded=False), Load(is_recorded=True)
    gc.freeze()
    for number in range(STEPS):  # in turns, so that both meet the same noise
        for load in (stock, recorded)[:: 1 if number % 2 else -1]:
            load.step()
    stock_step, recorded_step = (load.seconds / STEPS for load in (stock, recorded))
    share = recorded_step / stock_step - 1
    print(
        f"a step: {stock_step * 1e6:.1f} µs, recorded {recorded_step * 1e6:.1f} µs ({share:+.1%})"
    )
    return int(adoption > MAX_ADOPTION_SECONDS or share > MAX_SHARE_OF_SCHEDULER)


if __name__ == "__main__":
    sys.exit(main())
