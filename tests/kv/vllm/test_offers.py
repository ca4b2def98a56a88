"""Blocks that a peer may still read, with vLLM's own scheduler."""

import time

import pytest

from vllm_recover.rank.calls import WorkerCalls

pytestmark = pytest.mark.slow  # importing vLLM is

BLOCKS, BLOCK = 12, 16


class Workers:
    """They note which blocks are zeroed."""

    def __init__(self, pages):
        self.zeroed = set()
        self._pages = pages

    def collective_rpc(self, method, args=()):
        if method == WorkerCalls.recover_zero_kv.__name__:
            self.zeroed |= set(range(BLOCKS))
        elif method == WorkerCalls.recover_zero_all_but.__name__:
            self.zeroed |= set(range(BLOCKS)) - set(args[0])
        return [self._pages]


class Engine:
    """It empties the cache as it begins, and offers the blocks of each request that ends."""

    def __init__(self, lender, pages="the same", lease=30):
        from harness.vllm_scheduler import make_scheduler
        from vllm_recover.kv import exposure

        self.scheduler = make_scheduler(BLOCKS, BLOCK)
        self.scheduler._connector_finished = lambda request: (True, {"remote_block_ids": []})
        self.workers = Workers(pages)
        pools = exposure.ExposedPools(self.workers, lender(BLOCKS, exposure.COLUMNS))
        pools.map(0)
        pools.zero()
        exposure.Exposure(self.scheduler, pools, lease)

    def prefill(self, name, tokens):
        """Its blocks, or none if there is no room."""
        from harness.vllm_scheduler import make_request, output_of

        request = make_request(name, [len(name)] * tokens, 1, BLOCK)
        self.scheduler.add_request(request)
        step = self.scheduler.schedule()
        if not step.scheduled_new_reqs:
            return set()
        self.scheduler.update_from_output(step, output_of({name: [1]}))
        return set(step.scheduled_new_reqs[0].block_ids[0])

    def hear_that_it_was_read(self, name):
        self.scheduler._free_blocks(self.scheduler.requests[name])


def test_they_are_neither_zeroed_nor_handed_out_until_the_lease_ends(lender, monkeypatch):
    first = Engine(lender)
    offered = first.prefill("offered", 3 * BLOCK + 1)
    first.prefill("read", 2 * BLOCK)
    first.hear_that_it_was_read("read")
    assert len(offered) == 4

    Engine(lender)  # which dies at once
    third = Engine(lender)
    assert third.workers.zeroed == set(range(BLOCKS)) - offered
    assert third.prefill("the rest", 7 * BLOCK) == set(range(1, BLOCKS)) - offered
    assert not third.prefill("another one", 4 * BLOCK)

    third.workers.zeroed.clear()
    later = time.monotonic() + 31
    monkeypatch.setattr(time, "monotonic", lambda: later)
    step = third.scheduler.schedule()
    assert third.workers.zeroed == offered
    assert set(step.scheduled_new_reqs[0].block_ids[0]) == offered


@pytest.mark.parametrize(("pages", "spared"), [("the same", 2), ("fresh", 0)])
def test_offers_concern_only_the_pages_that_they_were_made_for(lender, pages, spared):
    Engine(lender).prefill("offered", 2 * BLOCK)
    assert len(Engine(lender, pages).workers.zeroed) == BLOCKS - spared
