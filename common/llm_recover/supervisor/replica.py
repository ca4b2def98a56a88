"""Carries out the policy's actions, and turns what happens into its events."""

import asyncio
import logging
import os

from llm_recover.contract import control, loaded
from llm_recover.contract.plans import RankPlan, Rung
from llm_recover.contract.status import Status
from llm_recover.errors import GmsError, RecoverError, UnusableSnapshotError
from llm_recover.gateway.server import Gateway
from llm_recover.gateway.upstream import Upstream
from llm_recover.policy import actions
from llm_recover.policy.rules import MAX_CRASHES, Phase, Policy
from llm_recover.supervisor import status
from llm_recover.supervisor.client_state.adapters import WantedAdapters
from llm_recover.supervisor.client_state.settings import WantedSettings
from llm_recover.supervisor.devices.integrity import Integrity
from llm_recover.supervisor.engines.handle import Cause, EngineHandle
from llm_recover.supervisor.engines.process_tree import ProcessTree
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.snapshots.schedule import CaptureSchedule
from llm_recover.supervisor.state.alerts import Alerts
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.state.recoveries import Recoveries
from llm_recover.supervisor.tasks import Tasks

logger = logging.getLogger(__name__)

EXIT_GPU_NEEDS_RESET = 75

# Backing the KV cache may have to wait for the driver to reclaim the dead engine's memory.
_PROMOTION_TIMEOUT_SECONDS = 60
_CALM_SECONDS = 60

_BACK_OFFS = {"shadow": "no shadow could be prepared", "crashes": "engines keep failing"}
_ENDINGS = {
    "rungs": "no engine can serve; the cause is above",
    "crashes": f"{MAX_CRASHES} engines in a row failed before they had answered a request",
    "reset": "a GPU needs a reset, so this replica has released it and must move",
}


class Replica:
    def __init__(self, launcher: Launcher, gateway: Gateway) -> None:
        self._launcher, self._gateway = launcher, gateway
        self._options, self._gms = launcher.options, launcher.gms
        self.engines: dict[str, EngineHandle] = {}
        self.ended = asyncio.Event()
        self.stopping = False
        self.exit_status = 0
        self.ending = "the supervisor failed"
        snapshots = launcher.snapshots
        self.policy = Policy(self._options.shadows, snapshots is not None and snapshots.has_one)
        self.recoveries = Recoveries()
        self._baseline = Baseline()
        self._alerts = Alerts()
        self.integrity = Integrity(
            self._baseline, self._alerts, self._doubt, self._degraded, self._invalidate
        )
        self._tasks = Tasks(lambda: self._end(1))
        self._last_failure = ""
        timeout, folder = self._options.start_timeout, launcher.run_dir.adapters
        self.adapters = WantedAdapters(
            self._alerts, timeout, folder, gateway.until_open_requests_end
        )
        self.settings = WantedSettings(self._alerts, timeout)
        self._captures = None
        if snapshots:
            self._captures = CaptureSchedule(
                snapshots, self._baseline, self.policy, self._act, self._tasks, self._alerts
            )

    def begin(self) -> None:
        self._act(self.policy.begin())

    async def stop(self) -> None:
        self._act(self.policy.stop())
        await self._tasks.finish()

    def status(self) -> Status:
        snapshots, baseline = self._launcher.snapshots, self._baseline
        return Status(
            "stopping" if self.stopping else status.of_replica(self.policy),
            str(self._launcher.service.endpoint),
            os.getpid(),
            status.of_engines(self.engines.values(), self.policy),
            self._gms.status(),
            list(self.recoveries.finished),
            [*self._alerts.raised, *self.integrity.unwatched, *filter(None, [self._gms.alert])],
            snapshots.status() if snapshots and snapshots.supports(baseline) else None,
            devices=self.integrity.devices,
            loader_reason=status.why_loader(self.policy, baseline.loader_reason),
            canary_tolerance=baseline.canary.tolerance if baseline.canary else None,
        )

    def _act(self, wanted: list[actions.Action]) -> None:
        spawn = self._tasks.spawn
        for action in wanted:
            match action:
                case actions.Start(engine):
                    spawn(self._start(action), engine)
                case actions.Promote(engine):
                    spawn(self._promote(self.engines[engine]), engine)
                case actions.Route(engine, rung):
                    self._route(self.engines[engine], rung)
                case actions.Hold():
                    self._gateway.switch.hold()
                    if self._captures:
                        self._captures.snapshots.interrupt_capture()
                case actions.Kill(engine):
                    if engine in self.engines:
                        self.engines[engine].kill()
                    spawn(self._destroy(engine))
                case actions.Capture(engine):
                    assert self._captures is not None
                    spawn(self._captures.capture(self.engines[engine]), engine)
                case actions.Verify(engine):
                    spawn(self._verify(self.engines[engine]), engine)
                case actions.Discard():
                    self.integrity.vacate()
                    spawn(self._gms.discard(self.integrity.take_corrupt_devices()))
                case actions.BackOff(seconds, because):
                    text = f"{_BACK_OFFS[because]}: {self._last_failure}"
                    self._alerts.set("engines", text, seconds)
                    self._tasks.later("retry", seconds, lambda: self._act(self.policy.retry()))
                case actions.GiveUp(because):
                    self.ending = _ENDINGS[because]
                    self._end(EXIT_GPU_NEEDS_RESET if because == "reset" else 1)
        self._note_protection()
        self._spread_state()

    def _note_protection(self) -> None:
        in_phase = self.policy.in_phase
        self.recoveries.note_protection(self.policy.has_served and not in_phase(Phase.PARKED))
        on_its_way = in_phase(Phase.PARKED, Phase.CAPTURING, Phase.PROMOTING, Phase.PROMOTED)
        self._gateway.shadow_can_take_over = bool(on_its_way)

    def _end(self, exit_status: int) -> None:
        self.exit_status = exit_status
        self.ended.set()

    async def _start(self, start: actions.Start) -> None:
        def make_engine(assignment: control.Assignment, tree: ProcessTree) -> EngineHandle:
            self.engines[start.engine] = EngineHandle(
                assignment,
                start.source,
                tree,
                self._launcher.run_dir.control_socket,
                self._options.hang_timeout,
                self._engine_ready,
                self._engine_failed,
                self._hear,
            )
            if start.source == "snapshot":  # a clone does not name them again
                self.integrity.use(self._baseline.devices)
            return self.engines[start.engine]

        if start.source == "cold":
            self.integrity.vacate()
            if not self.policy.has_served:
                self._baseline.clear()
        try:
            await self._launcher.start(start, self._baseline, make_engine)
        except (RecoverError, OSError) as error:
            if self._captures and isinstance(error, UnusableSnapshotError):
                self._captures.snapshots.reject(str(error))
            self._failed(start.engine, str(error))

    def _engine_ready(self, engine: EngineHandle, ready: control.Ready) -> None:
        baseline = self._baseline
        if baseline.loaded is None:
            baseline.loaded = ready.loaded
        if differing := loaded.differing(baseline.loaded, ready.loaded):
            return engine.fail("exit", f"it differs from the first in its {', '.join(differing)}")
        if mismatch := ready.canary.mismatch(baseline.canary or ready.canary):
            return self._reject(engine, f"it failed the canary: {mismatch}")
        if baseline.canary is None:
            baseline.canary = ready.canary
            logger.info("later engines must match its canary within %.3g", ready.canary.tolerance)
        if self.policy.sources[engine.id] == "cold":
            self._adopt_weights(ready.plans)
        elif self._captures and engine.started_from == "snapshot":
            self._captures.snapshots.clone_worked()
        if engine.is_dead:  # its GPU failed while it loaded
            return None
        if engine.assignment.is_shadow and self.policy.phases[engine.id] is Phase.STARTING:
            logger.info("%s is parked after %.1f s", engine.id, engine.start_seconds)
            self._alerts.clear("engines")
            self._gateway.awaiting_shadow &= not engine.assignment.beside_primary
        if self.policy.sources[engine.id] == "gms" and not engine.ran_loader:
            baseline.loader_reason = None
        if not self.policy.has_served:
            self.adapters.begin_with(ready.adapters)
        return self._act(self.policy.ready(engine.id))

    def _hear(self, news: control.News) -> None:
        match news:
            case control.AdaptersChanged():
                self.adapters.change(news)
                self._spread_state()
            case control.SettingChanged():
                self.settings.change(news)
                self._spread_state()
            case control.UsesDevice(device):
                self.integrity.use([device])
            case control.RunsLoader(reason):
                self._baseline.loader_reason = reason.partition("\n")[0]

    def _spread_state(self) -> None:
        """Ahead of a promotion, which then has nothing to load."""
        capture_is_due = self._captures is not None and self._captures.is_due
        for name in self.policy.in_phase(Phase.PARKED):
            engine = self.engines[name]
            if self.adapters.is_behind(engine):
                self._tasks.spawn(self.adapters.give_to(engine), name)
            if self.settings.is_behind(engine) and not capture_is_due:
                self._tasks.spawn(self.settings.give_to(engine), name)

    def _reject(self, engine: EngineHandle, reason: str) -> None:
        if not self._baseline.checksums or self.policy.sources[engine.id] == "cold":
            return engine.fail("exit", reason)
        engine.failure = reason
        self._note_failure(engine.id, reason)
        return self._act(self.policy.doubt(rejected=engine.id, by_rebuild=not engine.ran_loader))

    def _adopt_weights(self, plans: list[RankPlan]) -> None:
        self._baseline.plans, self._baseline.checksums = plans, []
        self._tasks.spawn(self._hold_weights())
        self._tasks.spawn(self._launcher.inputs.take_downloads())
        if self._captures:
            self._captures.weights_loaded()
        self.integrity.use(self._baseline.devices)

    async def _hold_weights(self) -> None:
        try:
            await self._gms.hold(self._baseline.weights)
        except GmsError as error:
            logger.error("the weights will not outlive the engine: %s", error)

    async def _promote(self, engine: EngineHandle) -> None:
        self.recoveries.mark("wait_for_engine")
        await self.adapters.give_to(engine)
        phases = await engine.promote(_PROMOTION_TIMEOUT_SECONDS)
        if phases is None:
            return
        self.settings.forget_unrepeatable()
        await self.settings.give_to(engine, is_promoted=True)
        if not engine.is_dead:
            self.recoveries.mark("signal_engine", phases)
            self._act(self.policy.promoted(engine.id))

    def _route(self, engine: EngineHandle, rung: Rung | None) -> None:
        upstream = Upstream(engine.http_socket, engine.is_healthy, self.policy.answered)
        engine.has_served = True
        self._gateway.switch.route_to(upstream)
        self._tasks.later("calm", _CALM_SECONDS, self._calm_down)
        if not self._baseline.checksums:
            self._tasks.spawn(self.integrity.record(engine), engine.id)
        if rung is None:
            logger.info("%s is serving on %s", engine.id, self._launcher.service.endpoint)
        else:
            # Only now: until the promotion, the dead engine's memory may have been needed.
            for dying in self.engines.keys() & self.policy.in_phase(Phase.DYING):
                self.engines[dying].tree.step_aside()
            self.recoveries.mark("switch")
            self.recoveries.finish(rung, engine.id)

    def _calm_down(self) -> None:
        if self.policy.in_phase(Phase.SERVING):
            self.policy.calm()
            if not self._options.shadows:
                self._alerts.clear("engines")

    def _engine_failed(self, engine: EngineHandle, cause: Cause, reason: str) -> None:
        phase = self.policy.phases[engine.id]
        if phase is Phase.SERVING:
            self.recoveries.begin(cause, reason)
        self._failed(engine.id, reason, planned=cause == "planned")
        if phase in (Phase.SERVING, Phase.PROMOTING):
            self.recoveries.mark("cut_off" if phase is Phase.SERVING else "failed_promotion")
        self.integrity.watch.look_now()

    def _failed(self, engine: str, reason: str, planned: bool = False) -> None:
        if self.policy.phases[engine] is not Phase.DYING:
            self._note_failure(engine, reason, planned)
            by_rebuild = engine in self.engines and self.engines[engine].failed_by_rebuild
            unwatched = bool(self.integrity.unwatched) and not planned
            self._act(self.policy.failed(engine, by_rebuild, unwatched))

    def _note_failure(self, engine: str, reason: str, planned: bool = False) -> None:
        if not planned:
            logger.error("%s failed: %s", engine, reason.rstrip())
        headline = reason.partition("\n")[0]
        self._last_failure = f"{engine}: {headline}"
        self._tasks.later("calm", _CALM_SECONDS, self._calm_down)
        is_clone = self.policy.sources[engine] == "snapshot"
        if self._captures and is_clone and self.policy.phases[engine] is Phase.STARTING:
            self._captures.clone_failed(headline)

    async def _destroy(self, name: str) -> None:
        await self._tasks.cancel_work_on(name)
        if engine := self.engines.get(name):
            engine.kill()  # it may have come into being since
            code = await engine.destroy()
            del self.engines[name]
            if self.exit_status == 1 and code is not None and code > 0:
                self.exit_status = code
            if engine.failure:
                self._launcher.run_dir.keep_failure(engine.last_output, name, engine.failure)
        self._act(self.policy.gone(name))

    async def _verify(self, engine: EngineHandle) -> None:
        await self.integrity.let_faults_settle()
        self.policy.verifying(engine.id)
        mismatch = await self.integrity.verify(engine)
        if not engine.is_dead:
            if mismatch:
                self._begin_device_recovery(mismatch)
            self._act(self.policy.verified(engine.id, intact=not mismatch))

    def _doubt(self) -> None:
        self._act(self.policy.doubt())

    def _degraded(self) -> None:
        self._act(self.policy.degraded())

    def _invalidate(self, reason: str, needs_reset: bool) -> None:
        self._begin_device_recovery(reason)
        self._act(self.policy.invalidate(needs_reset))

    def _begin_device_recovery(self, reason: str) -> None:
        logger.error("the weights and all engines are discarded: %s", reason)
        self._last_failure = reason
        if self.policy.in_phase(Phase.SERVING):
            self.recoveries.begin("device", reason)
        else:
            self.recoveries.blame("device", reason)
