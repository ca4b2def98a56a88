"""One attempt to connect a client's WebSocket to an engine."""

import asyncio
from contextlib import suppress
from http import HTTPStatus

import aiohttp
from aiohttp import web

from llm_recover.gateway.headers import for_engine
from llm_recover.gateway.upstream import EngineFailedError, Upstream
from llm_recover.system.units import MIB

_MAX_MESSAGE_BYTES = 64 * MIB


async def relay_websocket(request: web.BaseRequest, upstream: Upstream) -> web.StreamResponse:
    url, headers = for_engine(request)
    offered = ",".join(headers.popall("sec-websocket-protocol", []))
    protocols = [name.strip() for name in offered.split(",") if name.strip()]
    for name in ("key", "version", "extensions"):  # aiohttp makes a handshake of its own
        headers.popall(f"sec-websocket-{name}", None)
    try:
        engine = await upstream.connected(
            lambda: upstream.session.ws_connect(
                url, headers=headers, protocols=protocols, max_msg_size=_MAX_MESSAGE_BYTES
            )
        )
    except aiohttp.WSServerHandshakeError as error:
        if error.status >= HTTPStatus.INTERNAL_SERVER_ERROR and await upstream.has_failed():
            raise EngineFailedError from error
        return web.Response(status=error.status)
    except aiohttp.ClientError as error:
        raise await upstream.explain(error) from error
    async with engine:
        client = web.WebSocketResponse(
            protocols=[engine.protocol] if engine.protocol else (),
            max_msg_size=_MAX_MESSAGE_BYTES,
        )
        with upstream.indispensable():
            await client.prepare(request)
            await asyncio.gather(_forward(client, engine), _forward(engine, client))
    return client


_Socket = web.WebSocketResponse | aiohttp.ClientWebSocketResponse


async def _forward(source: _Socket, sink: _Socket) -> None:
    """Pass on every message, and then the close."""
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
