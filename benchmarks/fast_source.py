"""A source of streams and its clients, both far quicker than any proxy between them."""

import asyncio
import json
import re
import time
from typing import cast

from llm_recover.resume.frames import JOURNAL_HEADER, STREAM, frame

_CHUNK = {
    "id": "chatcmpl-9d1f0c6b7a3e4f52",
    "object": "chat.completion.chunk",
    "created": 1_700_000_000,
    "model": "a-model",
    "choices": [{"index": 0, "delta": {"content": " word"}, "logprobs": None}],
}
_EVENT = b"data: %s\n\n" % json.dumps(_CHUNK).encode()
_JOURNAL_BYTES = 64  # for one token; about what the engines write
_BODY = json.dumps({"messages": [{"role": "user", "content": "word " * 800}]}).encode()
_END = b"0\r\n\r\n"


def _request(target: bytes) -> bytes:
    head = b"POST %s HTTP/1.1\r\nHost: source\r\nContent-Length: %d\r\n\r\n"
    return head % (target, len(_BODY)) + _BODY


class StreamSource(asyncio.Protocol):
    """Answers with one event. With `?open` the stream stays open, and joins `open_streams`."""

    _transport: asyncio.Transport

    def __init__(self, open_streams: list["StreamSource"]) -> None:
        self._open_streams = open_streams
        self._received = b""
        self._chunk = b""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, _, body = self._received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if length and len(body) >= int(length[1]):
            self._received = b""
            self._answer(head)

    def send_event(self) -> None:
        self._transport.write(self._chunk)

    def _answer(self, head: bytes) -> None:
        reply = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
        event = _EVENT
        if JOURNAL_HEADER.encode() in head:  # only the gateway asks for a journal
            reply += f"{JOURNAL_HEADER}: {STREAM}\r\n".encode()
            event = frame(bytes(_JOURNAL_BYTES), _EVENT, True)
        self._chunk = b"%x\r\n%s\r\n" % (len(event), event)
        reply += b"Transfer-Encoding: chunked\r\n\r\n" + self._chunk
        if b"?open" in head:
            self._open_streams.append(self)
        else:
            reply += _END
        self._transport.write(reply)


class StreamClient(asyncio.Protocol):
    """Opens one stream. `has_all` is done when every event that it expects has come."""

    _source: StreamSource

    def __init__(self) -> None:
        self._missing = 1  # the event that comes with the reply's head
        self._unsent = 0
        self.has_all: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        cast(asyncio.Transport, transport).write(_request(b"/v1/chat/completions?open"))

    def pull(self, source: StreamSource, events: int, lead: int) -> asyncio.Future[None]:
        """The source writes each event alone, and stays `lead` events ahead of this client."""
        self._source = source
        self._missing = events
        self._unsent = events
        self.has_all = asyncio.get_running_loop().create_future()
        self._ask_for(lead)
        return self.has_all

    def data_received(self, data: bytes) -> None:
        if arrived := data.count(b"data: "):
            self._missing -= arrived
            self._ask_for(arrived)
            if not self._missing:
                self.has_all.set_result(None)

    def _ask_for(self, events: int) -> None:
        for _ in range(min(events, self._unsent)):
            self._unsent -= 1
            self._source.send_event()


async def request_seconds(port: int, count: int) -> list[float]:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        writer.write(_request(b"/v1/chat/completions"))
        reply = await reader.readuntil(b"\r\n" + _END)
        seconds.append(time.perf_counter() - began)
        assert _EVENT in reply, reply
    writer.close()
    return seconds
