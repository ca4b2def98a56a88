"""The supervisor as a container runs it: the first process of a PID namespace."""

import os
import signal

import psutil
import pytest

from harness.servers import run
from tests.conftest import skip_except_in_ci

pytestmark = pytest.mark.slow

CONTAINER = "unshare", "--pid", "--fork", "--mount-proc", "--kill-child"


@pytest.fixture(autouse=True)
def namespaces():
    if run(*CONTAINER, "true").returncode:
        skip_except_in_ci("this needs root, for a PID namespace")


def first_process(replica):
    return replica.wait_until(psutil.Process(replica.pid).children)[0]


def test_it_fails_over_reaps_strangers_orphans_and_stops_on_sigterm(scripted):
    replica = scripted(via=CONTAINER)
    replica.wait_for("parked")
    assert replica.status().pid == 1
    supervisor = first_process(replica)
    # As `kubectl exec` and exec probes do.
    enter = "nsenter", "--target", supervisor.pid, "--pid", "--mount", "sh", "-c"
    assert run(*enter, f"kill -9 {replica.wait_for('serving').pids[0]}").returncode == 0
    assert replica.answering_engine() == "e2"
    run(*enter, "sleep 1 >/dev/null 2>&1 &")
    (orphan,) = [child for child in supervisor.children() if child.name() in ("sleep", "sh")]
    replica.wait_until(lambda: not psutil.pid_exists(orphan.pid))
    os.kill(supervisor.pid, signal.SIGTERM)
    assert replica.process.wait(20) == 0


def test_sigterm_is_obeyed_before_any_engine_has_started(scripted, tmp_path):
    for name in ("criu", "pasta"):
        (tmp_path / name).write_text(f"#!/bin/sh\ntouch {tmp_path}/asked\nexec sleep 50\n")
        (tmp_path / name).chmod(0o755)
    options = "--snapshot-dir", tmp_path / "snapshots", "--criu", tmp_path / "criu"
    replica = scripted(*options, via=CONTAINER)
    replica.wait_until((tmp_path / "asked").exists)
    os.kill(first_process(replica).pid, signal.SIGTERM)
    assert (replica.process.wait(20), replica.log) == (0, "")
