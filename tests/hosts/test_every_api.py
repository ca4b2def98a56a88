"""Each host has an API server, and so a gateway, as with vLLM's hybrid and external balancers."""

import os
import signal

import pytest

from harness.scriptable_engine.stream import is_one_answer
from tests.gateway.test_resumed_streams import read
from tests.hosts.streams import under_streams
from tests.support.metrics import scrape

pytestmark = pytest.mark.slow

EVERY_API = ["--every-api"]


def test_every_gateway_resumes_its_streams_and_keeps_what_its_clients_have_set(hosts):
    replica = hosts(2, arguments=EVERY_API).start_all()
    leader, follower = replica.hosts.values()
    follower.http.post("/set?name=colour&value=red").raise_for_status()
    for number, node in enumerate([0, 1], 1):
        leader.wait_for("parked")
        with under_streams(leader, follower):
            os.kill(replica.pids(node, f"e{number}")[-1], signal.SIGKILL)
            assert leader.wait_for_recovery(number).path == "shadow"
        assert [host.answering_engine() for host in (leader, follower)] == [f"e{number + 1}"] * 2
    assert [host.http.get("/set").json() for host in (leader, follower)] == [{}, {"colour": "red"}]
    assert scrape(follower)["llm_recover_requests_resumed_total"] == 2


def test_no_gateway_routes_until_every_host_has_taken_over(hosts, background):
    replica = hosts(2, arguments=EVERY_API).start_all()
    leader, follower = replica.hosts.values()
    (server, _) = replica.pids(1, "e2")
    os.kill(server, signal.SIGSTOP)
    leader.kill_primary()
    leader.wait_for_log("[e2] KEEP")
    asked = background(leader.answering_engine)
    leader.wait_until(lambda: scrape(leader)["llm_recover_requests_waiting"])
    os.kill(server, signal.SIGCONT)
    assert (asked.result(), follower.answering_engine()) == ("e2", "e2")


def test_a_handover_waits_for_a_request_that_another_host_could_not_repeat(hosts, background):
    replica = hosts(2, arguments=EVERY_API, script=["e1.slow-answer"]).start_all()
    leader, follower = replica.hosts.values()
    once = background(follower.http.post, "/once")
    follower.wait_for_count("started")
    refusal = leader.hand_over("--timeout", 0.3)
    assert "on node 1, 1 request(s) were still open" in refusal.stderr
    follower.wait_for_count("started")  # so it is no longer paused
    handover = background(leader.hand_over)
    leader.wait_until(lambda: leader.log.count("handing over") == 2)
    leader.unscript("e1.slow-answer")
    assert (once.result().json()["engine"], handover.result().returncode) == ("e1", 0)


@pytest.mark.parametrize("node", [0, 1])
def test_a_harmless_request_is_not_blamed_for_a_poison_at_another_gateway(hosts, background, node):
    replica = hosts(2, "--shadows", 3, arguments=EVERY_API).start_all()
    replica.leader.wait_for("parked", count=3)
    poisoned, other = replica.hosts[node], replica.hosts[1 - node]
    harmless = background(read, other, tokens=3, seconds=1)  # too slow to prove itself by progress
    other.wait_for_count("started")
    poison = {"tokens": 9, "exit_at": 0, "seconds": 0.2, "stream": False}
    assert poisoned.http.post("/v1/completions", json=poison, timeout=60).status_code == 422
    assert len(harmless.result()) == 3
    assert is_one_answer(harmless.result())
