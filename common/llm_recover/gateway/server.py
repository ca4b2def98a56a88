"""Takes each request, and either answers it itself or has it delivered to an engine."""

import asyncio
from collections.abc import Callable
from http import HTTPStatus

from aiohttp import web

from llm_recover.contract.flags import Identity
from llm_recover.contract.http import LIVENESS_ROUTE, route_of
from llm_recover.contract.plugin import Service
from llm_recover.gateway import scrape
from llm_recover.gateway.background import Background
from llm_recover.gateway.body import KeptBytes
from llm_recover.gateway.carrying import carry_over
from llm_recover.gateway.counts import Counts
from llm_recover.gateway.delivery import Delivery
from llm_recover.gateway.descriptions import Descriptions
from llm_recover.gateway.exchange import ClientGoneError, Exchange
from llm_recover.gateway.port import Port
from llm_recover.gateway.replies import RefusalError, unavailable
from llm_recover.gateway.switch import Switch
from llm_recover.gateway.upstream import Upstream
from llm_recover.options import Options
from llm_recover.policy.poison.origin import Failure
from llm_recover.system.waiting import ends_within

# For this long a replica whose shadow is taking over counts as ready: it holds what it is sent.
READY_GRACE_SECONDS = 10


class Gateway:
    """For the probes, the supervisor keeps three things current.

    They are `awaiting_shadow`, `shadow_can_take_over` and `trouble_with_hosts`.
    """

    def __init__(self, service: Service, options: Options) -> None:
        self._service = service
        self.switch = Switch(options.hold_limit, options.hold_timeout)
        self.awaiting_shadow = options.wait_for_shadow
        self.shadow_can_take_over = False
        self.trouble_with_hosts: str | None = None
        self.own_metrics: Callable[[], bytes] = lambda: b""
        self.counts = Counts()
        self._is_draining = False
        self._has_new_service = False
        self._open: dict[Exchange, asyncio.Future[None]] = {}  # each is done at its request's end
        self._kept_bytes = KeptBytes()
        self._scrapes = scrape.Scrapes(service, self.switch)
        self._descriptions = Descriptions(service)
        self._delivery = Delivery(service, self.switch, self.counts, self._open, self._stand_in)
        self._port = Port(service.endpoint, service.idle_seconds, self._handle)
        self._background = Background()
        self._next_tick: asyncio.TimerHandle | None = None

    @property
    def has_struck_requests(self) -> bool:
        """Whether an engine has failed by itself under a request that is still open."""
        return any(exchange.case.strikes for exchange in self._open)

    @property
    def requests_in_flight(self) -> int:
        """Those that an engine has been sent, without probes."""
        probes = self._service.readiness_routes
        return sum(each.times_sent > 0 and each.route not in probes for each in self._open)

    async def start(self) -> None:
        self._port.open()
        self._tick()

    def route_to(self, upstream: Upstream, failure: Failure | None) -> None:
        """`failure` is that of the engine before it, if there was one."""
        self._delivery.prepare(upstream, failure)
        self.switch.route_to(upstream)
        if failure is None or self._has_new_service:
            self._background.start(self._learn_stand_ins(upstream))

    def change_service(self, service: Service, old: Identity, new: Identity) -> None:
        """For an engine of another command, before `route_to`."""
        self._service = service
        self._delivery.service = service
        self._descriptions = Descriptions(service)
        self._scrapes.change_service(service)
        self._has_new_service = True
        for exchange in self._open:
            if exchange.journal:
                carry_over(exchange, old, new)

    def count_bound_to(self, paused: Upstream, may_move: bool) -> int:
        """The requests that no engine of another command may finish.

        If answers `may_move`, that holds for each only until its first output.
        """
        bound = 0
        for exchange in self._open:
            if exchange.journal:
                bound += not may_move
            else:
                bound += exchange.times_sent > 0 and not exchange.is_interrupted
        return max(bound, paused.dependants)

    async def renew_certificate(self) -> None:
        await self._port.renew_certificate()

    def renew_descriptions(self) -> None:
        """The engine serves other models than before."""
        if upstream := self.switch.serving:
            self._background.start(self._descriptions.renew(upstream))

    def name_request(self, ticket: int, name: str) -> None:
        if upstream := self.switch.serving:
            upstream.entrance.name(ticket, name)

    async def drain(self, timeout: float) -> None:
        """Take no new connection, and give the open ones until `timeout` to finish."""
        self._is_draining = True
        await ends_within(timeout, self._port.drain())

    async def until_open_requests_end(self) -> None:
        """Wait for the requests that are open now, and not for those that come meanwhile."""
        if self._open:
            await asyncio.wait(set(self._open.values()))

    async def close(self) -> None:
        if self._next_tick:
            self._next_tick.cancel()
        self._background.cancel()
        await self.switch.close("the server is shutting down")
        await self._port.close()

    async def _learn_stand_ins(self, upstream: Upstream) -> None:
        """After the resumed requests, since an engine's first `/metrics` holds its server up."""
        await upstream.head_start.until_over()
        if not upstream.is_cut_off:
            self._has_new_service = False
            self.renew_descriptions()
            await self._scrapes.prime(upstream)

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        route = route_of(request.path, self._service.root_path)
        if route == LIVENESS_ROUTE:
            return web.Response()
        if route == scrape.ROUTE and request.method == "GET":
            return await self._scrapes.answer(request, self.own_metrics)
        exchange = Exchange(request, route, self._kept_bytes, self._delivery.recognise)
        self._open[exchange] = asyncio.get_running_loop().create_future()
        is_probe = route in self._service.readiness_routes
        try:
            self._require_admissible(route, is_probe)
            response = await self._delivery.deliver(exchange)
            if self.switch.serving:  # or the answer is ours
                self._descriptions.note(exchange, response)
            return response
        except RefusalError as refusal:
            if not is_probe:
                self.counts.failed[refusal.status.value] += 1
            return await exchange.end_with(refusal)
        except ClientGoneError:
            assert exchange.response is not None
            return exchange.response
        finally:
            exchange.forget()
            self._open.pop(exchange).set_result(None)

    def _require_admissible(self, route: str, is_probe: bool) -> None:
        if is_probe and self._is_draining:
            raise unavailable("the server is shutting down")
        if is_probe and self.trouble_with_hosts:
            raise unavailable(self.trouble_with_hosts)
        if is_probe and self.awaiting_shadow:
            raise unavailable("no shadow engine is parked yet")
        if reason := self._service.refused_routes.get(route):
            raise RefusalError(HTTPStatus.FORBIDDEN, f"{route} is refused: {reason}")

    def _stand_in(self, exchange: Exchange) -> web.Response | None:
        holding_seconds = self.switch.holding_seconds
        if holding_seconds is None:
            return None
        if exchange.route not in self._service.readiness_routes:
            return self._descriptions.last_answer(exchange)
        if self.shadow_can_take_over and holding_seconds < READY_GRACE_SECONDS:
            return web.Response()
        raise unavailable("the engine is recovering")

    def _tick(self) -> None:
        self._next_tick = asyncio.get_running_loop().call_later(1, self._tick)
        self._port.close_idle_connections()
        self._background.start(self._keep_streams_alive())

    async def _keep_streams_alive(self) -> None:
        for exchange in list(self._open):
            await exchange.keep_alive()
