"""One attempt to pass a request to an engine and its answer back."""

from collections.abc import Awaitable
from contextlib import ExitStack
from http import HTTPStatus

import aiohttp
import msgspec
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy

from llm_recover.gateway.exchange import Exchange
from llm_recover.gateway.headers import end_to_end, for_engine
from llm_recover.gateway.poison.entrance import Stay
from llm_recover.gateway.replies import RefusalError
from llm_recover.gateway.upstream import Upstream
from llm_recover.resume import frames
from llm_recover.resume.frames import (
    JOURNAL_HEADER,
    REPEAT_HEADER,
    TICKET_HEADER,
    FrameReader,
    WholeAnswer,
)
from llm_recover.system.units import MIB

# An answer up to this size is read whole before the client sees any of it, so that its request can
# be sent again if the engine fails on the way.
_READ_WHOLE_BYTES = 16 * MIB
_QUOTED_BYTES = 1000
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class EngineBusyError(Exception):
    """The engine has no room yet for an answer that is to be resumed."""


class SendAgainError(Exception):
    """This attempt is void, though the engine is well."""


class Relay:
    def __init__(self, exchange: Exchange, upstream: Upstream, stay: Stay) -> None:
        self._exchange = exchange
        self._upstream = upstream
        self._stay = stay

    async def run(self, with_ticket: bool) -> web.StreamResponse:
        upstream = self._upstream
        body = self._exchange.body
        try:
            answer = await upstream.connected(lambda: self._send(with_ticket))
            if answer.status not in _BUSY:
                self._exchange.is_interrupted = False
            with upstream.reading(answer):
                return await self._pass_back(answer)
        except aiohttp.ClientError as error:
            if own_error := body.upload_error:
                body.upload_error = None
                raise own_error from None
            raise await upstream.explain(error) from error

    def _send(self, with_ticket: bool) -> Awaitable[aiohttp.ClientResponse]:
        request = self._exchange.request
        body = self._exchange.body
        journal = self._exchange.journal
        url, headers = for_engine(request)
        if self._exchange.authorization:
            headers["Authorization"] = self._exchange.authorization
        if self._exchange.times_sent:
            headers[REPEAT_HEADER] = str(self._exchange.times_sent)
        self._exchange.times_sent += 1
        if with_ticket and journal is not None:
            headers[TICKET_HEADER] = str(self._stay.ticket)
        if journal is not None:
            headers[JOURNAL_HEADER] = str(len(journal))
        data: object
        if body.is_complete:
            data = (journal + body.data if journal else body.data) or None
        else:
            data = body.upload()
            if request.content_length is not None:
                headers["Content-Length"] = str(request.content_length)
        return self._upstream.session.request(
            request.method, url, headers=headers, data=data, allow_redirects=False
        )

    async def _pass_back(self, answer: aiohttp.ClientResponse) -> web.StreamResponse:
        exchange = self._exchange
        form = answer.headers.get(JOURNAL_HEADER)
        has_begun = exchange.response is not None
        if form == frames.STREAM:
            return await self._pass_events(answer)
        if exchange.journal and answer.status in _BUSY:
            await self._upstream.require_health()
            raise EngineBusyError
        if has_begun:
            raise await self._why_not_resumed(answer)
        if form == frames.REFUSED:
            exchange.drop_journal()
            raise SendAgainError
        if form == frames.WHOLE:
            return await self._pass_whole(answer)
        return await self._pass_plain(answer)

    async def _pass_plain(self, answer: aiohttp.ClientResponse) -> web.StreamResponse:
        """For an answer without a journal. Once its client has a byte, it needs this engine."""
        exchange = self._exchange
        is_whole = answer.content_length is not None and answer.content_length <= _READ_WHOLE_BYTES
        # The head waits for the first bytes of the body, so that a stream in prefill can be resent.
        if is_whole:
            chunk = await answer.read()
        else:
            chunk = await answer.content.readany()
        if not is_whole and _may_be_error(chunk):
            await self._upstream.require_health()
        await self._note_status(answer.status)
        if is_whole and exchange.request.method != "HEAD":
            headers = end_to_end(answer.headers)
            return web.Response(
                status=answer.status, reason=answer.reason, headers=headers, body=chunk
            )
        exchange.forget()
        response = _stream_like(answer)
        with self._upstream.indispensable():
            await exchange.begin(response)
            while chunk:
                await exchange.write(chunk)
                chunk = await answer.content.readany()
        return response

    async def _pass_events(self, answer: aiohttp.ClientResponse) -> web.StreamResponse:
        """For a stream with a journal: the gateway keeps the journal, and passes on the events."""
        exchange = self._exchange
        reader = FrameReader()
        with ExitStack() as until_stream_ends:
            is_resumable = True
            while chunk := await answer.content.readany():
                entries, events = reader.feed(chunk)
                if _may_be_error(events):
                    await self._upstream.require_health()
                self._keep(entries, reader.resumable)
                if not events:
                    continue
                if is_resumable and exchange.journal is None:
                    is_resumable = False
                    exchange.forget()
                    until_stream_ends.enter_context(self._upstream.indispensable())
                if exchange.response is None:
                    await exchange.begin(_stream_like(answer))
                await exchange.write(events, is_whole_events=True)
        if reader.wants_repeat:
            raise self._repeat()
        if exchange.response is None:  # the stream had no event
            return _stream_like(answer)
        return exchange.response

    async def _pass_whole(self, answer: aiohttp.ClientResponse) -> web.Response:
        """For an answer that is not streamed, and whose journal comes ahead of it."""
        reader = FrameReader()
        packed = b""
        while chunk := await answer.content.readany():
            entries, events = reader.feed(chunk)
            packed = packed or events
            if not packed:  # the last entries may be those of a dying engine
                self._keep(entries, reader.resumable)
        if reader.wants_repeat:
            raise self._repeat()
        if not packed:
            raise aiohttp.ClientPayloadError("its answer ended early")
        whole = msgspec.msgpack.decode(packed, type=WholeAnswer)
        await self._note_status(whole.status)
        return web.Response(
            status=whole.status, headers=_headers_of(whole, answer), body=whole.body
        )

    def _repeat(self) -> Exception:
        if self._exchange.response is not None and self._exchange.journal is None:
            reason = "a peer of the engine failed in mid-answer, and it cannot be resumed"
            return RefusalError(HTTPStatus.BAD_GATEWAY, reason)
        return SendAgainError()

    def _keep(self, entries: bytes, is_resumable: bool) -> None:
        if not is_resumable:
            self._exchange.drop_journal()
        if entries:  # a keep-alive has none
            self._exchange.keep(entries)
            self._upstream.entrance.saw_output(self._stay)
            self._upstream.head_start.has_had_its_turn(self._exchange)
            self._upstream.note_work()

    async def _note_status(self, status: int) -> None:
        if status >= HTTPStatus.INTERNAL_SERVER_ERROR:
            await self._upstream.require_health()
        elif status == HTTPStatus.OK and self._exchange.request.method == "POST":  # not a probe
            self._upstream.note_work()

    async def _why_not_resumed(self, answer: aiohttp.ClientResponse) -> RefusalError:
        """For a stream that was to go on, and got an ordinary answer instead of frames."""
        await self._upstream.require_health()
        body = await answer.content.read(_QUOTED_BYTES)
        reason = f"{answer.status} {body.decode(errors='replace')}"
        return RefusalError(
            HTTPStatus.BAD_GATEWAY,
            f"the engine failed in mid-answer, and the next could not go on: {reason}",
        )


def _may_be_error(data: bytes) -> bool:
    """A dying engine ends its streams with an error. The next engine should answer instead."""
    return b'"error"' in data


def _stream_like(answer: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = end_to_end(answer.headers)
    return web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)


def _headers_of(whole: WholeAnswer, outer: aiohttp.ClientResponse) -> CIMultiDict[str]:
    headers: CIMultiDict[str] = CIMultiDict()
    for name, value in whole.headers:
        headers.add(name.decode(), value.decode(errors="surrogateescape"))
    if server := outer.headers.get("Server"):  # the HTTP server adds it, not the application
        headers.setdefault("Server", server)
    return end_to_end(CIMultiDictProxy(headers))
