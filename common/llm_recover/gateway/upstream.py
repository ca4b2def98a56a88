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
    """`is_healthy` asks the engine itself. A negative answer has already started the recovery."""

    def __init__(
        self,
        socket: Path,
        is_healthy: Callable[[], Awaitable[bool]],
        on_answer: Callable[[], None],
    ) -> None:
        self._is_healthy, self.on_answer = is_healthy, on_answer
        self.suspects = Suspects()
        self.is_retired = False  # it was ended on purpose, and no request is to blame
        self.streams = 0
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
        self._closing = self._closing or asyncio.ensure_future(self.session.close())
        self.suspects.engine_failed()
        for answer in self._answers:
            _interrupt(answer)
        return self._closing

    @contextmanager
    def reading(self, answer: aiohttp.ClientResponse) -> Iterator[None]:
        """Closing the session alone would leave the reader of a body waiting for ever."""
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
        if await self.has_failed():
            return EngineFailedError()
        return RefusalError(HTTPStatus.BAD_GATEWAY, f"the engine did not answer: {error}")


class Switch:
    def __init__(self, hold_limit: int, hold_timeout: float) -> None:
        self._hold_limit, self._hold_timeout = hold_limit, hold_timeout
        self._upstream: Upstream | None = None
        self._paused: Upstream | None = None
        self._changed = asyncio.Event()
        self._closed_because: str | None = "the engine is starting"
        self._holding_since = 0.0
        self.held = self.ever_held = 0

    @property
    def serving(self) -> Upstream | None:
        return self._upstream or self._paused

    @property
    def holding_seconds(self) -> float | None:
        """None unless new requests are being held."""
        is_holding = self._upstream is None and self._closed_because is None
        return time.monotonic() - self._holding_since if is_holding else None

    @property
    def is_open(self) -> bool:
        return self._upstream is not None

    async def until_open(self) -> None:
        while self._upstream is None and self._closed_because is None:
            await self._changed.wait()

    def route_to(self, upstream: Upstream) -> None:
        self._upstream, self._closed_because = upstream, None
        self._wake()

    def hold(self) -> None:
        if self._upstream:
            self._holding_since = time.monotonic()
        if upstream := self.serving:
            upstream.cut_off()
        self._upstream = self._paused = None

    @contextmanager
    def paused(self) -> Iterator[Upstream]:
        """Hold new requests while the serving engine goes on with the others."""
        assert self._upstream is not None
        upstream = self._paused = self._upstream
        self._upstream, self._holding_since = None, time.monotonic()
        try:
            yield upstream
        finally:
            if self._paused is upstream:
                self._paused = None
                self.route_to(upstream)

    async def close(self, reason: str) -> None:
        """Refuse the held requests and break those in flight."""
        upstream, self._closed_because = self.serving, reason
        self._upstream = self._paused = None
        self._wake()
        if upstream:
            await upstream.cut_off()

    async def upstream(self, resent: bool) -> Upstream:
        """The serving engine. A request that was in flight is held even over the limit."""
        if self.holding_seconds is not None:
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
