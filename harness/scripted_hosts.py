"""A replica of the scriptable engine over several hosts, on loopback or in a `Network`."""

import itertools
from contextlib import suppress

import httpx
import psutil

from harness.scripted import ScriptedReplica
from harness.servers import free_port, wait_until
from llm_recover.supervisor.hosts import trust


class ScriptedHosts:
    """Each host is a `ScriptedReplica`, and all share one script. None runs until `start`."""

    def __init__(self, directory, count, *options, arguments=(), network=None, script=(), env=None):
        self.directory = directory
        self.count = count
        self.network = network
        self.script_dir = directory / "script"
        self.script_dir.mkdir(parents=True)
        self.certificate = directory / "peers.pem"
        trust.create(self.certificate)
        self.leader_host = network.hosts[0].address if network else "127.0.0.1"
        self.leader_port = free_port()
        self.hosts = {}
        self._options = (*options, "--peer-certificate", self.certificate) if network else options
        self._arguments = arguments
        self._env = env
        self._ports = [free_port() for _ in range(count)]
        self._runs = itertools.count()
        for behaviour in script:
            (self.script_dir / behaviour).touch()

    @property
    def leader(self):
        return self.hosts[0]

    def start(self, node, *options, arguments=(), env=None, name=None):
        """In the node's own folder, unless it has another `name`."""
        directory = self.directory / (name or f"node{node}")
        with suppress(FileNotFoundError):
            (directory / "output.log").rename(directory / f"earlier-{next(self._runs)}.log")
        place = "--nodes", self.count, "--node-rank", node
        meeting = "--leader-host", self.leader_host, "--leader-port", self.leader_port
        address = "0.0.0.0" if self.network else "127.0.0.1"
        host = ScriptedReplica(
            directory,
            *self._options,
            *options,
            arguments=(*place, *meeting, "--host", address, *self._arguments, *arguments),
            env=env or self._env,
            port=free_port() if name else self._ports[node],
            script_dir=self.script_dir,
            via=self.network.hosts[node].via if self.network else (),
        )
        if self.network and node:
            host.http.base_url = f"http://{self.network.hosts[node].address}:{host.port}"
        if earlier := self.hosts.get(name or node):
            earlier.stop()
        self.hosts[name or node] = host
        return host

    def start_all(self, until="parked"):
        for node in range(self.count):
            self.start(node)
        self.leader.wait_for(until)
        return self

    def states(self):
        return {host.name: host.state for host in self.leader.status().hosts}

    def pids(self, node, engine):
        return self.leader.status().hosts[node].parts[engine]

    def is_ready(self, node=0):
        try:
            return self.hosts[node].http.get("/health").is_success
        except httpx.TransportError:
            return False

    def kill_supervisor(self, node):
        """Returns once the processes that were tied to it have gone too."""
        host = self.hosts[node]
        family = host.processes()
        host.process.kill()
        host.process.wait()
        wait_until(lambda: not any(map(_is_alive, family)))

    def overlaps(self):
        """The evidence that parts of two engines have served together."""
        log = self.script_dir / "steps"
        steps = log.read_text().split() if log.exists() else []
        in_turn = [engine for engine, _ in itertools.groupby(steps)]
        found = ["an engine stepped after its successor"] * (len(in_turn) > len(set(in_turn)))
        return found + ["two engines shared a step or a cache"] * (
            log.with_name("overlap").exists()
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for host in self.hosts.values():
            if host.process.poll() is None:
                psutil.Process(host.pid).resume()
        for host in self.hosts.values():
            host.stop()


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
