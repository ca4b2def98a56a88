"""Accepts requests, holds them during a recovery, and resends those that got no answer."""

import asyncio
import socket
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from aiohttp import web

from llm_recover.engine.plugin import Service
from llm_recover.gateway.listener import open_socket, tls_context
from llm_recover.gateway.relay import EngineFailedError, relay_http, relay_websocket
from llm_recover.gateway.replies import RefusalError, unavailable
from llm_recover.gateway.upstream import MAX_HEADER_BYTES, MAX_HEADERS, Switch
from llm_recover.options import Options
from llm_recover.units import GIB, MIB, format_bytes

# Bodies are kept until they are answered, so that they can be sent again.
MAX_BODY_BYTES = 512 * MIB
MAX_TOTAL_BODY_BYTES = 4 * GIB
BODY_STALL_SECONDS = 60
# A request that is present at this many failures is probably their cause.
MAX_ATTEMPTS = 3


class Gateway:
    def __init__(self, service: Service, options: Options) -> None:
        self._service = service
        self.switch = Switch(options.hold_limit, options.hold_timeout)
        self.awaiting_shadow = options.wait_for_shadow
        self._draining = False
        self._in_flight = 0
        self._idle = asyncio.Event()
        self._body_bytes = 0
        self._runner = web.ServerRunner(
            web.Server(
                self._handle,
                handler_cancellation=True,
                access_log=None,  # the engine keeps its own
                auto_decompress=False,
                max_line_size=MAX_HEADER_BYTES,
                max_field_size=MAX_HEADER_BYTES,
                max_headers=MAX_HEADERS,
            ),
            shutdown_timeout=1,
        )

    async def start(self) -> None:
        endpoint = self._service.endpoint
        context = tls_context(endpoint.tls) if endpoint.tls else None
        sock = open_socket(endpoint)
        await self._runner.setup()
        await web.SockSite(
            self._runner, sock, ssl_context=context, backlog=socket.SOMAXCONN
        ).start()

    async def drain(self, timeout: float) -> None:
        """Refuse new requests, and give the others until `timeout` to finish."""
        self._draining = True
        self._idle.clear()
        if self._in_flight:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._idle.wait(), timeout)

    async def close(self) -> None:
        await self.switch.close("the server is shutting down")
        await self._runner.cleanup()
        if self._service.endpoint.unix_path:
            Path(self._service.endpoint.unix_path).unlink(missing_ok=True)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        self._in_flight += 1
        body = bytearray()
        try:
            self._admit(request)
            await self._read_body(request, body)
            return await self._relay(request, body)
        except RefusalError as refusal:
            return refusal.response()
        finally:
            self._body_bytes -= len(body)
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()

    def _admit(self, request: web.BaseRequest) -> None:
        if self._draining:
            raise unavailable("the server is shutting down")
        if self.awaiting_shadow and request.path in self._service.readiness_routes:
            raise unavailable("no shadow engine is parked yet")
        if reason := self._service.refused_routes.get(request.path):
            raise RefusalError(HTTPStatus.FORBIDDEN, f"{request.path} is refused: {reason}")

    async def _read_body(self, request: web.BaseRequest, body: bytearray) -> None:
        _check_size(request.content_length or 0)
        if request.headers.get("expect", "").lower() == "100-continue" and request.transport:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        while not request.content.at_eof():
            try:
                async with asyncio.timeout(BODY_STALL_SECONDS):
                    chunk = await request.content.readany()
            except TimeoutError:
                raise RefusalError(HTTPStatus.REQUEST_TIMEOUT, "the body stopped coming") from None
            body += chunk
            self._body_bytes += len(chunk)
            _check_size(len(body))
            if self._body_bytes > MAX_TOTAL_BODY_BYTES:
                raise unavailable(f"over {format_bytes(MAX_TOTAL_BODY_BYTES)} of requests are open")

    async def _relay(self, request: web.BaseRequest, body: bytearray) -> web.StreamResponse:
        websocket = request.headers.get("upgrade", "").lower() == "websocket"
        for attempt in range(MAX_ATTEMPTS):
            upstream = await self.switch.upstream(resent=attempt > 0)
            with suppress(EngineFailedError):
                if websocket:
                    return await relay_websocket(request, upstream)
                return await relay_http(request, body, upstream)
        raise RefusalError(
            HTTPStatus.BAD_GATEWAY, f"{MAX_ATTEMPTS} engines failed while they held this request"
        )


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RefusalError(
            HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
            f"a request body may have {format_bytes(MAX_BODY_BYTES)} at most",
        )
