"""The programs that stand around an engine, in a network that has no route out."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import psutil

from harness.engines import API_KEY, Client, model_path
from harness.servers import ROOT, Server, environment, free_port
from llm_recover.system import libc

_CLONE_NEWNET = 0x40000000
_QUIET = {"LMCACHE_TRACK_USAGE": "false", "DO_NOT_TRACK": "1"}
_ON_LOOPBACK = {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo", "MC_FORCE_TCP": "1"}


@contextmanager
def only_loopback():
    """For this thread, and for all threads and processes that it starts. It needs root."""
    model_path()  # which may have to download
    outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
    try:
        libc.call("unshare", _CLONE_NEWNET)
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            yield
        finally:
            libc.call("setns", outside, _CLONE_NEWNET)
    finally:
        os.close(outside)


def with_neighbours(env):
    """An engine's environment, in which it finds NIXL, Mooncake and LMCache."""
    path = f"{env['PYTHONPATH']}:{ROOT / '.tools' / 'neighbours'}"
    libraries = filter(None, [env.get("LD_LIBRARY_PATH"), str(ROOT / ".tools" / "verbs" / "lib")])
    found = {"PYTHONPATH": path, "LD_LIBRARY_PATH": ":".join(libraries)}
    return {**env, **_QUIET, **_ON_LOOPBACK, **found}


class Router(Client, Server):
    """The engine's own router. It retries nothing, and ejects a server at its first failure."""

    def __init__(self, kind, directory, *flags):
        port = free_port()
        command = [sys.executable, "-m", f"{kind.name}_router.launch_router", *flags]
        command += ["--host", "127.0.0.1", "--port", port, "--api-key", API_KEY]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port()]
        command += ["--policy", "round_robin", "--disable-retries", "--cb-failure-threshold", 1]
        command += ["--health-check-interval-secs", 1, "--health-failure-threshold", 1]
        command += ["--worker-startup-check-interval", 1]
        super().__init__(command, directory, with_neighbours(environment()), port)

    def healthy_servers(self):
        try:
            answer = self.http.get("/workers")
        except httpx.TransportError:
            return []
        workers = answer.json()["workers"] if answer.is_success else []
        return sorted(worker["url"] for worker in workers if worker["is_healthy"])

    def wait_for_servers(self, *servers):
        urls = sorted(server.url for server in servers)
        self.wait_until(lambda: self.healthy_servers() == urls, 120, 0.25)


class LmcacheServer(Server):
    def __init__(self, directory, chunk):
        port = free_port()
        command = [sys.executable, "-m", "lmcache.v1.multiprocess.server", "--chunk-size", chunk]
        command += ["--host", "127.0.0.1", "--port", port, "--disable-observability"]
        command += ["--l1-size-gb", "0.25", "--eviction-policy", "LRU"]
        command += ["--supported-transfer-mode", "auto"]
        super().__init__(command, directory, with_neighbours(environment()), port)

    def wait_until_up(self):
        listening = psutil.Process(self.pid).net_connections
        self.wait_until(lambda: any(each.laddr.port == self.port for each in listening()), 120)
