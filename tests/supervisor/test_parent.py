"""Engines are forked from a parent that has done their imports, and start without it if need be."""

import os
import signal

import pytest

from harness.servers import environment, is_alive, wait_until
from llm_recover.engine.forking import python_command
from tests.simulated_gpu import SimulatedGpu

MODULES = {
    "heavy": "os.environ.get('SCRIPTED_EARLY')",
    "threaded": "import _thread, time\n_thread.start_new_thread(time.sleep, (60,))",
    "driver": "import ctypes\nctypes.CDLL('libcuda.so.1').cuInit(0)",
    "picky": "assert 'parent' not in open('/proc/self/cmdline').read()",
}


@pytest.fixture
def site(tmp_path):
    (folder := tmp_path / "site").mkdir()
    for name, code in MODULES.items():
        (folder / f"{name}.py").write_text(f"import os\nIMPORTED_BY = os.getpid()\n{code}\n")
    return folder


@pytest.fixture
def start(scripted, site):
    def start(*options, modules="heavy", env=None):
        path = f"{site}:{environment()['PYTHONPATH']}"
        return scripted(
            *options, env={"SCRIPTED_IMPORTS": modules, "PYTHONPATH": path, **(env or {})}
        )

    return start


def lineage(replica):
    replica.wait_for("serving")
    return replica.http.get("/lineage").json()


def lineage_after_failover(replica):
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    replica.kill_primary()
    replica.wait_for_recovery(earlier + 1)
    return lineage(replica)


def test_a_forked_engine_is_like_one_that_was_started(start):
    replica = start()
    server, child, unlike = lineage(replica)
    second_server, second_child, _ = lineage_after_failover(replica)
    assert server["inherited"] == child["inherited"] == second_server["inherited"] == ["heavy"]
    assert (server["parent"], server["session"]) == (replica.pid, server["pid"])
    assert (child["parent"], child["session"]) == (server["pid"], server["pid"])
    assert (server["rank"], child["rank"], child["exit_status"]) == (None, "1", 5)
    assert len({each["random"] for each in (server, child, second_server, second_child)}) == 4
    assert child["authkey"] == server["authkey"] != second_server["authkey"]
    assert unlike["inherited"] == []
    replica.wait_for_log("imports the engine anew: its imports depend on SCRIPTED_EARLY")

    pids = [process.pid for process in replica.processes()]
    replica.process.kill()
    wait_until(lambda: not any(map(is_alive, pids)))


def test_a_module_that_does_harm_is_left_out(start, tmp_path):
    gpu = SimulatedGpu(tmp_path / "gpu")
    replica = start(modules="threaded driver picky heavy", env=gpu.env)
    assert lineage(replica)[0]["inherited"] == ["heavy"]
    assert "import threaded by itself: it starts a thread" in replica.log
    assert "import driver by itself: it starts the CUDA driver" in replica.log
    assert "import picky by itself: it raises AssertionError" in replica.log
    assert [gpu.calls(process.pid) for process in replica.parents()] == [{}]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (signal.SIGKILL, "it has died"),
        ("upgrade", "heavy.py has changed"),
        pytest.param(signal.SIGSTOP, "it does not answer", marks=pytest.mark.slow),
    ],
)
def test_without_its_parent_an_engine_starts_as_usual(start, site, fault, reason):
    replica = start("--shadows", "0")
    replica.timeout = 40
    replica.wait_for("serving")
    if fault == "upgrade":
        with (site / "heavy.py").open("a") as module:
            module.write("VERSION = 2\n")
    else:
        os.kill(replica.parents()[-1].pid, fault)
    for number, inherited in enumerate([[], ["heavy"]], 1):  # the next has a new parent
        replica.kill_primary()
        assert replica.wait_for_recovery(number).path == "gms"
        assert lineage(replica)[0]["inherited"] == inherited
    assert reason in replica.log


def test_it_can_be_turned_off(start):
    replica = start("--no-fork")
    assert [each["inherited"] for each in lineage(replica)] == [[], [], []]
    assert "parent" not in replica.log


@pytest.mark.parametrize(
    ("command", "parts"),
    [
        ("python3 -m a -c b", ("python3", "-m a -c b")),
        ("/bin/python -u -X dev run.py -m", ("/bin/python -u -X dev", "run.py -m")),
        ("python -ma", None),
        ("python -u", None),
        ("env A=1 python run.py", None),
        ("absent serve", None),
    ],
)
def test_only_a_python_program_is_forked(command, parts):
    parsed = python_command.parse(command.split())
    assert (parsed and (" ".join(parsed.interpreter), " ".join(parsed.program))) == parts
