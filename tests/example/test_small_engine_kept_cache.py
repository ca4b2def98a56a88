"""The small engine's table of blocks, in this process: one scheduler ends and the next goes on."""

import asyncio
import dataclasses
import mmap
import random
from contextlib import asynccontextmanager

import pytest
import torch

from llm_recover.engine.kv.table import SEALED, KvTable, size_of
from small_engine.cache import BLOCK, plan_cache
from small_engine.generation import generate
from small_engine.recover.kept import COLUMNS, KeptCache
from small_engine.scheduler import Scheduler
from small_engine.slots import Slots
from small_engine.step import Step
from tests.example.test_small_engine import assert_same_tokens, collect, greedy, recipe_of

pytestmark = pytest.mark.slow

SLOTS = range(1, 4)
NAN = float("nan")


def prompt(length, seed=0):
    return random.Random(seed).choices(range(90), k=length)


class KilledError(Exception):
    pass


class Pool:
    """What outlives an engine."""

    def __init__(self, recipe, model):
        layout = dataclasses.replace(plan_cache(recipe, None), slots=SLOTS.stop)
        self.cache = layout.view(torch.zeros(layout.nbytes, dtype=torch.uint8)).fill_(NAN)
        self.table = KvTable(mmap.mmap(-1, size_of(layout.blocks, COLUMNS)), layout.blocks, COLUMNS)
        self.kept = KeptCache(self.cache, self.table)
        self.step = Step(model, self.cache)
        self.steps = 0

    async def answers(self, *jobs, killed_in_step=None):
        """Of a new engine. A killed one leaves NaN wherever its last step was to write."""
        self.steps = 0

        def step(rows):
            self.steps += 1
            self.kept.before_step(rows)
            if self.steps == killed_in_step:
                for row in rows:
                    self.cache[:, :, row.slot, row.positions] = NAN
                raise KilledError
            return self.step(rows)

        scheduler = Scheduler(step, Slots(()))
        scheduler.slots.reset(SLOTS, self.kept.holding())
        async with stepping(scheduler) as group:
            tasks = [group.create_task(collect(generate(scheduler, job))) for job in jobs]
            return await asyncio.gather(*tasks)


@asynccontextmanager
async def stepping(scheduler):
    async with asyncio.TaskGroup() as group:
        running = group.create_task(scheduler.run())
        yield group
        running.cancel()


@pytest.fixture(scope="module")
def new_pool():
    recipe = recipe_of("seeded:2MiB", "--max-model-len=120")  # not a whole number of blocks
    model = recipe.load()
    return lambda: Pool(recipe, model)


async def test_the_next_engine_computes_only_the_last_blocks(new_pool):
    pool, job = new_pool(), greedy(prompt(100))
    (unbroken,) = await pool.answers(job)
    assert pool.steps == 7 + 5
    assert list(pool.kept.holding().values()) == [job.prompt[: 5 * BLOCK]]
    (again,) = await pool.answers(job)
    assert_same_tokens(again, unbroken)
    assert pool.steps == 2 + 5


async def test_it_reads_the_bytes_that_the_last_engine_left(new_pool):
    pool, job = new_pool(), greedy(prompt(100), 1)
    ((unbroken,),) = await pool.answers(job)
    pool.cache[:, :, :, :BLOCK] *= 2
    ((misled,),) = await pool.answers(job)
    assert abs(misled.logprob - unbroken.logprob) > 1e-2


@pytest.mark.parametrize(("layer", "half", "block"), [(0, 0, 0), (1, 1, 3), (0, 1, 4)])
async def test_a_scribbled_slot_is_kept_up_to_its_first_bad_block(new_pool, layer, half, block):
    pool, jobs = new_pool(), [greedy(prompt(100, seed), 2) for seed in (0, 1)]
    unbroken = await pool.answers(*jobs)
    (slot, tokens), other = pool.kept.holding().items()
    pool.cache[layer, half, slot, block * BLOCK + 9, 0, 5] = NAN
    pool.kept.withdraw_damaged()
    intact = {slot: tokens[: block * BLOCK]} if block else {}
    assert pool.kept.holding() == intact | dict([other])
    for found, expected in zip(await pool.answers(*jobs), unbroken, strict=True):
        assert_same_tokens(found, expected)


async def test_a_request_leaves_the_longer_slot_to_the_one_that_it_belongs_to(new_pool):
    pool, shared = new_pool(), prompt(2 * BLOCK)
    jobs = [greedy(shared + prompt(length, seed=length), 1) for length in (80, 20)]
    await pool.answers(*jobs)
    await pool.answers(*reversed(jobs))
    assert pool.steps == 2


async def test_kills_over_a_full_pool_change_no_answer(new_pool):
    """More requests than slots, whose prompts part at any place."""
    chance, pool, common = random.Random(0), new_pool(), prompt(90)
    prompts = [common[: 15 * number] + prompt(25, seed=number + 1) for number in range(6)]
    jobs = [greedy(tokens, 3) for tokens in prompts]
    unbroken = [(await new_pool().answers(job))[0] for job in jobs]
    kept_blocks = 0
    for _ in range(25):
        with pytest.RaisesGroup(KilledError):
            await pool.answers(*chance.sample(jobs, 4), killed_in_step=chance.randint(1, 6))
        sealed = (pool.table.state == SEALED).sum()
        pool.kept.withdraw_damaged()
        assert (pool.table.state == SEALED).sum() == sealed
        kept_blocks += sealed
        asked = chance.randrange(len(jobs))
        assert_same_tokens(*await pool.answers(jobs[asked]), unbroken[asked])
    assert kept_blocks > 50
