"""Who may join a leader."""

import os
import random
import socket
import ssl
import sys

import pytest

from harness.servers import BIN, run
from llm_recover.contract.hosts import Seat
from llm_recover.supervisor.hosts import messages, trust
from llm_recover.supervisor.hosts.likeness import Likeness
from llm_recover.system.wire import Codec
from tests.conftest import skip_except_in_ci

pytestmark = pytest.mark.slow

HELLO = messages.Hello(Seat("node", 1, 1, 2, "nothing"), "run", Likeness([], {}), None, None)
GARBAGE = [
    b"GET / HTTP/1.1\r\n\r\n",
    b"\xff" * 64,
    random.Random(0).randbytes(100_000),
    b"\0\0\0\3abc",
    messages.CODEC.encode(messages.Farewell("it is not a greeting")),
]


def answer_to(replica, data, context=None):
    with socket.create_connection(("127.0.0.1", replica.leader_port), timeout=20) as sock:
        try:
            stream = context.wrap_socket(sock) if context else sock
            with stream:
                stream.sendall(data)
                return stream.recv(1000)
        except (ConnectionError, ssl.SSLError):
            return b""


def assert_unchanged(replica):
    status = replica.leader.status()
    assert [(engine.id, engine.state) for engine in status.engines] == [
        ("e1", "serving"),
        ("e2", "parked"),
    ]
    assert replica.states() == {"node 0": "leading", "node 1": "following"}
    assert replica.leader.log.count("has joined") == 1
    assert "Traceback" not in replica.leader.log


def refusal_of(host):
    assert host.process.wait(20) == 2
    return host.log


def test_a_peer_without_the_certificate_and_one_that_sends_garbage_change_nothing(hosts, tmp_path):
    replica = hosts(2)
    for node in range(2):
        replica.start(node, "--peer-certificate", replica.certificate)
    replica.leader.wait_for("parked")
    trust.create(tmp_path / "other.pem")
    trusting = [ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(2)]
    for context in trusting:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    trusting[1].load_cert_chain(tmp_path / "other.pem")
    for context in (None, *trusting):
        assert b"type" not in answer_to(replica, messages.CODEC.encode(HELLO), context)
    member = trust.load(replica.certificate).as_follower
    assert b"Refused" in answer_to(replica, messages.CODEC.encode(HELLO), member)
    for data in GARBAGE:
        assert b"type" not in answer_to(replica, data) + answer_to(replica, data, member)
    stranger = replica.start(1, "--peer-certificate", tmp_path / "other.pem", name="stranger")
    assert "it has another peer certificate" in refusal_of(stranger)
    assert_unchanged(replica)


def test_on_loopback_the_leader_binds_nothing_else_and_takes_only_its_own_user(hosts):
    if os.geteuid():
        skip_except_in_ci("another user's socket needs root")
    replica = hosts(2).start_all()
    listening = replica.leader.processes()[0].net_connections("tcp")
    assert {each.laddr.ip for each in listening if each.status == "LISTEN"} == {"127.0.0.1"}
    greet = f"""if True:
        import os, socket, sys
        os.setuid(int(sys.argv[1]))
        sock = socket.socket()
        sock.connect((b"127.0.0.1", {replica.leader_port}))
        sock.sendall({messages.CODEC.encode(HELLO)!r})
        print(sock.recv(1000))"""
    assert "Refused" in run(sys.executable, "-c", greet, 0).stdout
    assert "Refused" not in run(sys.executable, "-c", greet, 65534).stdout
    replica.leader.wait_for_log("it is another user's")
    for data in GARBAGE:
        assert answer_to(replica, data) == b""
    later_version = Codec(messages.VERSION + 1, messages.Frame).encode(HELLO)
    assert b"protocol version 2 is not supported" in answer_to(replica, later_version)
    assert_unchanged(replica)


def test_a_host_that_differs_is_refused_by_name(hosts):
    replica = hosts(2).start_all()
    cases = {
        "it runs llm-recover 0.1.0 with Scripted 2, and": {
            "env": {"SCRIPTED_VERSION": "Scripted 2"}
        },
        "its command differs from the leader's in --gpus": {"arguments": ["--gpus", 2]},
        "it counts 3 nodes, and the leader 2 nodes": {"arguments": ["--nodes", 3]},
        "another supervisor is node 1, and it is alive": {},
    }
    started = [replica.start(1, name=f"other{n}", **how) for n, how in enumerate(cases.values())]
    for reason, host in zip(cases, started, strict=True):
        assert f"the leader has refused node 1: {reason}" in refusal_of(host)
        replica.leader.wait_for_log(f"refused node 1: {reason}")
    assert_unchanged(replica)


def write_model(folder, weights):
    folder.mkdir(parents=True)
    (folder / "template.txt").write_text("a template")
    (folder / "model.safetensors").write_bytes(weights)
    return folder


def test_another_checkpoint_is_refused_by_name_and_the_leader_waits_for_the_right_one(
    hosts, tmp_path
):
    replica = hosts(2, arguments=["--model", "~/model"])
    for home, weights in {"first": b"tuned", "same": b"tuned", "other": b"Tuned"}.items():
        write_model(tmp_path / home / "model", weights)
    replica.start(0, env={"HOME": tmp_path / "first"})
    reason = "node 1 has another checkpoint than the leader: ~/model differs in model.safetensors"
    assert reason in refusal_of(replica.start(1, env={"HOME": tmp_path / "other"}))
    replica.leader.wait_for_log(f"node 1 is lost: {reason}")
    replica.start(1, env={"HOME": tmp_path / "same"})
    replica.leader.wait_for("parked")


def test_a_host_that_comes_late_takes_the_leaders_commit(hosts, hub, tmp_path):
    replica = hosts(2, arguments=["--model", "org/model"], env=hub.env)
    first = hub.push("org/model", write_model(tmp_path / "old", b"old"))
    replica.start_all()
    hub.push("org/model", write_model(tmp_path / "new", b"new"))
    replica.kill_supervisor(1)
    follower = replica.start(1, env=hub.env | {"HF_HUB_CACHE": tmp_path / "empty"})
    follower.wait_for_log(f"org/model is pinned to the commit {first}")


def test_what_cannot_work_over_several_hosts_is_refused_at_once(hosts, tmp_path):
    replica = hosts(2)
    far = replica.start(1, arguments=["--leader-host", "10.213.0.1"])
    assert "need --recover-peer-certificate; make one with `llm-recover peer-" in refusal_of(far)
    with_snapshots = replica.start(0, "--snapshot-dir", tmp_path / "snapshots")
    assert "snapshots cannot be combined with several hosts" in refusal_of(with_snapshots)
    drill = run(BIN / "llm-recover", "drill", "--", "vllm", "serve", "m", "--nnodes", 2)
    assert (drill.returncode, "a drill runs on one host" in drill.stderr) == (2, True)
