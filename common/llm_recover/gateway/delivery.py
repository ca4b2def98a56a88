"""Sends a request to one engine after another, until one has answered it or none may."""

import asyncio
import logging
from collections.abc import Callable, Collection
from contextlib import nullcontext
from http import HTTPStatus

from aiohttp import web

from llm_recover.contract.plugin import Service
from llm_recover.gateway.counts import Counts
from llm_recover.gateway.exchange import Exchange
from llm_recover.gateway.poison.digest import digest_of
from llm_recover.gateway.poison.entrance import Stay
from llm_recover.gateway.poison.inquiry import Inquiry
from llm_recover.gateway.relay import EngineBusyError, Relay, SendAgainError
from llm_recover.gateway.replies import RefusalError, unavailable
from llm_recover.gateway.switch import Switch
from llm_recover.gateway.upstream import EngineFailedError, Upstream
from llm_recover.gateway.websocket import relay_websocket
from llm_recover.policy.poison.origin import Failure
from llm_recover.policy.poison.suspicion import Verdict
from llm_recover.resume.frames import RESUMABLE_ROUTES

logger = logging.getLogger(__name__)

# Only a busy engine, or failures that are not its doing, can use these up.
_MAX_ATTEMPTS = 1200
_BUSY_PAUSE_SECONDS = 0.5
_STEERING_POLL_SECONDS = 0.01
_STEERING_POLLS = 200
_IDEMPOTENT_METHODS = ("GET", "HEAD", "OPTIONS", "TRACE", "PUT", "DELETE")

# The gateway's own answer for a request that need not wait for the next engine, if it has one.
StandIn = Callable[[Exchange], web.Response | None]


class Delivery:
    def __init__(
        self,
        service: Service,
        switch: Switch,
        counts: Counts,
        open_exchanges: Collection[Exchange],
        stand_in: StandIn,
    ) -> None:
        self.service = service
        self._switch = switch
        self._counts = counts
        self._open_exchanges = open_exchanges
        self._stand_in = stand_in
        self._inquiry = Inquiry()

    def prepare(self, upstream: Upstream, failure: Failure | None) -> None:
        """For the next engine, before it gets any request. `failure` is that of the last one."""
        for case in self._inquiry.conclude(failure) if failure else []:
            if case.verdict is Verdict.CONVICTED:
                logger.error("refused %s: it crashes engines", case.caller)
            else:
                logger.error("gave up %s: %d engines failed under it", case.caller, case.strikes)
            # The failures have an explanation, and so say nothing against the replica.
            asyncio.get_running_loop().call_soon(upstream.note_work)
        upstream.on_cut_off = self._inquiry.secure
        if self._inquiry.has_suspects:
            upstream.entrance.begin_turns()
        else:
            away = [exchange for exchange in self._open_exchanges if exchange.is_interrupted]
            upstream.head_start.begin(exchange for exchange in away if exchange.journal)

    def recognise(self, exchange: Exchange) -> None:
        """Once its whole body has come."""
        request = exchange.request
        new_case = exchange.case
        exchange.case = self._inquiry.recognise(new_case, digest_of(request, exchange.body.data))
        exchange.case.caller = f"{request.path!r} from {request.remote}"
        self._inquiry.require_no_verdict(exchange.case)
        if exchange.case is not new_case and exchange.body.is_uploading:
            raise SendAgainError  # as the request that it has turned out to be

    async def deliver(self, exchange: Exchange) -> web.StreamResponse:
        was_answered = False
        try:
            await exchange.body.read_if_small()
            response = await self._try_engines(exchange)
            was_answered = True
            return response
        finally:
            self._inquiry.leave(exchange.case, was_answered)
            if upstream := self._switch.serving:
                upstream.entrance.request_ended(exchange.case, was_answered)
                upstream.head_start.has_had_its_turn(exchange)

    async def _try_engines(self, exchange: Exchange) -> web.StreamResponse:
        is_probe = exchange.route in self.service.readiness_routes
        for attempt in range(_MAX_ATTEMPTS):
            if not self._switch.serving and (response := self._stand_in(exchange)) is not None:
                return response
            # A probe waits neither for a handover nor for the suspects' turns.
            upstream = self._switch.serving if is_probe else None
            if upstream is None:
                upstream = await self._wait_for_engine(exchange, resent=attempt > 0)
            if upstream.is_cut_off:  # it failed while this request waited
                continue
            try:
                return await self._attempt(exchange, upstream, is_probe)
            except EngineFailedError as failure:
                if failure.was_reached:
                    self._require_repeatable(exchange)
                self._count(exchange, is_probe)
            except EngineBusyError:
                await asyncio.sleep(_BUSY_PAUSE_SECONDS)
            except SendAgainError:
                pass
            exchange.is_interrupted = True
        raise unavailable(f"no engine took this request in {_MAX_ATTEMPTS} attempts")

    async def _wait_for_engine(self, exchange: Exchange, resent: bool) -> Upstream:
        upstream = await self._switch.upstream(resent)
        self._inquiry.require_no_verdict(exchange.case)
        if exchange.request.method == "POST":  # no other takes KV blocks
            await upstream.head_start.wait(exchange)
        await upstream.entrance.wait(exchange.case)
        if exchange.route in self.service.steering_routes:
            await self._until_the_others_are_back()
            await upstream.entrance.wait(exchange.case)
        return upstream

    async def _until_the_others_are_back(self) -> None:
        """An abort would miss a request that is still on its way to the new engine."""
        steering = self.service.steering_routes
        for _ in range(_STEERING_POLLS):
            away = (other for other in self._open_exchanges if other.is_interrupted)
            if all(other.route in steering for other in away):
                return
            await asyncio.sleep(_STEERING_POLL_SECONDS)

    async def _attempt(
        self, exchange: Exchange, upstream: Upstream, is_probe: bool
    ) -> web.StreamResponse:
        if exchange.request.headers.get("upgrade", "").lower() == "websocket":
            return await relay_websocket(exchange.request, upstream)
        exchange.ensure_journal()
        stay = Stay(exchange.case, bool(exchange.journal), lambda: self._is_repeatable(exchange))
        relay = Relay(exchange, upstream, stay)
        if is_probe:
            return await relay.run(with_ticket=False)
        need = nullcontext() if self._is_repeatable(exchange) else upstream.indispensable()
        upstream.entrance.enter(stay)
        try:
            with need:
                async with stay.suspension:
                    return await relay.run(with_ticket=self._inquiry.has_strikes)
        except TimeoutError:
            if stay.suspension.expired():
                raise SendAgainError from None
            raise
        finally:
            upstream.entrance.leave(stay)

    def _is_repeatable(self, exchange: Exchange) -> bool:
        if exchange.response is not None and exchange.journal is None:
            return False
        service = self.service
        route = exchange.route
        if service.runs_tools and route == "/v1/responses" and b'"tools"' in exchange.body.data:
            return False
        is_listed = route in RESUMABLE_ROUTES or route in service.repeatable_routes
        return is_listed or exchange.request.method in _IDEMPOTENT_METHODS or bool(exchange.journal)

    def _require_repeatable(self, exchange: Exchange) -> None:
        if self._is_repeatable(exchange):
            return
        if exchange.response is not None:
            reason = "the engine failed in mid-answer, and it cannot be resumed"
        else:
            reason = "the engine failed under this request, which may have had its effect"
        raise RefusalError(HTTPStatus.BAD_GATEWAY, reason)

    def _count(self, exchange: Exchange, is_probe: bool) -> None:
        if exchange.journal:
            self._counts.resumed += 1
        elif not is_probe:
            self._counts.resent += 1
