"""What to do about each event in a replica's life.

An event first changes what is known. Then the policy takes step after step, until the only step
left is to wait, and every wait has a reason.

An engine's phase changes in two ways. Events move it as `TRANSITIONS` says; an event that its phase
does not list is late, and is ignored. The policy's own steps move it too:

    Start     -> LOADING for the first engine, STARTING for any other
    Promote   PARKED -> PROMOTING
    Route     PROMOTED -> SERVING
    Capture   PARKED -> CAPTURING
    Kill      any -> DYING

While no engine serves, the first rung that is available is taken:

    shadow    promote a parked engine, or wait for one that is on its way
    snapshot  restore one, and refill GMS if the weights are gone
    gms       start one on the resident weights
    cold      start one that loads the weights anew

If the last fails too, the replica gives up, unless that engine was killed from outside or lost its
GMS: then it is tried a few times more.

While the weights are in doubt, no engine is given traffic until one has verified them. No engine is
promoted while the last may still write to the KV cache, of which `parts.kv_cache` has the rules.

`protection` has the steps for a replica that serves, and `reloading` those for a change of its
command. Over several hosts no step is taken while one is missing, as `parts.hosts` says.
"""

import math

from llm_recover.contract.plans import Rung
from llm_recover.errors import RecoverError
from llm_recover.policy import events, integrity, protection, reloading
from llm_recover.policy.actions import (
    Action,
    AdoptWeights,
    ClearAlert,
    Discard,
    GiveUp,
    Hold,
    ReportFailure,
    Route,
    SetTimer,
    Step,
    Wait,
    Warn,
)
from llm_recover.policy.events import CanaryFailed, Failed, Gone, Promoted, Ready, Timer
from llm_recover.policy.parts import back_off, kv_cache
from llm_recover.policy.parts.autopsy import Autopsy
from llm_recover.policy.parts.reload import Reload
from llm_recover.policy.parts.snapshot import SnapshotRules
from llm_recover.policy.poison.origin import Origin, explain
from llm_recover.policy.roster import Phase
from llm_recover.policy.state import Outage, State

TRANSITIONS: dict[Phase, dict[type[events.EngineEvent], Phase]] = {
    Phase.LOADING: {Ready: Phase.PROMOTED, CanaryFailed: Phase.REJECTED, Failed: Phase.DYING},
    Phase.STARTING: {Ready: Phase.PARKED, CanaryFailed: Phase.REJECTED, Failed: Phase.DYING},
    Phase.CAPTURING: {Ready: Phase.PARKED, CanaryFailed: Phase.REJECTED, Failed: Phase.DYING},
    Phase.TRYING: {Ready: Phase.CHOSEN, Failed: Phase.DYING},
    Phase.CHOSEN: {Failed: Phase.DYING},
    Phase.REJECTED: {Failed: Phase.DYING},
    Phase.PARKED: {Failed: Phase.DYING},
    Phase.PROMOTING: {Promoted: Phase.PROMOTED, Failed: Phase.DYING},
    Phase.PROMOTED: {Failed: Phase.DYING},
    Phase.SERVING: {Failed: Phase.DYING},
    Phase.DYING: {Gone: Phase.GONE},
    Phase.GONE: {},
}

_STARTING_PHASES = (Phase.LOADING, Phase.STARTING)
_RESTART_CALM = SetTimer(Timer.CALM, back_off.CALM_SECONDS)
_LET_KV_SETTLE = SetTimer(Timer.KV_SETTLED, kv_cache.SETTLING_SECONDS)


class Policy:
    def __init__(
        self, shadows: int, snapshots: SnapshotRules, keep_kv: bool, start_timeout: float = math.inf
    ) -> None:
        self.state = State(shadows, snapshots, keep_kv, start_timeout)
        self.waiting_for: str | None = None

    def handle(self, event: events.Event) -> list[Action]:
        """The actions to take, in order."""
        if isinstance(event, events.EngineEvent):
            actions = _on_engine_event(self.state, event)
        else:
            actions = _on_replica_event(self.state, event)
        while not isinstance(step := _next_step(self.state), Wait):
            actions += step
        self.waiting_for = step.reason
        return actions

    def trusts_weights(self) -> bool:
        """Checksums that are first taken while it does not may be those of corrupt weights."""
        return self.state.doubt.reason is None

    def successor(self) -> str | None:
        """The shadow that a handover would promote. Raises if one is wanted, and none is parked."""
        if reason := self.state.hosts.reason_to_wait:
            raise RecoverError(f"{reason}; try again when `status` shows all hosts")
        if self.state.reload:
            raise RecoverError("a reload is under way")
        parked = self.state.roster.in_phase(Phase.PARKED)
        if self.state.shadows_wanted and not parked:
            raise RecoverError("no shadow is parked; try again when `status` shows one")
        return parked[0] if parked else None


def _on_engine_event(state: State, event: events.EngineEvent) -> list[Action]:
    was = state.roster.phase_of(event.engine)
    becomes = TRANSITIONS[was].get(type(event))
    if becomes is None:
        return []
    if isinstance(event, Failed):
        return _on_failure(state, event, was)  # which kills it
    state.roster.move(event.engine, becomes)
    if isinstance(event, CanaryFailed):
        return _on_canary_failure(state, event, was)
    if isinstance(event, Ready) and was in _STARTING_PHASES:
        return _on_start(state, event.engine)
    if isinstance(event, Promoted):
        state.kv.promoted(event.kept_tokens)
        return [_LET_KV_SETTLE]
    return []


def _on_start(state: State, engine: str) -> list[Action]:
    actions: list[Action] = []
    match state.roster.sources[engine]:
        case "snapshot":
            state.snapshot.clone_worked()
        case "gms":
            state.attaching.worked()
        case "cold":
            actions += [AdoptWeights(engine), *state.snapshot.weights_loaded()]
    return [*actions, ClearAlert(back_off.ALERT)]


def _on_failure(state: State, failure: Failed, was: Phase) -> list[Action]:
    engine = failure.engine
    reloading.note_failure(state, failure)
    if was in (Phase.TRYING, Phase.CHOSEN):  # that says nothing of the replica's own engines
        return [ReportFailure(engine, failure.reason), state.kill(engine)]
    state.kv.engine_failed(failure)
    if failure.cause == "planned":
        _calm_down(state)  # a handover is no crash
        notes: list[Action] = []
    else:
        notes = _count_failure(state, failure, was)
        if failure.is_unwatched and was not in _STARTING_PHASES:
            state.doubt.add_evidence()
    if was is Phase.SERVING:
        state.autopsy.engine_failed(failure)
        hold = Hold(failure.cause, failure.reason)
        return [hold, state.kill(engine), *notes, *state.begin_outage()]
    is_blameless = failure.has_lost_gms or explain(failure, ()).origin is Origin.OUTSIDE
    if state.outage and state.has_served and is_blameless:
        state.outage.forgive_last_rung()
    return [*notes, *state.kill_failed_shadow(engine)]


def _on_canary_failure(state: State, canary: CanaryFailed, was: Phase) -> list[Action]:
    """Either the engine is at fault, or the weights are. Their checksums tell which."""
    failure = Failed(canary.engine, canary.reason, by_rebuild=canary.by_rebuild)
    actions = _count_failure(state, failure, was)
    has_loaded_its_own = state.roster.sources[canary.engine] == "cold"
    if canary.has_checksums and not has_loaded_its_own:
        state.doubt.add_evidence()
        return actions
    return [*actions, *state.kill_failed_shadow(canary.engine)]


def _count_failure(state: State, failure: Failed, was: Phase) -> list[Action]:
    headline = failure.reason.partition("\n")[0]
    state.back_off.last_failure = f"{failure.engine}: {headline}"
    actions: list[Action] = [ReportFailure(failure.engine, failure.reason), _RESTART_CALM]
    source = state.roster.sources[failure.engine]
    if was is Phase.STARTING and source == "gms":
        state.attaching.failed(failure.by_rebuild)
    if was is Phase.STARTING and source == "snapshot":
        actions += state.snapshot.clone_failed(headline, failure.snapshot_is_unusable)
    return actions


def _on_replica_event(state: State, event: events.ReplicaEvent) -> list[Action]:
    if state.has_stopped and not isinstance(event, events.Stopped):
        return []
    match event:
        case events.Answered():
            state.back_off.forget_crashes()
            return reloading.commit_if_on_trial(state)
        case events.ReloadAsked():
            state.reload = Reload()
        case events.ReloadDue():
            return reloading.hand_over(state, event)
        case events.ReloadCancelled(reason):
            reloading.cancel(state, reason)
        case events.TimerExpired(Timer.RETRY):
            state.back_off.end()
        case events.TimerExpired(Timer.CAPTURE):
            state.snapshot.want_if_missing()
        case events.TimerExpired(Timer.KV_SETTLED):
            state.kv.settle()
        case events.TimerExpired(Timer.CALM) if state.outage is None:
            _calm_down(state)
            state.autopsy.forget_faults()
            state.kv.end_trial()
            if state.shadows_wanted == 0:  # otherwise the next shadow to park clears it
                return [ClearAlert(back_off.ALERT)]
        case events.TimerExpired(Timer.HOSTS):
            state.ending = state.ending or state.hosts.at_deadline()
        case events.SnapshotDamaged(reason):
            return state.snapshot.clone_failed(reason, snapshot_is_unusable=True)
        case events.HostsChanged():
            return state.hosts.change(event)
        case events.HostLost(reason):
            return state.lose_host(reason)
        case events.AlsoFailed():
            state.autopsy.also_failed(event)
            state.kv.also_failed(event)
        case events.Fenced(engine, is_proved):
            state.kv.fence_ended(engine)
            if not is_proved:
                return [Warn(kv_cache.NOT_FENCED), state.kv.drop(kv_cache.NOT_FENCED)]
        case events.DeviceUsed(device):
            return integrity.device_used(state, device)
        case events.DeviceFaulted(fault):
            return integrity.device_faulted(state, fault)
        case events.VerificationBegan(engine):
            state.doubt.verification_began(engine)
        case events.Verified():
            return integrity.verified(state, event)
        case events.CaptureEnded():
            return protection.capture_ended(state, event)
        case events.Stopped():
            state.has_stopped = True
            return state.kill_all()
    return []


def _calm_down(state: State) -> None:
    state.back_off.forget_crashes()
    if state.roster.in_phase(Phase.PARKED):
        state.back_off.forget_shadow_failures()


def _next_step(state: State) -> Step:
    if state.has_stopped:
        return Wait("the replica is stopping")
    if abandoning := reloading.abandon_if_troubled(state):
        return abandoning
    if doubt := state.kv.late_doubt:
        return state.replace_kv_holder(doubt)
    if fence := state.kv.next_fence():
        return [fence]
    if state.hosts.reason_to_wait and not state.ending:
        return Wait(state.hosts.reason_to_wait)
    if verification := state.doubt.next_verification(state.roster):
        return [verification]
    if state.outage:
        return _recover(state, state.outage)
    if state.reload:
        return reloading.next_step(state, state.reload)
    return protection.next_step(state)


def _recover(state: State, outage: Outage) -> Step:
    roster = state.roster
    if promoted := roster.in_phase(Phase.PROMOTED):
        if state.doubt.reason:
            return Wait(state.doubt.reason)
        return _route(state, outage, promoted[0])
    if promoting := roster.in_phase(Phase.PROMOTING):
        return Wait(roster.describe(promoting[0]))
    if parked := roster.in_phase(Phase.CHOSEN, Phase.PARKED):
        if state.kv.reason_to_wait:
            return Wait(state.kv.reason_to_wait)
        roster.move(parked[0], Phase.PROMOTING)
        return [state.kv.promote(parked[0], state.autopsy.faults)]
    if coming := roster.in_phase(*_STARTING_PHASES, Phase.CAPTURING, Phase.REJECTED):
        return Wait(roster.describe(coming[0]))
    return _take_next_rung(state, outage)


def _route(state: State, outage: Outage, engine: str) -> Step:
    rung: Rung = "shadow" if engine in outage.shadows else state.roster.sources[engine]
    route = Route(engine, rung if state.has_served else None, state.autopsy.conclusion())
    state.autopsy = Autopsy()
    state.roster.move(engine, Phase.SERVING)
    state.has_served = True
    state.outage = None
    state.back_off.forget_shadow_failures()
    return [route, _RESTART_CALM]


def _take_next_rung(state: State, outage: Outage) -> Step:
    dying = state.roster.in_phase(Phase.DYING)
    if state.must_discard:
        if dying:  # the old weights can make way only when nothing maps them
            return Wait(state.roster.describe(dying[0]))
        state.must_discard = False
        state.doubt.weights_replaced()
        state.devices.vacate()
        return [state.kv.drop(kv_cache.NEW_WEIGHTS), Discard(state.devices.take_corrupt())]
    rungs = [rung for rung in outage.untried if rung != "snapshot" or state.snapshot.is_usable]
    if state.ending or not rungs:
        state.has_stopped = True
        return [state.ending or GiveUp("no engine can serve; the cause is above")]
    if state.back_off.reason:
        return Wait(state.back_off.reason)
    if rungs[0] == "cold" and dying:  # there is no room for the weights twice
        return Wait(state.roster.describe(dying[0]))
    outage.untried = rungs[1:]
    if rungs[0] == "cold":
        return [state.kv.drop(kv_cache.NEW_WEIGHTS), state.start("cold")]
    return [state.start(rungs[0])]
