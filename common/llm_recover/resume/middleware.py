"""Keeps a journal around one request to an ASGI application, if the gateway asks for it."""

from http import HTTPStatus

from llm_recover.resume.asgi import (
    App,
    AsgiMessage,
    Receive,
    Send,
    read_body,
    starting_with,
    take_header,
)
from llm_recover.resume.events import DivergedError
from llm_recover.resume.frames import JOURNAL_HEADER, REFUSED, REPEAT_FRAME, STREAM
from llm_recover.resume.journal import Journal, current_journal
from llm_recover.resume.stream import FramedStream, is_event_stream
from llm_recover.resume.whole import FramedWhole


async def call_with_journal(app: App, scope: AsgiMessage, receive: Receive, send: Send) -> None:
    current_journal.set(None)  # a connection's next request may inherit this one's context
    size = _take_journal_size(scope)
    if size is None:
        await app(scope, receive, send)
        return
    past = b""
    if size:
        body = await read_body(receive)
        if body is None:
            return
        past = body[:size]
        receive = starting_with(body[size:], receive)
    journal = Journal(past)
    current_journal.set(journal)
    response = _Response(journal, send)
    try:
        await app(scope, receive, response.send)
    except Exception:
        # After a refusal this is our own DivergedError, perhaps wrapped by the application.
        if not (response.is_refused or journal.wants_repeat):
            raise
    finally:
        await response.close()
        journal.give_up("its request has ended")  # a task in the background may still have it


def _take_journal_size(scope: AsgiMessage) -> int | None:
    """The gateway's header, if it is there. `scope` then describes the client's body alone."""
    header = take_header(scope, JOURNAL_HEADER)
    if header is None:
        return None
    size = int(header)
    if size and (length := take_header(scope, "content-length")):
        scope["headers"].append((b"content-length", b"%d" % (int(length) - size)))
    return size


class _Response:
    """Chooses the response's form: a stream's frames, a whole answer's, a refusal, or plain."""

    def __init__(self, journal: Journal, send: Send) -> None:
        self._journal = journal
        self._send_to_gateway = send
        self._has_head = False
        self._whole = FramedWhole(journal, self._send)
        self._pass_on: Send = self._send
        self.is_refused = False

    async def send(self, message: AsgiMessage) -> None:
        if self._journal.cannot_go_on and not self.is_refused:
            await self._refuse(self._journal.cannot_go_on)
        if self._journal.wants_repeat and not self.is_refused:
            await self._ask_for_repeat()
        if self.is_refused:
            raise DivergedError("the response has been refused")
        if message["type"] == "http.response.start":
            await self._choose_form(message)
        try:
            await self._pass_on(message)
        except DivergedError as error:
            await self._refuse(str(error))
            raise

    async def close(self) -> None:
        if self._journal.wants_repeat and not self.is_refused:
            await self._ask_for_repeat()
        if not self.is_refused:
            await self._whole.close()

    async def _send(self, message: AsgiMessage) -> None:
        self._has_head = True
        await self._send_to_gateway(message)

    async def _ask_for_repeat(self) -> None:
        self.is_refused = True
        await self._whole.stop_flushing()
        if not self._has_head:
            headers = [(JOURNAL_HEADER.encode(), STREAM.encode())]
            status = HTTPStatus.OK.value
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": REPEAT_FRAME})

    async def _choose_form(self, head: AsgiMessage) -> None:
        await self._whole.stop_flushing()
        if self._whole.has_begun:
            self._pass_on = self._whole.send
        elif is_event_stream(head):
            self._pass_on = FramedStream(self._journal, self._send).send

    async def _refuse(self, reason: str) -> None:
        self.is_refused = True
        await self._whole.stop_flushing()
        status = HTTPStatus.CONFLICT.value
        headers = [(JOURNAL_HEADER.encode(), REFUSED.encode())]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": reason.encode()})
