"""An engine's processes: one session, which we can end completely."""

import asyncio
import functools
import logging
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from llm_recover.errors import UsageError
from llm_recover.snapshot.process.sandbox import Sandbox, wrap
from llm_recover.supervisor.engines.group_tether import GroupTether
from llm_recover.system import outlet, scarcity
from llm_recover.system.processes import open_pipes, step_aside, wait_for_exit
from llm_recover.system.relay import OutputRelay
from llm_recover.system.waiting import running_timeout
from llm_recover.system.wire import close_all

logger = logging.getLogger(__name__)

_EXIT_TIMEOUT_SECONDS = 60
_TRACKER_TIMEOUT_SECONDS = 5


class ProcessTree:
    """Empty until `run`, `adopt` or `adopt_forked`.

    The leader is reaped last, so that until then no stranger can have the session's id.
    """

    def __init__(self, tag: str, sandbox: Sandbox | None) -> None:
        self.pid = 0
        self.sandbox = sandbox
        self._leader: subprocess.Popen[Any] | None = None
        self.tether: GroupTether | None = None  # ties it to us until `destroy`
        self._open_while_starting: list[int] = []
        # A sandbox ends when its input closes, and so needs no tether.
        (self.stdin, self._input), (output, self.stdout) = open_pipes(2)
        self._to_close = [self.stdin, self.stdout]
        self._relay = OutputRelay(output, outlet.of(outlet.STDOUT), f"[{tag}] ")
        self.last_output = self._relay.last_lines
        self._relay.start()

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        stdin: int = subprocess.DEVNULL,
    ) -> None:
        """In a sandbox, `stdin` is not used."""
        start = functools.partial(
            subprocess.Popen,
            env=environment,
            stdout=self.stdout,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            if self.sandbox:
                self._leader = self.sandbox.spawn(lambda: start(wrap(command), stdin=self.stdin))
            else:
                self.tether = self.tether or GroupTether()
                self._leader = start(
                    command,
                    stdin=stdin,
                    pass_fds=[self.tether.reading_end],
                    preexec_fn=self.tether.tie,
                )
        except OSError as error:
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
        self.adopt(self._leader.pid)

    def descriptors_for_fork(self) -> tuple[list[int], list[int]]:
        """The standard streams of a leader that is forked, and what else `messages.Fork` names."""
        self.tether = self.tether or GroupTether()
        no_input = os.open(os.devnull, os.O_RDONLY)
        self._to_close.append(no_input)
        start_is_over, writing_end = os.pipe()
        self._to_close.append(start_is_over)
        self._open_while_starting.append(writing_end)
        return [no_input, self.stdout, self.stdout], [self.tether.reading_end, start_is_over]

    def adopt_forked(self, pid: int) -> None:
        assert self.tether is not None
        self.tether.tie(pid)
        self.adopt(pid)

    def end_start(self) -> None:
        """The copies that its processes have left for forking their children then end."""
        close_all(self._open_while_starting)
        self._open_while_starting = []

    def adopt(self, pid: int) -> None:
        """Take our child `pid`, which has been given `stdin` and `stdout`, as the leader."""
        self.pid = pid
        self._close_their_ends()

    async def until_leader_exits(self) -> None:
        await wait_for_exit(self.pid)

    def outside_path(self, path: Path) -> Path:
        return Path(f"/proc/{self.pid}/root{path}") if self.sandbox else path

    def members(self) -> list[int]:
        return [pid for pid in psutil.pids() if self._owns(pid)]

    def kill(self, pids: Sequence[int]) -> None:
        for pid in pids:
            if self._owns(pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def step_aside(self) -> None:
        """For a killed tree only, since a priority cannot be raised again.

        Tearing down gigabytes of memory takes the CPU that the next engine's first tokens need.
        """
        if self.pid:
            step_aside(self.pid)

    async def destroy(self) -> int | None:
        """Kill and reap everything. Returns the leader's exit status, as `subprocess` does."""
        self._close_their_ends()
        self.end_start()
        pids = await scarcity.retry_in_thread(self.members)
        # Python's resource tracker removes the tree's files from /dev/shm once the rest is gone.
        trackers = await scarcity.retry_call(lambda: list(filter(_is_resource_tracker, pids)))
        others = [pid for pid in pids if pid not in trackers]
        self.kill(others)
        await _wait_for_all(others, _EXIT_TIMEOUT_SECONDS)
        await _wait_for_all(trackers, _TRACKER_TIMEOUT_SECONDS)
        pids = await scarcity.retry_in_thread(self.members)
        self.kill(pids)
        if not await _wait_for_all(pids, _TRACKER_TIMEOUT_SECONDS):
            logger.error("some of the processes %s did not end after SIGKILL", pids)
        status = self._reap_leader()
        for pid in pids:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        os.close(self._input)
        if self.tether:
            self.tether.close()
        if self.sandbox:
            await self.sandbox.close()
        await asyncio.to_thread(self._relay.join, 1)
        return status

    def _reap_leader(self) -> int | None:
        if self._leader:
            return self._leader.poll()
        with suppress(ChildProcessError):
            if self.pid and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
                return os.waitstatus_to_exitcode(ended[1])
        return None

    def _close_their_ends(self) -> None:
        close_all(self._to_close)
        self._to_close = []

    def _owns(self, pid: int) -> bool:
        try:
            return self.pid != 0 and os.getsid(pid) == self.pid
        except OSError:
            return False


async def _wait_for_all(pids: Sequence[int], timeout: float) -> bool:
    with suppress(TimeoutError):
        async with running_timeout(timeout):
            for pid in pids:
                await wait_for_exit(pid)
            return True
    return False


def _is_resource_tracker(pid: int) -> bool:
    try:
        return any("multiprocessing.resource_tracker" in p for p in psutil.Process(pid).cmdline())
    except psutil.Error:
        return False
