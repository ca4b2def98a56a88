"""After a failover the resumed requests go first, or a new one could evict their KV blocks."""

import asyncio
from collections.abc import Hashable, Iterable

LONGEST_SECONDS = 2


class HeadStart:
    """It lasts until each resumed request has had output, or has ended."""

    def __init__(self) -> None:
        self._resumed: set[Hashable] = set()
        self._is_over = asyncio.Event()
        self._is_over.set()

    def begin(self, resumed: Iterable[Hashable]) -> None:
        self._resumed = set(resumed)
        if self._resumed:
            self._is_over.clear()
            asyncio.get_running_loop().call_later(LONGEST_SECONDS, self.end)

    async def wait(self, request: Hashable) -> None:
        if request not in self._resumed:
            await self.until_over()

    async def until_over(self) -> None:
        await self._is_over.wait()

    def has_had_its_turn(self, request: Hashable) -> None:
        if request in self._resumed:
            self._resumed.remove(request)
            if not self._resumed:
                self.end()

    def end(self) -> None:
        self._resumed = set()
        self._is_over.set()
