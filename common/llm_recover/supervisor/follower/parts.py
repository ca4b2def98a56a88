"""Does what one leader asks of this host's parts, and reports what they do."""

import asyncio
import dataclasses
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from contextlib import suppress

import msgspec

from llm_recover.contract import control
from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.plans import RankPlan
from llm_recover.errors import GmsError, RecoverError
from llm_recover.gateway.server import Gateway
from llm_recover.policy import events
from llm_recover.policy.poison.origin import Failure
from llm_recover.supervisor.devices.integrity import Integrity, checksums_of
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.engines.link import Link
from llm_recover.supervisor.follower.front import Front
from llm_recover.supervisor.host import Host
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.line import Line
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.status import alerts_of
from llm_recover.system import tasks

logger = logging.getLogger(__name__)

_LEADER = "the leader"


class Parts(Host):
    def __init__(self, launcher: Launcher, gateway: Gateway, on_error: Callable[[], None]) -> None:
        super().__init__(launcher, gateway, on_error)
        assert launcher.service.hosts is not None
        self.seat = launcher.service.hosts.seat
        self.line = Line(_LEADER, self._obey)
        self.front = Front(self, lambda: self.line)
        self.integrity = Integrity(Baseline(), self._pass_on)
        self.leaders_run: str | None = None
        self._holder: str | None = None
        # The engine's own messages can overtake the leader's word that it may borrow.
        self._early_borrowers: dict[str, list[tuple[Link, control.BorrowKv]]] = defaultdict(list)
        self._endings: dict[str, asyncio.Task[None]] = {}
        self._fencing: asyncio.Task[None] | None = None  # of the last holder
        self._is_fenced = True
        self._has_served = False
        self._weights_turn = asyncio.Lock()  # so that requests about them take effect in order

    def accept(self, welcome: messages.Welcome) -> None:
        self.leaders_run = welcome.leaders_run
        options = dataclasses.replace(
            self.launcher.options, **msgspec.structs.asdict(welcome.terms)
        )
        self.launcher = dataclasses.replace(self.launcher, options=options)

    def report(self) -> messages.Report:
        steps = {name: engine.steps_here for name, engine in self.engines.items()}
        has_struck_requests = self.gateway.has_struck_requests
        unwatched = self.integrity.unwatched
        return messages.Report(
            self.describe(), alerts_of(self), steps, unwatched, has_struck_requests
        )

    def kill_all(self) -> None:
        """The leader is told nothing more."""
        self.line.close()
        self.front.hold()
        for name in {*self.engines, *self._tasks.subjects}:
            self._end(name)

    async def end_session(self) -> None:
        """Ends every part. The weights stay, and so the next session must hear of their faults."""
        self.kill_all()
        ended = self.line
        self.line = Line(_LEADER, self._obey)
        for request in ended.unconfirmed:
            if isinstance(request, messages.DeviceFaulted):
                self.line.tell(request)
        await self._until_fenced()
        await asyncio.gather(*self._endings.values())
        await self.kv.drop()

    async def close(self) -> None:
        await self.end_session()
        await self._close()

    def engine_ready(self, engine: EngineHandle, ready: control.Ready) -> None:
        if not self._has_served:
            self.client_state.adapters.begin_with(ready.adapters)
        self.line.tell(messages.PartReady(engine.id, ready))

    def engine_failed(self, engine: EngineHandle, cause: events.Cause, reason: str) -> None:
        self.line.tell(messages.PartFailed(self._failure_of(engine, cause, reason)))
        if engine.id == self.front.serving:  # its requests must not try it again meanwhile
            self.front.hold()
        logger.error("%s failed: %s", engine.id, reason.rstrip())
        engine.failure = reason
        self._end(engine.id)  # as the leader will ask; but the fence must see the memory fall
        self.integrity.watch.look_now()

    def engine_ran_loader(self, engine: EngineHandle, reason: str) -> None:
        self.line.tell(messages.RanLoader(engine.id, reason))

    def lend_kv(self, engine: EngineHandle, link: Link, request: control.BorrowKv) -> None:
        if engine.id == self._holder:
            super().lend_kv(engine, link, request)
        else:
            self._early_borrowers[engine.id].append((link, request))

    def _obey(self, request: messages.Request) -> Awaitable[object] | None:
        if isinstance(request, messages.ForParts):
            return self._obey_for_parts(request)
        if isinstance(request, messages.ForPort):
            return self._obey_for_port(request)
        return None

    def _obey_for_parts(self, request: messages.ForParts) -> Awaitable[object] | None:
        spawn = self._tasks.spawn
        match request:
            case messages.StartPart(start):
                if start.is_first:
                    self._holder = start.engine
                spawn(self._start(request), start.engine)
            case messages.PartsAreReady(name, plans) if engine := self.living(name):
                engine.become_ready(plans)
                self._share_client_state()
            case messages.EndPart(name):
                return self._end(name)
            case messages.Fence():
                return self._until_fenced()
            case messages.LendKv(name) if engine := self.living(name):
                self._holder = name
                for link, borrowing in self._early_borrowers.pop(name, []):
                    self.lend_kv(engine, link, borrowing)
            case messages.DropKv():
                spawn(self.kv.drop())
            case messages.KeepWeights(plans) if plans:
                spawn(self._keep_weights(plans))
            case messages.DiscardWeights(corrupt_devices):
                spawn(self._discard_weights(corrupt_devices))
            case messages.Checksums(name):
                return self._checksums(name)
            case messages.Describe():
                return self._describe()
        return None

    def _obey_for_port(self, request: messages.ForPort) -> Awaitable[object] | None:
        match request:
            case messages.Outlook():
                self.front.show(request)
            case messages.Hold():
                self.front.hold()
            case messages.TakeOver(name, verdict):
                return self._take_over_part(name, verdict)
            case messages.Route(name, failure) if engine := self.living(name):
                self._route(engine, failure)
            case messages.Pause():
                return self.front.pause(request)
            case messages.Unpause():
                self.front.unpause()
            case messages.StandBack(name):
                return self.front.stand_back(name)
            case messages.GoOn(name):
                self.front.go_on(name)
            case messages.FinishRequests():
                return self.gateway.until_open_requests_end()
        return None

    async def _start(self, request: messages.StartPart) -> None:
        start = request.start
        baseline = Baseline(request.plans, request.canary)
        self._gms_deaths_before_start = self.launcher.gms.deaths
        try:
            async with self._weights_turn:
                engine = await self.launcher.prepare(start, baseline, self, request.bond)
            self.engines[engine.id] = engine
            await self.launcher.launch(start, engine, baseline)
        except (RecoverError, OSError) as error:
            logger.error("%s failed: %s", start.engine, error)
            failed = events.Failed(start.engine, str(error), has_lost_gms=self._has_lost_gms())
            self.line.tell(messages.PartFailed(failed))

    def _end(self, name: str) -> Awaitable[None]:
        if name in self.engines:
            self.engines[name].kill()
        if name == self._holder:
            self._holder = None
            self._fencing = tasks.spawn(self._fence())
        if name not in self._endings:
            self._endings[name] = tasks.spawn(self._destroy(name))
        return asyncio.shield(self._endings[name])

    async def _fence(self) -> None:
        self._is_fenced = await self.kv.fence.wait()

    async def _until_fenced(self) -> bool:
        """Returns whether it is proved."""
        if self._fencing:
            await asyncio.shield(self._fencing)
        return self._is_fenced

    async def _destroy(self, name: str) -> None:
        await self._destroy_here(name)
        self._early_borrowers.pop(name, None)
        del self._endings[name]

    async def _keep_weights(self, plans: list[RankPlan]) -> None:
        """A supervisor that has just started finds them only in a shared GMS."""
        gms = self.launcher.gms
        ours = Baseline(plans).weights_on(self.launcher.host)
        async with self._weights_turn:
            with suppress(GmsError):  # the next start says so
                await gms.ensure_running()
                await gms.hold(ours if await gms.has(ours) else [])
        await self.launcher.inputs.take_downloads()

    async def _discard_weights(self, corrupt_devices: list[str]) -> None:
        async with self._weights_turn:
            await self.launcher.gms.discard(corrupt_devices)

    async def _checksums(self, name: str) -> list[str]:
        if engine := self.living(name):
            return await checksums_of(engine)
        raise RecoverError(f"{name} has failed")

    async def _describe(self) -> messages.Report:
        return self.report()

    async def _take_over_part(self, name: str, verdict: KvVerdict) -> Promotion | None:
        engine = self.living(name)
        return await self._take_over(engine, verdict) if engine else None

    def _route(self, engine: EngineHandle, failure: Failure | None) -> None:
        engine.has_served = True
        self._has_served = True
        if self.seat.has_port:
            self.front.route_to(engine, failure)
        self._make_the_killed_step_aside()
        logger.info("%s is serving", engine.id)

    def _pass_on(self, event: events.Event) -> None:
        match event:
            case events.DeviceUsed(device):
                self.line.tell(messages.DeviceUsed(device))
            case events.DeviceFaulted(fault):
                self.line.tell(messages.DeviceFaulted(fault))

    def _kv_holder(self) -> str | None:
        return self._holder

    def _share_client_state(self) -> None:
        if self.seat.has_api:
            ready = [each for each in self.engines.values() if each.is_ready and not each.is_dead]
            parked = [each for each in ready if each.id != self._holder]
            self._give_client_state(parked, with_settings=True)
