"""One attempt to pass a request to an engine and its answer back."""

import asyncio
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import web
from multidict import CIMultiDict, CIMultiDictProxy
from yarl import URL

from llm_recover.engine.forwarding import CLIENT_HEADER, describe_client
from llm_recover.gateway.replies import RefusalError
from llm_recover.gateway.upstream import Upstream
from llm_recover.units import MIB

_HOP_BY_HOP = (
    "connection",
    "expect",
    "keep-alive",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
)
_READ_WHOLE_BYTES = 16 * MIB  # an answer up to this size can be asked for again until its end
_MAX_WEBSOCKET_MESSAGE_BYTES = 64 * MIB


class EngineFailedError(Exception):
    """The engine failed before the client saw a byte, so another one may answer."""


def _end_to_end(headers: CIMultiDictProxy[str]) -> CIMultiDict[str]:
    kept = headers.copy()
    for name in (*_HOP_BY_HOP, *headers.get("connection", "").split(",")):
        kept.popall(name.strip(), None)
    return kept


def _target(request: web.BaseRequest) -> tuple[URL, CIMultiDict[str]]:
    headers = _end_to_end(request.headers)
    headers.popall("content-length", None)
    peer = request.transport.get_extra_info("peername") if request.transport else None
    headers[CLIENT_HEADER] = describe_client(request.secure, peer)
    url = URL.build(
        scheme="http",
        host="engine",
        path=request.rel_url.raw_path,
        query_string=request.rel_url.raw_query_string,
        encoded=True,
    )
    return url, headers


async def _explain(upstream: Upstream, error: Exception) -> Exception:
    if await upstream.has_failed():
        return EngineFailedError()
    return RefusalError(HTTPStatus.BAD_GATEWAY, f"the engine did not answer: {error}")


async def relay_http(
    request: web.BaseRequest, body: bytearray, upstream: Upstream
) -> web.StreamResponse:
    url, headers = _target(request)
    try:
        answer = await upstream.session.request(
            request.method, url, headers=headers, data=body or None, allow_redirects=False
        )
    except aiohttp.ClientError as error:
        raise await _explain(upstream, error) from error
    with upstream.reading(answer):
        whole = answer.content_length is not None and answer.content_length <= _READ_WHOLE_BYTES
        try:
            # The head waits for the first bytes of the body: a stream still in prefill is resent.
            first = await (answer.read() if whole else answer.content.readany())
        except aiohttp.ClientError as error:
            raise await _explain(upstream, error) from error
        suspect = answer.status >= 500 or (not whole and b'"error"' in first)
        if suspect and await upstream.has_failed():
            raise EngineFailedError
        status, reason, headers = answer.status, answer.reason, _end_to_end(answer.headers)
        did_work = request.method == "POST" and status == HTTPStatus.OK  # unlike a health probe
        if whole and request.method != "HEAD":
            if did_work:
                upstream.on_answer()
            return web.Response(status=status, reason=reason, headers=headers, body=first)
        response = web.StreamResponse(status=status, reason=reason, headers=headers)
        with upstream.streaming(), suppress(ConnectionError):  # the client is gone
            await response.prepare(request)
            await _stream(request, first, answer, response)
        if did_work and not upstream.is_cut_off:
            upstream.on_answer()
        return response


async def _stream(
    request: web.BaseRequest,
    chunk: bytes,
    answer: aiohttp.ClientResponse,
    response: web.StreamResponse,
) -> None:
    while chunk:
        await response.write(chunk)
        try:
            chunk = await answer.content.readany()
        except aiohttp.ClientError:
            if answer.content_type == "text/event-stream":
                broken = RefusalError(HTTPStatus.BAD_GATEWAY, "the engine failed in mid-answer")
                await response.write(b"\n\ndata: " + broken.body() + b"\n\n")
            # No final chunk: no client may take what it got for the whole answer.
            if request.transport:
                request.transport.close()
            return


async def relay_websocket(request: web.BaseRequest, upstream: Upstream) -> web.StreamResponse:
    url, headers = _target(request)
    offered = ",".join(headers.popall("sec-websocket-protocol", []))
    for name in ("key", "version", "extensions"):
        headers.popall(f"sec-websocket-{name}", None)
    try:
        engine = await upstream.session.ws_connect(
            url,
            headers=headers,
            protocols=[name.strip() for name in offered.split(",") if name.strip()],
            max_msg_size=_MAX_WEBSOCKET_MESSAGE_BYTES,
        )
    except aiohttp.WSServerHandshakeError as error:
        if error.status >= 500 and await upstream.has_failed():
            raise EngineFailedError from error
        return web.Response(status=error.status)
    except aiohttp.ClientError as error:
        raise await _explain(upstream, error) from error
    async with engine:
        client = web.WebSocketResponse(
            protocols=[engine.protocol] if engine.protocol else (),
            max_msg_size=_MAX_WEBSOCKET_MESSAGE_BYTES,
        )
        with upstream.streaming():
            await client.prepare(request)
            await asyncio.gather(_pump(client, engine), _pump(engine, client))
    return client


_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _pump(source: _Socket, sink: _Socket) -> None:
    with suppress(ConnectionError):
        async for message in source:
            if message.type is aiohttp.WSMsgType.TEXT:
                await sink.send_str(message.data)
            elif message.type is aiohttp.WSMsgType.BINARY:
                await sink.send_bytes(message.data)
    code = source.close_code or aiohttp.WSCloseCode.OK
    if code == aiohttp.WSCloseCode.ABNORMAL_CLOSURE:  # reserved: it may not be sent
        code = aiohttp.WSCloseCode.INTERNAL_ERROR
    await sink.close(code=code)
