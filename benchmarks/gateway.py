"""What the gateway costs, with resuming on, against no proxy and against HAProxy.

Needs two cores, and `haproxy` on PATH. Exits with status 1 if a target is missed.
"""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import uvloop

from benchmarks.fast_source import Counter, Listener, Source, request_seconds
from llm_recover.console import print_table
from llm_recover.engine.plugin import Endpoint, Service
from llm_recover.gateway.server import Gateway
from llm_recover.gateway.upstream import Upstream
from llm_recover.options import Options
from llm_recover.units import MIB
from llm_recover.unix import raise_descriptor_limit
from tests.support.servers import Server, environment, free_port

REQUESTS = 5000
FEW_STREAMS, MANY_STREAMS, EVENTS = 256, 2000, 500
HAPROXY_CONFIG = """
global
  nbthread 1
  maxconn 3000
defaults
  mode http
  option http-no-delay
  timeout connect 10s
  timeout client 100s
  timeout server 100s
listen proxy
  bind 127.0.0.1:{port}
  server source unix@{socket}
"""


async def be_gateway(port, socket):
    async def is_healthy():
        return True

    gateway = Gateway(Service(Endpoint("127.0.0.1", port)), Options())
    gateway.switch.route_to(Upstream(Path(socket), is_healthy, lambda: None))
    await gateway.start()
    await asyncio.sleep(3600)


async def stream(port, sources, count, proxy):
    """Events a second, and the proxy's memory. No two events of a stream travel together."""
    loop, counter = asyncio.get_running_loop(), Counter()
    opened = counter.expect(count)
    clients = [
        await loop.create_connection(lambda: Listener(counter), "127.0.0.1", port)
        for _ in range(count)
    ]
    await opened
    began = time.perf_counter()
    for _ in range(EVENTS):
        arrived = counter.expect(count)
        for source in sources:
            source.send_event()
        await arrived
    rate, memory = count * EVENTS / (time.perf_counter() - began), proxy.memory_info().rss / MIB
    for transport, _ in clients:
        transport.close()
    sources.clear()
    return rate, memory


async def measure(port, sources, proxy):
    seconds = median(await request_seconds(port, REQUESTS))
    rate, _ = await stream(port, sources, FEW_STREAMS, proxy)
    many_rate, memory = await stream(port, sources, MANY_STREAMS, proxy)
    return seconds, rate, many_rate, memory


async def measure_all(directory):
    loop, sources, socket = asyncio.get_running_loop(), [], directory / "source.sock"
    ours, theirs = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, [ours])
    port = free_port()
    await loop.create_unix_server(lambda: Source(sources), socket, backlog=4096)
    await loop.create_server(lambda: Source(sources), "127.0.0.1", port, backlog=4096)
    results = {"no proxy": await measure(port, sources, psutil.Process())}
    port = free_port()
    (directory / "haproxy.cfg").write_text(HAPROXY_CONFIG.format(port=port, socket=socket))
    commands = {
        "haproxy": ["haproxy", "-f", directory / "haproxy.cfg"],
        "gateway": [sys.executable, "-m", __spec__.name, "--be-gateway", port, socket],
    }
    for name, command in commands.items():
        with Server(["taskset", "-c", theirs, *command], directory / name, environment()) as server:
            proxy = psutil.Process(server.pid)
            server.wait_until(lambda proxy=proxy: proxy.net_connections("tcp"))
            results[name] = await measure(port, sources, proxy)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", help="ignored: no engine takes part")
    parser.add_argument("--be-gateway", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    raise_descriptor_limit()
    if arguments.be_gateway:
        port, socket = arguments.be_gateway
        return uvloop.run(be_gateway(int(port), socket))
    if not shutil.which("haproxy"):
        sys.exit("haproxy is not on PATH; on Debian: apt-get install haproxy")
    with tempfile.TemporaryDirectory() as directory:
        results = uvloop.run(measure_all(Path(directory)))
    direct = results["no proxy"][0]
    print_table(
        ["", "added to a request", *(f"events/s, {n}" for n in (FEW_STREAMS, MANY_STREAMS)), "RSS"],
        [
            [name, f"{(seconds - direct) * 1e3:.2f} ms", round(few), round(many), f"{rss:.0f} MiB"]
            for name, (seconds, few, many, rss) in results.items()
        ],
    )
    seconds, few, _, rss = results["gateway"]
    met = {"1 ms": seconds - direct <= 1e-3, "30,000 events/s": few >= 30_000, "300 MiB": rss < 300}
    missed = [target for target, is_met in met.items() if not is_met]
    sys.exit(f"MISSED: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
