"""Deadlines across a pause, and watches that fail, on a virtual clock."""

import asyncio

import async_solipsism
import pytest

from llm_recover.contract import control
from llm_recover.contract.plugin import Endpoint
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.system import tasks
from llm_recover.system.waiting import running_timeout
from tests.policy.world.engines import FakeEngine


def run(work):
    with asyncio.Runner(loop_factory=async_solipsism.EventLoop) as runner:
        return runner.run(work)


def pause(seconds):
    """The clock moves on, and nothing runs meanwhile."""
    asyncio.get_running_loop()._selector.clock.advance(seconds)


@pytest.mark.parametrize(("paused", "expected"), [(0, 100), (1000, 1095)])
def test_a_pause_costs_a_deadline_one_tick_at_most(paused, expected):
    async def wait():
        with pytest.raises(TimeoutError):  # noqa: PT012
            async with running_timeout(100):
                await asyncio.sleep(5)
                pause(paused)
                await asyncio.Event().wait()
        return asyncio.get_running_loop().time()

    assert run(wait()) == pytest.approx(expected)


def test_an_engine_outlasts_a_pause_in_its_start_and_in_a_command():
    class Observer:
        def engine_failed(self, _engine, _cause, reason):
            failures.append(reason)

    async def slow_command():
        await asyncio.sleep(1)
        pause(1000)
        await asyncio.sleep(1)
        return "done"

    async def live():
        assignment = control.Assignment(
            "e1",
            "http.sock",
            Endpoint("", 0),
            [],
            60,
            0,
            None,
            [],
            False,
            False,
            False,
            True,
            0,
            "",
        )
        engine = EngineHandle(assignment, "cold", FakeEngine(None, "e1", None), 60, Observer())
        assert await engine.require(slow_command(), "answer", 60) == "done"
        assert failures == []
        await asyncio.sleep(60)

    failures = []
    run(live())
    assert failures == ["it did not start within 60 s"]


def test_a_watch_that_fails_is_logged_and_started_again(caplog):
    outcomes = [OSError("first"), KeyError("second")]

    async def watch():
        if outcomes:
            raise outcomes.pop(0)

    async def live():
        await tasks.keep_running("watching", watch)

    run(live())
    assert [type(record.exc_info[1]) for record in caplog.records] == [OSError, KeyError]
