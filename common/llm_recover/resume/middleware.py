"""Keeps a journal around one request to an ASGI application, if the gateway asks for it."""

from collections.abc import Awaitable, Callable, MutableMapping
from http import HTTPStatus
from typing import Any

from llm_recover.resume.events import DivergedError, Splicer
from llm_recover.resume.frames import JOURNAL_HEADER, frame
from llm_recover.resume.journal import Journal, current_journal

AsgiMessage = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[AsgiMessage]]
Send = Callable[[AsgiMessage], Awaitable[None]]
App = Callable[[AsgiMessage, Receive, Send], Awaitable[None]]

_HEADER = JOURNAL_HEADER.encode()


async def call_with_journal(app: App, scope: AsgiMessage, receive: Receive, send: Send) -> None:
    current_journal.set(None)  # a connection's next request may inherit this one's context
    size = _take_journal_size(scope)
    if size is None:
        await app(scope, receive, send)
        return
    past = b""
    if size:
        body = await _read_body(receive)
        if body is None:
            return
        past = body[:size]
        receive = starting_with(body[size:], receive)
    journal = Journal(past)
    current_journal.set(journal)
    response = _FramedResponse(journal, send)
    try:
        await app(scope, receive, response.send)
    except Exception:
        # After a refusal this is our own DivergedError, perhaps wrapped by the application.
        if not response.is_refused:
            raise


def _take_journal_size(scope: AsgiMessage) -> int | None:
    """The gateway's header, if it is there. `scope` then describes the client's body alone."""
    headers = dict(scope["headers"])
    if _HEADER not in headers:
        return None
    size = int(headers[_HEADER])
    kept = []
    for name, value in scope["headers"]:
        if name == b"content-length":
            kept.append((name, b"%d" % (int(value) - size)))
        elif name != _HEADER:
            kept.append((name, value))
    scope["headers"] = kept
    return size


async def _read_body(receive: Receive) -> bytes | None:
    """None if the connection ends first."""
    chunks = []
    while (message := await receive())["type"] == "http.request":
        chunks.append(message.get("body", b""))
        if not message.get("more_body"):
            return b"".join(chunks)
    return None


def starting_with(body: bytes, receive: Receive) -> Receive:
    """A `receive` that gives a body which has been read already, and then the real messages."""
    unread: list[AsgiMessage] = [{"type": "http.request", "body": body, "more_body": False}]

    async def receive_body_first() -> AsgiMessage:
        if unread:
            return unread.pop()
        return await receive()

    return receive_body_first


def _is_event_stream(start: AsgiMessage) -> bool:
    headers = dict(start.get("headers", []))
    return (
        start["status"] == HTTPStatus.OK
        and headers.get(b"content-type", b"").startswith(b"text/event-stream")
        and not headers.keys() & {b"content-encoding", b"content-length"}
    )


class _FramedResponse:
    """Puts an event stream in frames. Its head waits, so that a wrong replay can be refused."""

    def __init__(self, journal: Journal, send: Send) -> None:
        self._journal = journal
        self._send = send
        self._splicer: Splicer | None = None
        self._head: AsgiMessage | None = None
        self.is_refused = False

    async def send(self, message: AsgiMessage) -> None:
        if self._journal.cannot_go_on and not self.is_refused:
            await self._refuse(self._journal.cannot_go_on)
        if self.is_refused:
            raise DivergedError("the response has been refused")
        if message["type"] == "http.response.start" and _is_event_stream(message):
            self._head = {**message, "headers": [*message["headers"], (_HEADER, b"frames")]}
            self._splicer = Splicer(self._journal)
        elif self._splicer is None or message["type"] != "http.response.body":
            await self._send(message)
        else:
            try:
                await self._send_events(self._splicer, message)
            except DivergedError as error:
                await self._refuse(str(error))
                raise

    async def _send_events(self, splicer: Splicer, message: AsgiMessage) -> None:
        more = message.get("more_body", False)
        events = splicer.feed(message.get("body", b""), is_last=not more)
        if events or not more:
            body = frame(self._journal.take_news(), events, self._journal.resumable)
            if head := self._head:
                self._head = None
                await self._send(head)
            await self._send({"type": "http.response.body", "body": body, "more_body": more})

    async def _refuse(self, reason: str) -> None:
        self.is_refused = True
        await self._send({"type": "http.response.start", "status": HTTPStatus.CONFLICT.value})
        await self._send({"type": "http.response.body", "body": reason.encode()})
