"""Turns what happens into the policy's events, and carries out its actions. It decides nothing."""

import asyncio
import logging
import time

from llm_recover.contract import control
from llm_recover.contract.kv import KvVerdict
from llm_recover.contract.kv_events import KvEvents
from llm_recover.contract.plans import Rung
from llm_recover.errors import RecoverError, UnusableSnapshotError
from llm_recover.gateway.server import Gateway
from llm_recover.gateway.upstream import Upstream
from llm_recover.policy import Phase, Policy, SnapshotRules, actions, events
from llm_recover.policy.poison.origin import Failure
from llm_recover.supervisor import notices
from llm_recover.supervisor.client_state.sharing import ClientState
from llm_recover.supervisor.devices.integrity import Integrity
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.engines.link import Link
from llm_recover.supervisor.kv.events import EventRelay
from llm_recover.supervisor.kv.lender import KvLender
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.state.alerts import Alerts
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.state.recoveries import Recoveries
from llm_recover.supervisor.tasks import Tasks

logger = logging.getLogger(__name__)

EXIT_GPU_NEEDS_RESET = 75

# Backing the KV cache may have to wait for the driver to reclaim the dead engine's memory.
_PROMOTION_TIMEOUT_SECONDS = 60
_ABLE_TO_TAKE_OVER = (Phase.PARKED, Phase.CAPTURING, Phase.PROMOTING, Phase.PROMOTED)


class Replica:
    def __init__(self, launcher: Launcher, gateway: Gateway) -> None:
        self.launcher = launcher
        self.gateway = gateway
        self.engines: dict[str, EngineHandle] = {}
        self.ended = asyncio.Event()
        self.is_stopping = False
        self.exit_status = 0
        self.ending = "the supervisor failed"
        self._snapshots = launcher.snapshots
        snapshot_rules = self._snapshots.rules if self._snapshots else SnapshotRules()
        self.policy = Policy(launcher.options.shadows, snapshot_rules, launcher.options.keep_kv)
        self.roster = self.policy.state.roster
        self.alerts = Alerts()
        self.baseline = Baseline()
        self.recoveries = Recoveries()
        self.integrity = Integrity(self.baseline, self.report)
        self.kv = KvLender(launcher.gms, lambda: self.policy.state.kv.holder)
        self.kv_events = EventRelay()
        self._gms_deaths_before_start = 0
        self._tasks = Tasks(on_error=lambda: self._end(1))
        self.client_state = ClientState(
            self.alerts,
            launcher.options.start_timeout,
            launcher.run_dir.adapters,
            gateway.until_open_requests_end,
        )

    def report(self, event: events.Event) -> None:
        for action in self.policy.handle(event):
            self._carry_out(action)
        self._show_protection()
        self._share_client_state()

    async def stop(self) -> None:
        self.report(events.Stopped())
        await self._tasks.finish()
        self.kv.fence.close()
        await self.kv_events.close()

    def engine_ready(self, engine: EngineHandle, ready: control.Ready) -> None:
        if difference := self.baseline.difference_in_inputs(ready):
            engine.fail("exit", difference)
        elif mismatch := self.baseline.canary_mismatch(ready):
            by_rebuild = not engine.ran_loader
            has_checksums = bool(self.baseline.checksums)
            self.report(events.CanaryFailed(engine.id, mismatch, by_rebuild, has_checksums))
        else:
            self._note_ready(engine, ready)
            self.report(events.Ready(engine.id))

    def engine_failed(self, engine: EngineHandle, cause: events.Cause, reason: str) -> None:
        failed = events.Failed(
            engine.id,
            reason,
            cause,
            engine.failed_by_rebuild,
            is_unwatched=bool(self.integrity.unwatched),
            held_struck_request=self.gateway.has_struck_requests,
            has_lost_gms=self._has_lost_gms(),
            symptoms=engine.symptoms,
        )
        self.report(failed)
        self.integrity.watch.look_now()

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
            case control.RunsLoader(reason):
                self.baseline.loader_reason = reason.partition("\n")[0]

    def lend_kv(self, engine: EngineHandle, link: Link, request: control.BorrowKv) -> None:
        self._tasks.spawn(self.kv.lend(engine.id, link, request))

    def publish(self, engine: EngineHandle, batch: KvEvents) -> None:
        try:
            self.kv_events.publish(batch)
        except RecoverError as error:
            engine.fail("exit", str(error))

    def _carry_out(self, action: actions.Action) -> None:
        spawn = self._tasks.spawn
        match action:
            case actions.Hold(cause, reason):
                self.recoveries.begin(cause, reason)
                self.gateway.switch.hold()
                if self._snapshots:
                    self._snapshots.interrupt_capture()
            case actions.Kill(engine, was):
                self._kill(engine, was)
            case actions.Promote(engine):
                spawn(self._promote(action), engine)
            case actions.Fence(engine):
                spawn(self._fence(engine))
            case actions.DropKv():
                spawn(self.kv.drop())
            case actions.Route(engine, rung, failure):
                self._route(self.engines[engine], rung, failure)
            case actions.Start(engine):
                spawn(self._start(action), engine)
            case actions.AdoptWeights(engine):
                self.baseline.adopt_weights(self.engines[engine].plans)
                spawn(self.launcher.keep_weights(self.baseline))
                spawn(self.launcher.inputs.take_downloads())
            case actions.Verify(engine):
                spawn(self.integrity.verify(self.engines[engine]), engine)
            case actions.Discard(corrupt_devices):
                spawn(self.launcher.gms.discard(corrupt_devices))
            case actions.Capture(engine):
                assert self._snapshots is not None
                donor = self.engines[engine]
                spawn(self._snapshots.capture(donor, self.baseline, self.report), engine)
            case actions.RejectSnapshot(reason):
                assert self._snapshots is not None
                self._snapshots.reject(reason)
            case actions.SetTimer(timer, seconds):
                self._tasks.later(timer, seconds, lambda: self.report(events.TimerExpired(timer)))
            case actions.GiveUp(reason, gpu_needs_reset):
                self.ending = reason
                self._end(EXIT_GPU_NEEDS_RESET if gpu_needs_reset else 1)
            case notice:
                notices.publish(notice, self.engines, self.alerts, self.recoveries)

    def _kill(self, name: str, was: Phase) -> None:
        if name in self.engines:
            self.engines[name].kill()
        self._tasks.spawn(self._destroy(name))
        if was is Phase.SERVING:
            self.recoveries.mark("cut_off")
        elif was is Phase.PROMOTING:
            self.recoveries.mark("failed_promotion")

    async def _fence(self, engine: str) -> None:
        is_proved = await self.kv.fence.wait()
        self.recoveries.mark("fence")
        self.report(events.Fenced(engine, is_proved))

    async def _promote(self, promote: actions.Promote) -> None:
        engine = self.engines[promote.engine]
        self.recoveries.mark("wait_for_engine")
        await self.client_state.adapters.give_to(engine)
        promotion = await engine.promote(_PROMOTION_TIMEOUT_SECONDS, promote.kv_verdict)
        if promotion and promotion.must_connect:
            promotion.phases["connect"] = await self._connect(engine)
        if not engine.is_dead:
            await self.client_state.settings.give_to_promoted(engine)
        if promotion and not engine.is_dead:
            self.recoveries.mark("signal_engine", promotion.phases)
            engines_reason = promote.kv_verdict is not KvVerdict.EMPTY and promotion.why_none_kept
            self.recoveries.note_kept(
                promotion.kept_tokens, engines_reason or promote.why_none_kept
            )
            self.report(events.Promoted(engine.id, promotion.kept_tokens))

    async def _connect(self, engine: EngineHandle) -> float:
        """Returns the seconds that it took. A killed engine has its ports and pools to the last."""
        began = time.monotonic()
        dying = self.engines.keys() & self.roster.in_phase(Phase.DYING)
        for predecessor in [self.engines[name] for name in dying]:
            await predecessor.has_exited.wait()
        await engine.connect(self.launcher.options.start_timeout)  # a host pool takes long
        return time.monotonic() - began

    def _route(self, engine: EngineHandle, rung: Rung | None, failure: Failure | None) -> None:
        engine.has_served = True
        upstream = Upstream(engine, on_work=lambda: self.report(events.Answered()))
        self.gateway.route_to(upstream, failure)
        if not self.baseline.checksums:
            self._tasks.spawn(self.integrity.record(engine, self.policy.trusts_weights), engine.id)
        if rung is None:
            logger.info("%s is serving on %s", engine.id, self.launcher.service.endpoint)
            return
        # Only now: until the promotion, the dead engine's memory may have been needed.
        for dying in self.engines.keys() & self.roster.in_phase(Phase.DYING):
            self.engines[dying].tree.step_aside()
        self.recoveries.mark("switch")
        self.recoveries.finish(rung, engine.id)

    async def _start(self, start: actions.Start) -> None:
        self._gms_deaths_before_start = self.launcher.gms.deaths
        if start.is_first:
            self.baseline.clear()
        try:
            engine = await self.launcher.prepare(start, self.baseline, self)
            self.engines[engine.id] = engine
            if start.source == "snapshot":  # a clone does not name its devices again
                for device in self.baseline.devices:
                    self.integrity.use(device)
            await self.launcher.launch(start, engine, self.baseline)
        except (RecoverError, OSError) as error:
            is_unusable = isinstance(error, UnusableSnapshotError)
            failed = events.Failed(
                start.engine,
                str(error),
                snapshot_is_unusable=is_unusable,
                has_lost_gms=self._has_lost_gms(),
            )
            self.report(failed)

    def _has_lost_gms(self) -> bool:
        return self.launcher.gms.deaths > self._gms_deaths_before_start

    async def _destroy(self, name: str) -> None:
        await self._tasks.cancel_work_on(name)
        if engine := self.engines.get(name):
            engine.kill()  # it may have come into being since
            status = await engine.destroy()
            del self.engines[name]
            if self.exit_status == 1 and status is not None and status > 0:
                self.exit_status = status  # the engine's own says more
            if engine.failure:
                self.launcher.run_dir.keep_failure(engine.last_output, name, engine.failure)
        self.report(events.Gone(name))

    def _note_ready(self, engine: EngineHandle, ready: control.Ready) -> None:
        self.baseline.settle(ready)
        if not self.policy.state.has_served:
            self.client_state.adapters.begin_with(ready.adapters)
        if self.roster.sources[engine.id] == "gms" and not engine.ran_loader:
            self.baseline.loader_reason = None
        if self.roster.phase_of(engine.id) is Phase.STARTING:
            logger.info("%s is parked after %.1f s", engine.id, engine.start_seconds)
            if engine.assignment.beside_primary:
                self.gateway.awaiting_shadow = False

    def _show_protection(self) -> None:
        is_unprotected = self.policy.state.has_served and not self.roster.in_phase(Phase.PARKED)
        self.recoveries.note_protection(is_unprotected)
        self.gateway.shadow_can_take_over = bool(self.roster.in_phase(*_ABLE_TO_TAKE_OVER))

    def _share_client_state(self) -> None:
        """Ahead of a promotion, which then has nothing to load."""
        with_settings = not self.policy.state.snapshot.is_missing
        for name in self.roster.in_phase(Phase.PARKED):
            shadow = self.engines[name]
            if self.client_state.is_behind(shadow, with_settings):
                self._tasks.spawn(self.client_state.give_to(shadow, with_settings), name)

    def _end(self, exit_status: int) -> None:
        self.exit_status = exit_status
        self.ended.set()
