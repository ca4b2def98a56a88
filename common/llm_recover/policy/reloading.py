"""A reload: an engine of another command, the candidate, takes over from a healthy primary.

    TRYING    it starts in the place of one shadow, since memory is budgeted for no more
    CHOSEN    it is parked, but is no shadow: the old command's streams might go wrong on it
    on trial  the primary is killed, and it is promoted as a shadow would be

Its first answer commits the reload, and the old command's engines are replaced. Until then any
trouble abandons it: the candidate is killed, and the old command goes on, by any rung.
"""

from llm_recover.policy.actions import (
    AbandonReload,
    Action,
    ClearAlert,
    CommitReload,
    Hold,
    Start,
    Step,
    Wait,
)
from llm_recover.policy.events import Failed, ReloadDue
from llm_recover.policy.parts import back_off
from llm_recover.policy.parts.attaching import Attaching
from llm_recover.policy.parts.reload import Reload
from llm_recover.policy.roster import Phase
from llm_recover.policy.state import State

_HANDOVER = "an operator asked for a reload"


def next_step(state: State, reload: Reload) -> Step:
    """While an engine serves."""
    roster = state.roster
    if reload.is_on_trial:
        return Wait(f"{reload.candidate} has taken over, and has yet to answer")
    if reload.candidate:
        return Wait(roster.describe(reload.candidate))
    if starting := roster.in_phase(Phase.STARTING):
        return [state.kill(starting[0])]
    if donor := state.snapshot.donor:
        return Wait(f"{donor} is being captured")
    parked = roster.in_phase(Phase.PARKED)
    if parked and len(parked) >= state.shadows_wanted:
        return [state.kill(parked[-1])]
    if busy := roster.in_phase(Phase.REJECTED, Phase.CAPTURING, Phase.DYING):
        return Wait(roster.describe(busy[0]))
    reload.candidate = roster.add("gms", Phase.TRYING)
    run_loader = state.attaching.run_loader
    return [
        Start(
            reload.candidate, "gms", beside_primary=True, run_loader=run_loader, is_candidate=True
        )
    ]


def note_failure(state: State, failure: Failed) -> None:
    if state.reload and failure.engine == state.reload.candidate:
        headline = failure.reason.partition("\n")[0]
        state.reload.failure = f"{failure.engine} failed: {headline}"


def hand_over(state: State, due: ReloadDue) -> list[Action]:
    reload = state.reload
    if reload is None or not state.roster.in_phase(Phase.CHOSEN) or reload.is_on_trial:
        return []
    (primary,) = state.roster.in_phase(Phase.SERVING)
    reload.is_on_trial = True
    reload.why_no_kv = due.why_no_kv
    state.kv.engine_failed(Failed(primary, _HANDOVER, "planned"))
    state.autopsy.engine_failed(Failed(primary, _HANDOVER, "planned"))
    actions = _replace(state, primary, _HANDOVER)
    if reload.why_no_kv:
        state.kv.doubt(reload.why_no_kv)
    return actions


def cancel(state: State, reason: str) -> None:
    """It is too late once the primary has made way."""
    if state.reload and not state.reload.is_on_trial:
        state.reload.failure = reason


def commit_if_on_trial(state: State) -> list[Action]:
    """The serving engine has answered."""
    reload = state.reload
    if reload is None or [reload.candidate] != state.roster.in_phase(Phase.SERVING):
        return []
    state.reload = None
    state.attaching = Attaching()
    state.back_off.end()
    state.snapshot.command_changed()
    old_shadows = [state.kill(engine) for engine in state.roster.in_phase(Phase.PARKED)]
    return [CommitReload(), *old_shadows, ClearAlert(back_off.ALERT)]


def abandon_if_troubled(state: State) -> list[Action]:
    reload = state.reload
    reason = reload and _trouble(state, reload)
    if not reload or not reason:
        return []
    state.reload = None
    actions: list[Action] = []
    if reload.candidate:
        phase = state.roster.phase_of(reload.candidate)
        if phase is Phase.SERVING:
            actions = _replace(state, reload.candidate, reason)
        elif phase not in (Phase.DYING, Phase.GONE):
            actions = [state.kill(reload.candidate)]
    if reload.is_on_trial and reload.why_no_kv:  # the candidate may have written to the cache
        state.kv.doubt(reload.why_no_kv)
    return [*actions, AbandonReload(reason)]


def _trouble(state: State, reload: Reload) -> str | None:
    if reload.failure:
        return reload.failure
    if state.outage and not reload.is_on_trial:
        return "the serving engine failed meanwhile"
    if state.doubt.reason or state.must_discard:  # the checksums are not the candidate's
        return "the weights came into doubt meanwhile"
    if reload.candidate and state.roster.phase_of(reload.candidate) is Phase.DYING:
        return f"{reload.candidate} had to be replaced"
    return None


def _replace(state: State, serving: str, reason: str) -> list[Action]:
    state.back_off.forget_crashes()  # this is none
    return [Hold("planned", reason), state.kill(serving), *state.begin_outage()]
