"""The policy alone, a rule at a time."""

import signal

import pytest

from llm_recover.errors import RecoverError
from llm_recover.policy import Phase, SnapshotRules, actions, events
from llm_recover.policy.actions import Capture, Discard, DropKv, Route, Verify
from llm_recover.policy.device_faults import Verdict
from llm_recover.policy.events import CaptureOutcome, Timer
from llm_recover.policy.parts import back_off, snapshot
from llm_recover.policy.rules import TRANSITIONS
from llm_recover.policy.symptoms import Symptoms
from tests.policy.told import (
    GPU,
    SNAPSHOTS,
    Told,
    failed,
    fault,
    serving,
    verification,
    wrong_canary,
)


def test_every_phase_is_in_the_table_and_every_living_one_can_fail():
    assert TRANSITIONS.keys() == set(Phase)
    living = set(Phase) - {Phase.DYING, Phase.GONE}
    assert {TRANSITIONS[phase][events.Failed] for phase in living} == {Phase.DYING}


def test_a_failover_and_the_reason_for_each_wait():
    tell = serving(shadows=1)
    assert tell(failed("e1")) == ["hold", "kill e1", "promote e2"]
    assert tell.policy.waiting_for == "e2 is being promoted"
    assert tell(failed("e1")) == []
    assert tell(events.Promoted("e2")) == [Route("e2", "shadow")]
    assert tell.policy.waiting_for == "e1 has not yet exited and released its memory"
    assert tell(events.Gone("e1")) == ["start e3 from gms"]
    assert tell.policy.waiting_for == "e3 is starting on the weights in GMS"
    assert tell(events.Ready("e3")) == []
    assert tell.policy.waiting_for is None


def test_each_rung_is_tried_once():
    tell = serving(shadows=1, with_snapshot=True)
    tell(failed("e1"))
    assert tell(failed("e2")) == ["kill e2", "start e3 from snapshot"]
    assert tell(failed("e3")) == ["kill e3", "start e4 from gms"]
    assert tell(failed("e4")) == ["kill e4"]
    assert tell(events.Gone("e1"), events.Gone("e2"), events.Gone("e3")) == []
    assert tell(events.Gone("e4")) == [DropKv(), "start e5 from cold"]
    assert tell(failed("e5")) == ["kill e5", "no engine can serve; the cause is above"]


@pytest.mark.parametrize(
    "excuse", [{"has_lost_gms": True}, {"symptoms": Symptoms(exit_status=-signal.SIGKILL)}]
)
def test_the_last_rung_is_tried_a_few_times_more_if_its_engine_was_not_at_fault(excuse):
    tell = serving(shadows=0)
    tell(failed("e1"), events.Gone("e1"))
    sources = []
    while tell.policy.waiting_for != "the replica is stopping" and len(sources) < 10:
        start = tell.last_start
        sources.append(start.source)
        tell(failed(start.engine, **excuse), events.Gone(start.engine))
    assert sources == ["gms", "cold", "cold", "cold", "cold"]


def test_a_shadow_that_dies_with_its_primary_costs_no_rung():
    tell = serving(shadows=1)
    tell(failed("e2"), events.Gone("e2"), failed("e1"))
    assert tell(failed("e3")) == ["kill e3", "start e4 from gms"]


def test_shadows_that_cannot_start_back_off():
    tell = Told(shadows=1)
    tell(events.Ready("e1"))
    delays = []
    for number in range(2, 14):
        assert tell(failed(f"e{number}"), events.Gone(f"e{number}")) == [f"kill e{number}"]
        delays.append(tell.timers[Timer.RETRY])
        assert f"put off by {delays[-1]} s" in tell.policy.waiting_for
        assert tell.retry() == [f"start e{number + 1} from gms"]
    assert delays[:3] == [1, 2, 4]
    assert delays[-1] == back_off.MAX_SECONDS


@pytest.mark.parametrize(
    ("between", "cause", "ends"),
    [
        ([], "exit", True),
        ([events.Answered()], "exit", False),
        ([events.TimerExpired(Timer.CALM)], "exit", False),
        ([], "planned", False),
    ],
)
def test_only_crashes_in_a_row_back_off_and_end_the_replica(between, cause, ends):
    tell = serving(shadows=0)
    delays = []
    for number in range(1, back_off.MAX_CRASHES + 1):
        said = tell(*between, failed(f"e{number}", cause=cause), events.Gone(f"e{number}"))
        if Timer.RETRY in tell.timers:
            delays.append(tell.timers.pop(Timer.RETRY))
            tell.retry()
        tell(events.Ready(f"e{number + 1}"), events.Promoted(f"e{number + 1}"))
    assert delays == ([1, 2, 4, 8, 16] if ends else [])
    assert ("8 engines in a row" in said[-1]) == ends


def test_a_handover_needs_a_shadow_only_if_one_is_wanted():
    assert serving(shadows=2).policy.successor() == "e2"
    assert serving(shadows=0).policy.successor() is None
    tell = serving(shadows=1)
    tell(failed("e2"))
    with pytest.raises(RecoverError, match="no shadow is parked"):
        tell.policy.successor()


@pytest.mark.parametrize(
    "evidence", [[failed("e1"), fault(Verdict.DOUBTED)], [failed("e1", is_unwatched=True)]]
)
def test_in_doubt_a_promoted_engine_gets_traffic_only_after_a_verification(evidence):
    tell = serving(shadows=1)
    said = tell(*evidence, events.Promoted("e2"))
    assert Verify("e2") in said
    assert tell.policy.waiting_for == "e2 is verifying the weights"
    assert tell(*verification("e2")) == [Route("e2", "shadow")]


def test_only_evidence_that_comes_after_a_verification_began_needs_another():
    tell = serving(shadows=1)
    doubt = fault(Verdict.DOUBTED)
    assert tell(doubt, doubt, *verification("e2")) == [Verify("e2")]
    began, ended = verification("e2")
    assert tell(doubt, began, doubt, ended) == [Verify("e2"), Verify("e2")]


def test_invalid_weights_take_every_engine_and_come_back_from_the_snapshot():
    tell = serving(shadows=1, with_snapshot=True)
    assert tell(fault(Verdict.INVALID), events.Gone("e1")) == ["hold", "kill e1", "kill e2"]
    assert tell(events.Gone("e2")) == [DropKv(), Discard([GPU]), "start e3 from snapshot"]
    assert tell(fault(Verdict.INVALID)) == []  # a late report of the same error


def test_a_fault_counts_only_once_its_gpu_is_known_to_be_ours():
    tell = Told(shadows=0)
    assert tell(fault(Verdict.NEEDS_RESET, "GPU-1")) == []
    assert tell(events.DeviceUsed("GPU-1")) == ["kill e1"]
    assert "needs a reset" in tell(events.Gone("e1"))[-1]


def test_a_degraded_gpu_casts_doubt_only_on_weights_that_have_served():
    tell = Told(shadows=0)
    degraded = fault(Verdict.DEGRADED)
    assert tell(degraded, events.Ready("e1")) == [Route("e1", None)]
    assert tell(degraded) == [Verify("e1")]
    tell(fault(Verdict.INVALID), events.Gone("e1"))
    assert tell(degraded, events.Ready("e2")) == ["promote e2"]


def test_a_wrong_canary_blames_the_engine_or_the_weights_as_their_checksums_say():
    def starting():
        tell = Told(shadows=1)
        tell(events.Ready("e1"))
        return tell

    assert starting()(wrong_canary("e2", has_checksums=False)) == ["kill e2"]
    assert starting()(wrong_canary("e2"), *verification("e2")) == [Verify("e2"), "kill e2"]
    said = starting()(wrong_canary("e2"), *verification("e2", "they differ"))
    assert said == [Verify("e2"), "hold", "kill e1", "kill e2"]


@pytest.mark.parametrize(
    ("history", "runs_loader"),
    [
        ("other other other", False),
        ("rebuild rebuild", True),
        ("canary canary", True),
        ("rebuild other rebuild", True),
        ("rebuild parks rebuild", False),
        ("rebuild rebuild parks other parks other", True),
        ("rebuild rebuild other other", False),
    ],
)
def test_only_failures_that_the_attach_can_explain_change_its_way(history, runs_loader):
    tell = Told(shadows=1)
    tell(events.Ready("e1"))
    for outcome in history.split():
        engine = tell.last_start.engine
        if outcome == "canary":
            tell(wrong_canary(engine), *verification(engine))
        elif outcome == "parks":
            tell(events.Ready(engine))
        tell(failed(engine, by_rebuild=outcome == "rebuild"), events.Gone(engine))
        tell.retry()
    assert tell.last_start.run_loader == runs_loader


@pytest.mark.parametrize(
    ("one_has_worked", "is_unusable", "failures"),
    [
        (False, False, snapshot.CHANCES_IF_UNPROVEN),
        (True, False, snapshot.CHANCES_IF_PROVEN),
        (True, True, 1),
    ],
)
def test_a_snapshot_whose_clones_fail_is_given_up(one_has_worked, is_unusable, failures):
    tell = serving(shadows=1, with_snapshot=True)
    tell(failed("e2"), events.Gone("e2"))
    if one_has_worked:
        tell(events.Ready("e3"), failed("e3"), events.Gone("e3"))
        tell.retry()
    for _ in range(failures):
        assert tell.last_start.source == "snapshot"
        clone = tell.last_start.engine
        said = tell(failed(clone, snapshot_is_unusable=is_unusable), events.Gone(clone))
        tell.retry()
    assert isinstance(said[0], actions.RejectSnapshot)
    assert tell.last_start.source == "gms"
    shadow = tell.last_start.engine
    assert tell(events.Ready(shadow), events.TimerExpired(Timer.CAPTURE)) == [Capture(shadow)]


def test_failed_captures_are_tried_again_ever_later():
    tell = Told(shadows=1, snapshots=SNAPSHOTS)
    tell(events.Ready("e1"), events.Ready("e2"))
    delays = []
    for _ in range(7):
        assert tell(events.Ready("e2"), events.CaptureEnded("e2", CaptureOutcome.FAILED)) == []
        assert tell.policy.waiting_for == "the next capture is put off after a failure"
        delays.append(tell.timers[Timer.CAPTURE])
        assert tell(events.TimerExpired(Timer.CAPTURE)) == [Capture("e2")]
    assert delays == [5, 15, 60, 300, 3600, 3600, 3600]


def test_a_shadow_that_holds_settings_makes_way_for_one_that_can_be_captured():
    tell = Told(shadows=1, snapshots=SNAPSHOTS)
    tell(events.Ready("e1"), events.Ready("e2"), events.Ready("e2"))
    assert tell(events.CaptureEnded("e2", CaptureOutcome.HOLDS_SETTINGS)) == ["kill e2"]
    assert tell(events.Gone("e2"), events.Ready("e3")) == ["start e3 from gms", Capture("e3")]


def test_a_replica_without_shadows_has_one_for_the_capture_alone():
    tell = Told(shadows=0, snapshots=SNAPSHOTS)
    assert tell(events.Ready("e1")) == [Route("e1", None), "start e2 from gms"]
    assert tell(events.Ready("e2"), events.Ready("e2")) == [Capture("e2")]
    assert tell(events.CaptureEnded("e2", CaptureOutcome.SAVED)) == ["kill e2"]


@pytest.mark.parametrize("on_several_gpus", [False, True])
def test_an_engine_on_several_gpus_is_captured_only_if_that_is_asked_for(on_several_gpus):
    tell = Told(shadows=1, snapshots=SnapshotRules(True, on_several_gpus))
    tell(events.DeviceUsed("GPU-1"), events.Ready("e1"))
    assert tell.last_start.may_be_captured == on_several_gpus
    assert tell(events.Ready("e2")) == ([Capture("e2")] if on_several_gpus else [])
