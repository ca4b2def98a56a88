"""The only way to start background work, so that none can die unseen.

Work either must not fail (`spawn`, `must_not_fail`), or is started again (`keep_running`). What
the former's failure means is for the program to say, with `on_fatal_error`.
"""

import asyncio
import logging
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

_IS_FATAL = "llm_recover_is_fatal"  # in the context that a loop's exception handler gets
_FIRST_PAUSE_SECONDS = 0.5
_LONGEST_PAUSE_SECONDS = 30

_running: set[asyncio.Task[Any]] = set()  # a loop keeps only weak references

_Result = TypeVar("_Result")


def _report_fatal(error: BaseException | None) -> None:
    context = {"message": "background work failed", "exception": error, _IS_FATAL: True}
    asyncio.get_running_loop().call_exception_handler(context)


def spawn(
    work: Coroutine[Any, Any, _Result], on_error: Callable[[BaseException], None] = _report_fatal
) -> asyncio.Task[_Result]:
    def finish(task: asyncio.Task[_Result]) -> None:
        _running.remove(task)
        if not task.cancelled() and (error := task.exception()):
            on_error(error)

    task = asyncio.create_task(work)  # noqa: TID251
    _running.add(task)
    task.add_done_callback(finish)
    return task


def keep_running(what: str, work: Callable[[], Awaitable[None]]) -> asyncio.Task[None]:
    """For a watch that keeps no state of its own, and so can begin again after any error."""

    async def run() -> None:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            try:
                return await work()
            except Exception:
                logger.exception("%s failed; starting it again in %g s", what, pause)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    return spawn(run())


async def cancel(task: asyncio.Future[Any]) -> None:
    task.cancel()
    await asyncio.wait([task])


@contextmanager
def must_not_fail() -> Iterator[None]:
    """For a callback, or for a part of a task whose other errors are only logged."""
    try:
        yield
    except Exception as error:
        _report_fatal(error)


@contextmanager
def on_fatal_error(end: Callable[[], None]) -> Iterator[None]:
    """Log each fatal error and call `end` on this loop. Every error in a thread is fatal."""
    loop = asyncio.get_running_loop()

    def handle(_: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
        is_fatal = context.pop(_IS_FATAL, False)
        loop.default_exception_handler(context)
        if is_fatal:  # libraries also report here what a client has done to one connection
            end()

    def handle_in_thread(failure: threading.ExceptHookArgs) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_report_fatal, failure.exc_value)

    previous_hook = threading.excepthook
    threading.excepthook = handle_in_thread
    loop.set_exception_handler(handle)
    try:
        yield
    finally:
        loop.set_exception_handler(None)
        threading.excepthook = previous_hook
