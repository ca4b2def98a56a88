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
from llm_recover.system.processes import open_pipes, wait_for_exit
from llm_recover.system.relay import OutputRelay
from llm_recover.system.waiting import running_timeout
from llm_recover.system.wire import close_all

logger = logging.getLogger(__name__)

_LOWEST_PRIORITY = 19
_EXIT_TIMEOUT_SECONDS = 60
_TRACKER_TIMEOUT_SECONDS = 5


class ProcessTree:
    """Empty until `run` or `adopt`.

    The leader is reaped last, so that until then no stranger can have the session's id.
    """

    def __init__(self, tag: str, sandbox: Sandbox | None) -> None:
        self.pid = 0
        self.sandbox = sandbox
        self._leader: subprocess.Popen[Any] | None = None
        self._tether: GroupTether | None = None
        # A sandbox ends when its input closes, and so needs no tether.
        (self.stdin, self._input), (output, self.stdout) = open_pipes(2)
        self._to_close = [self.stdin, self.stdout]
        self._relay = OutputRelay(output, outlet.of(outlet.STDOUT), f"[{tag}] ")
        self.last_output = self._relay.last_lines
        self._relay.start()

    def run(self, command: Sequence[str], environment: Mapping[str, str]) -> GroupTether | None:
        """Returns what ties it to us, which lasts until `destroy`."""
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
                self._tether = self._tether or GroupTether()
                self._leader = start(
                    command,
                    stdin=subprocess.DEVNULL,
                    pass_fds=[self._tether.reading_end],
                    preexec_fn=self._tether.tie,
                )
        except OSError as error:
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
        self.adopt(self._leader.pid)
        return self._tether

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
        if not self.pid:
            return
        with suppress(OSError):
            os.setpriority(os.PRIO_PGRP, self.pid, _LOWEST_PRIORITY)
        with suppress(OSError):  # where the kernel shares the CPU between sessions first
            Path(f"/proc/{self.pid}/autogroup").write_text(str(_LOWEST_PRIORITY))

    async def destroy(self) -> int | None:
        """Kill and reap everything. Returns the leader's exit status, as `subprocess` does."""
        self._close_their_ends()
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
        status = self._leader.poll() if self._leader else None
        for pid in pids:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        os.close(self._input)
        if self._tether:
            self._tether.close()
        if self.sandbox:
            await self.sandbox.close()
        await asyncio.to_thread(self._relay.join, 1)
        return status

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
