"""Work that no request waits for."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any

from llm_recover.system import tasks
from llm_recover.system.tracebacks import without_message

logger = logging.getLogger(__name__)


class Background:
    """The gateway can do without a task that fails. That is logged."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[None]] = set()

    def start(self, work: Coroutine[Any, Any, None]) -> None:
        task = tasks.spawn(work, _log)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.remove)

    def cancel(self) -> None:
        for task in self._tasks:
            task.cancel()


def _log(error: BaseException) -> None:
    logger.error("a task of the gateway failed with %s", without_message(error))
