"""A real engine started as users start it, with no snapshot, from its start to its end."""

import os
import re
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from harness import engines
from harness.engines import Protected, cpu_environment, model_path
from tests.engines import kept_kv
from tests.engines.answers import assert_answers_like
from tests.support.metrics import scrape

pytestmark = [pytest.mark.engine, pytest.mark.long]


def volatile_files(processes):
    """The sockets and the files in /dev/shm that these processes use."""
    names = [region.name for process in processes for region in engines.regions(process.pid)]
    names = [name for name in names if name.startswith("/dev/shm/")]
    names += [link.laddr for process in processes for link in process.net_connections("unix")]
    return {Path(name) for name in names if name.startswith("/") and Path(name).exists()}


@pytest.fixture(scope="module")
def replica(kind, stock, tmp_path_factory):
    directory = tmp_path_factory.mktemp("replica")
    model = shutil.copytree(model_path(), directory / "model")
    flags = *kind.cpu_flags, *kind.fault_flags, *kind.switch, *kept_kv.FLAGS[kind.name]
    (config := directory / "config.yaml").write_text(
        "recover-shadows: 1\nrecover-shadow-memory: 4GiB\nrecover-wait-for-shadow: no\n"
        "recover-snapshot-compression: 1\nrecover-snapshot-dir:\n"
    )
    with Protected(kind, directory, *flags, "--config", config, model=model) as server:
        server.wait_for("serving")
        # No later engine can have read its weights from disk.
        (model / "model.safetensors").unlink()
        yield server


def fail_and_check(replica, stock, fail):
    """The shadow takes over, and the very next request is answered as by the stock engine."""
    shadow, primary = replica.wait_for("parked"), replica.wait_for("serving")
    earlier = len(replica.status().recoveries)
    files = volatile_files([psutil.Process(pid) for pid in primary.pids])
    assert any(file.is_relative_to("/dev/shm") for file in files)
    fail(primary)
    assert_answers_like(replica, stock.answers)
    (recovery,) = replica.status().recoveries[earlier:]
    assert (recovery.cause, recovery.path) == ("exit", "shadow")
    assert (replica.wait_for("serving").id, shadow.started_from) == (shadow.id, "gms")
    replica.wait_until(lambda: not any(map(psutil.pid_exists, primary.pids)))
    replica.wait_until(lambda: not any(file.exists() for file in files))
    recoveries = scrape(replica)["llm_recover_recoveries_total", "exit", "shadow"]
    assert recoveries == earlier + 1
    return recovery


def test_the_primary_answers_as_the_stock_engine(replica, stock):
    assert_answers_like(replica, stock.answers)
    assert replica.wait_for("serving").started_from == "cold"


def test_a_disconnect_cancels_the_request(replica):
    def running():
        metrics = replica.http.get("/metrics").text
        return any(
            map(float, re.findall(r"num_(?:requests_running|running_reqs)\{.* (\S+)", metrics))
        )

    request = replica.request("Go on:", 1000, stream=True)
    with replica.http.stream("POST", "/v1/completions", json=request) as response:
        events = response.iter_lines()
        next(events)
        replica.wait_until(running)
    replica.wait_until(lambda: not running(), timeout=10)  # 1000 tokens would take far longer


def test_one_process_ends_and_a_shadow_from_gms_serves(replica, stock):
    def terminate(primary):
        assert len(primary.pids) == 3
        os.kill(primary.pids[2], signal.SIGTERM)

    with kept_kv.an_idle_prompt_is_kept(replica):
        fail_and_check(replica, stock, terminate)


def test_with_no_shadow_left_the_gms_rung_answers_the_held_request(replica, stock):
    earlier = len(replica.status().recoveries)
    with kept_kv.an_idle_prompt_is_kept(replica):
        replica.kill_all_engines()
        assert_answers_like(replica, stock.answers)
    assert [recovery.path for recovery in replica.status().recoveries[earlier:]] == ["gms"]


def test_sigterm_drains_and_leaves_nothing(replica):
    replica.wait_until(lambda: [e for e in replica.engines("starting") if e.pids[1:]], 600)
    processes = replica.processes()
    files = volatile_files([psutil.Process(pid) for pid in replica.wait_for("serving").pids])
    request = replica.request("Go on:", 30, stream=True)
    with replica.http.stream("POST", "/v1/completions", json=request) as response:
        events = filter(None, response.iter_lines())
        next(events)
        replica.process.terminate()
        rest = list(events)
    assert rest[-1] == "data: [DONE]"
    assert '"finish_reason":"length"' in rest[-2]
    assert replica.process.wait(60) == 0
    assert not [process for process in processes if process.is_running()]
    assert {path.name for path in replica.run_dir.iterdir()} <= {"last-failure.log", "failures"}
    assert not [file for file in files if file.exists()]


def test_a_bad_model_fails_once_with_the_engines_own_message(kind, tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "no-such-architecture"}')
    env = cpu_environment(LLM_RECOVER=1)
    with Protected(kind, tmp_path / "replica", *kind.cpu_flags, model=tmp_path, env=env) as server:
        assert server.process.wait(300) != 0
    assert "no-such-architecture" in server.log
    assert re.findall(r"starting (e\d+)", server.log) == ["e1"]
