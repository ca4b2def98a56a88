"""The connections to the serving engine, and the switch that holds requests while none serves."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

import aiohttp

from llm_recover.gateway.isolation import Suspects
from llm_recover.gateway.replies import RefusalError, unavailable
from llm_recover.system.units import MIB

MAX_HEADER_BYTES = MIB
MAX_HEADERS = 512
# Plugins set the engine's own keep-alive above this, so that it never closes a connection that
# we are about to reuse.
KEEP_ALIVE_SECONDS = 60


class EngineFailedError(Exception):
    """The engine failed under a request, so that another one may have to answer it."""


def _interrupt(answer: aiohttp.ClientResponse) -> None:
    if not answer.content.is_eof():  # a whole answer is still good, however slow its client
        answer.close()


class Upstream:
    """The connections to one engine, for as long as it serves.

    `is_healthy` asks the engine itself; if it says no, the recovery has already been started.
    `on_answer` is called whenever the engine has completed real work for a client.
    """

    def __init__(
        self,
        socket: Path,
        is_healthy: Callable[[], Awaitable[bool]],
        on_answer: Callable[[], None],
    ) -> None:
        self._is_healthy = is_healthy
        self.on_answer = on_answer
        self.suspects = Suspects()
        self.is_retired = False  # it was ended on purpose, and no request is to blame
        self.streams = 0  # the open answers that no other engine could finish
        self._stream_ended = asyncio.Event()
        self._closing: asyncio.Future[None] | None = None
        self._answers: set[aiohttp.ClientResponse] = set()
        self.session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(
                str(socket), limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS
            ),
            timeout=aiohttp.ClientTimeout(total=None),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
        )

    @property
    def is_cut_off(self) -> bool:
        return self._closing is not None

    def cut_off(self) -> Awaitable[None]:
        """Break every connection now; a dead engine's sockets close only after its memory."""
        if self._closing is None:
            self._closing = asyncio.ensure_future(self.session.close())
        self.suspects.engine_failed()
        for answer in self._answers:
            _interrupt(answer)
        return self._closing

    @contextmanager
    def reading(self, answer: aiohttp.ClientResponse) -> Iterator[None]:
        """Lets `cut_off` end this answer. Closing the session would leave its reader waiting."""
        self._answers.add(answer)
        try:
            if self.is_cut_off:
                _interrupt(answer)
            yield
        finally:
            self._answers.remove(answer)
            answer.release()  # closes an unfinished answer, and that makes the engine cancel it

    @contextmanager
    def streaming(self) -> Iterator[None]:
        """For an answer that its client has begun to see, and that no other engine can finish."""
        self.streams += 1
        try:
            yield
        finally:
            self.streams -= 1
            self._stream_ended.set()

    async def until_no_stream(self) -> None:
        while self.streams:
            self._stream_ended.clear()
            await self._stream_ended.wait()

    async def has_failed(self) -> bool:
        return self.is_cut_off or not await self._is_healthy()

    async def require_health(self) -> None:
        if await self.has_failed():
            raise EngineFailedError

    async def explain(self, error: aiohttp.ClientError) -> Exception:
        """What to raise for a broken connection: the engine has failed, or only this request."""
        if await self.has_failed():
            return EngineFailedError()
        return RefusalError(HTTPStatus.BAD_GATEWAY, f"the engine did not answer: {error}")


class Switch:
    """Gives each request its engine.

    It is open after `route_to`, and closed before the first engine and after `close`. Otherwise
    it holds new requests, either with no engine (`hold`) or beside one that is `paused`.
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
            async with asyncio.timeout(self._hold_timeout):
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
