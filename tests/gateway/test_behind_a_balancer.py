"""What balancers, routers and crowds of connections need of the port."""

import asyncio
import os
import signal
import socket
import threading
import time
from collections import Counter
from contextlib import ExitStack, suppress

import aiohttp
import httpx
import psutil
import pytest

from harness.servers import Server, environment, free_port
from llm_recover.system.processes import is_stopped
from llm_recover.system.units import MIB

pytestmark = pytest.mark.slow

HAPROXY = """
defaults
  mode http
  timeout connect 10s
  timeout client 60s
  timeout server 60s
  retries 3
  option redispatch 1
listen replicas
  bind 127.0.0.1:{}
  server one 127.0.0.1:{}
  server two 127.0.0.1:{}
"""


def connect(replica):
    return socket.create_connection(("127.0.0.1", replica.port), timeout=20)


def is_listening(replica):
    connections = psutil.Process(replica.pid).net_connections("tcp")
    return any(connection.status == psutil.CONN_LISTEN for connection in connections)


def test_a_drain_refuses_connections_and_closes_each_after_its_answer(scripted, background):
    replica = scripted("--shadows", "0", script=["e1.slow-answer"])
    replica.wait_for("serving")
    with connect(replica) as idle:
        open_request = background(replica.http.get, "/")
        replica.wait_for_count("started")
        replica.process.terminate()
        assert idle.recv(1) == b""
    with pytest.raises(ConnectionRefusedError):
        connect(replica)
    replica.unscript("e1.slow-answer")
    assert open_request.result().raise_for_status().headers["connection"] == "close"
    assert replica.process.wait(20) == 0


def test_pooled_clients_behind_haproxy_lose_nothing_to_a_stop(
    scripted, background, program, tmp_path
):
    replicas = [scripted("--shadows", "0") for _ in range(2)]
    port = free_port()
    config = tmp_path / "haproxy.cfg"
    config.write_text(HAPROXY.format(port, *(replica.port for replica in replicas)))
    statuses, done = Counter(), threading.Event()

    def keep_asking():
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
            while not done.is_set():
                statuses[client.post("/generate?seconds=0.01").status_code] += 1

    for replica in replicas:
        replica.wait_for("serving")
    with Server([program("haproxy"), "-f", config], tmp_path / "haproxy", environment()) as proxy:
        proxy.wait_until(lambda: is_listening(proxy))
        clients = [background(keep_asking) for _ in range(4)]
        try:
            replicas[0].wait_for_count("started", 20)
            assert replicas[0].stop() == 0
            answered = statuses.total()
            proxy.wait_until(lambda: statuses.total() > answered + 20)
        finally:
            done.set()
        for client in clients:
            client.result()
    assert set(statuses) == {200}


def test_idle_connections_are_closed_and_ours_is_closed_after_a_503(scripted):
    replica = scripted("--shadows", "0", script=["e1.slow-start"], arguments=["--idle-seconds", 1])
    replica.wait_for("starting")
    assert replica.http.get("/").headers["connection"] == "close"
    replica.unscript("e1.slow-start")
    replica.wait_for("serving")
    with connect(replica) as silent, connect(replica) as halfway, connect(replica) as used:
        halfway.sendall(b"GET / HTTP/1.1\r\nHo")
        used.sendall(b"GET /recover/live HTTP/1.1\r\nHost: h\r\n\r\n")
        assert b" 200 " in used.recv(1000)
        assert [sock.recv(1) for sock in (silent, halfway, used)] == [b""] * 3


def test_a_request_that_comes_while_we_are_paused_is_not_taken_for_idleness(scripted):
    replica = scripted("--shadows", "0", arguments=["--idle-seconds", 1])
    replica.wait_for("serving")
    request = b"GET /recover/live HTTP/1.1\r\nHost: h\r\n\r\n"
    with connect(replica) as client:
        client.sendall(request)
        assert b" 200 " in client.recv(1000)
        replica.status()  # by now it has begun to count the connection as idle
        os.kill(replica.pid, signal.SIGSTOP)
        try:
            replica.wait_until(lambda: is_stopped(replica.pid))
            client.sendall(request)
            time.sleep(2.5)  # the pause itself
        finally:
            os.kill(replica.pid, signal.SIGCONT)
        assert b" 200 " in client.recv(1000)


async def burst(replica, count, while_they_wait):
    async def status(session):
        async with session.post(replica.url, data=b"x") as response:
            await response.read()
            return response.status

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        statuses = asyncio.gather(*(status(session) for _ in range(count)))
        await asyncio.to_thread(while_they_wait)
        return Counter(await statuses)


async def test_requests_wait_while_the_engines_accept_queue_is_full(scripted):
    replica = scripted("--shadows", "0")
    server = replica.wait_for("serving").pids[0]
    supervisor = psutil.Process(replica.pid)

    def go_on():
        replica.wait_until(lambda: len(supervisor.net_connections("tcp")) > 400)
        os.kill(server, signal.SIGCONT)

    os.kill(server, signal.SIGSTOP)
    assert await burst(replica, 400, go_on) == {200: 400}


async def test_more_clients_than_descriptors_wait_and_leave_enough_for_a_recovery(scripted):
    limited = ["prlimit", "--nofile=256:256"]
    replica = scripted(script=["e1.slow-answer"], via=limited, arguments=["--idle-seconds", 1])
    replica.wait_for("parked")
    supervisor = psutil.Process(replica.pid)

    def fail_over():
        replica.wait_until(lambda: len(supervisor.net_connections("tcp")) > 60)
        replica.kill_primary()

    assert await burst(replica, 200, fail_over) == {200: 200}
    replica.wait_for("parked")
    assert replica.status().alerts == []


@pytest.mark.parametrize("is_recovering", [False, True])
def test_a_caller_without_the_key_cannot_make_us_keep_a_body(scripted, is_recovering):
    replica = scripted(script=["all.needs-key", "e2.slow-promotion"])
    replica.wait_for("parked")
    if is_recovering:
        replica.kill_primary()
        replica.wait_until(lambda: replica.status().state == "recovering")
    supervisor = psutil.Process(replica.pid)
    before = supervisor.memory_info().rss
    with ExitStack() as stack:
        callers = [stack.enter_context(connect(replica)) for _ in range(4)]
        for caller in callers:
            caller.sendall(b"POST /v1/x HTTP/1.1\r\nHost: h\r\nContent-Length: 100000000\r\n\r\n")
            caller.settimeout(0.5)
            with suppress(TimeoutError):
                caller.sendall(bytes(50 * MIB))
        assert supervisor.memory_info().rss - before < 20 * MIB
        replica.unscript("e2.slow-promotion")
        for caller in callers:
            caller.settimeout(20)
            assert caller.recv(12).endswith(b" 401")


def test_a_large_body_that_is_on_its_way_in_a_failover_arrives_whole(scripted):
    replica = scripted()
    replica.wait_for("parked")

    def slowly():
        yield b"a" * MIB
        replica.wait_for_count("started")
        replica.kill_primary()
        replica.wait_for_recovery()
        yield b"b" * MIB

    seen = replica.http.post("/", content=slowly()).json()
    whole = replica.http.post("/", content=b"a" * MIB + b"b" * MIB).json()
    assert (seen["engine"], seen["sha256"]) == ("e2", whole["sha256"])


@pytest.mark.parametrize("root", ["", "/root"])
def test_routers_get_the_queue_and_the_models_in_a_recovery(scripted, background, root):
    replica = scripted(script=["e2.slow-promotion"], arguments=["--root-path", "/root"])
    replica.wait_for("parked")
    assert replica.http.post(f"{root}/sleep").status_code == 403
    replica.kill_primary()
    replica.wait_until(lambda: replica.status().state == "recovering")
    held = [background(replica.http.get, f"{root}/") for _ in range(3)]
    replica.wait_until(lambda: "\nscripted 4.0\n" in replica.http.get(f"{root}/metrics").text)
    assert replica.http.get(f"{root}/v1/models").json()["data"][0]["id"] == "scripted"
    assert replica.http.get(f"{root}/health").status_code == 200
    replica.unscript("e2.slow-promotion")
    assert [request.result().status_code for request in held] == [200] * 3
    assert "\nscripted 1\n" in replica.http.get(f"{root}/metrics").text


def test_a_remembered_answer_goes_only_to_a_caller_that_the_engine_has_accepted(
    scripted, background
):
    def models(key):
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        return replica.http.get("/v1/models", headers=headers).status_code

    replica = scripted(script=["all.needs-key", "e2.slow-promotion"])
    replica.wait_for("parked")
    assert [models("one"), models("wrong")] == [200, 401]
    replica.kill_primary()
    replica.wait_until(lambda: replica.status().state == "recovering")
    held = [background(models, key) for key in ("two", "wrong", None)]
    replica.wait_until(lambda: "requests_waiting 3" in replica.http.get("/metrics").text)
    assert models("one") == 200
    replica.unscript("e2.slow-promotion")
    assert [request.result() for request in held] == [200, 401, 401]


def test_a_replica_stays_ready_while_a_handover_waits(scripted, background):
    replica = scripted(script=["e1.slow-stream"])
    replica.wait_for("parked")
    with replica.http.stream("GET", "/stream") as response:
        lines = response.iter_lines()
        next(lines)
        handover = background(replica.hand_over)
        replica.wait_until(lambda: "handing over" in replica.log)
        assert replica.http.get("/health").json()["engine"] == "e1"
        replica.unscript("e1.slow-stream")
        assert "data: [DONE]" in list(lines)
    assert handover.result().returncode == 0
