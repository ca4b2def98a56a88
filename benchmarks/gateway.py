"""What the gateway costs, with resuming on, against no proxy and against HAProxy.

Needs two cores and HAProxy. Exits with status 1 if a target is missed.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import uvloop

from benchmarks.fast_source import Listener, Source, request_seconds
from harness.servers import Server, environment, find_program, free_port
from llm_recover.contract.plugin import Endpoint, Service
from llm_recover.gateway.server import Gateway
from llm_recover.gateway.upstream import Upstream
from llm_recover.options import Options
from llm_recover.system.console import print_table
from llm_recover.system.units import MIB
from llm_recover.system.unix import raise_descriptor_limit

REQUESTS = 5000
STREAMS, EVENTS = 2000, 250
# With a lead of 1 the source waits for each event to arrive, so that no read brings two.
LEADS = 4, 1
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


async def measure(port, sources, proxy):
    """Seconds for a request, events a second for each lead, and MiB with all streams open."""
    seconds = median(await request_seconds(port, REQUESTS))
    loop, clients, rates = asyncio.get_running_loop(), [], []
    async with asyncio.timeout(600):
        for _ in range(STREAMS):
            clients.append(await loop.create_connection(Listener, "127.0.0.1", port))
            await clients[-1][1].has_all
        for lead in LEADS:
            began, pairs = time.perf_counter(), zip(clients, sources, strict=True)
            await asyncio.gather(*(c.pull(source, EVENTS, lead) for (_, c), source in pairs))
            rates.append(round(STREAMS * EVENTS / (time.perf_counter() - began)))
    memory = proxy.memory_info().rss / MIB
    for transport, _ in clients:
        transport.close()
    sources.clear()
    return seconds, rates, memory


async def measure_all(directory):
    loop, sources, socket = asyncio.get_running_loop(), [], directory / "source.sock"
    ours, theirs = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, [ours])
    port = free_port()
    servers = [
        await loop.create_unix_server(lambda: Source(sources), socket, backlog=4096),
        await loop.create_server(lambda: Source(sources), "127.0.0.1", port, backlog=4096),
    ]
    results = {"no proxy": await measure(port, sources, psutil.Process())}
    port = free_port()
    (directory / "haproxy.cfg").write_text(HAPROXY_CONFIG.format(port=port, socket=socket))
    commands = {
        "haproxy": [find_program("haproxy"), "-f", directory / "haproxy.cfg"],
        "gateway": [sys.executable, "-m", __spec__.name, "--be-gateway", port, socket],
    }
    for name, command in commands.items():
        with Server(["taskset", "-c", theirs, *command], directory / name, environment()) as server:
            proxy = psutil.Process(server.pid)
            server.wait_until(lambda proxy=proxy: proxy.net_connections("tcp"))
            results[name] = await measure(port, sources, proxy)
    for source_server in servers:
        source_server.close()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--be-gateway", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    raise_descriptor_limit()
    if arguments.be_gateway:
        port, socket = arguments.be_gateway
        return uvloop.run(be_gateway(int(port), socket))
    if not find_program("haproxy"):
        sys.exit("haproxy is not on PATH")
    with tempfile.TemporaryDirectory() as directory:
        results = uvloop.run(measure_all(Path(directory)))
    direct = results["no proxy"][0]
    print_table(
        ["", "added to a request", *(f"events/s, lead {lead}" for lead in LEADS), "memory"],
        [
            [name, f"{(seconds - direct) * 1e3:.2f} ms", *rates, f"{rss:.0f} MiB"]
            for name, (seconds, rates, rss) in results.items()
        ],
    )
    seconds, (rate, _), rss = results["gateway"]
    met = {"1 ms": seconds - direct <= 1e-3, "30,000 events/s": rate >= 30e3, "300 MiB": rss < 300}
    missed = [target for target, is_met in met.items() if not is_met]
    sys.exit(f"MISSED: {', '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
