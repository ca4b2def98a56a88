"""deploy/ray/serve.py on a real Ray cluster of two hosts, with a command that only takes notes."""

import json
import os
import signal
import sys
from contextlib import ExitStack

import pytest

from harness.network import Network
from harness.ray_cluster import Node, ray_cluster
from harness.servers import Server, environment, is_alive, wait_until
from tests.conftest import skip_except_in_ci

pytestmark = pytest.mark.long

# SIGUSR1 makes it fail. After SIGTERM it drains, for as long as the file `busy` exists.
COMMAND = """
import json, os, pathlib, signal, sys, time
folder, rank, *words = sys.argv[1:]
folder = pathlib.Path(folder)
signal.pthread_sigmask(signal.SIG_BLOCK, signals := [signal.SIGTERM, signal.SIGUSR1])
env = {name: os.environ.get(name) for name in ("TEST_HOST", "CUDA_VISIBLE_DEVICES")}
start = dict(pid=os.getpid(), actor=os.getppid(), words=words, env=env)
with open(folder / f"starts{rank}", "a") as starts:
    starts.write(json.dumps(start) + "\\n")
received = signal.sigtimedwait(signals, 300)
if not received or received.si_signo == signal.SIGUSR1:
    sys.exit(7)
(folder / f"draining{os.getpid()}").touch()
for _ in range(3000):
    if not (folder / "busy").exists():
        break
    time.sleep(0.02)
(folder / f"drained{os.getpid()}").touch()
"""


class Driver(Server):
    def __init__(self, cluster, directory, *flags, words=(), gpus=0):
        command = [sys.executable, "-c", COMMAND, directory, "{rank}", *words]
        flags = ["--hosts=2", f"--gpus-per-host={gpus}", *flags]
        super().__init__(cluster.example(*flags, "--", *command), directory, cluster.env)

    def starts(self, rank):
        path = self.directory / f"starts{rank}"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in lines]

    def started(self, rank, number=1):
        return self.wait_until(lambda: self.starts(rank)[number - 1 :], 120)[0]

    def both(self):
        return self.started(0), self.started(1)

    def noted(self, what, *starts):
        return all((self.directory / f"{what}{start['pid']}").exists() for start in starts)


def wait_until_gone(*starts):
    pids = [start[key] for start in starts for key in ("pid", "actor")]
    wait_until(lambda: not any(map(is_alive, pids)), 60)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with ExitStack() as stack:
        try:
            network = stack.enter_context(Network(2))
        except PermissionError:
            skip_except_in_ci("a network namespace needs root")
        nodes = [
            Node(host.address, host.via, environment(TEST_HOST=host.address), gpus=2)
            for host in network.hosts
        ]
        yield stack.enter_context(ray_cluster(nodes, tmp_path_factory.mktemp("ray")))


@pytest.mark.parametrize(("gpus", "stop"), [(0, signal.SIGINT), (2, signal.SIGTERM)])
def test_each_host_runs_its_command_until_all_have_drained(cluster, tmp_path, gpus, stop):
    words = ["--nnodes", "{hosts}", "--addr={leader}:1", '{"a": {"rank": {rank}}}', "{other} {}"]
    extra = ["--on-followers=--headless", "--on-followers=r{rank}"]
    with Driver(cluster, tmp_path, *extra, words=words, gpus=gpus) as driver:
        leader, follower = both = driver.both()
        places = [start["env"]["TEST_HOST"] for start in both]
        assert sorted(places) == [node.address for node in cluster.nodes]
        shared = ["--nnodes", "2", f"--addr={places[0]}:1"]
        assert leader["words"] == [*shared, '{"a": {"rank": 0}}', "{other} {}"]
        assert follower["words"] == [
            *shared,
            '{"a": {"rank": 1}}',
            "{other} {}",
            "--headless",
            "r1",
        ]
        if gpus:
            assert [start["env"]["CUDA_VISIBLE_DEVICES"] for start in both] == ["0,1"] * 2

        (tmp_path / "busy").touch()
        driver.process.send_signal(stop)
        driver.wait_until(lambda: driver.noted("draining", *both))
        (tmp_path / "busy").unlink()
        assert driver.process.wait(60) == 0, driver.log
        assert driver.noted("drained", *both)
        wait_until_gone(*both)


def test_a_follower_is_restarted_and_the_leaders_exit_ends_all(cluster, tmp_path):
    with Driver(cluster, tmp_path) as driver:
        leader, first = driver.both()
        os.kill(first["pid"], signal.SIGUSR1)
        second = driver.started(1, 2)
        os.kill(second["actor"], signal.SIGKILL)
        third = driver.started(1, 3)
        assert driver.noted("drained", second)
        assert third["env"]["TEST_HOST"] == first["env"]["TEST_HOST"]

        os.kill(leader["pid"], signal.SIGUSR1)
        assert driver.process.wait(60) == 7, driver.log
        assert driver.noted("drained", third)
        assert (len(driver.starts(0)), len(driver.starts(1))) == (1, 3)
        wait_until_gone(leader, first, second, third)


@pytest.mark.parametrize(
    ("victim", "number"),
    [("driver", signal.SIGKILL), ("actor", signal.SIGKILL), ("actor", signal.SIGTERM)],
)
def test_commands_drain_if_the_driver_or_leading_actor_dies(cluster, tmp_path, victim, number):
    with Driver(cluster, tmp_path) as driver:
        both = driver.both()
        (tmp_path / "busy").touch()
        os.kill(driver.pid if victim == "driver" else both[0]["actor"], number)
        wait_until(lambda: driver.noted("draining", *both), 60)
        (tmp_path / "busy").unlink()
        assert driver.process.wait(60) != 0
        wait_until_gone(*both)
        assert driver.noted("drained", *both)


def test_a_command_that_outlasts_the_stop_timeout_is_killed(cluster, tmp_path):
    with Driver(cluster, tmp_path, "--stop-timeout=1") as driver:
        both = driver.both()
        (tmp_path / "busy").touch()
        assert driver.stop() == 128 + signal.SIGKILL, driver.log
        wait_until_gone(*both)
        assert not any(driver.noted("drained", start) for start in both)
