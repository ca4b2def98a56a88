"""A request's body. A large one is kept only as fast as an engine takes it.

An engine checks the key before it reads a body. So a caller without one can make us keep no more
than fits the sockets' buffers.
"""

from collections.abc import AsyncIterator, Callable
from http import HTTPStatus

from aiohttp import HttpVersion11, web
from aiohttp.http import HttpProcessingError

from llm_recover.gateway.replies import RefusalError, unavailable
from llm_recover.system.units import GIB, KIB, MIB, format_bytes
from llm_recover.system.waiting import running_timeout

SMALL_BODY_BYTES = 64 * KIB
MAX_BODY_BYTES = 512 * MIB
MAX_TOTAL_BYTES = 4 * GIB
BODY_STALL_SECONDS = 60


class KeptBytes:
    """How much the gateway holds, in the bodies and journals of all open requests."""

    def __init__(self) -> None:
        self.total = 0

    @property
    def room(self) -> int:
        return MAX_TOTAL_BYTES - self.total


class Body:
    """`on_complete` is called before an engine has the last byte, and may raise to prevent that."""

    def __init__(
        self, request: web.BaseRequest, kept: KeptBytes, on_complete: Callable[[], None]
    ) -> None:
        self.data = bytearray()  # so far
        self.is_complete = False
        self.is_uploading = False  # an engine has had a part of it
        self.upload_error: Exception | None = None  # aiohttp would pass it off as the engine's
        self._request = request
        self._kept = kept
        self._on_complete: Callable[[], None] | None = on_complete
        self._has_asked_for_it = False

    async def read_if_small(self) -> None:
        size = self._request.content_length
        self._require_room(size or 0)
        if self._request.content.is_eof() or (size is not None and size <= SMALL_BODY_BYTES):
            while not self.is_complete:
                await self._read_more()

    async def upload(self) -> AsyncIterator[bytes]:
        """From its beginning, and then as it comes."""
        self.is_uploading = True
        if self.data:
            yield bytes(self.data)
        try:
            while not self.is_complete:
                yield await self._read_more()
        except Exception as error:
            self.upload_error = error
            raise

    def replace(self, data: bytes) -> None:
        self._kept.total += len(data) - len(self.data)
        self.data = bytearray(data)

    def forget(self) -> None:
        """Whatever is still to come passes without being kept."""
        self._kept.total -= len(self.data)
        self.data = bytearray()
        self._on_complete = None

    async def _read_more(self) -> bytes:
        chunk = await self._next_chunk()
        self.is_complete = self._request.content.at_eof()
        if self._on_complete:
            self._require_room(len(chunk))
            self.data += chunk
            self._kept.total += len(chunk)
            if self.is_complete:
                self._on_complete()
        return chunk

    async def _next_chunk(self) -> bytes:
        content = self._request.content
        try:
            if content.is_eof():
                return content.read_nowait()
            self._ask_for_it()
            async with running_timeout(BODY_STALL_SECONDS):
                return await content.readany()
        except TimeoutError:
            raise RefusalError(HTTPStatus.REQUEST_TIMEOUT, "the body stopped coming") from None
        except (HttpProcessingError, web.RequestPayloadError):
            raise RefusalError(HTTPStatus.BAD_REQUEST, "the body is not valid HTTP") from None

    def _ask_for_it(self) -> None:
        request = self._request
        waits = request.headers.get("expect", "").lower() == "100-continue"
        is_due = waits and request.version >= HttpVersion11 and not self._has_asked_for_it
        if is_due and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        self._has_asked_for_it = True

    def _require_room(self, size: int) -> None:
        if len(self.data) + size > MAX_BODY_BYTES:
            raise RefusalError(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"a request body may have {format_bytes(MAX_BODY_BYTES)} at most",
            )
        if size > self._kept.room:
            raise unavailable(f"over {format_bytes(MAX_TOTAL_BYTES)} of requests are open")
