"""The gateway's delivery before imaginary engines, in simulated time."""

import asyncio
from dataclasses import dataclass, field
from types import SimpleNamespace

from llm_recover.contract.plugin import Endpoint, Service
from llm_recover.gateway import delivery
from llm_recover.gateway.body import KeptBytes
from llm_recover.gateway.counts import Counts
from llm_recover.gateway.exchange import Exchange
from llm_recover.gateway.replies import RefusalError
from llm_recover.gateway.switch import Switch
from llm_recover.gateway.upstream import EngineFailedError, Upstream
from llm_recover.policy.poison.origin import Failure, Origin

STEP_SECONDS = 0.1
OWN = Failure(Origin.OWN, "IndexError")


@dataclass(eq=False)
class Ask:
    steps: int
    arrival: float = 0
    has_journal: bool = True
    crash_at: int | None = None
    failure: Failure = OWN
    if_resumed: bool = False
    is_named: bool = False
    key: bytes = b""
    text: str = ""  # equal for a request that is sent again
    status: int | None = field(default=None, init=False)
    ended_at: float = field(default=0, init=False)


class Replica:
    def __init__(self, patch, recovery_seconds=0.2):
        self.failures = 0
        self.most_crashes_in_a_row = 0
        self._crashes_in_a_row = 0
        self._recovery_seconds = recovery_seconds
        self._running = 0
        self.switch = Switch(hold_limit=10_000, hold_timeout=600)
        service = Service(Endpoint("127.0.0.1", 0))
        self._delivery = delivery.Delivery(service, self.switch, Counts(), [], lambda _: None)
        patch.setattr(delivery, "Relay", self._relay)
        self._route(None)

    def fail(self, failure):
        if self.switch.is_open:
            self.failures += 1
            self._crashes_in_a_row += 1
            self.most_crashes_in_a_row = max(self.most_crashes_in_a_row, self._crashes_in_a_row)
            self.switch.hold()
            self._failed.set()
            asyncio.get_running_loop().call_later(self._recovery_seconds, self._route, failure)

    async def fail_at(self, failure, *pauses):
        for pause in pauses:
            await asyncio.sleep(pause)
            self.fail(failure)

    async def answer(self, *asks):
        await asyncio.gather(*map(self._answer, asks))
        return [ask.status for ask in asks]

    async def _answer(self, ask):
        await asyncio.sleep(ask.arrival)
        body = (ask.text or str(id(ask))).encode()
        request = SimpleNamespace(
            ask=ask,
            method="POST",
            path="/generate",
            raw_path="/generate",
            remote="here",
            headers={},
            raw_headers=[(b"Authorization", ask.key)],
            content_length=len(body),
            content=SimpleNamespace(
                is_eof=lambda: True, at_eof=lambda: True, read_nowait=lambda: body
            ),
        )
        exchange = Exchange(request, "/generate", KeptBytes(), self._delivery.recognise)
        try:
            ask.status = await self._delivery.deliver(exchange)
        except RefusalError as refusal:
            ask.status = refusal.status
        ask.ended_at = asyncio.get_running_loop().time()

    def _route(self, failure):
        async def has_work():
            return self._running > 0

        def on_work():
            self._crashes_in_a_row = 0

        self._failed = asyncio.Event()
        upstream = Upstream(SimpleNamespace(http_socket="none", has_work=has_work), on_work)
        self._delivery.prepare(upstream, failure)
        self.switch.route_to(upstream)

    def _relay(self, exchange, upstream, stay):
        async def run(with_ticket):
            if with_ticket:
                upstream.entrance.name(stay.ticket, f"request-{id(exchange)}.")
            self._running += 1
            try:
                await self._generate(exchange, upstream, stay)
            finally:
                self._running -= 1
            upstream.note_work()
            return 200

        return SimpleNamespace(run=run)

    async def _generate(self, exchange, upstream, stay):
        ask = exchange.request.ask
        failed = self._failed
        for step in range(len(exchange.journal), ask.steps):
            await asyncio.sleep(STEP_SECONDS / 2)
            if not failed.is_set() and step == ask.crash_at and stay.is_resumed >= ask.if_resumed:
                message = f"request-{id(exchange)}." if ask.is_named else ""
                self.fail(Failure(ask.failure.origin, ask.failure.signature, message))
            if failed.is_set():
                raise EngineFailedError
            if ask.has_journal:
                exchange.keep(b".")
                upstream.entrance.saw_output(stay)
                upstream.note_work()
            await asyncio.sleep(STEP_SECONDS / 2)
            if failed.is_set():
                raise EngineFailedError
