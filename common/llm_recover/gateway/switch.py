"""Gives each request its engine, and holds it while none serves."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from llm_recover.gateway.replies import unavailable
from llm_recover.gateway.upstream import Upstream
from llm_recover.system.waiting import running_timeout


class Switch:
    """It is open after `route_to`, and closed before the first engine and after `close`.

    Otherwise it holds new requests, either with no engine (`hold`) or beside one that is `paused`.
    """

    def __init__(self, hold_limit: int, hold_timeout: float) -> None:
        self._hold_limit = hold_limit
        self._hold_timeout = hold_timeout
        self._upstream: Upstream | None = None  # takes new requests
        self._paused: Upstream | None = None  # only goes on with those that it has
        self._changed = asyncio.Event()
        self._closed_because: str | None = "the engine is starting"
        self._holding_since = 0.0
        self.held = 0
        self.ever_held = 0

    @property
    def serving(self) -> Upstream | None:
        return self._upstream or self._paused

    @property
    def holding_seconds(self) -> float | None:
        """None unless new requests are being held."""
        if not self._is_holding:
            return None
        return time.monotonic() - self._holding_since

    @property
    def waiting(self) -> int:
        """The requests that are held, and those that wait for the suspects' turns."""
        return self.held + (self.serving.entrance.waiting if self.serving else 0)

    @property
    def is_open(self) -> bool:
        return self._upstream is not None

    @property
    def _is_holding(self) -> bool:
        return self._upstream is None and self._closed_because is None

    async def until_open(self) -> None:
        """It also returns when the switch is closed."""
        while self._is_holding:
            await self._changed.wait()

    def route_to(self, upstream: Upstream) -> None:
        self._upstream = upstream
        self._closed_because = None
        self._wake()

    def hold(self) -> None:
        """Cut the serving engine off. Its requests, and new ones, wait for `route_to`."""
        if self._upstream:
            self._holding_since = time.monotonic()
        if upstream := self.serving:
            upstream.cut_off()
        self._upstream = None
        self._paused = None

    @contextmanager
    def paused(self) -> Iterator[Upstream]:
        """Hold new requests while the serving engine goes on with the others."""
        assert self._upstream is not None
        upstream = self._upstream
        self._paused = upstream
        self._upstream = None
        self._holding_since = time.monotonic()
        try:
            yield upstream
        finally:
            if self._paused is upstream:  # it has not been cut off meanwhile
                self._paused = None
                self.route_to(upstream)

    async def close(self, reason: str) -> None:
        """Refuse the held requests and break those in flight."""
        upstream = self.serving
        self._closed_because = reason
        self._upstream = None
        self._paused = None
        self._wake()
        if upstream:
            await upstream.cut_off()

    async def upstream(self, resent: bool) -> Upstream:
        """The serving engine. A request that was in flight is held even over the limit."""
        if self._is_holding:
            if self.held >= self._hold_limit and not resent:
                raise unavailable(f"the engine is recovering, and {self.held} requests are waiting")
            await self._wait()
        if self._upstream is None:
            raise unavailable(str(self._closed_because))
        return self._upstream

    async def _wait(self) -> None:
        self.held += 1
        self.ever_held += 1
        try:
            async with running_timeout(self._hold_timeout):
                await self.until_open()
        except TimeoutError:
            raise unavailable(
                f"the engine did not recover within {self._hold_timeout:g} s"
            ) from None
        finally:
            self.held -= 1

    def _wake(self) -> None:
        self._changed.set()
        self._changed.clear()
