"""The death of GMS and of the supervisor, crash loops and planned handovers."""

import os
import signal
from pathlib import Path

import pytest

from harness.servers import GmsServer, is_alive, kill_engine, wait_until

pytestmark = pytest.mark.slow


def weight_pages(engine):
    """The inodes behind its read-only mappings."""
    lines = Path(f"/proc/{engine.pids[0]}/maps").read_text().splitlines()
    return [line.split()[4] for line in lines if "memfd:llm-recover " in line and "r--s" in line]


def assert_new_shadows_get_the_same_pages(replica):
    pages = weight_pages(replica.wait_for("serving"))
    old = replica.wait_for("parked")
    kill_engine(old)
    (new,) = replica.wait_until(lambda: [e for e in replica.engines("parked") if e.id != old.id])
    assert pages
    assert (new.started_from, weight_pages(new)) == ("gms", pages)
    assert replica.answering_engine() == "e1"


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGSTOP])
def test_a_new_gms_takes_over_the_same_pages(scripted, signum):
    replica = scripted("--hang-timeout", "2")
    replica.wait_for("parked")
    old = replica.status().gms
    os.kill(old.pid, signum)
    assert replica.answering_engine() == "e1"
    replica.wait_until(lambda: "taken over the same pages" in replica.log)
    assert not is_alive(old.pid)
    assert replica.status().gms.committed_bytes == old.committed_bytes
    assert_new_shadows_get_the_same_pages(replica)


def test_a_shared_gms_gets_the_pages_back_when_it_returns(scripted, gms):
    replica = scripted("--gms-socket", gms.socket)
    replica.wait_for("parked")
    gms.process.kill()
    assert (
        "cannot reach GMS"
        in replica.wait_until(
            lambda: [alert for alert in replica.status().alerts if "cannot reach" in alert]
        )[0]
    )
    with GmsServer(gms.directory) as successor:
        replica.wait_until(lambda: not replica.status().alerts)
        assert [held.label for held in successor.sets()] == ["scripted"]
        assert_new_shadows_get_the_same_pages(replica)


def test_gms_primary_and_shadow_die_together_and_nothing_is_loaded_again(scripted):
    replica = scripted()
    replica.wait_for("parked")
    status = replica.status()
    os.kill(status.gms.pid, signal.SIGKILL)
    for engine in reversed(status.engines):
        kill_engine(engine)
    assert replica.wait_for_recovery().path == "gms"


def test_even_stopped_engines_end_with_a_killed_supervisor(scripted):
    replica = scripted()
    replica.wait_for("parked")
    pids = [pid for engine in replica.status().engines for pid in engine.pids]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    replica.process.kill()
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_replica_whose_engines_never_answer_exits(scripted, background):
    replica = scripted("--shadows", "7", script=["all.slow-answer"])
    replica.timeout = 60
    replica.wait_for("parked", count=7)
    asking = background(replica.http.post, "/", timeout=60)
    for _ in range(8):
        replica.wait_for_count("started")
        killed = replica.kill_primary()
        wait_until(lambda killed=killed: f"{killed.id} failed" in replica.log)
    assert (asking.result().status_code, replica.process.wait(20)) == (503, 1)
    replica.wait_for_log("engines keep failing")
    replica.wait_for_log("8 engines in a row failed")


def test_a_handover_lets_streams_finish_and_fails_no_request(scripted, background):
    replica = scripted(script=["e1.slow-stream", "e1.livelock"])
    replica.wait_for("parked")
    unanswered = background(replica.http.post, "/generate?seconds=0.01")
    with replica.http.stream("POST", "/stream") as stream:
        replica.wait_for_count("started", 2)
        refused = replica.hand_over("--timeout", "0.1")
        assert refused.returncode == 1
        assert "1 request(s) were still open" in refused.stderr
        assert replica.answering_engine() == "e1"

        command = background(replica.hand_over)
        replica.wait_until(lambda: "handing over" in replica.log.rpartition("serves on")[2])
        held = background(replica.answering_engine)
        replica.unscript("e1.slow-stream")
        assert stream.read() == b"data: e1\n\ndata: [DONE]\n\n"
    assert (held.result(), unanswered.result().status_code) == ("e2", 200)
    assert command.result().returncode == 0
    (recovery,) = replica.status().recoveries
    assert (recovery.cause, recovery.path) == ("planned", "shadow")
    replica.wait_for("parked")  # so e1 is gone
    assert "e1 failed" not in replica.log
    assert not (replica.run_dir / "last-failure.log").exists()


def test_a_handover_needs_its_shadow(scripted):
    replica = scripted(script=["e2.slow-start"])
    replica.wait_for("serving")
    assert "no shadow is parked" in replica.hand_over().stderr
    assert replica.answering_engine() == "e1"
