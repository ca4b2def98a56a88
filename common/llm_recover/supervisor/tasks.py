"""The supervisor's background work."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

logger = logging.getLogger(__name__)


async def cancel(task: asyncio.Future[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])


class Tasks:
    """An unexpected error in one is fatal: the policy would wait for ever for its event."""

    def __init__(self, on_error: Callable[[], None]) -> None:
        self._on_error = on_error
        self._running: dict[asyncio.Task[None], str | None] = {}
        self._timers: dict[Hashable, asyncio.TimerHandle] = {}

    def spawn(self, work: Coroutine[Any, Any, None], engine: str | None = None) -> None:
        task = asyncio.create_task(work)
        self._running[task] = engine
        task.add_done_callback(self._done)

    def later(self, name: Hashable, seconds: float, callback: Callable[[], None]) -> None:
        """Replaces any earlier timer of that name."""
        if name in self._timers:
            self._timers[name].cancel()
        self._timers[name] = asyncio.get_running_loop().call_later(seconds, callback)

    async def cancel_work_on(self, engine: str) -> None:
        for task in [task for task, subject in self._running.items() if subject == engine]:
            await cancel(task)

    async def finish(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    def _done(self, task: asyncio.Task[None]) -> None:
        del self._running[task]
        if not task.cancelled() and task.exception():
            logger.error("the supervisor failed", exc_info=task.exception())
            self._on_error()
