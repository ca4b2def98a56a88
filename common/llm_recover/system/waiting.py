"""Waiting for whichever of several things happens first, and deadlines that outlast a pause.

A process tree may be frozen for any time: by SIGSTOP, `docker pause`, or the migration of its
machine. Whatever it waited for was frozen too, so that time must not count. Our deadlines
therefore run down in ticks, each begun when the last has ended, and a pause costs one at most.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress

TICKS = 10


class Countdown:
    def __init__(self, seconds: float, on_end: Callable[[], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._on_end = on_end
        self._tick_seconds = seconds / TICKS
        self._ticks_left = TICKS
        self._begin_tick()

    @property
    def seconds_left(self) -> float:
        of_this_tick = max(self._tick_ends_at - self._loop.time(), 0)
        return of_this_tick + self._ticks_left * self._tick_seconds

    def cancel(self) -> None:
        self._timer.cancel()

    def _begin_tick(self) -> None:
        self._ticks_left -= 1
        self._tick_ends_at = self._loop.time() + self._tick_seconds
        then = self._begin_tick if self._ticks_left else self._on_end
        self._timer = self._loop.call_later(self._tick_seconds, then)


@asynccontextmanager
async def running_timeout(seconds: float) -> AsyncIterator[Countdown]:
    """As `asyncio.timeout`, but it counts only the time for which this process runs."""
    async with asyncio.timeout(None) as timeout:
        countdown = Countdown(seconds, lambda: timeout.reschedule(0))
        try:
            yield countdown
        finally:
            countdown.cancel()


async def running_sleep(seconds: float) -> None:
    for _ in range(TICKS):
        await asyncio.sleep(seconds / TICKS)


async def ends_within(seconds: float, work: Awaitable[object]) -> bool:
    """If it does not, it is cancelled."""
    with suppress(TimeoutError):
        async with running_timeout(seconds):
            await work
            return True
    return False


async def first_of(*awaitables: Awaitable[object], timeout: float | None = None) -> object:
    """Wait until one of them ends or `timeout` passes. Then cancel the rest, and let them unwind.

    If one has raised, so does this. Otherwise it returns the result of the first that has one.
    """
    if timeout is not None:
        awaitables = (*awaitables, running_sleep(timeout))
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]  # noqa: TID251
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    results = [task.result() for task in tasks if not task.cancelled()]
    return results[0] if results else None
