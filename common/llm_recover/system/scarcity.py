"""Outlasts a lack of file descriptors, which says nothing about whatever was being done."""

import asyncio
import errno
import logging
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import ParamSpec, TypeVar

from llm_recover.system import tasks

logger = logging.getLogger(__name__)

_SPARE = 32  # enough to start any one program
_LOOK_SECONDS = 0.1
# Work that fails again and again with some to spare needs more than the limit allows.
_ATTEMPTS = 10

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_is_short = False  # so that the log has one line for a shortage, however many wait


def is_for_descriptors(error: BaseException | None) -> bool:
    """Whether their lack is this error or its cause."""
    while error:
        if isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE):
            return True
        error = error.__cause__
    return False


async def until_spare() -> None:
    while not has_spare():
        await asyncio.sleep(_LOOK_SECONDS)


async def retry(attempt: Callable[[], Awaitable[_Result]]) -> _Result:
    """Repeat `attempt`, which must undo itself when it fails, once there are descriptors."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return await attempt()
        except Exception as error:
            if not is_for_descriptors(error):
                raise
        await until_spare()
    return await attempt()


async def retry_call(
    call: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    async def attempt() -> _Result:
        return call(*args, **kwargs)

    return await retry(attempt)


async def retry_in_thread(
    call: Callable[_Arguments, _Result], *args: _Arguments.args, **kwargs: _Arguments.kwargs
) -> _Result:
    return await retry(lambda: asyncio.to_thread(call, *args, **kwargs))


def retry_blocking(call: Callable[[], _Result]) -> _Result:
    """For a thread that nobody waits for."""
    for _ in range(_ATTEMPTS - 1):
        try:
            return call()
        except OSError as error:
            if not is_for_descriptors(error):
                raise
        while not has_spare():
            time.sleep(_LOOK_SECONDS)
    return call()


def remove_tree(path: Path) -> None:
    """Now, or else in the background once there are descriptors. Any other error is ignored."""

    async def remove_later() -> None:
        with suppress(OSError):
            await retry_call(shutil.rmtree, path)

    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        tasks.spawn(remove_later())


def has_spare() -> bool:
    global _is_short
    was_short = _is_short
    try:
        with ExitStack() as opened:
            for _ in range(_SPARE):
                opened.callback(os.close, os.eventfd(0))
    except OSError as error:
        if not is_for_descriptors(error):
            raise
        _is_short = True
        if not was_short:
            logger.warning("out of file descriptors, so some work waits; check `ulimit -n`")
        return False
    _is_short = False
    if was_short:
        logger.info("file descriptors are free again")
    return True
