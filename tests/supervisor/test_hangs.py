"""Hangs, and hard work that is none, with the scriptable engine."""

import os
import signal
from contextlib import suppress

import httpx
import pytest

pytestmark = pytest.mark.slow

TIMEOUT = 2


@pytest.fixture
def replica(scripted):
    replica = scripted("--hang-timeout", TIMEOUT)
    replica.wait_for("parked")
    return replica


@pytest.mark.parametrize("process", [0, 1])
def test_a_stopped_process(replica, process):
    pid = replica.wait_for("serving").pids[process]
    os.kill(pid, signal.SIGSTOP)
    recovery = replica.wait_for_recovery()
    assert recovery.cause == "hang"
    assert f"(pid {pid})" in recovery.reason
    assert replica.answering_engine() == "e2"


def test_a_deadlocked_server_has_its_stacks_logged_and_its_request_answered(replica):
    replica.script("e1.deadlock")
    assert replica.http.get("/deadlock").text == "e2"
    assert replica.wait_for_recovery().cause == "hang"
    replica.wait_for_log(" in deadlock")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("livelock", "made no progress"),
        ("stuck-scheduler", "made no progress"),
        ("stuck-worker", "stuck on message"),
    ],
)
def test_processes_that_respond_but_get_nothing_done(replica, fault, reason):
    replica.script(f"e1.{fault}")
    assert replica.http.post("/generate?seconds=0.1").status_code == 200
    recovery = replica.wait_for_recovery()
    assert recovery.cause == "hang"
    assert reason in recovery.reason


def test_long_work_a_slow_client_and_a_supervisor_that_was_held_up_are_no_hang(replica, background):
    replica.script("e1.stuck-scheduler", "e1.slow-stream")  # as in one long step
    work = background(replica.http.post, f"/generate?seconds={2 * TIMEOUT + 2}")
    with replica.http.stream("POST", "/stream"):
        replica.wait_for_count("started", 2)
        replica.process.send_signal(signal.SIGSTOP)
        with suppress(httpx.ReadTimeout):
            replica.http.get("/", timeout=TIMEOUT + 0.5)
        replica.process.send_signal(signal.SIGCONT)
        assert work.result().status_code == 200
        replica.unscript("e1.stuck-scheduler")
    assert (replica.status().recoveries, replica.answering_engine()) == ([], "e1")


def test_a_hung_shadow_is_replaced_before_it_is_needed_also_while_it_starts(replica):
    replica.script("e3.slow-start")
    os.kill(replica.wait_for("parked").pids[1], signal.SIGSTOP)
    starting = replica.wait_until(lambda: [e for e in replica.engines("starting") if e.pids[1:]])
    os.kill(starting[0].pids[1], signal.SIGSTOP)
    replica.wait_until(lambda: [engine.id for engine in replica.engines("parked")] == ["e4"])
    assert replica.status().recoveries == []
