"""Who is refused when requests crash engines, and what it costs. Time is simulated."""

import asyncio
import random

import async_solipsism
import pytest

from llm_recover.gateway.poison import inquiry
from llm_recover.policy.parts.back_off import MAX_CRASHES
from llm_recover.policy.poison.origin import Failure, Origin
from llm_recover.policy.poison.suspicion import MAX_STRIKES
from llm_recover.policy.poison.turns import MAX_TURNS
from tests.gateway.simulation import OWN, STEP_SECONDS, Ask, Replica

OUTSIDE = Failure(Origin.OUTSIDE)


@pytest.fixture
def simulate(monkeypatch):
    async def with_replica(story):
        replica = Replica(monkeypatch)
        await story(replica)
        assert not replica._delivery._inquiry.has_strikes  # it has let go of every request
        assert replica.most_crashes_in_a_row < MAX_CRASHES
        await replica.switch.close("the story is over")

    with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
        yield lambda story: runner.run(with_replica(story))


def harmless(chance, count):
    return [
        Ask(chance.choice([2, 10, 60]), chance.uniform(0, 2), has_journal=chance.random() < 0.7)
        for _ in range(count)
    ]


def poison(chance, **more):
    crash_at = chance.choice([0, 2, 8])
    return Ask(30, chance.uniform(0, 2), chance.random() < 0.7, crash_at, **more)


@pytest.mark.parametrize("seed", range(60))
def test_a_poison_costs_three_engines_and_then_none(simulate, seed):
    chance = random.Random(seed)

    @simulate
    async def _(replica):
        others = harmless(chance, chance.choice([0, 3, 16, MAX_TURNS - 1, 200]))
        statuses = await replica.answer(poison(chance, text="bad"), *others)
        assert statuses == [422] + [200] * len(others)
        spent = replica.failures
        assert spent == 3 if len(others) < MAX_TURNS else spent <= 5
        assert await replica.answer(poison(chance, text="bad")) == [422]
        assert replica.failures == spent


@pytest.mark.parametrize("seed", range(30))
def test_however_many_poisons_come_the_harmless_are_answered(simulate, seed):
    chance = random.Random(seed)

    @simulate
    async def _(replica):
        poisons = [poison(chance) for _ in range(chance.choice([2, 10, 50]))]
        for late in poisons[::2]:
            late.arrival = chance.uniform(0, 20)
        others = harmless(chance, chance.choice([3, 16, 100]))
        await replica.answer(*poisons, *others)
        assert {ask.status for ask in others} == {200}
        assert {ask.status for ask in poisons} == {422}
        assert replica.failures <= 3 * len(poisons) + len(others) // MAX_TURNS


def test_a_conviction_holds_for_one_caller_and_for_an_hour(simulate):
    @simulate
    async def _(replica):
        async def engines_spent(key):
            before = replica.failures
            assert await replica.answer(Ask(5, crash_at=0, text="bad", key=key)) == [422]
            return replica.failures - before

        assert [await engines_spent(key) for key in (b"one", b"one", b"two")] == [3, 0, 3]
        await asyncio.sleep(inquiry.REMEMBERED_SECONDS)
        assert await engines_spent(b"one") == 3


def test_copies_of_a_poison_that_come_together_cost_no_more_than_one(simulate):
    @simulate
    async def _(replica):
        copies = [Ask(5, crash_at=0, text="bad") for _ in range(10)]
        assert await replica.answer(*copies) == [422] * 10
        assert replica.failures == 3


def test_a_request_that_the_error_names_costs_two_engines(simulate):
    @simulate
    async def _(replica):
        statuses = await replica.answer(Ask(5, 1, crash_at=0, is_named=True), Ask(50), Ask(50))
        assert (statuses, replica.failures) == ([422, 200, 200], 2)


@pytest.mark.parametrize("origin", [Origin.OUTSIDE, Origin.HARDWARE])
def test_failures_that_are_not_the_engines_own_refuse_and_delay_nobody(simulate, origin):
    @simulate
    async def _(replica):
        asks = [Ask(60, has_journal=False) for _ in range(16)] + [Ask(300)]
        kills = replica.fail_at(Failure(origin), *[1] * 20)
        _, statuses = await asyncio.gather(kills, replica.answer(*asks))
        assert (set(statuses), replica.failures) == ({200}, 20)
        assert max(ask.ended_at for ask in asks[:16]) < 20.5 + 60 * STEP_SECONDS


@pytest.mark.parametrize("pause", [0.25, 1])
def test_two_failures_that_no_request_caused_refuse_nobody(simulate, pause):
    @simulate
    async def _(replica):
        asks = [Ask(30, has_journal=has_journal) for has_journal in [False, True] * 50]
        _, statuses = await asyncio.gather(
            replica.fail_at(OWN, pause, pause), replica.answer(*asks)
        )
        assert (set(statuses), replica.failures) == ({200}, 2)


@pytest.mark.parametrize(("pause", "status"), [(1, 503), (15, 200)])
def test_a_stream_that_progresses_between_failures_is_never_convicted(simulate, pause, status):
    @simulate
    async def _(replica):
        failures = replica.fail_at(OWN, *[pause] * (MAX_STRIKES + 2))
        assert (await asyncio.gather(failures, replica.answer(Ask(3000))))[1] == [status]


def test_a_request_that_harms_only_engines_that_resume_it_may_be_sent_anew(simulate):
    @simulate
    async def _(replica):
        def ask():
            return Ask(30, crash_at=10, if_resumed=True, text="same")

        _, statuses = await asyncio.gather(replica.fail_at(OUTSIDE, 0.5), replica.answer(ask()))
        assert statuses == [503]
        assert await replica.answer(ask()) == [200]


def test_failures_of_unknown_origin_convict_nobody(simulate):
    @simulate
    async def _(replica):
        bad = Ask(5, 0.5, crash_at=0, failure=Failure(Origin.UNKNOWN))
        assert await replica.answer(bad, Ask(40), Ask(40, has_journal=False)) == [503, 200, 200]
        assert replica.failures == MAX_STRIKES


@pytest.mark.parametrize("retry_after", [0, 1])
def test_a_poison_whose_client_gives_up_in_each_recovery_is_still_found(simulate, retry_after):
    @simulate
    async def _(replica):
        async def impatient():
            await asyncio.sleep(0.001)  # among suspects that came together, the order is by chance
            for _ in range(10):
                try:
                    async with asyncio.timeout(0.18):
                        return await replica.answer(Ask(5, crash_at=0, text="bad"))
                except TimeoutError:
                    await asyncio.sleep(retry_after)
            return None

        others = replica.answer(Ask(100), Ask(100, has_journal=False))
        assert await asyncio.gather(others, impatient()) == [[200, 200], [422]]
        assert replica.failures == 3


def test_equal_requests_that_are_aborted_do_not_add_up_their_strikes(simulate):
    @simulate
    async def _(replica):
        for _ in range(2 * MAX_STRIKES):
            ask = Ask(100, text="same")
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(
                    asyncio.gather(replica.fail_at(OWN, 0.5), replica.answer(ask)), 0.9
                )
            assert ask.status is None
