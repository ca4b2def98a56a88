"""Servers that a command runs for its own purposes, with their output kept out of sight."""

import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from llm_recover.contract.status import EngineStatus, Status
from llm_recover.errors import DeviceError, RecoverError, UsageError
from llm_recover.options import CPU_VARIABLE, is_on
from llm_recover.supervisor.client import NotRunningError, get_status
from llm_recover.system.processes import tether

_TIMEOUT_SECONDS = 4 * 3600
_EXIT_SECONDS = 120  # the kernel takes a while to tear down a large process
_POLL_SECONDS = 0.1
_SHOWN_LINES = 60


def free_port() -> int:
    """A port below the ephemeral range.

    No outgoing connection can take it before its server does, and pasta, which connects the
    network namespaces of snapshots, forwards it.
    """
    for port in random.SystemRandom().sample(range(15000, 29000), 100):
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RecoverError("no loopback port is free")


def usable_gpus() -> list[str]:
    """The GPUs that an engine would see, if we started one."""
    if is_on(CPU_VARIABLE, os.environ):
        return []
    try:
        from llm_recover.memory.cuda import visible_gpus

        return visible_gpus()
    except DeviceError:
        return []


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill_engine(engine: EngineStatus) -> None:
    for pid in engine.pids:
        with suppress(ProcessLookupError):  # the supervisor was quicker
            os.kill(pid, signal.SIGKILL)


def kill_all(processes: Iterable[psutil.Process]) -> None:
    """Returns when they are gone. Python's resource tracker lives on, to clean /dev/shm."""
    killed = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if "resource_tracker" not in " ".join(process.cmdline()):
                process.kill()
                killed.append(process.pid)
    deadline = time.monotonic() + _EXIT_SECONDS
    while alive := list(filter(is_alive, killed)):
        if time.monotonic() > deadline:
            raise RecoverError(f"the processes {alive} outlived SIGKILL by {_EXIT_SECONDS} s")
        time.sleep(0.01)


class Background:
    """A command that does not outlive this process. End it with `close`."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self._log = log
        # The kernel kills the command when our end of this pipe closes, however we end.
        stdin, tether_end = os.pipe()
        self._tether = os.fdopen(tether_end)
        try:
            with log.open("wb") as output:
                self.process = subprocess.Popen(
                    command,
                    env=environment,
                    stdin=stdin,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,  # so that Ctrl-C reaches only us, and we clean up
                )
            tether(stdin, -self.process.pid)  # its whole process group
        except OSError as error:
            self._tether.close()
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
        finally:
            os.close(stdin)

    def polls(self, activity: str, timeout: float = _TIMEOUT_SECONDS) -> Iterator[None]:
        """Yields several times a second. Raises when the command has ended or the time is up."""
        deadline = time.monotonic() + timeout
        while (status := self.process.poll()) is None:
            if time.monotonic() > deadline:
                raise self.failure(activity, f"it took over {timeout:g} s")
            yield
            time.sleep(_POLL_SECONDS)
        raise self.failure(activity, f"the command ended with status {status}")

    def failure(self, activity: str, reason: str) -> RecoverError:
        output = self._log.read_text(errors="replace").splitlines()[-_SHOWN_LINES:]
        headline = f"{activity} failed: {reason}"
        return RecoverError("\n".join([headline, "Its last output:", *output]))

    def close(self) -> None:
        if self.process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                leader = psutil.Process(self.process.pid)
                kill_all([leader, *leader.children(recursive=True)])
        self.process.wait()
        self._tether.close()


class BackgroundReplica(Background):
    """An engine's command under `llm-recover serve`."""

    def __init__(
        self,
        flags: Sequence[str],
        command: Sequence[str],
        environment: Mapping[str, str],
        directory: Path,
    ) -> None:
        self.directory = directory
        serve = [sys.executable, "-P", "-m", "llm_recover", "serve", *flags, f"--dir={directory}"]
        super().__init__([*serve, "--", *command], environment, directory / "output")

    def statuses(self, activity: str) -> Iterator[Status]:
        """Ends only by raising, when the replica has ended or raised an alert."""
        for _ in self.polls(activity):
            try:
                status = get_status(self.directory)
            except NotRunningError:
                continue
            if status.alerts:
                raise self.failure(activity, "; ".join(status.alerts))
            yield status

    def wait_for(self, state: str, activity: str, count: int = 1) -> EngineStatus:
        """The first of `count` engines in that state."""
        statuses = self.statuses(activity)
        while True:
            engines = [engine for engine in next(statuses).engines if engine.state == state]
            if len(engines) >= count:
                return engines[0]

    def close(self) -> None:
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(_EXIT_SECONDS)
        super().close()


@contextmanager
def in_background(
    flags: Sequence[str], command: Sequence[str], environment: Mapping[str, str]
) -> Iterator[BackgroundReplica]:
    with (
        tempfile.TemporaryDirectory(prefix="llm-recover-") as name,
        closing(BackgroundReplica(flags, command, environment, Path(name))) as replica,
    ):
        yield replica
