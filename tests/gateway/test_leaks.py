"""Nothing of a request reaches what we write, and nobody reaches more than with stock."""

import json
import random
import socket
import subprocess
import sys
from contextlib import suppress

import pytest

from harness.servers import BIN, environment, run
from tests.support.live_files import files_with, paths_in

pytestmark = pytest.mark.slow

MARK = "mArKeD"
KEY, PROMPT = f"sk-{MARK}-key", json.dumps({"prompt": f"a {MARK} prompt", "tokens": 3})
MALFORMED = [
    f"GET / HTTP/1.1\r\nAuthorization: Bearer {KEY}\n\r\n\r\n",
    f"GET / HTTP/1.1\r\nAuthorization : Bearer {KEY}\r\n\r\n",
    f"GET / HTTP/1.1\r\nAuthorization: Bearer {KEY * 20_000}\r\n\r\n",
    f"GET /?key={KEY} with spaces HTTP/1.1\r\n\r\n",
    f"GET http://[{KEY}/ HTTP/1.1\r\n\r\n",
    f"POST / HTTP/1.1\r\nHost: a\r\nTransfer-Encoding: chunked\r\n\r\n{PROMPT}",
    f"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: {KEY}\r\n\r\n{PROMPT}",
    f"POST / HTTP/1.1\r\nHost: a\r\nContent-Length: 2\r\n\r\n{PROMPT}\r\n\r\n",
    f"POST /sleep?{KEY} HTTP/1.1\r\nHost: {KEY}\r\nExpect: {KEY}\r\nContent-Length: 0\r\n\r\n",
    "GET /websocket HTTP/1.1\r\nHost: a\r\nUpgrade: websocket\r\nConnection: upgrade\r\n"
    "Sec-WebSocket-Version: 13\r\nSec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
    f"Sec-WebSocket-Protocol: api-key.{KEY}\r\n\r\n",
]
WELL_FORMED = (
    f"POST /echo HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\nCookie: key={KEY}\r\n"
    f"Content-Length: {len(PROMPT)}\r\n\r\n{PROMPT}"
)


def damaged(rng):
    data = bytearray(WELL_FORMED.encode())
    for _ in range(rng.randint(1, 3)):
        place = rng.randrange(len(data))
        data[place : place + rng.randint(0, 2)] = rng.choice(
            [b"", *map(bytes, zip(b"\0\n\r :\xff"))]
        )
    return bytes(data)


def send(port, data):
    with socket.create_connection(("127.0.0.1", port), 0.05) as client, suppress(OSError):
        client.sendall(data)
        client.recv(1)


def test_no_mark_appears_in_our_log_status_metrics_or_files(scripted):
    replica, rng = scripted(), random.Random(13)
    replica.wait_for("parked")
    for request in [*map(str.encode, MALFORMED), *(damaged(rng) for _ in range(300))]:
        send(replica.port, request)
    poison = replica.http.post("/choke", content=PROMPT, headers={"Authorization": KEY})
    assert poison.status_code == 422
    replica.wait_for("parked")

    replica.wait_for_log("it crashes engines")
    ours = [line for line in replica.log.splitlines() if not line.startswith("[e")]
    assert any("a request was not valid HTTP" in line for line in ours)
    assert any("e1 failed: the API server raised KeyError" in line for line in ours)
    assert [line for line in ours if MARK in line] == []
    assert MARK in replica.log  # in the engine's own traceback, as with stock
    status = run(BIN / "llm-recover", "status", "--json", "--dir", replica.run_dir).stdout
    assert "KeyError" in status
    assert MARK not in status + replica.http.get("/metrics").text
    assert "in choke\nKeyError\n" in (replica.run_dir / "last-failure.log").read_text()
    assert files_with(MARK, replica.run_dir) == []
    assert [path for path in paths_in(replica.run_dir) if MARK in path.name] == []


@pytest.mark.parametrize("denial", [401, 302, 404])
def test_a_guard_that_cannot_be_asked_admits_only_those_it_has_admitted(scripted, denial):
    replica = scripted("--shadows", "0", script=["all.guarded-metrics", "e1.slow-start"])

    def scrape(key=None):
        headers = {"Authorization": key} if key else {}
        response = replica.http.get("/metrics", params={"denial": denial}, headers=headers)
        assert ("llm_recover" in response.text) == (response.status_code == 200)
        return response.status_code

    replica.wait_for("starting")
    assert scrape("right") == 503
    replica.unscript("e1.slow-start")
    replica.wait_for("serving")
    assert [scrape(), scrape("right")] == [denial, 200]
    replica.script("e2.slow-start")
    replica.kill_primary()
    replica.wait_for("starting")
    assert [scrape(), scrape("unproven"), scrape("right")] == [503, 503, 200]


LISTEN = """
import socket, sys
from llm_recover.contract.plugin import plugin_for
from llm_recover.gateway.listener import open_socket
command = [sys.argv[1], "serve", "model", "--host", "::"]
sock = open_socket(plugin_for(command).describe(command).endpoint)
print(sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY))
"""


@pytest.mark.parametrize(("engine", "ipv6_only"), [("vllm", 0), ("sglang", 1)])
def test_the_ipv6_wildcard_opens_ipv4_only_where_stock_does(engine, ipv6_only):
    own_network = ["unshare", "--net", "--map-root-user"]
    command = [*own_network, sys.executable, "-c", LISTEN, engine]
    assert int(subprocess.check_output(command, env=environment())) == ipv6_only
