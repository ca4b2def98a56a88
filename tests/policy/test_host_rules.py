"""The rules for a replica over several hosts."""

import signal

from llm_recover.contract.kv import KvVerdict
from llm_recover.policy import Policy, SnapshotRules, actions, events
from llm_recover.policy.device_faults import Verdict
from llm_recover.policy.events import AlsoFailed, Gone, HostLost, HostsChanged, Ready, Timer
from llm_recover.policy.parts.back_off import MAX_CRASHES
from llm_recover.policy.poison.origin import Origin
from llm_recover.policy.symptoms import Symptoms
from tests.policy.told import failed, fault, serving

SILENT = HostsChanged(silent=("node 1",))
ABSENT = HostsChanged(absent=("node 1",))
ALL_HERE = HostsChanged()
LOST = HostLost("node 1 is lost")
DEADLINE = events.TimerExpired(Timer.HOSTS)


def test_nothing_starts_until_all_hosts_are_there_and_the_wait_has_one_deadline():
    policy = Policy(1, SnapshotRules(), True, start_timeout=60)
    assert policy.handle(HostsChanged(absent=("node 1", "node 2"))) == [
        actions.SetTimer(Timer.HOSTS, 60)
    ]
    assert policy.handle(events.Begun()) + policy.handle(ABSENT) == []
    assert policy.waiting_for == "node 1 must join"
    assert policy.handle(DEADLINE) == [actions.GiveUp("node 1 did not join within 60 s")]


def test_silence_kills_nothing_and_puts_every_step_off():
    tell = serving(1)
    assert tell(SILENT) == []
    assert tell(failed("e1"), Gone("e1")) == ["hold", "kill e1"]
    assert tell.policy.waiting_for == "there is no word from node 1"
    assert tell(ALL_HERE, DEADLINE) == ["promote e2"]


def test_a_lost_host_takes_all_engines_and_the_cache_and_its_return_finds_the_weights():
    tell = serving(1)
    assert tell(ABSENT, LOST) == ["hold", "kill e1", "kill e2", actions.DropKv()]
    assert tell(Gone("e1"), Gone("e2")) == []
    assert tell(ALL_HERE) == ["start e3 from gms"]
    assert tell(failed("e3"), Gone("e3"))[-1] == "start e4 from cold"


def test_no_number_of_losses_uses_up_the_rungs_or_counts_as_crashes():
    tell = serving(0)
    for number in range(1, 3 * MAX_CRASHES):
        engine, successor = f"e{number}", f"e{number + 1}"
        tell(SILENT, failed(engine, symptoms=Symptoms("RuntimeError")), Gone(engine), ABSENT, LOST)
        assert tell(ALL_HERE) == [f"start {successor} from gms"]
        if number % 2:
            tell(Ready(successor), events.Promoted(successor))
            assert tell.last_failure.origin is Origin.OUTSIDE


def test_weights_that_were_condemned_stay_so_when_a_host_is_lost():
    tell = serving(0)
    tell(fault(Verdict.INVALID), ABSENT, LOST, Gone("e1"))
    assert tell(ALL_HERE)[-1] == "start e2 from cold"


def test_a_gpu_that_needs_a_reset_does_not_wait_for_a_host():
    tell = serving(0)
    tell(ABSENT, LOST, Gone("e1"))
    assert "needs a reset" in tell(fault(Verdict.NEEDS_RESET))[-1]


def test_a_kill_on_another_host_explains_the_complaint_that_came_first():
    tell = serving(1, keep_kv=True)
    tell(failed("e1", symptoms=Symptoms("RuntimeError", "connection closed by peer")))
    tell(AlsoFailed("e1", Symptoms(exit_status=-signal.SIGKILL)), events.Fenced("e1", True))
    assert tell.last_promotion.kv_verdict is KvVerdict.KEEP
    tell(events.Promoted("e2"))
    assert tell.last_failure.origin is Origin.OUTSIDE
