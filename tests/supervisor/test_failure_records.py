"""`failures` says why each engine failed, and the engines' counters outlast them."""

import json
import os
import signal
import sys

import pytest

from harness.scriptable_engine.command import MODULE
from harness.servers import BIN, Server, environment, free_port, run
from llm_recover.contract.failures import FailureRecord
from llm_recover.supervisor.state import failure_files
from tests.simulated_gpu import SimulatedGpu
from tests.support.metrics import scrape

SECRET = "a prompt that no file may hold"


@pytest.mark.slow
def test_each_kind_of_failure_reads_differently_also_after_the_end(scripted, background, tmp_path):
    replica = scripted("--hang-timeout", 1)
    replica.script("all.wait-at-1")
    body = {"tokens": 2, "wait_at": [1], "secret": SECRET}
    answer = background(
        lambda: replica.wait_for("serving") and replica.http.post("/v1/completions", json=body)
    )
    replica.wait_for("parked")
    replica.wait_for_count("events")
    os.kill(replica.wait_for("serving").pids[-1], signal.SIGKILL)
    replica.wait_for_recovery()
    replica.unscript("all.wait-at-1")
    answer.result()
    for number, fault in enumerate([signal.SIGSEGV, signal.SIGUSR1, signal.SIGSTOP], 2):
        replica.wait_for("parked")
        os.kill(replica.wait_for("serving").pids[0], fault)
        replica.wait_for_recovery(number)
    replica.wait_for("parked")
    replica.script("e5.exit-on-request", "e7.fail-start")
    replica.http.post("/", content=SECRET)
    replica.wait_for("parked")
    assert "e5 failed" in (replica.run_dir / "last-failure.log").read_text()
    replica.stop()

    records = replica.failures()
    assert [
        (r["state"], r["kind"], r["signal"], r["exit_status"], r["exception"]) for r in records
    ] == [
        ("serving", "signal", "SIGKILL", None, None),
        ("serving", "signal", "SIGSEGV", None, None),
        ("serving", "exception", None, None, "ZeroDivisionError"),
        ("serving", "hang", None, None, None),
        ("serving", "exit", None, 1, None),
        ("starting", "exit", None, 7, None),
    ]
    assert [record["requests_in_flight"] for record in records] == [1, 0, 0, 0, 1, 0]
    assert [record["path"] for record in records] == [*["shadow"] * 5, None]
    assert any("raise_on_signal" in frame for frame in records[2]["frames"])
    files = list((replica.run_dir / "failures").iterdir())
    assert not [file for file in files if SECRET in file.read_text() or file.stat().st_mode & 0o077]
    table = run(BIN / "llm-recover", "failures", "--dir", replica.run_dir).stdout
    assert all(word in table for word in ("SIGKILL", "SIGSEGV", "ZeroDivision", "hang", "status 7"))

    trace = run(BIN / "llm-recover", "failures", "--csv", "--dir", replica.run_dir).stdout
    (tmp_path / "trace.csv").write_text(trace)
    savings = json.loads(
        run(BIN / "llm-recover", "savings", "--json", tmp_path / "trace.csv").stdout
    )
    assert {kind: of["failures"] for kind, of in savings["by_kind"].items()} == {
        "signal": 2,
        "exception": 1,
        "hang": 1,
        "exit": 1,
    }


@pytest.mark.slow
def test_without_a_directory_they_outlast_the_temporary_one(tmp_path):
    port = free_port()
    env = environment(XDG_STATE_HOME=tmp_path / "state", TMPDIR="/tmp")
    engine = [sys.executable, "-m", MODULE, "--port", port, "--script", tmp_path]
    (tmp_path / "e1.fail-start").touch()
    with Server([BIN / "llm-recover", "serve", "--", *engine], tmp_path, env) as replica:
        assert replica.process.wait(30) == 7
    records = json.loads(run(BIN / "llm-recover", "failures", "--json", env=env).stdout)
    ours = [record for record in records if record["address"].endswith(f":{port}")]
    assert [record["exit_status"] for record in ours] == [7]
    assert len(list((tmp_path / "state/llm-recover/failures" / str(port)).iterdir())) == 1


@pytest.mark.slow
def test_a_fault_of_the_gpu_is_recorded_with_its_xid(scripted, tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu")
    replica = scripted(arguments=["--gpus", 1], env=gpu.env)
    replica.wait_for("parked")
    gpu.raise_xid(48)
    replica.wait_for_recovery()
    replica.stop()
    (record,) = replica.failures()
    assert (record["kind"], record["xids"], record["gpus"], record["path"]) == (
        "device",
        [48],
        1,
        "cold",
    )


@pytest.mark.parametrize(
    ("crashes", "starts", "kept_crashes"), [(25, 0, 20), (3, 40, 3), (15, 40, 10)]
)
def test_twenty_are_kept_and_failing_shadows_push_no_crash_out(
    tmp_path, crashes, starts, kept_crashes
):
    for time, state in enumerate(["serving"] * crashes + ["starting"] * starts):
        record = FailureRecord(
            time=time, address="", engine="e1", state=state, kind="exit", reason=""
        )
        failure_files.write(tmp_path, record)
    kept = failure_files.read(tmp_path)
    assert (len(kept), kept[-1].time) == (20, crashes + starts - 1)
    assert sum(record.state == "serving" for record in kept) == kept_crashes


@pytest.mark.slow
def test_the_engines_counters_do_not_fall(scripted):
    replica = scripted(script=["all.counter"])
    for number in range(1, 4):
        replica.wait_for("parked")
        for _ in range(2):
            replica.http.get("/")
        assert scrape(replica)["started_total"] == 2 * number
        replica.kill_primary()
        replica.wait_for_recovery(number)
        assert (scrape(replica)["started_total"], scrape(replica)["scripted"]) == (2 * number, 1)
