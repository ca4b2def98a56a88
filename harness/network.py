"""Several hosts on one machine: network namespaces on a bridge, with no route out.

It needs root.
"""

import subprocess
from contextlib import ExitStack
from dataclasses import dataclass

from harness.neighbours import only_loopback

_BRIDGE = "switch"
_INTERFACE = "wire"
# The engines take two processes for neighbours if they see the same /dev/shm.
_OWN_DEV_SHM = "mount -t tmpfs tmpfs /dev/shm"


def _run(*words):
    subprocess.run([str(word) for word in words], check=True)


@dataclass(frozen=True)
class Host:
    number: int
    holder: int  # a process that keeps its namespaces

    @property
    def address(self):
        return f"10.213.0.{self.number + 1}"

    @property
    def via(self):
        """Put before a command, this runs it there."""
        return "nsenter", "--target", str(self.holder), "--net", "--mount", "--wd"

    @property
    def variables(self):
        interface = _INTERFACE if self.number else _BRIDGE
        addresses = dict.fromkeys(["VLLM_HOST_IP", "SGLANG_HOST_IP"], self.address)
        return addresses | dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], interface)

    @property
    def plug(self):
        return f"plug{self.number}"


class Network:
    """The thread that enters it is on host 0. Each host has its own `private` folders."""

    def __init__(self, count, private=()):
        self.hosts = []
        self._count = count
        self._private = private
        self._cleanup = ExitStack()

    def __enter__(self):
        with self._cleanup:
            self._cleanup.enter_context(only_loopback())
            _run("ip", "link", "add", "name", _BRIDGE, "type", "bridge")
            for number in range(self._count):
                self._add_host(number)
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self._cleanup.close()

    def cut(self, number):
        """Its packets vanish, and nobody is told."""
        _run("ip", "link", "set", "dev", self.hosts[number].plug, "nomaster")

    def heal(self, number):
        _run("ip", "link", "set", "dev", self.hosts[number].plug, "master", _BRIDGE)

    def reset_connections(self, number, port):
        """As a firewall does that has forgotten them."""
        words = [*self.hosts[number].via, "ss", "--kill", "--tcp", "dport", "=", str(port)]
        subprocess.run(words, check=True, capture_output=True)

    def _add_host(self, number):
        host = Host(number, self._hold_namespaces("--mount", *(["--net"] if number else [])))
        self.hosts.append(host)
        interface = host.variables["GLOO_SOCKET_IFNAME"]
        if number:
            far_end = "peer", "name", interface, "netns", host.holder
            _run("ip", "link", "add", "name", host.plug, "up", "type", "veth", *far_end)
            self.heal(number)
            _run(*host.via, "ip", "link", "set", "dev", "lo", "up")
        else:  # or it would change with its plugs
            _run("ip", "link", "set", "dev", interface, "address", "02:00:00:00:00:01")
        _run(*host.via, "ip", "address", "add", f"{host.address}/24", "dev", interface)
        _run(*host.via, "ip", "link", "set", "dev", interface, "up")
        for folder in self._private:
            _run(*host.via, "mount", "-t", "tmpfs", "tmpfs", folder)

    def _hold_namespaces(self, *kinds):
        command = ["unshare", *kinds, "sh", "-c", f"{_OWN_DEV_SHM} && echo && exec cat"]
        holder = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._cleanup.enter_context(holder)  # which closes its input, and so ends it
        assert holder.stdout.readline(), "no namespaces could be made"
        return holder.pid
