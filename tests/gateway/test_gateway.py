"""The real gateway, in front of the scriptable engine."""

import gzip
import hashlib
import json
import os
import signal
import socket
import ssl

import aiohttp
import httpx
import pytest
import trustme

from harness.scripted import ScriptedReplica
from llm_recover.contract.http import CLIENT_HEADER, restore_client
from llm_recover.gateway.body import MAX_BODY_BYTES


@pytest.fixture(scope="module")
def steady(tmp_path_factory):
    """For the tests that break nothing."""
    with ScriptedReplica(tmp_path_factory.mktemp("steady"), "--shadows", "0") as replica:
        replica.wait_for("serving")
        yield replica


def exchange(replica, request):
    with socket.create_connection(("127.0.0.1", replica.port), timeout=10) as sock:
        sock.sendall(request)
        return sock.recv(65536)


@pytest.mark.parametrize("status", [200, 307, 401, 500])
def test_a_request_and_its_answer_pass_unchanged(steady, status):
    body = gzip.compress(os.urandom(3 << 20))
    target = f"/v1/a%2Fb//c?status={status}&q=%20%26+x&q=2"
    sent = [("Authorization", "Bearer key"), ("X-Twice", "1"), ("X-Twice", "2")]
    sent += [("Content-Encoding", "gzip"), ("Cookie", "mine=1")]
    response = steady.http.put(target, content=body, headers=sent)
    seen = response.json()
    assert response.status_code == status
    assert response.headers.get_list("set-cookie") == ["a=1", "b=2"]
    assert (seen["method"], seen["target"]) == ("PUT", target)
    assert seen["sha256"] == hashlib.sha256(body).hexdigest()
    expected = [[k, v] for k, v in response.request.headers.multi_items() if k != "connection"]
    arrived = [[k.lower(), v] for k, v in seen["headers"] if k != CLIENT_HEADER]
    assert sorted(arrived) == sorted(expected)


def test_chunked_bodies_head_requests_and_compressed_answers_pass(steady):
    chunked = steady.http.post("/", content=iter([b"ab", b"c"]))
    assert chunked.json()["sha256"] == hashlib.sha256(b"abc").hexdigest()
    head = steady.http.head("/")
    assert head.content == b""
    assert int(head.headers["content-length"]) > 0
    compressed = steady.http.get("/gzip")
    assert (compressed.headers["content-encoding"], compressed.text) == ("gzip", "squeezed " * 100)


def test_expect_continue_is_answered_and_an_oversized_body_refused_at_once(steady):
    head = b"POST / HTTP/1.1\r\nHost: x\r\nExpect: 100-continue\r\nContent-Length: %d\r\n\r\n"
    assert exchange(steady, head % 5).startswith(b"HTTP/1.1 100 Continue")
    assert exchange(steady, head % (MAX_BODY_BYTES + 1)).startswith(b"HTTP/1.1 413")


def test_the_engine_learns_the_real_client_and_cannot_be_told_another(steady):
    seen = steady.http.get("/", headers={CLIENT_HEADER: "1,someone.invalid,1"}).json()
    headers = [(name.lower().encode(), value.encode()) for name, value in seen["headers"]]
    scope = {"type": "http", "scheme": "http", "headers": headers}
    restore_client(scope)
    assert (scope["client"][0], scope["scheme"]) == ("127.0.0.1", "http")
    assert CLIENT_HEADER.encode() not in dict(scope["headers"])


@pytest.mark.parametrize("path", ["/sleep", "/%73leep?level=1"])
def test_a_refused_route_gives_its_reason(steady, path):
    response = steady.http.post(path)
    assert response.status_code == 403
    assert "it would lose memory" in response.json()["error"]["message"]


async def test_a_websocket_passes(steady):
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"{steady.url}/websocket", protocols=["realtime"]) as websocket,
    ):
        await websocket.send_str("abc")
        await websocket.send_bytes(b"12")
        assert (await websocket.receive_str(), await websocket.receive_bytes()) == ("cba", b"21")
        assert websocket.protocol == "realtime"


def test_a_stream_is_not_buffered_and_a_disconnect_cancels_it(scripted):
    replica = scripted("--shadows", "0", script=["e1.slow-stream"])
    replica.wait_for("serving")
    with replica.http.stream("GET", "/stream") as response:
        assert next(response.iter_lines()) == "data: e1"
    replica.wait_for_count("cancelled", 1)
    replica.script("e1.slow-answer")
    with pytest.raises(httpx.ReadTimeout):
        replica.http.get("/", timeout=0.3)
    replica.wait_for_count("cancelled", 2)


def test_requests_with_no_answer_yet_are_resent(scripted, background):
    replica = scripted(script=["e1.slow-answer"])
    replica.wait_for("parked")
    plain = background(replica.http.post, "/", content=b"the body")
    stream = background(replica.http.get, "/stream")
    replica.wait_for_count("started", 2)
    # Only the worker: the server's sockets are still open when the failure is known.
    os.kill(replica.wait_for("serving").pids[1], signal.SIGKILL)
    assert plain.result().json()["engine"] == "e2"
    assert plain.result().json()["sha256"] == hashlib.sha256(b"the body").hexdigest()
    assert stream.result().text == "data: e2\n\ndata: [DONE]\n\n"


@pytest.mark.slow
def test_a_dying_engines_error_is_the_failure_and_not_the_answer(scripted):
    replica = scripted("--shadows", "2", script=["e1.die-with-errors"])
    replica.wait_for("parked", count=2)
    assert replica.answering_engine() == "e2"
    replica.script("e2.die-with-errors")
    assert replica.http.get("/stream").text == "data: e3\n\ndata: [DONE]\n\n"


@pytest.mark.slow
def test_a_stream_of_an_unknown_api_breaks_with_an_error(scripted):
    replica = scripted(script=["e1.slow-stream"])
    replica.wait_for("parked")
    with replica.http.stream("GET", "/stream") as response:
        lines = filter(None, response.iter_lines())
        assert next(lines) == "data: e1"
        replica.kill_primary()
        assert json.loads(next(lines).removeprefix("data: "))["error"]["code"] == 502
        with pytest.raises(httpx.RemoteProtocolError):
            next(lines)


@pytest.mark.slow
async def test_a_websocket_is_closed_with_an_error_when_its_engine_dies(scripted):
    replica = scripted()
    replica.wait_for("parked")
    async with (
        aiohttp.ClientSession() as session,
        session.ws_connect(f"{replica.url}/websocket") as websocket,
    ):
        os.kill(replica.wait_for("serving").pids[1], signal.SIGKILL)
        closing = await websocket.receive(timeout=10)
        assert (closing.type, closing.data) == (aiohttp.WSMsgType.CLOSE, 1011)


@pytest.mark.slow
def test_holding_is_bounded_in_count_and_time(scripted, background):
    replica = scripted("--hold-limit", "2", "--hold-timeout", "1.5", script=["e2.slow-promotion"])
    replica.wait_for("parked")
    replica.kill_primary()
    replica.wait_until(lambda: replica.status().state == "recovering")
    refusals = [f.result() for f in [background(replica.http.get, "/") for _ in range(3)]]
    assert {(r.status_code, r.headers["retry-after"]) for r in refusals} == {(503, "5")}
    assert sorted(refusal.json()["error"]["message"] for refusal in refusals) == [
        "the engine did not recover within 1.5 s",
        "the engine did not recover within 1.5 s",
        "the engine is recovering, and 2 requests are waiting",
    ]
    held = background(replica.answering_engine)
    replica.unscript("e2.slow-promotion")
    assert held.result() == "e2"


@pytest.mark.slow
def test_readiness_follows_the_primary_and_on_request_the_shadow(scripted):
    replica = scripted("--wait-for-shadow", script=["e1.slow-start", "e2.slow-start"])
    replica.wait_for("starting")
    assert replica.http.get("/").status_code == 503
    replica.unscript("e1.slow-start")
    replica.wait_for("serving")
    assert [replica.http.get(path).status_code for path in ("/", "/health")] == [200, 503]
    replica.unscript("e2.slow-start")
    replica.wait_for("parked")
    assert replica.http.get("/health").status_code == 200


def test_tls_ends_at_the_gateway(scripted, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    certificate = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
    certificate.write_to_path(tmp_path / "cert.pem")
    replica = scripted("--shadows", "0", arguments=["--certfile", tmp_path / "cert.pem"])
    replica.wait_for("serving")
    seen = httpx.get(f"https://127.0.0.1:{replica.port}/", verify=context, trust_env=False).json()
    assert dict(seen["headers"])[CLIENT_HEADER].startswith("1,127.0.0.1,")


def test_a_unix_socket_is_served_and_removed(scripted, tmp_path):
    path = tmp_path / "public.sock"
    replica = scripted("--shadows", "0", arguments=["--uds", path])
    replica.wait_for("serving")
    with httpx.Client(transport=httpx.HTTPTransport(uds=str(path))) as client:
        assert client.get("http://localhost/").json()["engine"] == "e1"
    replica.stop()
    assert not path.exists()
