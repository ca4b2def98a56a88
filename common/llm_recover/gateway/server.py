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
from llm_recover.gateway.exchange import ClientGoneError, Exchange, KeptBytes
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

# Only planned handovers and a busy engine can use these up: `isolation` allows far fewer failures.
_MAX_ATTEMPTS = 600
_BUSY_PAUSE_SECONDS = 0.5
# For this long a replica whose shadow is taking over counts as ready: it holds what it is sent.
READY_GRACE_SECONDS = 10
LIVENESS_ROUTE = "/recover/live"


class Gateway:
    """The supervisor keeps `awaiting_shadow` and `shadow_can_take_over` current, for the probes."""

    def __init__(self, service: Service, options: Options) -> None:
        self._service = service
        self.switch = Switch(options.hold_limit, options.hold_timeout)
        self.awaiting_shadow = options.wait_for_shadow
        self.shadow_can_take_over = False
        self.own_metrics: Callable[[], bytes] = lambda: b""
        self.counts = Counts()
        self._is_draining = False
        self._open_requests: set[asyncio.Future[None]] = set()  # each is done at its request's end
        self._scrapes = Scrapes(service.may_guard_metrics)
        self._kept_bytes = KeptBytes()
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
        site = web.SockSite(self._runner, sock, ssl_context=context, backlog=socket.SOMAXCONN)
        await site.start()

    async def drain(self, timeout: float) -> None:
        """Refuse new requests, and give the others until `timeout` to finish."""
        self._is_draining = True
        with suppress(TimeoutError):
            await asyncio.wait_for(self.until_open_requests_end(), timeout)

    async def until_open_requests_end(self) -> None:
        """Wait for the requests that are open now, and not for those that come meanwhile."""
        if self._open_requests:
            await asyncio.wait(set(self._open_requests))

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
        self._open_requests.add(ended)
        exchange = Exchange(request, self._kept_bytes)
        is_probe = request.path in self._service.readiness_routes
        try:
            self._require_admissible(request, is_probe)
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
            self._open_requests.remove(ended)
            ended.set_result(None)

    def _require_admissible(self, request: web.BaseRequest, is_probe: bool) -> None:
        if self._is_draining:
            raise unavailable("the server is shutting down")
        if self.awaiting_shadow and is_probe:
            raise unavailable("no shadow engine is parked yet")
        if reason := self._service.refused_routes.get(request.path):
            raise RefusalError(HTTPStatus.FORBIDDEN, f"{request.path} is refused: {reason}")

    async def _relay(self, exchange: Exchange, is_probe: bool) -> web.StreamResponse:
        is_websocket = exchange.request.headers.get("upgrade", "").lower() == "websocket"
        for attempt in range(_MAX_ATTEMPTS):
            if is_probe and (seconds := self.switch.holding_seconds) is not None:
                return self._answer_probe_while_holding(seconds)
            upstream = await self.switch.upstream(resent=attempt > 0)
            try:
                await upstream.suspects.wait_for_turn(exchange.history)
                if upstream.is_cut_off:  # it failed while this request waited
                    continue
                if is_websocket:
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
                upstream.suspects.leave(exchange.history)
        raise unavailable(f"no engine took this request in {_MAX_ATTEMPTS} attempts")

    def _answer_probe_while_holding(self, holding_seconds: float) -> web.Response:
        if self.shadow_can_take_over and holding_seconds < READY_GRACE_SECONDS:
            return web.Response()
        raise unavailable("the engine is recovering")


def _refuse_unless_resendable(exchange: Exchange, failed: Upstream) -> None:
    if not exchange.can_be_resent:
        raise RefusalError(
            HTTPStatus.BAD_GATEWAY, "the engine failed in mid-answer, and it cannot be resumed"
        )
    if failed.is_retired:
        return
    failed.suspects.count_failure(exchange.history)
    if failed.suspects.must_refuse(exchange.history):
        reason = f"{exchange.history.failures} engines failed while they held this request"
        request = exchange.request
        logger.error("refused %r from %s: %s", request.path, request.remote, reason)
        # Not a 5xx, which clients would answer by sending it again.
        raise RefusalError(HTTPStatus.UNPROCESSABLE_ENTITY, f"{reason}; it is taken for the cause")
