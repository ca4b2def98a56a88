"""Seeded, varied HTTP goes to the engines' own HTTP server and to the gateway, with one result."""

import json
import random
import socket
import sys
from contextlib import suppress

import h11
import psutil
import pytest

from harness.servers import Server, environment, free_port

PATHS = [b"/", b"/v1/a%2Fb//c", b"//x", b"/a/../b/.", b"/%zz", b"/caf%C3%A9", b"/v1/completions"]
QUERIES = [b"q=%20%26+x&q=2", b"u=%zz%2f|", b"streamed=1", b"early=1", b"=", b"a=b?c"]
QUERIES += [b"status=%d" % status for status in (201, 204, 304, 307, 401, 500)]
HEADERS = [
    b"Content-Type: application/json",
    b"User-Agent: a",
    b"X-User: Jos\xe9",
    "X-User: José".encode(),
    b"X-Empty:",
    b"X-Spaces:   a  b\tc",
    b"Authorization: Bearer key",
    b"Cookie: a=1",
    b"Accept-Encoding: gzip",
    b"Content-Encoding: gzip",
    b"X-Long: " + b"x" * 20_000,
    b"X-Forwarded-For: 192.0.2.7",
    b"X-Forwarded-For: 198.51.100.1, 127.0.0.1",
    b"X-Forwarded-Proto: https",
    b"Expect: 100-continue",
    b"Connection: keep-alive",
]
# They concern one connection, and so are not the application's business.
OF_THE_CONNECTION = {"connection", "content-length", "date", "expect", "transfer-encoding"}
HEAD = b"POST / HTTP/1.1\r\nHost: h\r\n"
MALFORMED = [
    HEAD + b"Content-Length: 1\r\nContent-Length: 2\r\n\r\nab",
    HEAD + b"Content-Length: 1\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
    HEAD + b"Content-Length: -1\r\n\r\n",
    HEAD + b"Transfer-Encoding: chunked\r\n\r\n5\r\nhello\r\nzz\r\n",
    HEAD + b"Transfer-Encoding: chunked\r\n\r\n11000\r\n" + b"x" * 0x11000 + b"\r\nzz\r\n",
    HEAD + b"User-Agent: a\r\nUser-Agent: b\r\nName : value\r\n\r\n",
    HEAD + b"X: a\0b\r\n\r\n",
    b"GET / with spaces HTTP/1.1\r\n\r\n",
]


@pytest.fixture(scope="module")
def ports(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stock")
    ports = free_port(), free_port()
    command = [sys.executable, "-m", "tests.gateway.stock_server", *ports, directory / "s"]
    with Server(command, directory, environment()) as server:
        server.wait_until(lambda: len(psutil.Process(server.pid).net_connections("tcp")) == 2, 60)
        yield ports
        server.process.kill()


def varied(chance):
    """A request's method and its bytes."""
    method = chance.choice([b"GET", b"POST", b"POST", b"PUT", b"DELETE", b"HEAD", b"OPTIONS"])
    query = b"&".join(chance.sample(QUERIES, chance.randrange(3)))
    target = chance.choice(PATHS) + (b"?" + query if query else b"")
    is_old = chance.random() < 0.1 and b"streamed" not in query
    lines = [b"%s %s HTTP/%s" % (method, target, b"1.0" if is_old else b"1.1"), b"Host: h"]
    lines += chance.choices(HEADERS[:-1] if is_old else HEADERS, k=chance.randrange(8))
    body = chance.randbytes(chance.choice([0, 0, 20, 70_000, 400_000]))
    if body and not is_old and chance.random() < 0.4:
        lines.append(b"Transfer-Encoding: chunked")
        trailer = chance.choice([b"", b"X-Sum: 1\r\n"]) if b"early" in query else b""
        body = b"5\r\n%s\r\n%x\r\n%s\r\n0\r\n%s\r\n" % (body[:5], len(body) - 5, body[5:], trailer)
    elif body or chance.random() < 0.5:
        lines.append(b"Content-Length: %d" % len(body))
    return method, b"\r\n".join([*lines, b"", body]), is_old


def answer_to(sock, method, data):
    """The final answer, without what concerns only the connection."""
    client = h11.Connection(h11.CLIENT)
    client.send(h11.Request(method=method, target="/", headers=[("Host", "h")]))
    with suppress(ConnectionError):  # it has answered early, and closed
        sock.sendall(data)
    body = b""
    while not isinstance(event := client.next_event(), h11.EndOfMessage):
        if event is h11.NEED_DATA:
            client.receive_data(sock.recv(1 << 16))
        elif isinstance(event, h11.Response):
            head = event
        elif isinstance(event, h11.Data):
            body += event.data
    seen = json.loads(body) if body.startswith(b"{") else {}
    headers = [(name.decode(), value) for name, value in head.headers]
    if "headers" in seen:
        seen["headers"] = end_to_end(seen["headers"])
    return head.status_code, end_to_end(headers), seen


def end_to_end(headers):
    kept = [pair for pair in headers if pair[0] not in OF_THE_CONNECTION]
    return sorted(kept, key=lambda pair: pair[0])  # the order counts only within one name


def connect(port):
    return socket.create_connection(("127.0.0.1", port), timeout=20)


@pytest.mark.parametrize("seed", range(10))
def test_the_application_and_the_client_see_the_same(ports, seed):
    chance = random.Random(seed)
    for _ in range(10):
        with connect(ports[0]) as stock, connect(ports[1]) as ours:
            for _ in range(4):  # on one connection
                method, data, is_last = varied(chance)
                if is_last and b"early" in data[:200]:
                    continue  # the reset that follows may overtake stock's answer
                assert answer_to(ours, method, data) == answer_to(stock, method, data), data[:600]
                if is_last:
                    break


@pytest.mark.parametrize("data", MALFORMED, ids=range(len(MALFORMED)))
def test_both_refuse_what_is_malformed(ports, data):
    for port in ports:
        with connect(port) as sock:
            sock.sendall(data)
            assert sock.recv(12).endswith(b" 400")


def test_each_connection_line_names_headers_that_do_not_pass(ports):
    lines = b"Connection: x-a\r\nConnection: x-b\r\nX-A: 1\r\nX-B: 2\r\nX-C: 3\r\n\r\n"
    with connect(ports[1]) as sock:
        seen = answer_to(sock, "POST", HEAD + lines)[2]
    assert seen["headers"] == [["host", "h"], ["x-c", "3"]]


def test_options_for_the_whole_server_reach_the_engine(ports):
    with connect(ports[1]) as sock:
        assert answer_to(sock, "OPTIONS", b"OPTIONS * HTTP/1.1\r\nHost: h\r\n\r\n")[0] == 200


def test_a_client_of_http_1_0_is_not_told_to_continue(ports):
    with connect(ports[1]) as sock:
        sock.sendall(b"POST / HTTP/1.0\r\nExpect: 100-continue\r\nContent-Length: 1\r\n\r\n")
        with connect(ports[1]) as later:  # so the gateway has seen the head by now
            answer_to(later, "POST", HEAD + b"\r\n")
        sock.sendall(b"x")
        assert sock.recv(12).endswith(b" 200")
