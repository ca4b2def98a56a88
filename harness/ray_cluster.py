"""A real Ray cluster, on hosts that are network namespaces with no route out.

Even with its reports off, Ray asks the clouds' metadata services where it runs, and finds its own
address by the route to a public resolver. Run as a module, this is `ray start` without either.
"""

import os
import secrets
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil

from harness.servers import ROOT, Server, is_alive, run, wait_until

RAY = ROOT / ".tools" / "ray"
EXAMPLE = ROOT / "deploy" / "ray" / "serve.py"

_PORT = 6379
_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_DEDUP_LOGS": "0"}
_TOKEN = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
# A process that has this takes its address from its node, or else uses loopback.
_NO_ADDRESS_SEARCH = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_HEAD = ["--head", f"--port={_PORT}", "--include-dashboard=false", "--no-monitor"]


class Node(NamedTuple):
    address: str
    via: Sequence[str]  # the words that run a program there
    env: Mapping[str, str]  # whole; what Ray starts there inherits it
    gpus: int = 0  # as Ray counts them; none need exist


@dataclass(frozen=True)
class Cluster:
    nodes: Sequence[Node]
    servers: Sequence[Server]  # each node's `ray start`

    def example(self, *arguments):
        """The command that runs deploy/ray/serve.py on the first node. It needs `env`."""
        return [*self.nodes[0].via, sys.executable, EXAMPLE, *arguments]

    @property
    def env(self):
        """For a driver."""
        head = self.nodes[0]
        return _with_ray(head.env) | _NO_ADDRESS_SEARCH | {"RAY_ADDRESS": f"{head.address}:{_PORT}"}


@contextmanager
def ray_cluster(nodes, directory):
    """The first node is the head. The end kills all that still descends from any node."""
    assert RAY.exists(), "run `make .tools/ray/.installed`"
    for node in nodes:
        for family in ("-4", "-6"):
            routes = run(*node.via, "ip", family, "route", "show", "default", check=True).stdout
            assert not routes, f"{node.address} has a route out: {routes}"
    with ExitStack() as stack:
        # Ray's sockets lie deep in it, and a test's folder would make their paths too long.
        files = stack.enter_context(tempfile.TemporaryDirectory(prefix="ray"))
        servers = []
        for number, node in enumerate(nodes):
            role = [f"--address={nodes[0].address}:{_PORT}"] if number else _HEAD
            server = _start(node, Path(directory) / f"node{number}", f"--temp-dir={files}", *role)
            stack.callback(_kill, server)
            server.wait_until(lambda server=server: "Ray runtime started" in server.log, 120)
            servers.append(server)
        yield Cluster(nodes, servers)


def _with_ray(env):
    paths = filter(None, [env.get("PYTHONPATH"), str(ROOT), str(RAY)])
    return {**env, **_QUIET, **_TOKEN, "PYTHONPATH": ":".join(paths)}


def _start(node, directory, *flags):
    command = [*node.via, sys.executable, "-u", "-m", __name__, node.address, *flags]
    command += ["--block", "--disable-usage-stats", "--num-cpus=1", f"--num-gpus={node.gpus}"]
    command += [f"--object-store-memory={80 << 20}"]
    return Server(command, directory, _with_ray(node.env))


def _kill(server):
    family = []
    with suppress(psutil.NoSuchProcess):
        family = server.processes()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    server.process.wait()
    wait_until(lambda: not any(is_alive(process.pid) for process in family))


def _ray_start(address, *flags):
    from ray._private import node, services
    from ray.scripts.scripts import start

    os.environ.update(_NO_ADDRESS_SEARCH)  # after the import: with it, no node may join another
    services.node_ip_address_from_perspective = lambda _=None: address
    node.Node.start_api_server = lambda *_, **__: None  # the process that asks the clouds
    start([f"--node-ip-address={address}", *flags])


if __name__ == "__main__":
    _ray_start(*sys.argv[1:])
