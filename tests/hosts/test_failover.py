"""A failure on any host fails the engine over on all."""

import os
import signal
import time

import pytest

from harness.servers import BIN, is_alive, run
from llm_recover.supervisor.replica import EXIT_GPU_NEEDS_RESET
from tests.gateway.test_resumed_streams import read
from tests.hosts.streams import under_streams
from tests.simulated_gpu import SimulatedGpu
from tests.support.metrics import scrape

pytestmark = pytest.mark.slow


def test_a_death_on_each_host_promotes_the_shadow_on_all_and_keeps_every_cache(hosts):
    replica = hosts(3, script=["all.guard-cache"]).start_all()
    for number, node in enumerate([2, 0, 1], 1):
        replica.leader.wait_for("parked")
        old = [pid for each in range(3) for pid in replica.pids(each, f"e{number}")]
        with under_streams(replica.leader):
            os.kill(replica.pids(node, f"e{number}")[-1], signal.SIGKILL)
            recovery = replica.leader.wait_for_recovery(number)
        assert (recovery.path, recovery.reason.startswith(f"on node {node}")) == (
            "shadow",
            node > 0,
        )
        for host in replica.hosts.values():
            host.wait_for_log(f"[e{number + 1}] KEEP: the cache has served {number} engines")
        replica.leader.wait_until(lambda old=old: not any(map(is_alive, old)))


@pytest.mark.parametrize(
    ("fault", "cause", "words"),
    [
        ("exception", "exit", "on node 1, the worker of rank 1 raised ZeroDivisionError"),
        ("stop", "hang", "on node 1, the worker of rank 1 (pid"),
    ],
)
def test_an_exception_and_a_stop_on_a_follower(hosts, fault, cause, words):
    replica = hosts(2, "--hang-timeout", 2).start_all()
    os.kill(replica.pids(1, "e1")[0], signal.SIGUSR1 if fault == "exception" else signal.SIGSTOP)
    recovery = replica.leader.wait_for_recovery()
    assert (recovery.cause, recovery.path, words in recovery.reason) == (cause, "shadow", True)
    verdict = "VERIFY" if fault == "exception" else "KEEP"
    replica.hosts[1].wait_for_log(f"[e2] {verdict}")
    replica.hosts[1].wait_until((replica.hosts[1].run_dir / "last-failure.log").exists)


def test_a_part_that_answers_and_makes_no_step_is_a_hang(hosts):
    replica = hosts(2, "--hang-timeout", 2, script=["e1.stuck-part"]).start_all()
    assert len(read(replica.leader, tokens=3)) == 3
    assert "made no progress" in replica.leader.wait_for_recovery().reason


def test_without_a_shadow_every_host_attaches_to_its_own_gms(hosts):
    replica = hosts(2, "--shadows", 0).start_all("serving")
    with under_streams(replica.leader):
        os.kill(replica.pids(1, "e1")[0], signal.SIGKILL)
        assert replica.leader.wait_for_recovery().path == "gms"
    assert [host.log.count("committed") for host in replica.hosts.values()] == [1, 1]


def test_any_host_shows_the_whole_replica_and_can_hand_it_over(hosts):
    replica = hosts(3).start_all()
    follower = replica.hosts[2]
    status = follower.status()
    assert [(host.name, host.state, host.pid) for host in status.hosts] == [
        (f"node {node}", "following" if node else "leading", host.pid)
        for node, host in replica.hosts.items()
    ]
    assert (status.state, status.pid, status.gms) == ("serving", follower.pid, status.hosts[2].gms)
    assert {engine.id: engine.pids for engine in status.engines} == status.hosts[2].parts
    assert len({host.gms.pid for host in status.hosts}) == 3
    table = run(BIN / "llm-recover", "status", "--dir", follower.run_dir).stdout
    assert all(f"node {node}" in table for node in range(3))
    assert scrape(replica.leader)["llm_recover_host_missing"] == 0
    with under_streams(replica.leader):
        assert follower.hand_over().returncode == 0
    assert [(each.cause, each.path) for each in follower.status().recoveries] == [
        ("planned", "shadow")
    ]


def test_a_followers_gpu_is_watched_and_its_weights_are_verified(hosts, tmp_path):
    replica = hosts(2, arguments=["--gpus", 1])
    (replica.script_dir / "model.bin").touch()
    gpus = [SimulatedGpu(tmp_path / f"gpu{node}") for node in range(2)]
    leader, follower = (replica.start(node, env=gpu.env) for node, gpu in enumerate(gpus))
    leader.wait_for("parked")
    gpus[0].set_reclaim_delay(0.2)
    gpus[1].set_reclaim_delay(3600)
    os.kill(replica.pids(1, "e1")[0], signal.SIGKILL)
    leader.wait_until(lambda: not leader.engines("serving"))
    time.sleep(0.5)  # so that only the follower's fence is left
    assert leader.status().waiting_for == "e1 may still be writing to the KV cache"
    gpus[1].set_reclaim_delay(0)
    assert leader.wait_for_recovery().path == "shadow"
    follower.wait_for_log("[e2] KEEP")
    leader.wait_for("parked")
    gpus[1].raise_xid(62)
    leader.wait_for_log("has verified the weights")
    gpus[1].raise_xid(48)
    recovery = leader.wait_for_recovery(2)
    assert (recovery.cause, recovery.path) == ("device", "cold")
    assert follower.log.count("committed") == 2
    gpus[1].raise_xid(79)
    assert [host.process.wait(20) for host in (leader, follower)] == [EXIT_GPU_NEEDS_RESET] * 2
