"""One attempt to pass a request to an engine and its answer back."""

from contextlib import ExitStack
from http import HTTPStatus

import aiohttp
from aiohttp import web

from llm_recover.gateway.exchange import Exchange
from llm_recover.gateway.headers import end_to_end, target
from llm_recover.gateway.replies import RefusalError
from llm_recover.gateway.upstream import Upstream
from llm_recover.resume.frames import JOURNAL_HEADER, FrameReader
from llm_recover.system.units import MIB

_READ_WHOLE_BYTES = 16 * MIB  # an answer up to this size can be asked for again until its end
_BUSY = (HTTPStatus.TOO_MANY_REQUESTS, HTTPStatus.SERVICE_UNAVAILABLE)


class EngineBusyError(Exception):
    """The engine has no room yet for a stream that is to be resumed."""


async def relay_http(exchange: Exchange, upstream: Upstream) -> web.StreamResponse:
    request, body = exchange.request, exchange.body
    url, headers = target(request)
    if exchange.journal is not None:
        headers[JOURNAL_HEADER] = str(len(exchange.journal))
        body = exchange.journal + body if exchange.journal else body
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
    whole = answer.content_length is not None and answer.content_length <= _READ_WHOLE_BYTES
    # The head waits for the first bytes of the body: a stream still in prefill is resent.
    chunk = await (answer.read() if whole else answer.content.readany())
    if answer.status >= 500 or (not whole and _may_be_error(chunk)):
        await upstream.require_health()
    if whole and exchange.request.method != "HEAD":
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
    reader = FrameReader()
    with ExitStack() as tied_to_engine:
        is_tied = False
        while chunk := await answer.content.readany():
            news, events = reader.feed(chunk)
            if not events:
                continue
            if _may_be_error(events):
                await upstream.require_health()
            exchange.keep(news, events)
            if not is_tied and (exchange.journal is None or not reader.resumable):
                is_tied = True
                exchange.forget()
                tied_to_engine.enter_context(upstream.streaming())
            if news:  # a keep-alive has none
                upstream.suspects.progressed(exchange.record)
            if exchange.response is None:
                await exchange.begin(_stream_like(answer))
            await exchange.write(events)
    return _stream_like(answer) if exchange.response is None else exchange.response


async def _why_not_resumed(answer: aiohttp.ClientResponse, upstream: Upstream) -> Exception:
    await upstream.require_health()
    if answer.status in _BUSY:
        return EngineBusyError()
    reason = (await answer.content.read(1000)).decode(errors="replace")
    return RefusalError(
        HTTPStatus.BAD_GATEWAY,
        f"the engine failed in mid-answer, and the next could not go on: {answer.status} {reason}",
    )


def _may_be_error(data: bytes) -> bool:
    """A dying engine ends its streams with an error, which is then not their answer."""
    return b'"error"' in data


def _stream_like(answer: aiohttp.ClientResponse) -> web.StreamResponse:
    headers = end_to_end(answer.headers)
    return web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)
