"""How far the policy trusts a KV cache, and when it lets the next engine have it."""

import signal

import pytest

from llm_recover.contract.kv import KvVerdict
from llm_recover.policy import events
from llm_recover.policy.actions import DropKv, Fence, Route, Verify
from llm_recover.policy.device_faults import from_xid
from llm_recover.policy.events import Timer
from llm_recover.policy.parts import kv_cache
from llm_recover.policy.poison.origin import Origin
from llm_recover.policy.symptoms import Symptoms
from tests.policy.told import GPU, failed, serving, verification

KEEP, VERIFY, EMPTY = KvVerdict
KILLED = {"symptoms": Symptoms(exit_status=-signal.SIGKILL)}
RAISED = {"symptoms": Symptoms("IndexError")}
CALM = events.TimerExpired(Timer.CALM)


def xid(number):
    return events.DeviceFaulted(from_xid(GPU, number))


def fenced(engine):
    return events.Fenced(engine, is_proved=True)


def verdict_after(tell, engine, facts, *then):
    tell(failed(engine, **facts), *then, fenced(engine))
    return tell.last_promotion.kv_verdict


def test_no_engine_is_promoted_before_the_fence():
    tell = serving(shadows=1, keep_kv=True)
    assert tell(failed("e1", **KILLED), events.Gone("e1")) == ["hold", "kill e1", Fence("e1")]
    assert tell.policy.waiting_for == "e1 may still be writing to the KV cache"
    assert tell(fenced("e1")) == ["promote e2"]


def test_a_fence_that_proves_nothing_costs_the_pages():
    tell = serving(shadows=1, keep_kv=True)
    tell(failed("e1", **KILLED))
    assert tell(events.Fenced("e1", is_proved=False)) == [DropKv(), "promote e2"]
    assert tell.last_promotion.kv_verdict is EMPTY
    assert tell.last_promotion.why_none_kept == kv_cache.NOT_FENCED


def test_without_the_option_nothing_is_fenced_or_kept():
    tell = serving(shadows=1, keep_kv=False)
    assert tell(failed("e1", **KILLED)) == ["hold", "kill e1", "promote e2"]
    assert tell.last_promotion.kv_verdict is EMPTY
    assert tell.last_promotion.why_none_kept == "keep-kv is off"


@pytest.mark.parametrize(
    ("facts", "reports", "verdict"),
    [
        (KILLED, [], KEEP),
        (KILLED, [xid(45)], KEEP),
        ({"cause": "planned"}, [], KEEP),
        ({"cause": "hang", "symptoms": Symptoms(was_stopped=True)}, [], KEEP),
        (RAISED, [], VERIFY),
        ({"cause": "hang"}, [], VERIFY),
        ({}, [], VERIFY),
        ({"symptoms": Symptoms(exit_status=-signal.SIGSEGV)}, [], VERIFY),
        (KILLED, [xid(31)], VERIFY),
        (KILLED | {"is_unwatched": True}, [], VERIFY),
        (KILLED, [xid(94)], EMPTY),
        (KILLED, [xid(62)], EMPTY),
        (RAISED | {"held_struck_request": True}, [], EMPTY),
        (KILLED | {"held_struck_request": True}, [], KEEP),
    ],
)
def test_the_cause_decides(facts, reports, verdict):
    assert verdict_after(serving(shadows=1, keep_kv=True), "e1", facts, *reports) is verdict


@pytest.mark.parametrize(
    ("kept_tokens", "between", "facts", "verdict"),
    [
        (5, [], RAISED, EMPTY),
        (5, [CALM], RAISED, VERIFY),
        (0, [], RAISED, VERIFY),
        (5, [], KILLED, KEEP),
    ],
)
def test_adopted_blocks_are_on_trial_until_a_calm(kept_tokens, between, facts, verdict):
    tell = serving(shadows=2, keep_kv=True)
    verdict_after(tell, "e1", KILLED)
    tell(events.Promoted("e2", kept_tokens), *between)
    assert verdict_after(tell, "e2", facts) is verdict


@pytest.mark.parametrize(
    ("first", "second", "verdict"),
    [(KILLED, KILLED, KEEP), (RAISED, KILLED, VERIFY), (KILLED, RAISED, EMPTY)],
)
def test_a_shadow_that_dies_while_it_adopts_is_fenced_and_hands_its_verdict_on(
    first, second, verdict
):
    tell = serving(shadows=2, keep_kv=True)
    verdict_after(tell, "e1", first)
    assert tell(failed("e2", **second)) == ["kill e2", Fence("e2")]
    assert tell(fenced("e2")) == ["promote e3"]
    assert tell.last_promotion.kv_verdict is verdict


def test_the_xid_of_a_dead_peer_costs_only_a_verification_where_there_are_peers():
    tell = serving(shadows=1, keep_kv=True)
    tell(events.DeviceUsed("GPU-1"))
    assert verdict_after(tell, "e1", KILLED, xid(94)) is VERIFY
    assert tell(events.Promoted("e2", 5), xid(94), *verification("e2"))[-1] == Route("e2", "shadow")


def test_a_doubt_lasts_until_one_engine_has_emptied_the_cache():
    tell = serving(shadows=3, keep_kv=True)
    tell(xid(62), *verification("e2"), CALM)
    assert verdict_after(tell, "e1", KILLED) is EMPTY
    assert verdict_after(tell, "e2", KILLED) is EMPTY
    tell(events.Promoted("e3"))
    assert verdict_after(tell, "e3", KILLED) is KEEP


def test_a_doubt_that_comes_just_after_an_adoption_replaces_that_engine():
    tell = serving(shadows=2, keep_kv=True)
    verdict_after(tell, "e1", KILLED)
    assert tell(events.Promoted("e2", 5)) == [Route("e2", "shadow")]
    assert tell(xid(94)) == ["hold", "kill e2", Fence("e2"), Verify("e3")]
    tell(fenced("e2"), events.Promoted("e3"), *verification("e3"))
    assert tell.last_promotion.kv_verdict is EMPTY
    assert tell.last_failure.origin is Origin.HARDWARE


@pytest.mark.parametrize(
    ("kept_tokens", "between"), [(0, []), (5, [events.TimerExpired(Timer.KV_SETTLED)])]
)
def test_any_other_doubt_replaces_nobody(kept_tokens, between):
    tell = serving(shadows=2, keep_kv=True)
    verdict_after(tell, "e1", KILLED)
    tell(events.Promoted("e2", kept_tokens), *between)
    assert tell(xid(94)) == [Verify("e3")]


def test_the_gms_rung_keeps_the_cache_and_the_cold_one_makes_room():
    tell = serving(shadows=0, keep_kv=True)
    assert tell(failed("e1", **KILLED)) == ["hold", "kill e1", Fence("e1"), "start e2 from gms"]
    tell(fenced("e1"), events.Gone("e1"), events.Ready("e2"))
    assert tell.last_promotion.kv_verdict is KEEP
    said = tell(failed("e2", **KILLED), fenced("e2"), events.Gone("e2"), events.Ready("e3"))
    assert said == ["kill e2", Fence("e2"), DropKv(), "start e3 from cold", "promote e3"]
    assert tell.last_promotion.why_none_kept == kv_cache.NEW_WEIGHTS
