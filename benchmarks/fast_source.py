"""A source of streams and its clients, both far quicker than any proxy between them."""

import asyncio
import json
import re
import time

from llm_recover.resume.frames import JOURNAL_HEADER, frame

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


def _request(target):
    head = b"POST %s HTTP/1.1\r\nHost: source\r\nContent-Length: %d\r\n\r\n"
    return head % (target, len(_BODY)) + _BODY


class Source(asyncio.Protocol):
    """Answers with one event. With `?open` the stream stays open, and joins `streams`."""

    def __init__(self, streams):
        self._streams, self._received = streams, b""

    def connection_made(self, transport):
        self._transport = transport

    def data_received(self, data):
        self._received += data
        head, _, body = self._received.partition(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        if not length or len(body) < int(length[1]):
            return
        self._received, framed = b"", JOURNAL_HEADER.encode() in head
        event = frame(bytes(_JOURNAL_BYTES), _EVENT, True) if framed else _EVENT
        self._chunk = b"%x\r\n%s\r\n" % (len(event), event)
        reply = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\n"
        reply += f"{JOURNAL_HEADER}: frames\r\n".encode() * framed
        reply += b"Transfer-Encoding: chunked\r\n\r\n" + self._chunk
        if b"?open" in head:
            self._streams.append(self)
        self._transport.write(reply if b"?open" in head else reply + _END)

    def send_event(self):
        self._transport.write(self._chunk)


class Listener(asyncio.Protocol):
    def __init__(self):
        self._source, self._missing, self._unsent = None, 1, 0
        self.has_all = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        transport.write(_request(b"/v1/chat/completions?open"))

    def pull(self, source, events, lead):
        """The source writes each event alone, and stays `lead` events ahead of this client."""
        self._source, self._missing, self._unsent = source, events, events
        self.has_all = asyncio.get_running_loop().create_future()
        self._ask_for(lead)
        return self.has_all

    def data_received(self, data):
        if arrived := data.count(b"data: "):
            self._missing -= arrived
            self._ask_for(arrived)
            if not self._missing:
                self.has_all.set_result(None)

    def _ask_for(self, events):
        for _ in range(min(events, self._unsent)):
            self._unsent -= 1
            self._source.send_event()


async def request_seconds(port, count):
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        writer.write(_request(b"/v1/chat/completions"))
        assert _EVENT in await reader.readuntil(b"\r\n" + _END)
        seconds.append(time.perf_counter() - began)
    writer.close()
    return seconds
