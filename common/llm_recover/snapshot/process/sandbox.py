"""The namespaces in which an engine runs so that its clones clash on no pid, port or file."""

import asyncio
import fcntl
import logging
import os
import signal
import socket
import struct
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from llm_recover.errors import SnapshotError
from llm_recover.snapshot.process import mounts, sandbox_init
from llm_recover.system import libc, scarcity, tasks
from llm_recover.system.processes import Child, wait_for_exit

logger = logging.getLogger(__name__)

# In the engine's private /dev/shm, whose contents CRIU saves. It is the same in every clone.
SCRATCH = Path("/dev/shm/llm-recover")
ENVIRONMENT = {
    "TMPDIR": str(SCRATCH),
    # The loopback address is the only one that every clone has.
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}

_CLONE_NEWNS = 0x00020000
_CLONE_NEWIPC = 0x08000000
_CLONE_NEWPID = 0x20000000
_CLONE_NEWNET = 0x40000000
_SIOCSIFFLAGS = 0x8914
_IFF_UP = 1
_ATTACH_TIMEOUT_SECONDS = 30

_Result = TypeVar("_Result")


def _call(name: str, *arguments: int) -> None:
    try:
        libc.call(name, *arguments)
    except OSError as error:
        reason = os.strerror(error.errno or 0)
        raise SnapshotError(f"cannot create namespaces: {name}: {reason}") from error


def _in_spare_thread(work: Callable[[], _Result]) -> _Result:
    """Namespaces belong to threads, so `work` can change them and leave the caller's alone."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def _new_network() -> int:
    _call("unshare", _CLONE_NEWNET)
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        fcntl.ioctl(sock, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


def wrap(command: Sequence[str]) -> list[str]:
    return [sys.executable, "-I", "-S", sandbox_init.__file__, str(SCRATCH), *command]


class Sandbox:
    """One engine's network namespace. It is ours, and no part of a snapshot.

    `pasta` connects it to the outside, and to the services on this host's loopback address.
    """

    def __init__(self, pasta: Path) -> None:
        self._pasta_program = pasta
        self._pasta: Child | None = None
        self._restarter: asyncio.Task[None] | None = None
        self.network = _in_spare_thread(_new_network)

    def spawn(self, start: Callable[[], _Result]) -> _Result:
        """The process that `start` creates gets this network, and the other namespaces anew."""

        def enter_and_start() -> _Result:
            _call("setns", self.network, _CLONE_NEWNET)
            _call("unshare", _CLONE_NEWPID | _CLONE_NEWNS | _CLONE_NEWIPC)
            return start()

        return _in_spare_thread(enter_and_start)

    async def bring_in_mounts(self, clone: int) -> None:
        await asyncio.to_thread(_in_spare_thread, lambda: mounts.bring_in(clone))

    async def connect(self) -> None:
        await self._start_pasta()
        self._restarter = tasks.keep_running("watching pasta", self._restart_pasta_when_it_dies)

    async def disconnect(self) -> None:
        if restarter := self._restarter:
            self._restarter = None
            await tasks.cancel(restarter)
        if self._pasta:
            await self._pasta.close()

    async def close(self) -> None:
        await self.disconnect()
        # Left by a CRIU that died.
        for pid in await scarcity.retry_in_thread(self._children_inside):
            os.kill(pid, signal.SIGKILL)
            await wait_for_exit(pid)
            os.waitpid(pid, os.WNOHANG)
        os.close(self.network)

    def _children_inside(self) -> list[int]:
        inside = []
        network = os.fstat(self.network)
        for child in psutil.Process().children():
            with suppress(OSError):
                if os.path.samestat(Path(f"/proc/{child.pid}/ns/net").stat(), network):
                    inside.append(child.pid)
        return inside

    async def _start_pasta(self) -> None:
        command = [str(self._pasta_program), "--foreground", "--quiet", "--config-net"]
        command += ["--netns", "/dev/stdout", "--netns-only", "--no-netns-quit", "--runas", "0"]
        command += ["--tcp-ports", "none", "--udp-ports", "none", "--no-map-gw"]
        command += ["--pid", "/dev/stderr"]  # written once it is ready
        # The namespace goes as its stdout: pasta may not open our descriptors through /proc, and
        # closes all that it inherits but the standard ones.
        pasta = await scarcity.retry_call(Child, command, stdout=self.network)
        self._pasta = pasta
        if not await pasta.prints(str(pasta.pid), _ATTACH_TIMEOUT_SECONDS):
            raise SnapshotError(f"pasta did not connect the engine: {' '.join(pasta.lines[-3:])}")

    async def _restart_pasta_when_it_dies(self) -> None:
        pause = 0.1
        while self._pasta:
            await self._pasta.wait()
            await self._pasta.close()
            logger.warning("pasta ended, so an engine has no outside network; starting it again")
            await asyncio.sleep(pause)
            try:
                await self._start_pasta()
            except SnapshotError as error:
                logger.error("%s", error)
                await self._pasta.close()
            pause = min(2 * pause, _ATTACH_TIMEOUT_SECONDS)
