"""Cut links, and supervisors that end or come back."""

import os
import signal
import time

import pytest

from harness.network import Network
from harness.servers import GmsServer, is_alive
from tests.gateway.test_resumed_streams import read
from tests.hosts.streams import under_streams
from tests.support.metrics import scrape

pytestmark = pytest.mark.slow


@pytest.fixture
def network(namespaces):
    with Network(3) as made:
        yield made


def test_a_cut_that_heals_and_a_broken_connection_cost_nothing_but_readiness(network, hosts):
    replica = hosts(3, network=network, arguments=["--every-api"]).start_all()
    with under_streams(replica.leader):
        network.cut(1)
        replica.leader.wait_until(lambda: not replica.is_ready(0) and not replica.is_ready(2))
        assert replica.states() == {"node 0": "leading", "node 1": "silent", "node 2": "following"}
        assert replica.leader.http.get("/recover/live").status_code == 200
        assert scrape(replica.leader)["llm_recover_host_missing"] == 1
        replica.hosts[1].wait_until(lambda: "no word" in str(replica.hosts[1].status().waiting_for))
        assert "no word from node 1" in replica.leader.hand_over().stderr
        network.heal(1)
        replica.leader.wait_until(lambda: all(map(replica.is_ready, range(3))))
        network.reset_connections(2, replica.leader_port)
        replica.leader.wait_for_log("node 2 is back")
    assert [engine.id for engine in replica.leader.status().engines] == ["e1", "e2"]


def test_a_failover_waits_for_the_fence_of_a_host_that_is_cut_off(network, hosts):
    replica = hosts(3, network=network, script=["all.guard-cache"]).start_all()
    victim = replica.pids(2, "e1")[0]
    with under_streams(replica.leader):
        network.cut(1)
        os.kill(victim, signal.SIGKILL)
        replica.leader.wait_until(lambda: replica.states()["node 1"] == "silent")
        assert replica.leader.status().state == "recovering"
        assert "[e2] KEEP" not in replica.hosts[2].log
        network.heal(1)
        assert replica.leader.wait_for_recovery().path == "shadow"


def test_a_host_that_is_cut_off_kills_its_parts_and_comes_back_with_its_weights(network, hosts):
    replica = hosts(3, "--hang-timeout", 3, network=network).start_all()
    parts = [pid for engine in ("e1", "e2") for pid in replica.pids(1, engine)]
    with under_streams(replica.leader):
        network.cut(1)
        replica.leader.wait_until(lambda: replica.states()["node 1"] == "absent")
        replica.hosts[1].wait_until(lambda: not any(map(is_alive, parts)))
        status = replica.leader.status()
        assert (status.waiting_for, status.engines) == ("node 1 must join", [])
        network.heal(1)
        recovery = replica.leader.wait_for_recovery()
    assert (recovery.path, recovery.why_none_kept) == ("gms", "a host was lost")
    assert [host.log.count("committed") for host in replica.hosts.values()] == [1] * 3


def test_a_restarted_follower_loads_anew_from_its_files(hosts):
    replica = hosts(2)
    weights = replica.script_dir / "model.bin"
    weights.touch()
    replica.start_all()
    with under_streams(replica.leader):
        replica.kill_supervisor(1)
        replica.leader.wait_until(lambda: not replica.is_ready())
        replica.start(1)
        assert replica.leader.wait_for_recovery().path == "cold"


def test_a_follower_with_a_shared_gms_comes_back_without_a_load(hosts, tmp_path):
    replica = hosts(2)
    with GmsServer(tmp_path / "gms") as gms:
        replica.start(1, "--gms-socket", gms.socket)
        replica.start(0).wait_for("parked")
        replica.kill_supervisor(1)
        replica.start(1, "--gms-socket", gms.socket)
        assert replica.leader.wait_for_recovery().path == "gms"
        assert gms.log.count("committed") == 1


@pytest.mark.parametrize("signum", [signal.SIGKILL, signal.SIGTERM])
def test_followers_outlast_their_leader_and_follow_the_next(hosts, signum):
    replica = hosts(2).start_all()
    parts = replica.pids(1, "e1")
    replica.leader.process.send_signal(signum)
    replica.leader.process.wait()
    follower = replica.hosts[1]
    follower.wait_until(lambda: "the leader" in str(follower.status().waiting_for))
    assert follower.status().gms.committed_bytes
    replica.start(0).wait_for("parked")
    assert not any(map(is_alive, parts))
    assert len(read(replica.leader, tokens=3)) == 3


@pytest.mark.parametrize("nodes", [[1], [1, 0]], ids=["alone", "with the leader"])
def test_a_follower_that_is_told_to_stop_lets_the_open_requests_finish(hosts, nodes):
    replica = hosts(2).start_all()
    with under_streams(replica.leader):
        for node in nodes:
            replica.hosts[node].process.terminate()
            replica.hosts[node].wait_for_log("stopping: requests have")
        replica.leader.wait_until(lambda: not replica.is_ready())
        time.sleep(0.3)
        assert replica.states()["node 1"] == "leaving"
    assert [replica.hosts[node].process.wait(20) for node in nodes] == [0] * len(nodes)
    if nodes == [1]:
        replica.leader.wait_for_log("node 1 is lost: it was stopped")


@pytest.mark.parametrize(("node", "words"), [(0, "node 1 did not join"), (1, "did not answer")])
def test_the_wait_for_the_other_side_ends_with_the_start_timeout(hosts, node, words):
    host = hosts(2, "--start-timeout", 1).start(node)
    assert host.process.wait(20) == 1
    assert words in host.log
    assert "starting e1" not in host.log
