"""Sends the journal of an answer that is not streamed ahead of that answer.

The application's status is known only at the end. So the frames go under a head of ours, and the
real head travels with the body in the last frame. An answer that is quick needs none of this.
"""

import asyncio
from http import HTTPStatus

import msgspec

from llm_recover.resume.asgi import AsgiMessage, Send
from llm_recover.resume.frames import JOURNAL_HEADER, WHOLE, WholeAnswer, frame
from llm_recover.resume.journal import Journal

FLUSH_SECONDS = 0.05  # the output of this long may be lost with an engine, and is generated again

# What uvicorn answers for an application that ends without an answer.
_NO_ANSWER = WholeAnswer(
    HTTPStatus.INTERNAL_SERVER_ERROR.value,
    [(b"content-type", b"text/plain; charset=utf-8")],
    b"Internal Server Error",
)


class FramedWhole:
    def __init__(self, journal: Journal, send: Send) -> None:
        self.has_begun = False  # our head has gone, so the application's must not
        self._journal = journal
        self._send = send
        self._flusher: asyncio.Task[None] | None = None
        self._has_news = asyncio.Event()
        self._flushing = asyncio.Lock()
        self._is_complete = False
        self._head: AsgiMessage = {}
        self._body: list[bytes] = []
        journal.on_unstreamed_progress = self._flush_soon

    async def stop_flushing(self) -> None:
        """After this, `has_begun` no longer changes."""
        self._journal.on_unstreamed_progress = lambda: None
        if self._flusher:
            async with self._flushing:
                self._flusher.cancel()

    async def send(self, message: AsgiMessage) -> None:
        """For the application's messages, once it `has_begun`."""
        if message["type"] == "http.response.start":
            self._head = message
        elif message["type"] == "http.response.body":
            self._body.append(message.get("body", b""))
            if not message.get("more_body"):
                headers = list(self._head.get("headers", []))
                await self._complete(
                    WholeAnswer(self._head["status"], headers, b"".join(self._body))
                )

    async def close(self) -> None:
        """A response that broke off would look like the engine's death."""
        await self.stop_flushing()
        if self.has_begun and not self._is_complete:
            await self._complete(_NO_ANSWER)

    def _flush_soon(self) -> None:
        self._has_news.set()
        if self._flusher is None:
            self._flusher = asyncio.create_task(self._keep_flushing())

    async def _keep_flushing(self) -> None:
        if not self._journal.is_resumed:  # the gateway waits to hear that a resumed one is in
            await asyncio.sleep(FLUSH_SECONDS)
        while not self._journal.cannot_go_on:  # a refusal needs the head for itself
            await self._has_news.wait()
            async with self._flushing:
                await self._flush()
            await asyncio.sleep(FLUSH_SECONDS)

    async def _flush(self) -> None:
        if not self.has_begun:
            self.has_begun = True
            status = HTTPStatus.OK.value
            headers = [(JOURNAL_HEADER.encode(), WHOLE.encode())]
            await self._send({"type": "http.response.start", "status": status, "headers": headers})
        self._has_news.clear()
        body = frame(self._journal.take_news(), b"", self._journal.resumable)
        await self._send({"type": "http.response.body", "body": body, "more_body": True})

    async def _complete(self, answer: WholeAnswer) -> None:
        self._is_complete = True
        body = frame(b"", msgspec.msgpack.encode(answer), self._journal.resumable)
        await self._send({"type": "http.response.body", "body": body, "more_body": False})
