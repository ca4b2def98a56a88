"""Carries out the policy's actions, and turns what happens into its events."""

import asyncio
import logging
import os
from typing import Literal

from llm_recover.engine import control
from llm_recover.errors import GmsError, RecoverError, UnusableSnapshotError
from llm_recover.gateway.server import Gateway
from llm_recover.gateway.upstream import Upstream
from llm_recover.snapshot import dependencies
from llm_recover.supervisor import actions
from llm_recover.supervisor.baseline import Baseline
from llm_recover.supervisor.capture import CorruptWeightsError, InterruptedCaptureError
from llm_recover.supervisor.engine import Cause, Engine
from llm_recover.supervisor.integrity import Integrity
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.policy import MAX_CRASHES, Phase, Policy
from llm_recover.supervisor.process_tree import ProcessTree
from llm_recover.supervisor.recoveries import Recoveries
from llm_recover.supervisor.tasks import Tasks

logger = logging.getLogger(__name__)

EXIT_GPU_NEEDS_RESET = 75

# Backing the KV cache may have to wait for the driver to reclaim the dead engine's memory.
_PROMOTION_TIMEOUT_SECONDS = 60
_CALM_SECONDS = 60

_SHOWN_AS: dict[Phase, Literal["starting", "serving", "parked"]] = {
    Phase.STARTING: "starting",
    Phase.CAPTURING: "starting",
    Phase.PARKED: "parked",
    Phase.PROMOTING: "parked",
    Phase.PROMOTED: "parked",
    Phase.SERVING: "serving",
}
_ENDINGS = {
    "rungs": "no engine can serve; the cause is above",
    "crashes": f"{MAX_CRASHES} engines in a row failed before they had answered a request",
    "reset": "a GPU needs a reset, so this replica has released it and must move",
}


class Replica:
    def __init__(self, launcher: Launcher, gateway: Gateway) -> None:
        self._launcher, self._gateway = launcher, gateway
        self._options, self._gms, self._snapshots = (
            launcher.options,
            launcher.gms,
            launcher.snapshots,
        )
        self.engines: dict[str, Engine] = {}
        self.ended = asyncio.Event()
        self.stopping = False
        self.exit_status = 0
        self.ending = "the supervisor failed"
        has_snapshot = self._snapshots is not None and self._snapshots.has_one
        self.policy = Policy(self._options.shadows, has_snapshot)
        self.recoveries = Recoveries()
        self._baseline = Baseline()
        self.integrity = Integrity(self._baseline, self._doubt, self._invalidate)
        self._tasks = Tasks(lambda: self._end(1))
        self._last_failure = ""
        self._alerts: dict[str, str] = {}

    def begin(self) -> None:
        self._act(self.policy.begin())

    async def stop(self) -> None:
        self._act(self.policy.stop())
        await self._tasks.finish()

    def status(self) -> control.Status:
        engines = [
            control.EngineStatus(e.id, _SHOWN_AS[phase], e.started_from, e.pids, e.start_seconds)
            for e in self.engines.values()
            if (phase := self.policy.phases[e.id]) in _SHOWN_AS
        ]
        state: Literal["starting", "serving", "recovering", "stopping"] = "serving"
        if self.stopping:
            state = "stopping"
        elif not self.policy.in_phase(Phase.SERVING):
            state = "recovering" if self.policy.has_served else "starting"
        snapshots = self._snapshots
        return control.Status(
            state,
            str(self._launcher.service.endpoint),
            os.getpid(),
            engines,
            self._gms.status(),
            list(self.recoveries.finished),
            [*self._alerts.values(), *filter(None, [self._gms.alert])],
            snapshots.status() if snapshots and snapshots.supports(self._baseline) else None,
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
                    if self._snapshots:
                        self._snapshots.interrupt_capture()
                case actions.Kill(engine):
                    if engine in self.engines:
                        self.engines[engine].kill()
                    spawn(self._destroy(engine))
                case actions.Capture(engine):
                    spawn(self._capture(self.engines[engine]), engine)
                case actions.Verify(engine):
                    spawn(self._verify(self.engines[engine]), engine)
                case actions.Discard():
                    spawn(self._gms.discard(self.integrity.take_corrupt_devices()))
                case actions.BackOff(seconds, because):
                    what = (
                        "no shadow could be prepared"
                        if because == "shadow"
                        else "engines keep failing"
                    )
                    self._alert("engines", f"{what}: {self._last_failure}", seconds)
                    self._tasks.later("retry", seconds, lambda: self._act(self.policy.retry()))
                case actions.GiveUp(because):
                    self.ending = _ENDINGS[because]
                    self._end(EXIT_GPU_NEEDS_RESET if because == "reset" else 1)

    def _end(self, status: int) -> None:
        self.exit_status = status
        self.ended.set()

    def _alert(self, subject: str, text: str, retry_seconds: float) -> None:
        self._alerts[subject] = text
        logger.error("%s; trying again in %g s", text, retry_seconds)

    async def _start(self, start: actions.Start) -> None:
        def make_engine(assignment: control.Assignment, tree: ProcessTree) -> Engine:
            launcher = self._launcher
            self.engines[start.engine] = Engine(
                *(assignment, start.source, tree, launcher.run_dir.control_socket),
                *(self._options.hang_timeout, self._engine_ready, self._engine_failed),
            )
            return self.engines[start.engine]

        if start.source == "cold" and not self.policy.has_served:
            self._baseline.clear()
        try:
            await self._launcher.start(start, self._baseline, make_engine)
        except (RecoverError, OSError) as error:
            if self._snapshots and isinstance(error, UnusableSnapshotError):
                self._snapshots.reject(str(error))
            self._failed(start.engine, str(error))

    def _engine_ready(self, engine: Engine, ready: control.Ready) -> None:
        baseline = self._baseline
        if mismatch := ready.canary.mismatch(baseline.canary or ready.canary):
            return self._reject(engine, f"it failed the canary: {mismatch}")
        baseline.canary = baseline.canary or ready.canary
        if self.policy.sources[engine.id] == "cold":
            self._adopt_weights(engine, ready.plans)
        elif self._snapshots and engine.started_from == "snapshot":
            self._snapshots.clone_worked()
        if engine.is_dead:  # its GPU failed while it loaded
            return None
        if engine.assignment.is_shadow and self.policy.phases[engine.id] is Phase.STARTING:
            logger.info("%s is parked after %.1f s", engine.id, engine.start_seconds)
            self._alerts.pop("engines", None)
            self._gateway.awaiting_shadow &= not engine.assignment.beside_primary
        return self._act(self.policy.ready(engine.id))

    def _reject(self, engine: Engine, reason: str) -> None:
        if not self._baseline.checksums or self.policy.sources[engine.id] == "cold":
            return engine.fail("exit", reason)
        engine.failure = reason
        self._note_failure(engine.id, reason)
        return self._act(self.policy.doubt(rejected=engine.id))

    def _adopt_weights(self, engine: Engine, plans: list[control.RankPlan]) -> None:
        baseline = self._baseline
        baseline.plans, baseline.checksums = plans, []
        self._tasks.spawn(self._hold_weights())
        self._tasks.spawn(self.integrity.record(engine), engine.id)
        if self._snapshots and self._snapshots.supports(baseline):
            files = dependencies.model_files(self._launcher.service.engine_arguments, plans)
            baseline.model_files = baseline.model_files or dependencies.stamps(files)
            self._snapshots.reject("the weights were loaded anew")
            self._want_snapshot()
        elif self._snapshots:
            logger.warning(
                "no snapshot is taken of an engine on several GPUs, "
                "unless you set the experimental --recover-snapshot-multi-gpu"
            )
        self.integrity.judge_faults()

    async def _hold_weights(self) -> None:
        try:
            await self._gms.hold(self._baseline.weights)
        except GmsError as error:
            logger.error("the weights will not outlive the engine: %s", error)

    async def _promote(self, engine: Engine) -> None:
        self.recoveries.mark("wait_for_engine")
        phases = await engine.promote(_PROMOTION_TIMEOUT_SECONDS)
        if phases is not None:
            self.recoveries.mark("signal_engine", phases)
            self._act(self.policy.promoted(engine.id))

    def _route(self, engine: Engine, rung: actions.Rung | None) -> None:
        upstream = Upstream(engine.http_socket, engine.is_healthy, self.policy.answered)
        self._gateway.switch.route_to(upstream)
        self._tasks.later("calm", _CALM_SECONDS, self._calm_down)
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
                self._alerts.pop("engines", None)

    def _engine_failed(self, engine: Engine, cause: Cause, reason: str) -> None:
        phase = self.policy.phases[engine.id]
        if phase is Phase.SERVING:
            self.recoveries.begin(cause, reason)
        self._failed(engine.id, reason)
        if phase in (Phase.SERVING, Phase.PROMOTING):
            self.recoveries.mark("cut_off" if phase is Phase.SERVING else "failed_promotion")
        self.integrity.watch.look_now()

    def _failed(self, engine: str, reason: str) -> None:
        if self.policy.phases[engine] is not Phase.DYING:
            self._note_failure(engine, reason)
            self._act(self.policy.failed(engine))

    def _note_failure(self, engine: str, reason: str) -> None:
        logger.error("%s failed: %s", engine, reason.rstrip())
        headline = reason.partition("\n")[0]
        self._last_failure = f"{engine}: {headline}"
        self._tasks.later("calm", _CALM_SECONDS, self._calm_down)
        is_clone = self.policy.sources[engine] == "snapshot"
        if self._snapshots and is_clone and self.policy.phases[engine] is Phase.STARTING:
            self._snapshots.clone_failed(headline)
            if self.policy.has_snapshot and not self._snapshots.has_one:
                self.policy.has_snapshot = False
                self._tasks.later("capture", self._snapshots.next_delay(), self._want_snapshot)

    async def _destroy(self, name: str) -> None:
        await self._tasks.cancel_work_on(name)
        if engine := self.engines.get(name):
            engine.kill()  # it may have come into being since
            status = await engine.destroy()
            del self.engines[name]
            if self.exit_status == 1 and status is not None and status > 0:
                self.exit_status = status
            if engine.failure:
                self._launcher.run_dir.keep_failure(engine.tree.last_output, name, engine.failure)
        self._act(self.policy.gone(name))

    def _want_snapshot(self) -> None:
        if self._snapshots and not self._snapshots.has_one:
            self._act(self.policy.want_snapshot())

    async def _capture(self, engine: Engine) -> None:
        snapshots = self._snapshots
        assert snapshots is not None
        delay = 0.0
        try:
            await snapshots.capture(engine, self._baseline)
            self._alerts.pop("snapshot", None)
        except InterruptedCaptureError:
            logger.info("the capture of %s gave way to a recovery", engine.id)
        except (RecoverError, OSError) as error:
            delay = snapshots.next_delay()
            headline = str(error).partition("\n")[0]
            self._alert("snapshot", f"no snapshot could be taken: {headline}", delay)
            if isinstance(error, CorruptWeightsError):
                self._doubt()
        finally:
            if engine.is_dead and not delay:
                delay = snapshots.next_delay()
            elif engine.is_ready:  # also if it never was suspended
                self._act(self.policy.ready(engine.id))
            self._act(self.policy.captured(snapshots.has_one))
            self._tasks.later("capture", delay, self._want_snapshot)

    async def _verify(self, engine: Engine) -> None:
        mismatch = await self.integrity.verify(engine)
        if not engine.is_dead:
            if mismatch:
                self._begin_device_recovery(mismatch)
            self._act(self.policy.verified(engine.id, intact=not mismatch))

    def _doubt(self) -> None:
        self._act(self.policy.doubt())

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
