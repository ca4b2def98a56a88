"""The supervisor's background work."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Hashable
from typing import Any

from llm_recover.system import tasks

logger = logging.getLogger(__name__)


class Tasks:
    """An unexpected error in one is fatal: the policy would wait for ever for its event."""

    def __init__(self, on_error: Callable[[], None]) -> None:
        self._on_error = on_error
        self._running: dict[asyncio.Task[None], str | None] = {}
        self._timers: dict[Hashable, asyncio.TimerHandle] = {}

    @property
    def subjects(self) -> set[str]:
        """The engines that any work is on."""
        return {engine for engine in self._running.values() if engine}

    def spawn(self, work: Coroutine[Any, Any, None], engine: str | None = None) -> None:
        task = tasks.spawn(work, self._failed)
        self._running[task] = engine
        task.add_done_callback(self._running.pop)

    def later(self, name: Hashable, seconds: float, callback: Callable[[], None]) -> None:
        """Replaces any earlier timer of that name."""
        if name in self._timers:
            self._timers[name].cancel()
        guarded = tasks.must_not_fail()(callback)
        self._timers[name] = asyncio.get_running_loop().call_later(seconds, guarded)

    async def cancel_work_on(self, engine: str) -> None:
        for task in [task for task, subject in self._running.items() if subject == engine]:
            await tasks.cancel(task)

    async def finish(self) -> None:
        while self._running:
            await asyncio.wait(self._running)

    def _failed(self, error: BaseException) -> None:
        logger.error("the supervisor failed", exc_info=error)
        self._on_error()
