"""The connections to one engine, for as long as it serves."""

import asyncio
import errno
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Protocol, TypeVar

import aiohttp

from llm_recover.gateway.head_start import HeadStart
from llm_recover.gateway.poison.entrance import Entrance, Floor, only_gateway
from llm_recover.gateway.replies import RefusalError, unavailable
from llm_recover.policy.poison.suspicion import Scene
from llm_recover.system import tasks
from llm_recover.system.units import MIB

MAX_HEADER_BYTES = MIB
MAX_HEADERS = 512
# Plugins set the engine's own keep-alive above this, so that it never closes a connection that
# we are about to reuse.
KEEP_ALIVE_SECONDS = 60
# Unlike TCP, a Unix socket with a full accept queue fails at once, with the first of these.
_PASSING_ERRORS = (errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)
_CONNECT_ATTEMPTS = 6000
_LONGEST_CONNECT_PAUSE_SECONDS = 0.2

_Connection = TypeVar("_Connection")


class EngineFailedError(Exception):
    """The engine failed under a request, so that another one may have to answer it."""

    def __init__(self, was_reached: bool = True) -> None:
        self.was_reached = was_reached


class Engine(Protocol):
    @property
    def http_socket(self) -> Path: ...

    async def is_healthy(self) -> bool:
        """If it is not, the recovery has already been started."""

    async def has_work(self) -> bool:
        """Whether its scheduler has any request that could run."""


def _interrupt(answer: aiohttp.ClientResponse) -> None:
    if not answer.content.is_eof():  # a whole answer is still good, however slow its client
        # aiohttp would raise one shared exception, whose traceback then keeps every such request.
        answer.content.set_exception(aiohttp.ClientConnectionError("the engine was cut off"))
        answer.close()


class Upstream:
    """`on_work` is called when the engine first shows real work for a client."""

    def __init__(
        self, engine: Engine, on_work: Callable[[], None], floor: Floor = only_gateway
    ) -> None:
        self._engine = engine
        self._on_work: Callable[[], None] | None = on_work
        self.entrance = Entrance(engine.has_work, floor)
        self.head_start = HeadStart()
        self.on_cut_off: Callable[[Scene], None] = lambda _: None
        self.dependants = 0  # the open requests that no other engine could finish
        self._dependant_ended = asyncio.Event()
        self._closing: asyncio.Future[None] | None = None
        self._answers: set[aiohttp.ClientResponse] = set()
        self.session = aiohttp.ClientSession(
            connector=aiohttp.UnixConnector(
                str(engine.http_socket), limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS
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
            self._closing = tasks.spawn(self.session.close())
            self.on_cut_off(self.entrance.close())
            self.head_start.end()
        for answer in self._answers:
            _interrupt(answer)
        return self._closing

    def note_work(self) -> None:
        if (on_work := self._on_work) and not self.is_cut_off:
            self._on_work = None
            on_work()

    async def connected(self, send: Callable[[], Awaitable[_Connection]]) -> _Connection:
        """What `send` returns, once a connection could be had for it."""
        for _ in range(_CONNECT_ATTEMPTS):
            if self.is_cut_off:
                raise EngineFailedError(was_reached=False)
            try:
                return await send()
            except aiohttp.ClientConnectorError as error:
                if error.errno not in _PASSING_ERRORS:
                    raise
            await asyncio.sleep(random.uniform(0, _LONGEST_CONNECT_PAUSE_SECONDS))
        raise unavailable("no connection to the engine could be had")

    async def get(self, route: str) -> tuple[str, bytes] | None:
        """The type and the body of its answer to a caller without credentials, if that is a 200."""
        if self.is_cut_off:
            return None
        with suppress(aiohttp.ClientError):
            answer = await self.session.get(f"http://engine{route}", allow_redirects=False)
            with self.reading(answer):
                if answer.status == HTTPStatus.OK:
                    return answer.content_type, await answer.read()
        return None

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
    def indispensable(self) -> Iterator[None]:
        """While a request is such that no other engine could finish it."""
        self.dependants += 1
        try:
            yield
        finally:
            self.dependants -= 1
            self._dependant_ended.set()

    async def until_no_dependant(self) -> None:
        while self.dependants:
            self._dependant_ended.clear()
            await self._dependant_ended.wait()

    async def has_failed(self) -> bool:
        return self.is_cut_off or not await self._engine.is_healthy()

    async def require_health(self) -> None:
        if await self.has_failed():
            raise EngineFailedError

    async def explain(self, error: aiohttp.ClientError) -> Exception:
        """What to raise for a broken connection: the engine has failed, or only this request."""
        if await self.has_failed():
            return EngineFailedError(not isinstance(error, aiohttp.ClientConnectorError))
        return RefusalError(HTTPStatus.BAD_GATEWAY, f"the engine did not answer: {error}")
