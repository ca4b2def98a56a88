"""Who is refused when requests crash engines. Time is simulated."""

import asyncio
import random
import selectors
from types import SimpleNamespace

import pytest

from llm_recover.gateway import isolation
from llm_recover.gateway.isolation import MAX_FAILURES, FailureHistory, Suspects


class _NoWaiting(selectors.DefaultSelector):
    """Moves its clock forward instead of sleeping."""

    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "every request waits for ever"
        self.now += timeout
        return []


class Engines:
    """Each fails at once when asked to, and the next serves a moment later."""

    def __init__(self):
        self.failures = 0
        self._start_next()

    def _start_next(self):
        self.suspects = Suspects()
        self.failed = asyncio.Event()

    def fail(self):
        self.suspects.engine_failed()
        self.failed.set()
        self.failures += 1
        self._start_next()

    async def serve(self, arrival, steps, is_stream=False, crash_at=()):
        """Whether it was answered. A step takes 0.1 s, and a stream keeps those that it took."""
        await asyncio.sleep(arrival)
        history = FailureHistory(arrived_at=arrival)
        done = 0
        for _ in range(100):
            suspects = self.suspects
            failed = self.failed
            await suspects.wait_for_turn(history)
            if not failed.is_set():
                if not is_stream:
                    done = 0
                while done < steps and not await self._fails_in_step(failed, done in crash_at):
                    done += 1
                    if is_stream:
                        suspects.saw_output(history)
                if done == steps:
                    suspects.leave(history)
                    return True
                suspects.count_failure(history)
                if suspects.must_refuse(history):
                    return False
            await asyncio.sleep(0.01)
        raise AssertionError("it is sent again and again")

    async def _fails_in_step(self, failed, crashes):
        try:
            async with asyncio.timeout(0.1):
                await failed.wait()
        except TimeoutError:
            if crashes and not failed.is_set():
                self.fail()
        return failed.is_set()


@pytest.fixture
def simulate(monkeypatch):
    clock = _NoWaiting()
    loop = asyncio.SelectorEventLoop(clock)
    loop.time = lambda: clock.now
    monkeypatch.setattr(isolation, "time", SimpleNamespace(monotonic=loop.time))

    async def together(calls):
        return await asyncio.gather(*calls)

    yield lambda *calls: loop.run_until_complete(together(calls))
    loop.close()


@pytest.mark.parametrize("seed", range(60))
def test_only_the_request_that_crashes_engines_is_refused(simulate, seed):
    chance = random.Random(seed)
    engines = Engines()
    neighbours = [
        engines.serve(chance.uniform(0, 2), chance.choice([2, 10, 60]), chance.random() < 0.5)
        for _ in range(chance.choice([0, 3, 32, 200]))
    ]
    crashing = engines.serve(1, 30, chance.random() < 0.5, crash_at=[chance.choice([0, 8])])
    crashing_is_answered, *neighbours_are_answered = simulate(crashing, *neighbours)
    assert not crashing_is_answered
    assert all(neighbours_are_answered)
    assert 3 <= engines.failures <= (6 if neighbours else 3)


@pytest.mark.parametrize("pause", [0.05, 1])
def test_two_failures_that_no_request_caused_refuse_nobody(simulate, pause):
    engines = Engines()

    async def fail_twice():
        for _ in range(2):
            await asyncio.sleep(pause)
            engines.fail()

    requests = [engines.serve(0, 30, is_stream) for is_stream in [False, True] * 50]
    _, *are_answered = simulate(fail_twice(), *requests)
    assert engines.failures == 2
    assert all(are_answered)


@pytest.mark.parametrize(("pause", "is_answered"), [(1, False), (70, True)])
def test_output_between_failures_clears_a_stream_only_if_they_are_rare(
    simulate, pause, is_answered
):
    engines = Engines()

    async def fail_often():
        for _ in range(MAX_FAILURES + 2):
            await asyncio.sleep(pause)
            engines.fail()

    assert simulate(engines.serve(0, 7000, is_stream=True), fail_often())[0] is is_answered
