"""The real supervisor and GMS, with the scriptable engine."""

import json
import os
import signal
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest

from harness.scriptable_engine.rank import WEIGHT_BYTES
from harness.servers import BIN, environment, is_alive, kill_engine, run, wait_until
from llm_recover.gms import client

pytestmark = pytest.mark.slow


@pytest.fixture
def short_tmp():
    """A TMPDIR in which a test sees only its own replicas."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        yield Path(name)


def shared_memory_files(replica):
    files = [Path("/dev/shm") / name.read_text() for name in replica.script_dir.glob("*.shm")]
    assert files
    return [file for file in files if file.exists()]


def test_the_death_of_any_process_promotes_the_shadow_and_prepares_another(scripted):
    replica = scripted()
    for number, process in enumerate([0, 1], start=1):
        primary, shadow = replica.wait_for("serving"), replica.wait_for("parked")
        os.kill(primary.pids[process], signal.SIGKILL)
        recovery = replica.wait_for_recovery(number)
        assert (recovery.cause, recovery.path) == ("exit", "shadow")
        assert replica.answering_engine() == shadow.id
        replica.wait_for("parked")
        assert not any(map(psutil.pid_exists, primary.pids))
    log = replica.wait_for_log("starting e3")
    assert log.index("e2 is serving") < log.index("starting e3")
    assert len(shared_memory_files(replica)) == 2


def test_a_recovery_is_timed_as_a_clock_outside_sees_it_and_by_phase(scripted):
    replica = scripted(script=["e2.slow-promotion"])
    replica.wait_for("parked")
    before_the_kill = time.monotonic()
    replica.kill_primary()
    replica.wait_until(lambda: replica.status().state == "recovering")
    stalled_since = time.monotonic()
    time.sleep(0.5)  # the delay that must show
    stalled = time.monotonic() - stalled_since
    replica.unscript("e2.slow-promotion")
    recovery = replica.wait_for_recovery()
    at_most = time.monotonic() - before_the_kill
    assert stalled <= recovery.seconds <= at_most
    assert stalled <= sum(recovery.phases.values()) <= at_most
    assert recovery.phases["signal_engine"] > 0.9 * stalled
    assert min(recovery.phases.values()) >= 0


def test_a_process_that_left_the_engines_session_is_ended_too(scripted):
    replica = scripted("--shadows", "0", script=["e1.own-session"])
    server, worker = replica.wait_for("serving").pids
    os.kill(server, signal.SIGKILL)
    replica.wait_until(lambda: not is_alive(worker))


def test_a_reported_exception_fails_over_without_waiting_for_the_process(scripted):
    replica = scripted()
    replica.wait_for("parked")
    replica.script("e2.slow-promotion")
    with pytest.raises(httpx.ReadTimeout):
        replica.http.get("/fatal", timeout=0.3)
    replica.unscript("e2.slow-promotion")
    assert replica.wait_for_recovery().reason == "the API server raised ZeroDivisionError"
    kept = replica.run_dir / "last-failure.log"
    wait_until(
        lambda: kept.exists() and "in raise_on_signal\nZeroDivisionError" in kept.read_text()
    )


def test_without_a_shadow_the_gms_rung_attaches(scripted):
    replica = scripted("--shadows", "0")
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "gms"
    assert [(e.id, e.started_from) for e in replica.status().engines] == [("e2", "gms")]


@pytest.mark.parametrize("fault", ["fail-start", "wrong-canary", "fail-promotion"])
def test_a_failed_gms_rung_falls_to_cold_and_frees_the_old_weights(scripted, gms, fault):
    replica = scripted("--shadows", "0", "--gms-socket", gms.socket, script=[f"e2.{fault}"])
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "cold"
    assert replica.wait_for("serving").started_from == "cold"
    assert [held.key.fingerprint for held in gms.sets()] == ["load-by-e3"]


def test_a_failed_promotion_takes_the_next_shadow(scripted):
    replica = scripted("--shadows", "2", script=["e2.fail-promotion"])
    replica.wait_for("parked", count=2)
    replica.kill_primary()
    assert replica.wait_for_recovery().path == "shadow"
    assert replica.answering_engine() == "e3"


def test_a_shadow_that_is_still_starting_is_waited_for(scripted):
    replica = scripted(script=["e2.slow-start"])
    replica.wait_for("serving")
    replica.wait_for("starting")
    replica.kill_primary()
    replica.wait_until(lambda: replica.status().state == "recovering")
    replica.unscript("e2.slow-start")
    assert replica.wait_for_recovery().path == "gms"
    assert replica.answering_engine() == "e2"


def test_a_shadow_that_fails_the_canary_raises_an_alert_and_never_serves(scripted):
    replica = scripted(script=["e2.wrong-canary", "e3.slow-start"])
    assert "e2: it failed the canary" in replica.wait_for_alert()
    assert replica.answering_engine() == "e1"
    replica.unscript("e3.slow-start")
    assert replica.wait_for("parked").id == "e3"
    assert replica.status().alerts == []


def test_after_two_failed_rebuilds_shadows_run_the_loader(scripted):
    replica = scripted(script=["e2.needs-loader", "e3.needs-loader", "e4.needs-loader"])
    assert replica.wait_for("parked").id == "e4"
    assert replica.status().loader_reason == "two rebuilt shadows in a row failed"
    shown = run(BIN / "llm-recover", "status", "--dir", replica.run_dir).stdout
    assert "Shadows run the loader in host memory: two rebuilt" in shown


def test_failed_starts_that_the_rebuild_cannot_explain_do_not_bring_the_loader(scripted):
    replica = scripted(script=["e2.no-memory", "e3.fail-start"])
    assert replica.wait_for("parked").id == "e4"
    assert replica.status().loader_reason is None


def test_status_shows_a_loader_that_the_engine_chose(scripted):
    replica = scripted(script=["e2.no-rebuild"])
    shadow = replica.wait_for("parked")
    assert replica.status().loader_reason == "scripted"
    kill_engine(shadow)
    replica.wait_until(lambda: replica.status().loader_reason is None)


def test_a_noisy_engine_parks_but_not_with_a_wrong_weight(scripted):
    replica = scripted(script=["all.noisy", "e2.wrong-canary"])
    assert "e2: it failed the canary" in replica.wait_for_alert()
    assert replica.wait_for("parked").id == "e3"
    replica.wait_for_log("[e3] scoring 1")
    assert "[e3] scoring 2" not in replica.log  # a recovery may be waiting for it


def test_one_stray_score_neither_rejects_a_shadow_nor_widens_the_tolerance(scripted):
    replica = scripted(script=["e2.one-outlier"])
    assert replica.wait_for("parked").id == "e2"
    assert replica.status().canary_tolerance == 1e-3


def test_a_dead_shadow_is_replaced(scripted):
    replica = scripted()
    kill_engine(replica.wait_for("parked"))
    replica.wait_until(lambda: [engine.id for engine in replica.engines("parked")] == ["e3"])
    assert replica.status().recoveries == []


def test_a_bad_first_start_fails_once_with_the_engines_message_and_status(scripted):
    replica = scripted(script=["all.fail-start"])
    assert replica.process.wait(20) == 7
    assert replica.log.count("scripted: no such model") == 1


def test_a_first_engine_may_end_its_workers_before_it_says_why(scripted):
    replica = scripted(script=["e1.fail-after-worker"])
    assert replica.process.wait(20) == 1
    replica.wait_for_log("scripted: the KV cache is too small")


def test_a_start_has_a_deadline(scripted):
    replica = scripted("--start-timeout", "1", script=["e1.slow-start"])
    assert replica.process.wait(20) == 1
    replica.wait_for_log("did not start within 1 s")


def test_when_every_rung_fails_held_requests_get_503_and_the_replica_exits(scripted):
    replica = scripted("--shadows", "0", script=["e2.fail-start", "e3.fail-start"])
    replica.kill_primary()
    assert replica.http.get("/").status_code == 503
    assert replica.process.wait(20) == 7
    assert "starting e4" not in replica.log


def test_weights_stay_leased_while_no_engine_lives(scripted, gms):
    replica = scripted("--shadows", "0", "--gms-socket", gms.socket)
    replica.wait_until(lambda: (status := replica.status()) and status.gms.committed_bytes)
    replica.kill_primary()
    replica.wait_until(lambda: gms.sets()[0].readers == 1)
    assert client.evict(gms.socket) == []
    assert replica.wait_for_recovery().path == "gms"
    replica.stop()
    assert [held.size for held in gms.sets()] == [WEIGHT_BYTES]


def test_sigterm_drains_and_leaves_nothing(short_tmp, scripted, background):
    replica = scripted(script=["e1.slow-answer"], env={"TMPDIR": short_tmp})
    replica.wait_for("parked")
    pids = [process.pid for process in replica.processes()]
    answer = background(replica.answering_engine)
    replica.wait_for_count("started")
    replica.process.terminate()
    replica.wait_until(lambda: replica.status().state == "stopping")
    replica.unscript("e1.slow-answer")
    assert answer.result() == "e1"
    assert replica.process.wait(20) == 0
    assert not any(map(psutil.pid_exists, pids))
    assert shared_memory_files(replica) == []
    assert list(replica.run_dir.iterdir()) == []
    assert list(short_tmp.glob("llm-recover-*/*")) == []


def test_draining_has_a_deadline(scripted, background):
    replica = scripted("--drain-timeout", "0.2", "--shadows", "0", script=["e1.slow-answer"])
    replica.wait_for("serving")
    answer = background(replica.http.get, "/")
    replica.wait_for_count("started")
    replica.process.terminate()
    assert answer.result().status_code == 503
    assert replica.process.wait(20) == 0


def test_a_killed_supervisor_orphans_nothing_and_its_directory_can_be_reused(scripted):
    replica = scripted()
    replica.wait_for("parked")
    pids = [process.pid for process in replica.processes()]
    (replica.run_dir / "notes.txt").write_text("the user's")
    replica.process.kill()
    wait_until(lambda: not any(map(is_alive, pids)))
    assert shared_memory_files(replica) == []
    again = scripted(directory=replica.directory, port=replica.port)
    again.wait_for("serving")
    assert again.answering_engine() == "e1"
    assert (replica.run_dir / "notes.txt").read_text() == "the user's"


def test_a_directory_or_port_that_is_in_use_or_unsafe_is_refused(scripted, tmp_path):
    first = scripted("--shadows", "0")
    first.wait_for("serving")
    public = tmp_path / "public"
    public.mkdir()
    public.chmod(0o777)
    for second, message in [
        (scripted("--dir", first.run_dir), "another replica is using"),
        (scripted(port=first.port), "Address already in use"),
        (scripted("--dir", public), "nobody else can write"),
    ]:
        assert second.process.wait(20) == 2
        second.wait_for_log(message)
    assert first.answering_engine() == "e1"
    assert first.status().state == "serving"


def test_a_missing_gms_is_named(scripted, tmp_path):
    replica = scripted("--gms-socket", tmp_path / "absent.sock")
    assert replica.process.wait(20) == 1
    replica.wait_for_log(f"cannot reach GMS at {tmp_path / 'absent.sock'}")


def test_status_finds_the_only_replica_even_in_a_very_long_directory(short_tmp, scripted, tmp_path):
    env = {"TMPDIR": short_tmp}

    def status(*arguments):
        return run(BIN / "llm-recover", "status", *arguments, env=environment(**env))

    assert "no replica" in status().stderr
    replica = scripted(directory=tmp_path / ("long name " * 20), env=env)
    replica.wait_for("parked")
    replica.kill_primary()
    replica.wait_for("parked")
    replica.wait_for_recovery()

    report = json.loads(status("--json").stdout)
    serving = report["engines"][0]
    assert (serving["id"], serving["state"], serving["started_from"]) == ("e2", "serving", "gms")
    assert all(map(is_alive, [*serving["pids"], report["gms"]["pid"]]))
    assert report["gms"]["committed_bytes"] == WEIGHT_BYTES
    assert {"cause", "path", "seconds", "phases"} <= report["recoveries"][0].keys()
    assert ["e2", "serving", "gms"] in [line.split()[:3] for line in status().stdout.splitlines()]

    scripted("--shadows", "0", env=env).wait_for("serving")
    assert "2 replicas are running" in status().stderr
    assert status("--dir", replica.run_dir).returncode == 0


def test_a_tmpdir_too_long_for_sockets_does_no_harm(scripted, tmp_path):
    (long := tmp_path / ("x" * 100)).mkdir()
    replica = scripted("--shadows", "0", env={"TMPDIR": long})
    replica.wait_for("serving")
    assert replica.answering_engine() == "e1"
