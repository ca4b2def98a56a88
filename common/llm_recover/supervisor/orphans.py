"""Reaps the processes whose parents have died, as process 1 would."""

import asyncio
import os
from collections.abc import Callable, Collection
from contextlib import suppress

import psutil

from llm_recover.system import libc, scarcity

_REAP_INTERVAL_SECONDS = 2


def adopt_orphans() -> None:
    """A dead engine's children become ours, so that we can reap them."""
    libc.adopt_orphans()


async def reap_strays(leaders: Callable[[], Collection[int]]) -> None:
    """Orphans of no engine. A child that somebody waits for is gone by the next look."""
    seen: set[int] = set()
    while True:
        await asyncio.sleep(_REAP_INTERVAL_SECONDS)
        zombies = await scarcity.retry_in_thread(_zombie_children)
        for pid in (zombies & seen).difference(leaders()):
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        seen = zombies


def _zombie_children() -> set[int]:
    zombies = set()
    with suppress(ChildProcessError):
        if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            for child in psutil.Process().children():
                with suppress(psutil.Error):
                    if child.status() == psutil.STATUS_ZOMBIE:
                        zombies.add(child.pid)
    return zombies
