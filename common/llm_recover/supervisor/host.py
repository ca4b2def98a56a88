"""What a supervisor does on its own host, whether it leads the replica or follows."""

import os
import socket
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable

from llm_recover.contract import control
from llm_recover.contract.kv import KvVerdict, Promotion
from llm_recover.contract.kv_events import KvEvents
from llm_recover.contract.status import HostStatus
from llm_recover.errors import RecoverError
from llm_recover.gateway.server import Gateway
from llm_recover.policy import events
from llm_recover.supervisor.client_state.sharing import ClientState
from llm_recover.supervisor.devices.integrity import Integrity
from llm_recover.supervisor.engines.handle import EngineHandle, Observer
from llm_recover.supervisor.engines.link import Link
from llm_recover.supervisor.kv.events import EventRelay
from llm_recover.supervisor.kv.lender import KvLender
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.state.alerts import Alerts
from llm_recover.supervisor.tasks import Tasks

# Backing the KV cache may have to wait for the driver to reclaim the dead engine's memory.
_PROMOTION_TIMEOUT_SECONDS = 60


class Host(Observer):
    """It has each engine's processes here, this host's KV cache, and what its clients have set."""

    integrity: Integrity

    def __init__(self, launcher: Launcher, gateway: Gateway, on_error: Callable[[], None]) -> None:
        self.launcher = launcher
        self.gateway = gateway
        self.engines: dict[str, EngineHandle] = {}
        self.alerts = Alerts()
        self.kv = KvLender(launcher.gms, self._kv_holder)
        self.kv_events = EventRelay()
        self.client_state = ClientState(
            self.alerts,
            launcher.options.start_timeout,
            launcher.run_dir.adapters,
            gateway.until_open_requests_end,
        )
        self._tasks = Tasks(on_error)
        self._gms_deaths_before_start = 0

    def living(self, name: str) -> EngineHandle | None:
        engine = self.engines.get(name)
        return engine if engine and not engine.is_dead else None

    def describe(self) -> HostStatus:
        parts = {name: engine.pids for name, engine in self.engines.items() if not engine.is_dead}
        gms = self.launcher.gms.status()
        name = self.launcher.host
        return HostStatus(name, "following", socket.gethostname(), os.getpid(), gms, parts)

    def hear(self, news: control.News) -> None:
        match news:
            case control.AdaptersChanged() | control.SettingChanged():
                self.client_state.change(news)
                self._share_client_state()
                if isinstance(news, control.AdaptersChanged):
                    self.gateway.renew_descriptions()
            case control.NamesRequest(ticket, name):
                self.gateway.name_request(ticket, name)
            case control.UsesDevice(device):
                self.integrity.use(device)

    def lend_kv(self, engine: EngineHandle, link: Link, request: control.BorrowKv) -> None:
        self._tasks.spawn(self.kv.lend(engine.id, link, request))

    def publish(self, engine: EngineHandle, batch: KvEvents) -> None:
        try:
            self.kv_events.publish(batch)
        except RecoverError as error:
            engine.fail("exit", str(error))

    @abstractmethod
    def _kv_holder(self) -> str | None: ...

    @abstractmethod
    def _share_client_state(self) -> None: ...

    def _give_client_state(self, parked: Iterable[EngineHandle], with_settings: bool) -> None:
        """Ahead of a promotion, which then has nothing to load."""
        for shadow in parked:
            if self.client_state.is_behind(shadow, with_settings):
                self._tasks.spawn(self.client_state.give_to(shadow, with_settings), shadow.id)

    def _failure_of(self, engine: EngineHandle, cause: events.Cause, reason: str) -> events.Failed:
        return events.Failed(
            engine.id,
            reason,
            cause,
            engine.failed_by_rebuild,
            is_unwatched=bool(self.integrity.unwatched),
            held_struck_request=self.gateway.has_struck_requests,
            has_lost_gms=self._has_lost_gms(),
            symptoms=engine.symptoms,
        )

    def _has_lost_gms(self) -> bool:
        return self.launcher.gms.deaths > self._gms_deaths_before_start

    async def _take_over(self, engine: EngineHandle, verdict: KvVerdict) -> Promotion | None:
        """Through this host's API server. Returns None if the engine has failed."""
        await self.client_state.adapters.give_to(engine)
        promotion = await engine.promote(_PROMOTION_TIMEOUT_SECONDS, verdict)
        if promotion and promotion.must_connect:
            began = time.monotonic()
            await self._until_the_killed_have_exited()  # they have their ports and pools till then
            await engine.connect(self.launcher.options.start_timeout)  # a host pool takes long
            promotion.phases["connect"] = time.monotonic() - began
        if not engine.is_dead:
            await self.client_state.settings.give_to_promoted(engine)
        return None if engine.is_dead else promotion

    async def _until_the_killed_have_exited(self) -> None:
        for engine in [engine for engine in self.engines.values() if engine.was_killed]:
            await engine.has_exited.wait()

    def _make_the_killed_step_aside(self) -> None:
        """Only after a promotion, which may have needed their memory."""
        for engine in self.engines.values():
            if engine.was_killed:
                engine.tree.step_aside()

    async def _destroy_here(self, name: str) -> int | None:
        """Returns the exit status of the engine's command."""
        await self._tasks.cancel_work_on(name)
        engine = self.engines.get(name)
        if engine is None:
            return None
        engine.kill()  # it may have come into being since
        status = await engine.destroy()
        del self.engines[name]
        if engine.failure:
            keep = self.launcher.run_dir.keep_failure
            keep(engine.last_output, name, engine.failure, engine.has_served)
        return status

    async def _close(self) -> None:
        await self._tasks.finish()
        self.kv.fence.close()
        await self.kv_events.close()
