"""Metrics, probes, logs and `status --watch`, with the scriptable engine."""

import json
import os
import re
import signal
import subprocess

import pytest

from harness.scriptable_engine.rank import WEIGHT_BYTES
from harness.servers import BIN, environment, run
from llm_recover.gateway.server import READY_GRACE_SECONDS
from tests.support.metrics import scrape


def ours(replica, *names):
    values = scrape(replica)
    return [values[f"llm_recover_{name}"] for name in names]


def codes(replica):
    return [replica.http.get(path).status_code for path in ("/health", "/recover/live")]


def test_a_failover_shows_in_the_metrics_and_in_one_line_and_ejects_nothing(scripted, background):
    replica = scripted(script=["e1.slow-answer", "e2.slow-promotion", "e3.slow-start"])
    replica.wait_for("parked")
    assert scrape(replica)["scripted"] == 1
    assert ours(replica, "serving", "shadows_ready", "gms_bytes") == [1, 1, WEIGHT_BYTES]
    protected = ours(replica, "unprotected_seconds_total")
    assert ours(replica, "unprotected_seconds_total") == protected
    in_flight = [background(replica.http.get, path) for path in ("/", "/health")]
    replica.wait_for_count("started", 2)

    replica.kill_primary()
    assert in_flight[1].result().status_code == 200
    replica.wait_until(lambda: ours(replica, "requests_waiting") == [1])
    assert codes(replica) == [200, 200]
    assert scrape(replica)["scripted"] == 2  # the last engine's 1, and the request that is held
    assert ours(replica, "serving", "recovering", "shadows_ready") == [0, 1, 0]

    replica.unscript("e2.slow-promotion")
    assert in_flight[0].result().json()["engine"] == "e2"
    assert replica.http.post("/sleep").status_code == 403
    recovery, values = replica.wait_for_recovery(), scrape(replica)
    assert ours(replica, "requests_held_total", "requests_resent_total") == [1, 1]
    assert [values["llm_recover_requests_failed_total", code] for code in ("403", "503")] == [1, 0]
    counted = {key[1:]: n for key, n in values.items() if key[0] == "llm_recover_recoveries_total"}
    assert {key: count for key, count in counted.items() if count} == {("exit", "shadow"): 1}
    assert values["llm_recover_recovery_seconds_sum", "shadow"] == recovery.seconds
    assert values["llm_recover_recovery_seconds_bucket", "30.0", "shadow"] == 1
    assert values["llm_recover_last_recovery_phase_seconds", "switch"] == recovery.phases["switch"]
    assert values["llm_recover_unprotected_seconds_total"] - protected[0] > recovery.seconds / 2
    (line,) = re.findall("recovered by .*", replica.wait_for_log("recovered by"))
    assert re.fullmatch(r"recovered by shadow in .* ms; e2 is serving \(.*\); exit: .+", line)


def test_status_gives_the_reason_of_a_wait_and_none_with_full_protection(scripted):
    replica = scripted(script=["e2.slow-start"])

    def status(*flags):
        return run(BIN / "llm-recover", "status", "--dir", replica.run_dir, *flags).stdout

    replica.wait_for("serving")
    replica.wait_for("starting")
    reason = "e2 is starting on the weights in GMS"
    assert json.loads(status("--json"))["waiting_for"] == reason
    assert f"Waiting: {reason}" in status().splitlines()

    replica.unscript("e2.slow-start")
    replica.wait_for("parked")
    assert json.loads(status("--json"))["waiting_for"] is None
    table = status()
    assert "parked" in table
    assert "Waiting" not in table


def test_a_replica_that_cannot_serve_says_so_and_stays_alive(scripted):
    replica = scripted("--shadows", "0", script=["all.slow-start"])
    replica.wait_for("starting")
    assert (codes(replica), ours(replica, "serving", "recovering")) == ([503, 200], [0, 0])
    replica.unscript("all.slow-start")
    replica.wait_for("serving")
    assert codes(replica) == [200, 200]
    replica.script("e2.slow-start")
    replica.kill_primary()
    replica.wait_for("starting")
    assert codes(replica) == [503, 200]
    assert scrape(replica)["llm_recover_requests_failed_total", "503"] == 0


@pytest.mark.slow
def test_a_promotion_that_drags_on_loses_the_grace(scripted):
    replica = scripted(script=["e2.slow-promotion"])
    replica.wait_for("parked")
    replica.kill_primary()
    replica.wait_until(lambda: codes(replica) == [503, 200], 2 * READY_GRACE_SECONDS, 0.5)
    replica.unscript("e2.slow-promotion")
    assert replica.wait_for_recovery().seconds >= READY_GRACE_SECONDS
    assert codes(replica) == [200, 200]


@pytest.mark.slow
def test_a_slow_engine_cannot_hold_our_metrics_up(scripted):
    replica = scripted("--shadows", "0", script=["e1.slow-metrics"])
    replica.wait_for("serving")
    assert ours(replica, "serving") == [1]


@pytest.mark.slow
def test_watch_prints_each_change_and_no_output_of_a_serving_engine_is_kept(scripted):
    replica = scripted()
    replica.wait_for("parked")
    command = [BIN / "llm-recover", "status", "--watch", "--json", "--dir", replica.run_dir]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as watch:
        try:
            statuses = map(json.loads, watch.stdout)
            assert next(statuses)["recoveries"] == []
            replica.http.get("/chatter")
            os.kill(replica.wait_for("serving").pids[1], signal.SIGKILL)
            assert any(status["recoveries"] for status in statuses)
        finally:
            replica.stop()
        assert watch.wait(20) == 0
    kept = (replica.run_dir / "last-failure.log").read_text().splitlines()
    assert [line.partition(" (pid")[0] for line in kept] == ["e1 failed: the worker of rank 0"]
    replica.wait_for_log("[e1] 1999 x")
