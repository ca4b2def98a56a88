"""Waiting for whichever of several things happens first."""

import asyncio
from collections.abc import Awaitable


async def first_of(*awaitables: Awaitable[object], timeout: float | None = None) -> None:
    """Wait until one of them ends or `timeout` passes. Then cancel the rest, and let them unwind.

    If one has raised, so does this. To learn which one ended, pass a task and ask it afterwards.
    """
    tasks = [asyncio.ensure_future(awaitable) for awaitable in awaitables]
    try:
        await asyncio.wait(tasks, timeout=timeout, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in tasks:
        if not task.cancelled():
            task.result()
