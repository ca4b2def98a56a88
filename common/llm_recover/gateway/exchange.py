"""What the gateway keeps of one request, whichever engines answer it. It stays in memory."""

import asyncio
import logging
from contextlib import suppress
from http import HTTPStatus

from aiohttp import web

from llm_recover.gateway.isolation import FailureHistory
from llm_recover.gateway.replies import RefusalError, unavailable
from llm_recover.resume.frames import RESUMABLE_ROUTES
from llm_recover.system.units import GIB, MIB, format_bytes

logger = logging.getLogger(__name__)

MAX_BODY_BYTES = 512 * MIB
MAX_JOURNAL_BYTES = 256 * MIB
MAX_TOTAL_BYTES = 4 * GIB
BODY_STALL_SECONDS = 60


class ClientGoneError(Exception):
    """Our own, since aiohttp's errors do not say whether the client or the engine has gone."""


class KeptBytes:
    """How much the gateway holds, in the bodies and journals of all open requests."""

    def __init__(self) -> None:
        self.total = 0


class Exchange:
    """One request and its response, through all attempts to have an engine answer it."""

    def __init__(self, request: web.BaseRequest, kept: KeptBytes) -> None:
        self.request = request
        self._kept = kept
        self.history = FailureHistory()
        self.body = bytearray()
        self.journal: bytearray | None = None  # None if the stream cannot be resumed
        if request.method == "POST" and request.path.endswith(RESUMABLE_ROUTES):
            self.journal = bytearray()
        self.response: web.StreamResponse | None = None  # once the client has its head
        # None unless the stream comes in frames, and so always stops between two events.
        self._last_events: bytes | None = None

    @property
    def can_be_resent(self) -> bool:
        return self.response is None or self.journal is not None

    async def read_body(self) -> None:
        request = self.request
        self._require_room(request.content_length or 0)
        if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not request.content.at_eof():
            try:
                async with asyncio.timeout(BODY_STALL_SECONDS):
                    chunk = await request.content.readany()
            except TimeoutError:
                raise RefusalError(HTTPStatus.REQUEST_TIMEOUT, "the body stopped coming") from None
            self._require_room(len(chunk))
            self.body += chunk
            self._kept.total += len(chunk)

    def _require_room(self, size: int) -> None:
        if len(self.body) + size > MAX_BODY_BYTES:
            raise RefusalError(
                HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
                f"a request body may have {format_bytes(MAX_BODY_BYTES)} at most",
            )
        if self._kept.total + size > MAX_TOTAL_BYTES:
            raise unavailable(f"over {format_bytes(MAX_TOTAL_BYTES)} of requests are open")

    def keep(self, entries: bytes, events: bytes) -> None:
        """Add to the journal the `entries` that came with `events`. Write those events next."""
        self._last_events = events
        if self.journal is None:
            return
        room = min(MAX_JOURNAL_BYTES - len(self.journal), MAX_TOTAL_BYTES - self._kept.total)
        if len(entries) > room:
            logger.warning("a stream goes on unprotected: there is no room for its journal")
            self.forget()
        else:
            self.journal += entries
            self._kept.total += len(entries)

    def forget(self) -> None:
        """Let go of all that a resend would need."""
        self._kept.total -= len(self.body) + len(self.journal or b"")
        self.body = bytearray()
        self.journal = None

    async def begin(self, response: web.StreamResponse) -> None:
        self.response = response
        try:
            await response.prepare(self.request)
        except ConnectionError as error:
            raise ClientGoneError from error

    async def write(self, data: bytes) -> None:
        assert self.response is not None
        try:
            await self.response.write(data)
        except ConnectionError as error:
            raise ClientGoneError from error

    async def end_with(self, refusal: RefusalError) -> web.StreamResponse:
        """Tell the client of an error, in the best way that its response still allows."""
        if self.response is None:
            return refusal.response()
        with suppress(ClientGoneError):
            if self._last_events is not None:
                await self.write(refusal.event(self.request.path, self._last_events))
                return self.response
            if self.response.content_type == "text/event-stream":
                # The blank line ends an event that the engine may have left unfinished.
                await self.write(b"\n\n" + refusal.event(self.request.path, b""))
        # No final chunk: a client that knows no error event must not take this for the answer.
        if self.request.transport:
            self.request.transport.close()
        return self.response
