"""Puts an event stream in frames, each with the part of the journal that describes its events."""

from http import HTTPStatus

from llm_recover.resume.asgi import AsgiMessage, Send
from llm_recover.resume.events import Splicer
from llm_recover.resume.frames import JOURNAL_HEADER, STREAM, frame
from llm_recover.resume.journal import Journal


def is_event_stream(head: AsgiMessage) -> bool:
    headers = dict(head.get("headers", []))
    return (
        head["status"] == HTTPStatus.OK
        and headers.get(b"content-type", b"").startswith(b"text/event-stream")
        and not headers.keys() & {b"content-encoding", b"content-length"}
    )


class FramedStream:
    """Its head waits for the first new event, so that a wrong replay can still be refused."""

    def __init__(self, journal: Journal, send: Send) -> None:
        self._journal = journal
        self._send = send
        self._splicer = Splicer(journal)
        self._head: AsgiMessage | None = None

    async def send(self, message: AsgiMessage) -> None:
        """Raises `DivergedError` if the replay is wrong."""
        if message["type"] == "http.response.start":
            marker = (JOURNAL_HEADER.encode(), STREAM.encode())
            self._head = {**message, "headers": [*message["headers"], marker]}
        elif message["type"] == "http.response.body":
            await self._send_events(message.get("body", b""), message.get("more_body", False))
        else:
            await self._send(message)

    async def _send_events(self, data: bytes, more: bool) -> None:
        journal = self._journal
        if journal.has_unstreamed_track:
            journal.give_up("its output does not come token by token")
        events = self._splicer.feed(data, is_last=not more)
        if more and not events:
            return
        body = frame(journal.take_news(), events, journal.resumable)
        if head := self._head:
            self._head = None
            await self._send(head)
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
