"""What to do next while an engine serves: keep the shadows and the snapshot that are wanted.

Shadows are replaced one at a time, and only while no dead engine still holds memory. A parked one
is captured when a snapshot is wanted; a replica without shadows starts one for that alone.
"""

from llm_recover.policy.actions import Action, Capture, Step, Wait
from llm_recover.policy.events import CaptureEnded, CaptureOutcome
from llm_recover.policy.roster import Phase
from llm_recover.policy.state import State


def next_step(state: State) -> Step:
    roster = state.roster
    snapshot = state.snapshot
    parked = roster.in_phase(Phase.PARKED)
    if doubt := state.doubt.reason:
        return Wait(doubt)
    if busy := roster.in_phase(Phase.STARTING, Phase.CAPTURING, Phase.REJECTED, Phase.DYING):
        return Wait(roster.describe(busy[0]))
    if snapshot.donor and parked:
        return Wait(f"the capture of {snapshot.donor} is saving the weights")
    if snapshot.is_wanted and parked:
        snapshot.capture_began(parked[0])
        roster.move(parked[0], Phase.CAPTURING)
        return [Capture(parked[0])]
    wanted = max(state.shadows_wanted, 1) if snapshot.is_wanted else state.shadows_wanted
    if len(parked) > wanted:
        return [state.kill(parked[-1])]
    if len(parked) == wanted:
        return Wait("the next capture is put off after a failure" if snapshot.is_missing else None)
    if state.back_off.reason:
        return Wait(state.back_off.reason)
    return [state.start("snapshot" if snapshot.is_usable else "gms")]


def capture_ended(state: State, ending: CaptureEnded) -> list[Action]:
    actions = state.snapshot.capture_ended(ending)
    if ending.outcome is CaptureOutcome.WEIGHTS_DIFFER:
        state.doubt.add_evidence()
    is_parked = state.roster.phase_of(ending.engine) is Phase.PARKED
    if ending.outcome is CaptureOutcome.HOLDS_SETTINGS and is_parked:
        actions.append(state.kill(ending.engine))  # the next one is given none before its capture
    return actions
