"""Moves the CUDA state of processes into their host memory, where CRIU can save it, and back.

    running -lock-> locked -checkpoint-> checkpointed -restore-> locked -unlock-> running

Every process finishes a step before any begins the next, since one may wait on another's GPU work.
Any driver call can hang, so a child process (`cuda_driver`) makes them all.
"""

import asyncio
import ctypes
import os
import platform
import shutil
import socket
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from llm_recover.errors import DeviceError, UsageError
from llm_recover.snapshot.process import cuda_driver, job
from llm_recover.system import scarcity
from llm_recover.system.waiting import running_timeout

_OLDEST_DRIVER = 570
_OLDEST_DRIVER_ON_ARM = 595
_OLDEST_DRIVER_THAT_MOVES = 580  # restores a process on other GPUs than it was captured on
_OLDEST_DRIVER_WITH_JOBS = 610
_LOCK_SHARE_OF_DEADLINE = 0.8
_DESCRIBE_TIMEOUT_SECONDS = 60
_STATE_AFTER = {
    "lock": "locked",
    "checkpoint": "checkpointed",
    "restore": "locked",
    "unlock": "running",
}


class Gpus(msgspec.Struct, frozen=True):
    driver: str
    visible: list[str]  # UUIDs by this environment's CUDA ordinals
    models: list[str]  # of the visible ones
    installed: list[str]  # every GPU that NVML lists


async def describe_gpus() -> Gpus:
    """All empty without a driver or a visible GPU."""
    if await asyncio.to_thread(_has_driver):
        async with _start_driver(_DESCRIBE_TIMEOUT_SECONDS) as driver:
            if found := await driver.ask("list the GPUs", "describe"):
                return Gpus(**found)
    return Gpus("", [], [], [])


def require_checkpoint_support(gpus: Gpus) -> None:
    oldest = _OLDEST_DRIVER_ON_ARM if platform.machine() == "aarch64" else _OLDEST_DRIVER
    if gpus.driver and _branch(gpus) < oldest:
        raise UsageError(
            f"snapshots need NVIDIA driver {oldest} or newer, and this is {gpus.driver}; "
            "upgrade the driver, or run without snapshots"
        )


def require_job_support(gpus: Gpus, search_path: str | None) -> None:
    lack = None
    if _branch(gpus) < _OLDEST_DRIVER_WITH_JOBS:
        lack = f"NVIDIA driver {_OLDEST_DRIVER_WITH_JOBS} or newer, and this is {gpus.driver}"
    elif not shutil.which(job.LAUNCHER, path=search_path):
        lack = f"NVIDIA's `{job.LAUNCHER}` on PATH"
    if lack:
        raise UsageError(
            f"this engine's ranks share memory that it cannot give up, so a snapshot needs {lack}; "
            "provide that, or go without snapshot-multi-gpu"
        )


def device_map(captured: Gpus, now: Gpus) -> dict[str, str]:
    """Old UUID to new UUID, so that each CUDA ordinal keeps its meaning. Empty if nothing moved."""
    if captured.models != now.models:
        before = ", ".join(captured.models) or "no GPU"
        after = ", ".join(now.models) or "no GPU"
        raise DeviceError(f"the snapshot was captured on {before}, and this is {after}")
    if captured.visible == now.visible:
        return {}
    if _branch(now) < _OLDEST_DRIVER_THAT_MOVES:
        raise DeviceError(
            f"restoring on other GPUs needs NVIDIA driver {_OLDEST_DRIVER_THAT_MOVES} or newer, "
            f"and this is {now.driver}"
        )
    # The driver wants a distinct place for every GPU of the machine, even those never used.
    moves = dict(zip(captured.visible, now.visible, strict=True))
    free = [gpu for gpu in now.installed if gpu not in now.visible]
    staying = [gpu for gpu in captured.installed if gpu not in moves and gpu in free]
    moves |= {gpu: gpu for gpu in staying}
    unplaced = [gpu for gpu in captured.installed if gpu not in moves]
    free = [gpu for gpu in free if gpu not in moves.values()]
    if len(free) < len(unplaced):
        raise DeviceError(
            f"the snapshot was captured on a machine with {len(captured.installed)} GPUs, "
            f"and this one has {len(now.installed)}"
        )
    return moves | dict(zip(unplaced, free, strict=False))


async def checkpoint(
    pids: Sequence[int], timeout: float, job_file: Path | None = None
) -> list[int]:
    """Checkpoints those of the processes that use CUDA, and returns their pids.

    After a failure it spends up to another `timeout` on letting them run again. Cancellation
    leaves them in any state.
    """
    await scarcity.until_spare()  # or the driver's library would seem to be missing
    if not pids or not await asyncio.to_thread(_has_driver):
        return []
    users: list[int] = []
    try:
        async with _start_driver(timeout, job_file) as driver:
            users = [pid for pid in pids if await driver.uses_cuda(pid)]
            for pid in users:
                # A lock that gives up by itself leaves the process running; a killed one may not.
                timeout_ms = int(1000 * _LOCK_SHARE_OF_DEADLINE * driver.seconds_left)
                await driver.step("lock", pid, max(timeout_ms, 1))
            for pid in users:
                await driver.step("checkpoint", pid)
    except DeviceError as error:
        problems = await _roll_back(users, timeout, job_file)
        raise DeviceError("; ".join([str(error), *problems])) from None
    return users


async def restore(
    pids: Sequence[int], moves: Mapping[str, str], timeout: float, job_file: Path | None = None
) -> None:
    """After a failure the processes are of no more use: the driver cannot retry a restore."""
    if not pids:
        return
    async with _start_driver(timeout, job_file, see_every_gpu=bool(moves)) as driver:
        for pid in pids:
            await driver.step("restore", pid, dict(moves))
        for pid in pids:
            await driver.step("unlock", pid)


async def _roll_back(pids: Sequence[int], timeout: float, job_file: Path | None) -> list[str]:
    """Let the processes run again. Returns a sentence for each that does not."""
    if not pids:
        return []
    problems = []
    async with _start_driver(timeout, job_file) as driver:
        for step, needed_in in [("restore", "checkpointed"), ("unlock", "locked")]:
            for pid in pids:
                with suppress(DeviceError):  # a failure shows in the final state
                    if await driver.state(pid) == needed_in:
                        await driver.step(step, pid)
        for pid in pids:
            if (state := await driver.state_if_known(pid)) != "running":
                problems.append(f"pid {pid} could not be resumed (its state is {state})")
    return problems


class _Driver:
    """Requests to one child, all under one deadline."""

    def __init__(self, channel: socket.socket, timeout: float) -> None:
        self._channel = channel
        self._timeout = timeout
        self.seconds_left = timeout
        self._is_stuck = False

    async def uses_cuda(self, pid: int) -> bool:
        return bool(await self.ask(f"inspect pid {pid}", "uses_cuda", pid))

    async def state(self, pid: int) -> str:
        return str(await self.ask(f"read the state of pid {pid}", "state", pid))

    async def state_if_known(self, pid: int) -> str:
        with suppress(DeviceError):
            return await self.state(pid)
        return "unknown"

    async def step(self, step: str, pid: int, *arguments: object) -> None:
        purpose = f"{step} pid {pid}"
        try:
            await self.ask(purpose, step, pid, *arguments)
        except DeviceError as error:
            raise DeviceError(f"{error} (its state is {await self.state_if_known(pid)})") from None
        if (state := await self.state_if_known(pid)) != _STATE_AFTER[step]:
            raise DeviceError(
                f"CUDA could not {purpose}: the driver reported success, but its state is {state}"
            )

    async def ask(self, purpose: str, *request: object) -> Any:
        """`request` is a function of `cuda_driver` and its arguments. `purpose` is for errors."""
        error, result = await self._exchange(msgspec.json.encode(request))
        if error:
            raise DeviceError(f"CUDA could not {purpose}: {error}")
        return result

    async def _exchange(self, request: bytes) -> tuple[str | None, object]:
        """The error, if there is one, and the result."""
        loop = asyncio.get_running_loop()
        if not self._is_stuck:
            try:
                async with running_timeout(self.seconds_left) as countdown:
                    await loop.sock_sendall(self._channel, request)
                    if reply := await loop.sock_recv(self._channel, cuda_driver.MESSAGE_BYTES):
                        self.seconds_left = countdown.seconds_left
                        return msgspec.json.decode(reply, type=tuple[str | None, object])
            except TimeoutError:
                self._is_stuck = True  # a late reply would be taken for the next one
            except ConnectionError:
                pass
        if self._is_stuck:
            return f"the driver did not answer within {self._timeout:g} s", None
        return "the process that calls the driver died", None


@asynccontextmanager
async def _start_driver(
    timeout: float, job_file: Path | None = None, see_every_gpu: bool = False
) -> AsyncIterator[_Driver]:
    env = dict(os.environ)
    if job_file:
        env[job.VARIABLE] = str(job_file)
    if see_every_gpu:  # a device map is reported to fail when it names a hidden GPU
        env.pop("CUDA_VISIBLE_DEVICES", None)
    ours, theirs = await scarcity.retry_call(socket.socketpair, type=socket.SOCK_SEQPACKET)
    with ours:
        with theirs:
            child = await scarcity.retry_call(
                subprocess.Popen,
                [sys.executable, "-I", "-S", cuda_driver.__file__, str(timeout)],
                stdin=theirs.fileno(),
                env=env,
                start_new_session=True,  # Ctrl-C must not end it between two steps
            )
        try:
            ours.setblocking(False)
            yield _Driver(ours, timeout)
        finally:
            child.kill()
            # Its exit waits for the driver, which is slow at best.
            threading.Thread(target=child.wait, name="cuda-reaper", daemon=True).start()


def _has_driver() -> bool:
    """Whether a child would find the library. Loading it initialises nothing."""
    search_path = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    with suppress(OSError):
        if any(Path(directory, cuda_driver.CUDA).is_file() for directory in search_path):
            return True
    with suppress(OSError):
        ctypes.CDLL(cuda_driver.CUDA)
        return True
    return False


def _branch(gpus: Gpus) -> int:
    """The first number of the driver's version."""
    return int(gpus.driver.partition(".")[0])
