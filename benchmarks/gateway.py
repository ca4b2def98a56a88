"""What the gateway costs, with resuming on, against no proxy and against HAProxy.

Needs two cores and HAProxy. Exits with status 1 if a target is missed.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import psutil
import uvloop

from benchmarks.fast_source import StreamClient, StreamSource, request_seconds
from harness.servers import Server, environment, find_program
from llm_recover.contract.plugin import Endpoint, Service
from llm_recover.gateway.server import Gateway
from llm_recover.gateway.upstream import Upstream
from llm_recover.options import Options
from llm_recover.servers.background import free_port
from llm_recover.system.console import print_table
from llm_recover.system.units import MIB
from llm_recover.system.unix import raise_descriptor_limit

REQUESTS = 5000
STREAMS = 2000
EVENTS = 250  # in each stream, for each lead
# How many events the source may be ahead of a client. With 1, no read brings two events.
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


@dataclass(frozen=True)
class Figures:
    request_seconds: float  # the median
    events_per_second: list[int]  # for each of `LEADS`
    resident_bytes: int  # with all streams open


async def be_gateway(port: int, socket: Path) -> None:
    engine = SimpleNamespace(http_socket=socket, has_work=None)  # it never fails
    gateway = Gateway(Service(Endpoint("127.0.0.1", port)), Options())
    gateway.switch.route_to(Upstream(engine, lambda: None))
    await gateway.start()
    await asyncio.sleep(3600)


async def measure(port: int, sources: list[StreamSource], proxy: psutil.Process) -> Figures:
    """`sources` fills as the clients open their streams, in the same order."""
    seconds = median(await request_seconds(port, REQUESTS))
    loop = asyncio.get_running_loop()
    transports = []
    clients = []
    rates = []
    async with asyncio.timeout(600):
        for _ in range(STREAMS):
            transport, client = await loop.create_connection(StreamClient, "127.0.0.1", port)
            transports.append(transport)
            clients.append(client)
            await client.has_all
        for lead in LEADS:
            began = time.perf_counter()
            pairs = zip(clients, sources, strict=True)
            await asyncio.gather(*(client.pull(source, EVENTS, lead) for client, source in pairs))
            rates.append(round(STREAMS * EVENTS / (time.perf_counter() - began)))
    resident_bytes = proxy.memory_info().rss
    for transport in transports:
        transport.close()
    sources.clear()
    return Figures(seconds, rates, resident_bytes)


async def measure_all(directory: Path) -> dict[str, Figures]:
    our_core, proxy_core = sorted(os.sched_getaffinity(0))[:2]
    os.sched_setaffinity(0, [our_core])
    loop = asyncio.get_running_loop()
    sources: list[StreamSource] = []
    socket = directory / "source.sock"
    source_port = free_port()
    listeners = [
        await loop.create_unix_server(lambda: StreamSource(sources), socket, backlog=4096),
        await loop.create_server(
            lambda: StreamSource(sources), "127.0.0.1", source_port, backlog=4096
        ),
    ]
    results = {"no proxy": await measure(source_port, sources, psutil.Process())}

    port = free_port()
    config = directory / "haproxy.cfg"
    config.write_text(HAPROXY_CONFIG.format(port=port, socket=socket))
    commands = {
        "haproxy": [find_program("haproxy"), "-f", config],
        "gateway": [sys.executable, "-m", "benchmarks.gateway", "--be-gateway", port, socket],
    }
    for name, command in commands.items():
        confined = ["taskset", "-c", proxy_core, *command]
        with Server(confined, directory / name, environment()) as server:
            proxy = psutil.Process(server.pid)
            server.wait_until(lambda proxy=proxy: proxy.net_connections("tcp"))
            results[name] = await measure(port, sources, proxy)
    for listener in listeners:
        listener.close()
    return results


def print_results(results: dict[str, Figures]) -> None:
    rows = []
    for name, figures in results.items():
        added = figures.request_seconds - results["no proxy"].request_seconds
        memory = f"{figures.resident_bytes / MIB:.0f} MiB"
        rows.append([name, f"{added * 1e3:.2f} ms", *figures.events_per_second, memory])
    rates = [f"events/s, lead {lead}" for lead in LEADS]
    print_table(["", "added to a request", *rates, "memory"], rows)


def missed_targets(gateway: Figures, no_proxy: Figures) -> list[str]:
    met = {
        "0.5 ms": gateway.request_seconds - no_proxy.request_seconds <= 0.5e-3,
        "50,000 events/s": gateway.events_per_second[0] >= 50_000,
        "300 MiB": gateway.resident_bytes < 300 * MIB,
    }
    return [target for target, is_met in met.items() if not is_met]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--be-gateway", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    raise_descriptor_limit()
    if arguments.be_gateway:
        port, socket = arguments.be_gateway
        uvloop.run(be_gateway(int(port), Path(socket)))
        return
    if not find_program("haproxy"):
        sys.exit("haproxy is not on PATH")
    with tempfile.TemporaryDirectory() as directory:
        results = uvloop.run(measure_all(Path(directory)))
    print_results(results)
    if missed := missed_targets(results["gateway"], results["no proxy"]):
        sys.exit(f"MISSED: {', '.join(missed)}")


if __name__ == "__main__":
    main()
