"""Accepts requests, holds them during a recovery, and sends them to the next engine."""

import asyncio
import logging
import socket
from collections.abc import Callable
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path

from aiohttp import web

from llm_recover.contract.plugin import Service
from llm_recover.gateway import library_log
from llm_recover.gateway.counts import Counts
from llm_recover.gateway.exchange import ClientGoneError, Exchange, Memory
from llm_recover.gateway.listener import open_socket, tls_context
from llm_recover.gateway.relay import EngineBusyError, relay_http
from llm_recover.gateway.replies import RefusalError, unavailable
from llm_recover.gateway.scrape import Scrapes
from llm_recover.gateway.upstream import (
    MAX_HEADER_BYTES,
    MAX_HEADERS,
    EngineFailedError,
    Switch,
    Upstream,
)
from llm_recover.gateway.websocket import relay_websocket
from llm_recover.options import Options

logger = logging.getLogger(__name__)

# Only handovers and a full queue can bring a request this far; failures end it long before.
_MAX_ATTEMPTS = 600
_BUSY_PAUSE_SECONDS = 0.5
# For this long a replica whose shadow is taking over counts as ready: it holds what it is sent.
READY_GRACE_SECONDS = 10
LIVENESS_ROUTE = "/recover/live"


class Gateway:
    def __init__(self, service: Service, options: Options) -> None:
        self._service = service
        self.switch = Switch(options.hold_limit, options.hold_timeout)
        self.awaiting_shadow = options.wait_for_shadow
        self.shadow_can_take_over = False
        self.own_metrics: Callable[[], bytes] = bytes
        self.counts = Counts()
        self._draining = False
        self._open: set[asyncio.Future[None]] = set()  # one for each request, done at its end
        self._scrapes = Scrapes(service.may_guard_metrics)
        self._memory = Memory()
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
        library_log.keep_requests_out()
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
        with suppress(TimeoutError):
            await asyncio.wait_for(self.until_open_requests_end(), timeout)

    async def until_open_requests_end(self) -> None:
        """Not those that come meanwhile."""
        if self._open:
            await asyncio.wait(set(self._open))

    async def close(self) -> None:
        await self.switch.close("the server is shutting down")
        await self._runner.cleanup()
        if self._service.endpoint.unix_path:
            Path(self._service.endpoint.unix_path).unlink(missing_ok=True)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == LIVENESS_ROUTE:
            return web.Response()
        if request.path == "/metrics" and request.method == "GET":
            return await self._scrapes.answer(request, self.switch.serving, self.own_metrics)
        ended = asyncio.get_running_loop().create_future()
        self._open.add(ended)
        exchange = Exchange(request, self._memory)
        is_probe = request.path in self._service.readiness_routes
        try:
            self._admit(request, is_probe)
            await exchange.read_body()
            return await self._relay(exchange, is_probe)
        except RefusalError as refusal:
            if not is_probe:
                self.counts.failed[refusal.status.value] += 1
            return await exchange.end_with(refusal)
        except ClientGoneError:
            assert exchange.response is not None
            return exchange.response
        finally:
            exchange.forget()
            self._open.remove(ended)
            ended.set_result(None)

    def _admit(self, request: web.BaseRequest, is_probe: bool) -> None:
        if self._draining:
            raise unavailable("the server is shutting down")
        if self.awaiting_shadow and is_probe:
            raise unavailable("no shadow engine is parked yet")
        if reason := self._service.refused_routes.get(request.path):
            raise RefusalError(HTTPStatus.FORBIDDEN, f"{request.path} is refused: {reason}")

    async def _relay(self, exchange: Exchange, is_probe: bool) -> web.StreamResponse:
        websocket = exchange.request.headers.get("upgrade", "").lower() == "websocket"
        for attempt in range(_MAX_ATTEMPTS):
            if is_probe and (seconds := self.switch.holding_seconds) is not None:
                if self.shadow_can_take_over and seconds < READY_GRACE_SECONDS:
                    return web.Response()
                raise unavailable("the engine is recovering")
            upstream = await self.switch.upstream(resent=attempt > 0)
            try:
                await upstream.suspects.wait_for_turn(exchange.record)
                if upstream.is_cut_off:
                    continue
                if websocket:
                    return await relay_websocket(exchange.request, upstream)
                return await relay_http(exchange, upstream)
            except EngineFailedError:
                _refuse_unless_resendable(exchange, upstream)
                if exchange.response is not None:
                    self.counts.resumed += 1
                elif not is_probe:
                    self.counts.resent += 1
            except EngineBusyError:
                await asyncio.sleep(_BUSY_PAUSE_SECONDS)
            finally:
                upstream.suspects.leave(exchange.record)
        raise unavailable(f"no engine took this request in {_MAX_ATTEMPTS} attempts")


def _refuse_unless_resendable(exchange: Exchange, failed: Upstream) -> None:
    if not exchange.can_be_resent:
        raise RefusalError(
            HTTPStatus.BAD_GATEWAY, "the engine failed in mid-answer, and it cannot be resumed"
        )
    if not failed.is_retired and failed.suspects.convicts(exchange.record):
        reason = f"{exchange.record.failures} engines failed while they held this request"
        request = exchange.request
        logger.error("refused %r from %s: %s", request.path, request.remote, reason)
        # Not a 5xx, which clients would answer by sending it again.
        raise RefusalError(HTTPStatus.UNPROCESSABLE_ENTITY, f"{reason}; it is taken for the cause")
