"""What the gateway keeps of one request, whichever engines answer it. It stays in memory."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web

from llm_recover.gateway.body import Body, KeptBytes
from llm_recover.gateway.poison.inquiry import Case
from llm_recover.gateway.replies import RefusalError
from llm_recover.resume.frames import RESUMABLE_ROUTES
from llm_recover.system.units import MIB

logger = logging.getLogger(__name__)

MAX_JOURNAL_BYTES = 256 * MIB
# Well within the 60 s after which nginx and AWS's balancers cut a silent stream.
_COMMENT_SECONDS = 15  # an engine may hang for a good while before we know
_INTERRUPTED_COMMENT_SECONDS = 2


class ClientGoneError(Exception):
    """Our own, since aiohttp's errors do not say whether the client or the engine has gone."""


class Exchange:
    """One request and its response, through all attempts to have an engine answer it."""

    def __init__(
        self,
        request: web.BaseRequest,
        route: str,
        kept: KeptBytes,
        on_whole_body: Callable[["Exchange"], None],
    ) -> None:
        self.request = request
        self.route = route
        self.case = Case(asyncio.get_running_loop().time())
        self.body = Body(request, kept, lambda: on_whole_body(self))
        self.journal: bytearray | None = None  # None if the answer cannot be resumed
        self.response: web.StreamResponse | None = None  # once the client has its head
        self.authorization: str | None = None  # in place of the client's; see `carrying`
        self.times_sent = 0  # to any engine
        self.is_interrupted = False  # it has left one engine, and the next has not yet answered
        self._kept = kept
        # None unless the stream comes in frames, and so always stops between two events.
        self._last_events: bytes | None = None
        self._silent_seconds = 0

    def ensure_journal(self) -> None:
        """An answer of which the client has nothing can begin anew, and be resumable again."""
        is_resumable = self.request.method == "POST" and self.route.endswith(RESUMABLE_ROUTES)
        if is_resumable and self.journal is None and self.response is None:
            self.journal = bytearray()

    def keep(self, entries: bytes) -> None:
        if self.journal is None:
            return
        if len(entries) > min(MAX_JOURNAL_BYTES - len(self.journal), self._kept.room):
            logger.warning("an answer goes on unprotected: there is no room for its journal")
            self.drop_journal()
        else:
            self.journal += entries
            self._kept.total += len(entries)

    def drop_journal(self) -> None:
        self._kept.total -= len(self.journal or b"")
        self.journal = None

    def forget(self) -> None:
        """Let go of all that a resend would need."""
        self.body.forget()
        self.drop_journal()

    async def begin(self, response: web.StreamResponse) -> None:
        self.response = response
        try:
            await response.prepare(self.request)
        except ConnectionError as error:
            raise ClientGoneError from error

    async def write(self, data: bytes, is_whole_events: bool = False) -> None:
        assert self.response is not None
        if is_whole_events:
            self._last_events = data
            self._silent_seconds = 0
        try:
            await self.response.write(data)
        except ConnectionError as error:
            raise ClientGoneError from error

    async def keep_alive(self) -> None:
        """Call it every second. It never waits for a slow client."""
        transport = self.request.transport
        if self._last_events is None or transport is None or transport.get_write_buffer_size():
            return
        self._silent_seconds += 1
        limit = _INTERRUPTED_COMMENT_SECONDS if self.is_interrupted else _COMMENT_SECONDS
        if self._silent_seconds >= limit:
            self._silent_seconds = 0
            with suppress(ClientGoneError):
                await self.write(b": keep-alive\n\n")

    async def end_with(self, refusal: RefusalError) -> web.StreamResponse:
        """Tell the client of an error, in the best way that its response still allows."""
        if self.response is None:
            return refusal.response()
        with suppress(ClientGoneError):
            if self._last_events is not None:
                await self.write(refusal.event(self.route, self._last_events))
                return self.response
            if self.response.content_type == "text/event-stream":
                # The blank line ends an event that the engine may have left unfinished.
                await self.write(b"\n\n" + refusal.event(self.route, b""))
        # No final chunk: a client that knows no error event must not take this for the answer.
        if self.request.transport:
            self.request.transport.close()
        return self.response
