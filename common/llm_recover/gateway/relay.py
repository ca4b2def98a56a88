"""One attempt to pass a request to an engine and its answer back."""

from contextlib import ExitStack
from http import HTTPStatus

import aiohttp
from aiohttp import web

from llm_recover.gateway.exchange import Exchange
from llm_recover.gateway.headers import end_to_end, for_engine
from llm_recover.gateway.replies import RefusalError
from llm_recover.gateway.upstream import Upstream
from llm_recover.resume.frames import JOURNAL_HEADER, FrameReader
from llm_recover.system.units import MIB

# An answer up to this size is read whole before the client sees any of it, so that its request can
# be sent again if the engine fails on the way.
_READ_WHOLE_BYTES = 16 * MIB
_QUOTED_BYTES = 1000
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class EngineBusyError(Exception):
    """The engine has no room yet for a stream that is to be resumed."""


async def relay_http(exchange: Exchange, upstream: Upstream) -> web.StreamResponse:
    request = exchange.request
    body = exchange.body
    url, headers = for_engine(request)
    if exchange.journal is not None:
        headers[JOURNAL_HEADER] = str(len(exchange.journal))
    if exchange.journal:
        body = exchange.journal + body
    try:
        answer = await upstream.session.request(
            request.method, url, headers=headers, data=body or None, allow_redirects=False
        )
        with upstream.reading(answer):
            if JOURNAL_HEADER in answer.headers:
                response = await _relay_frames(exchange, answer, upstream)
            elif exchange.response is None:
                response = await _relay_plain(exchange, answer, upstream)
            else:
                raise await _why_not_resumed(answer, upstream)
    except aiohttp.ClientError as error:
        raise await upstream.explain(error) from error
    did_work = request.method == "POST" and answer.status == HTTPStatus.OK  # unlike a health probe
    if did_work and not upstream.is_cut_off:
        upstream.on_answer()
    return response


async def _relay_plain(
    exchange: Exchange, answer: aiohttp.ClientResponse, upstream: Upstream
) -> web.StreamResponse:
    """For an answer without a journal. Once its client has seen a byte, it needs this engine."""
    is_whole = answer.content_length is not None and answer.content_length <= _READ_WHOLE_BYTES
    # The head waits for the first bytes of the body, so that a stream in prefill can be resent.
    if is_whole:
        chunk = await answer.read()
    else:
        chunk = await answer.content.readany()
    is_server_error = answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR
    if is_server_error or (not is_whole and _may_be_error(chunk)):
        await upstream.require_health()
    if is_whole and exchange.request.method != "HEAD":
        headers = end_to_end(answer.headers)
        return web.Response(status=answer.status, reason=answer.reason, headers=headers, body=chunk)
    exchange.forget()
    response = _stream_like(answer)
    with upstream.streaming():
        await exchange.begin(response)
        while chunk:
            await exchange.write(chunk)
            chunk = await answer.content.readany()
    return response


async def _relay_frames(
    exchange: Exchange, answer: aiohttp.ClientResponse, upstream: Upstream
) -> web.StreamResponse:
    """For a stream with a journal: the gateway keeps the journal, and passes on the events."""
    reader = FrameReader()
    with ExitStack() as until_stream_ends:
        is_resumable = True
        while chunk := await answer.content.readany():
            entries, events = reader.feed(chunk)
            if not events:
                continue
            if _may_be_error(events):
                await upstream.require_health()
            exchange.keep(entries, events)
            if is_resumable and (exchange.journal is None or not reader.resumable):
                is_resumable = False
                exchange.forget()
                until_stream_ends.enter_context(upstream.streaming())
            if entries:  # a keep-alive has none
                upstream.suspects.saw_output(exchange.history)
            if exchange.response is None:
                await exchange.begin(_stream_like(answer))
            await exchange.write(events)
    if exchange.response is None:  # the stream had no event
        return _stream_like(answer)
    return exchange.response


async def _why_not_resumed(answer: aiohttp.ClientResponse, upstream: Upstream) -> Exception:
    """For a stream that was to go on, and got an ordinary answer instead of frames."""
    await upstream.require_health()
    if answer.status in _BUSY:
        return EngineBusyError()
    body = await answer.content.read(_QUOTED_BYTES)
    reason = body.decode(errors="replace")
    return RefusalError(
        HTTPStatus.BAD_GATEWAY,
        f"the engine failed in mid-answer, and the next could not go on: {answer.status} {reason}",
    )


def _may_be_error(data: bytes) -> bool:
    """A dying engine ends its streams with an error. The next engine should answer instead."""
    return b'"error"' in data


def _stream_like(answer: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = end_to_end(answer.headers)
    return web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)
