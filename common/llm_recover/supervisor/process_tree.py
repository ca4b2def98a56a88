"""An engine's processes: one session, whose output we relay and which we can end completely."""

import asyncio
import ctypes
import logging
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO

import psutil

from llm_recover.errors import UsageError

logger = logging.getLogger(__name__)

_PR_SET_CHILD_SUBREAPER = 36
_LOWEST_PRIORITY = 19
_KEPT_LINES = 500
_MAX_LINE_BYTES = 64 * 1024
_EXIT_TIMEOUT_SECONDS = 60
_TRACKER_TIMEOUT_SECONDS = 5

_output_lock = threading.Lock()


def adopt_orphans() -> None:
    """A dead engine's children become ours, so that we can reap them."""
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl(PR_SET_CHILD_SUBREAPER) failed")


async def wait_for_exit(pid: int) -> None:
    """Wait without reaping."""
    try:
        descriptor = os.pidfd_open(pid)
    except ProcessLookupError:
        return
    loop, exited = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(descriptor, exited.set)
    try:
        await exited.wait()
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)


class ProcessTree:
    """The leader is reaped last, so that until then no stranger can have the session's id."""

    def __init__(self, tag: str, command: Sequence[str], environment: Mapping[str, str]) -> None:
        try:
            self._leader = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        except OSError as error:
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
        self.pid = self._leader.pid
        self.last_output: deque[bytes] = deque(maxlen=_KEPT_LINES)
        self._relay = threading.Thread(
            target=self._relay_output, args=[f"[{tag}] ".encode(), self._leader.stdout], daemon=True
        )
        self._relay.start()

    def kill(self, pids: Sequence[int]) -> None:
        for pid in pids:
            if self._owns(pid):
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)

    def step_aside(self) -> None:
        """For a killed tree only, since a priority cannot be raised again.

        Tearing down gigabytes of memory takes the CPU that the next engine's first tokens need.
        """
        with suppress(OSError):
            os.setpriority(os.PRIO_PGRP, self.pid, _LOWEST_PRIORITY)
        with suppress(OSError):  # where the kernel shares the CPU between sessions first
            Path(f"/proc/{self.pid}/autogroup").write_text(str(_LOWEST_PRIORITY))

    async def destroy(self) -> int | None:
        """Kill and reap everything. Returns the leader's exit status, as `subprocess` does."""
        # Python's resource tracker removes the tree's files from /dev/shm once the rest is gone.
        pids = await asyncio.to_thread(self._pids)
        trackers = [pid for pid in pids if _is_resource_tracker(pid)]
        others = [pid for pid in pids if pid not in trackers]
        self.kill(others)
        await _wait_for_all(others, _EXIT_TIMEOUT_SECONDS)
        await _wait_for_all(trackers, _TRACKER_TIMEOUT_SECONDS)
        pids = await asyncio.to_thread(self._pids)
        self.kill(pids)
        if not await _wait_for_all(pids, _TRACKER_TIMEOUT_SECONDS):
            logger.error("some of the processes %s did not end after SIGKILL", pids)
        for pid in set(pids) - {self.pid}:
            with suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        await asyncio.to_thread(self._relay.join, 1)
        return self._leader.poll()

    def _owns(self, pid: int) -> bool:
        try:
            return os.getsid(pid) == self.pid
        except OSError:
            return False

    def _pids(self) -> list[int]:
        return [pid for pid in psutil.pids() if self._owns(pid)]

    def _relay_output(self, prefix: bytes, pipe: IO[bytes]) -> None:
        """In a thread, because a slow reader of our output must not stall the gateway."""
        with pipe:
            while line := pipe.readline(_MAX_LINE_BYTES):
                line = line if line.endswith(b"\n") else line + b"\n"
                self.last_output.append(line)
                with _output_lock, suppress(OSError):  # losing our reader must not stop engines
                    _write_all(prefix + line)


def _write_all(data: bytes) -> None:
    while data:
        data = data[os.write(sys.stdout.fileno(), data) :]


async def _wait_for_all(pids: Sequence[int], timeout: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            for pid in pids:
                await wait_for_exit(pid)
            return True
    return False


def _is_resource_tracker(pid: int) -> bool:
    try:
        return any("multiprocessing.resource_tracker" in p for p in psutil.Process(pid).cmdline())
    except psutil.Error:
        return False
