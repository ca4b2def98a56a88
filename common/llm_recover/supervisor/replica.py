"""Turns what happens into the policy's events, and carries out its actions. It decides nothing.

What it does on its own host is in `host`. Any other hosts are its `followers`.
"""

import asyncio
import functools
import logging

from llm_recover.contract import control
from llm_recover.contract.hosts import Seat
from llm_recover.contract.kv import KvVerdict, all_together
from llm_recover.contract.plans import Rung
from llm_recover.errors import RecoverError, UnusableSnapshotError
from llm_recover.gateway.server import Gateway
from llm_recover.gateway.upstream import Upstream
from llm_recover.policy import Phase, Policy, SnapshotRules, actions, events
from llm_recover.policy.poison.origin import Failure
from llm_recover.supervisor import notices
from llm_recover.supervisor.devices.integrity import Integrity, checksums_of
from llm_recover.supervisor.engines.handle import EngineHandle
from llm_recover.supervisor.failures import Failures
from llm_recover.supervisor.host import Host
from llm_recover.supervisor.hosts import messages
from llm_recover.supervisor.hosts.floor import Floor, holding
from llm_recover.supervisor.hosts.followers import Followers
from llm_recover.supervisor.launcher import Launcher
from llm_recover.supervisor.reload.trial import Trial
from llm_recover.supervisor.software import SoftwareWatch
from llm_recover.supervisor.state.baseline import Baseline
from llm_recover.supervisor.state.recoveries import Recoveries
from llm_recover.system import scarcity
from llm_recover.system.processes import heap_share_bytes

logger = logging.getLogger(__name__)

EXIT_GPU_NEEDS_RESET = 75

_ABLE_TO_TAKE_OVER = (Phase.CHOSEN, Phase.PARKED, Phase.CAPTURING, Phase.PROMOTING, Phase.PROMOTED)


class Replica(Host):
    def __init__(self, launcher: Launcher, gateway: Gateway) -> None:
        super().__init__(launcher, gateway, on_error=lambda: self._end(1))
        self.followers = Followers(launcher.service.hosts)
        self.floor: Floor | None = None  # that of the serving engine
        self.ended = asyncio.Event()
        self.is_stopping = False
        self.exit_status = 0
        self.ending = "the supervisor failed"
        snapshot_rules = launcher.snapshots.rules if launcher.snapshots else SnapshotRules()
        options = launcher.options
        self.policy = Policy(
            options.shadows, snapshot_rules, options.keep_kv, options.start_timeout
        )
        self.roster = self.policy.state.roster
        self.baseline = Baseline()
        self.recoveries = Recoveries()
        self.integrity = Integrity(self.baseline, self.report, self._checksums_of)
        self.failures = Failures(self, self._tasks, lambda: self.policy.state.devices.names)
        self.software = SoftwareWatch(self.alerts)
        self.trial: Trial | None = None  # of the reload that is under way
        self.shadow_host_bytes = 0
        self._routed_launcher = launcher  # that of the engine that the gateway was last given

    def report(self, event: events.Event) -> None:
        self.failures.hear(event)
        for action in self.policy.handle(event):
            self.followers.mirror(action)
            self.failures.see(action)
            self._carry_out(action)
        self._show_protection()
        self._share_client_state()

    def launcher_of(self, engine: str) -> Launcher:
        return self.trial.launcher if self.trial and engine == self.trial.name else self.launcher

    async def settle_after_reload(self) -> None:
        await self.launcher.keep_weights(self.baseline)
        if upstream := self.gateway.switch.serving:  # the rest would lengthen the streams' pause
            await upstream.head_start.until_over()
        self.software.begin(self.launcher)
        for primary in self.roster.in_phase(Phase.SERVING):
            self._record_checksums(self.engines[primary])

    def begin_to_stop(self) -> None:
        self.is_stopping = True
        self._show_protection()

    async def stop(self) -> None:
        self.report(events.Stopped())
        await self._close()
        self.followers.close()

    def engine_ready(
        self, engine: EngineHandle, ready: control.Ready, seat: Seat | None = None
    ) -> None:
        """`seat` is that of the follower whose API server has reported, if it is not our own."""
        if whole := self.followers.add_ready(engine.id, seat, ready):
            engine.become_ready(whole.plans)
            if self.trial and engine is self.trial.candidate:
                self._judge_candidate(self.trial, engine, whole)
            else:
                self._compare_with_baseline(engine, whole)

    def engine_failed(self, engine: EngineHandle, cause: events.Cause, reason: str) -> None:
        self.report(self.followers.with_their_facts(self._failure_of(engine, cause, reason)))
        self.integrity.watch.look_now()

    def engine_ran_loader(self, engine: EngineHandle, reason: str) -> None:
        self.baseline.loader_reason = reason.partition("\n")[0]

    def _compare_with_baseline(self, engine: EngineHandle, ready: control.Ready) -> None:
        if difference := self.baseline.difference_in_inputs(ready):
            engine.fail("exit", difference)
        elif mismatch := self.baseline.canary_mismatch(ready):
            by_rebuild = not engine.ran_loader
            has_checksums = bool(self.baseline.checksums)
            self.report(events.CanaryFailed(engine.id, mismatch, by_rebuild, has_checksums))
        else:
            self._note_ready(engine, ready)
            self.report(events.Ready(engine.id))

    def _judge_candidate(self, trial: Trial, engine: EngineHandle, ready: control.Ready) -> None:
        if objection := trial.judge(ready, self.launcher, self.baseline):
            engine.fail("exit", objection)
        else:
            engine.given.named_adapters = ready.adapters
            self.report(events.Ready(engine.id))

    def _end_trial(self, failure: str | None) -> None:
        trial = self.trial
        assert trial is not None
        self.trial = None
        if failure is None:
            assert trial.candidate is not None
            self.launcher = trial.launcher
            self.baseline.become(trial.baseline)
            self.client_state.adapters.take_command_of(trial.candidate)
        trial.end(failure)

    def _carry_out(self, action: actions.Action) -> None:
        spawn = self._tasks.spawn
        snapshots = self.launcher.snapshots
        match action:
            case actions.Hold(cause, reason):
                self.recoveries.begin(cause, reason)
                self.gateway.switch.hold()
                self.floor = None
                if snapshots:
                    snapshots.interrupt_capture()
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
                if self.trial and action.is_candidate:
                    self.trial.name = engine
                spawn(self._start(action), engine)
            case actions.AdoptWeights(engine):
                self.baseline.adopt_weights(self.engines[engine].plans)
                self.followers.keep_weights(self.baseline)
                spawn(self.launcher.keep_weights(self.baseline))
                spawn(self.launcher.inputs.take_downloads())
            case actions.Verify(engine):
                spawn(self.integrity.verify(self.engines[engine]), engine)
            case actions.Discard(corrupt_devices):
                spawn(self.launcher.gms.discard(corrupt_devices))
            case actions.Capture(engine):
                assert snapshots is not None
                donor = self.engines[engine]
                spawn(snapshots.capture(donor, self.baseline, self.report), engine)
            case actions.RejectSnapshot(reason):
                assert snapshots is not None
                snapshots.reject(reason)
            case actions.CommitReload():
                self._end_trial(None)
            case actions.AbandonReload(reason):
                self._end_trial(reason)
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
        theirs = self.followers.ask(messages.Fence())
        is_proved = await self.kv.fence.wait()
        is_proved &= all(await theirs.of_those_left())  # the cache is dropped with a lost host
        self.recoveries.mark("fence")
        self.report(events.Fenced(engine, is_proved))

    async def _promote(self, promote: actions.Promote) -> None:
        engine = self.engines[promote.engine]
        self.recoveries.mark("wait_for_engine")
        take_over = messages.TakeOver(engine.id, promote.kv_verdict)
        theirs = self.followers.ask(take_over, self.followers.with_api)
        ours = await self._take_over(engine, promote.kv_verdict)
        promotions = [ours, *await theirs.of_those_left()]
        if engine.is_dead:
            return
        promotion = all_together([each for each in promotions if each])
        self.recoveries.mark("signal_engine", promotion.phases)
        engines_reason = promote.kv_verdict is not KvVerdict.EMPTY and promotion.why_none_kept
        self.recoveries.note_kept(promotion.kept_tokens, engines_reason or promote.why_none_kept)
        self.report(events.Promoted(engine.id, promotion.kept_tokens))

    def _route(self, engine: EngineHandle, rung: Rung | None, failure: Failure | None) -> None:
        engine.has_served = True
        self.floor = Floor(engine.id, self.gateway.switch, self.followers)
        floor = functools.partial(holding, self.floor.take, self.floor.leave)
        upstream = Upstream(engine, lambda: self.report(events.Answered()), floor)
        self._tell_gateway_of(self.launcher_of(engine.id))
        self.gateway.route_to(upstream, failure)
        if self.trial is None:  # a candidate may have other weights
            self._record_checksums(engine)
        if rung is None:
            self.software.begin(self.launcher)  # not sooner, where it would slow a restore
            logger.info("%s is serving on %s", engine.id, self.launcher.service.endpoint)
            return
        self._make_the_killed_step_aside()
        self.recoveries.mark("switch")
        self.recoveries.finish(rung, engine.id)
        self.failures.recovered(self.recoveries.finished[-1])

    def _tell_gateway_of(self, launcher: Launcher) -> None:
        if launcher is not self._routed_launcher:
            old = self._routed_launcher.identity
            self.gateway.change_service(launcher.service, old, launcher.identity)
            self._routed_launcher = launcher

    def _record_checksums(self, engine: EngineHandle) -> None:
        if not self.baseline.checksums:
            self._tasks.spawn(self.integrity.record(engine, self.policy.trusts_weights), engine.id)

    async def _start(self, start: actions.Start) -> None:
        self._gms_deaths_before_start = self.launcher.gms.deaths
        if start.is_first:
            self.baseline.clear()
        launcher = self.launcher_of(start.engine)
        try:
            bond = await scarcity.retry_call(self.followers.bond_for, start.engine)
            engine = await launcher.prepare(start, self.baseline, self, bond)
            self.engines[engine.id] = engine
            if self.trial and start.is_candidate:
                self.trial.candidate = engine
            self.followers.start(start, bond, self.baseline)
            if start.source == "snapshot":  # a clone does not name its devices again
                for device in self.baseline.devices:
                    self.integrity.use(device)
            await launcher.launch(start, engine, self.baseline)
            if launcher.snapshots and start.source == "snapshot" and not engine.is_dead:
                launcher.snapshots.unpack(self.report)
        except (RecoverError, OSError) as error:
            is_unusable = isinstance(error, UnusableSnapshotError)
            failed = events.Failed(
                start.engine,
                str(error),
                snapshot_is_unusable=is_unusable,
                has_lost_gms=self._has_lost_gms(),
            )
            self.report(failed)

    async def _destroy(self, name: str) -> None:
        status = await self._destroy_here(name)
        if self.exit_status == 1 and status is not None and status > 0:
            self.exit_status = status  # the engine's own says more
        await self.followers.until_ended(name)
        self.followers.forget(name)
        self.report(events.Gone(name))

    async def _until_the_killed_have_exited(self) -> None:
        await super()._until_the_killed_have_exited()
        for name in self.roster.in_phase(Phase.DYING):
            await self.followers.until_ended(name)

    async def _checksums_of(self, engine: EngineHandle) -> list[str]:
        theirs = self.followers.ask(messages.Checksums(engine.id))
        by_host = [await checksums_of(engine), *await theirs.of_all()]
        return [checksum for checksums in by_host for checksum in checksums]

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
                self._tasks.spawn(self._measure_shadow(engine), engine.id)

    async def _measure_shadow(self, engine: EngineHandle) -> None:
        self.shadow_host_bytes = await asyncio.to_thread(heap_share_bytes, engine.pids)

    def _show_protection(self) -> None:
        state = self.policy.state
        gateway = self.gateway
        self.recoveries.note_protection(state.has_served and not self.roster.in_phase(Phase.PARKED))
        gateway.shadow_can_take_over = bool(self.roster.in_phase(*_ABLE_TO_TAKE_OVER))
        gateway.trouble_with_hosts = state.hosts.reason_to_wait
        trouble = "the leader is stopping" if self.is_stopping else gateway.trouble_with_hosts
        outlook = messages.Outlook(trouble, gateway.awaiting_shadow, gateway.shadow_can_take_over)
        self.followers.show(outlook)

    def _kv_holder(self) -> str | None:
        return self.policy.state.kv.holder

    def _share_client_state(self) -> None:
        parked = [self.engines[name] for name in self.roster.in_phase(Phase.PARKED)]
        self._give_client_state(parked, with_settings=not self.policy.state.snapshot.is_missing)

    def _end(self, exit_status: int) -> None:
        self.exit_status = exit_status
        self.ended.set()
