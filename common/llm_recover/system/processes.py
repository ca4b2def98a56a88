"""Child processes that the event loop can wait for, and that never outlive this process."""

import asyncio
import fcntl
import os
import signal
import subprocess
from collections import deque
from collections.abc import Awaitable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from llm_recover.errors import UsageError
from llm_recover.system import scarcity
from llm_recover.system.units import KIB
from llm_recover.system.waiting import running_timeout
from llm_recover.system.wire import close_all

_KEPT_LINES = 100
_LOWEST_PRIORITY = 19
# Of /proc/PID/stat, counted from the one after the program's name.
_STATE_FIELD = 0
_FLAGS_FIELD = 6
_EXIT_CODE_FIELD = 49
_PF_EXITING = 0x4
_LINKS_WITH_ONE_THREAD = 3  # of /proc/PID/task


async def wait_for_exit(pid: int) -> None:
    """Wait without reaping."""
    try:
        descriptor = await scarcity.retry_call(os.pidfd_open, pid)
    except ProcessLookupError:
        return
    loop = asyncio.get_running_loop()
    exited = asyncio.Event()
    loop.add_reader(descriptor, exited.set)
    try:
        await exited.wait()
    finally:
        loop.remove_reader(descriptor)
        os.close(descriptor)


def is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except (psutil.Error, OSError):
        return False


def is_outside(pid: int, leader: int) -> bool:
    """Whether it is neither in the session of `leader` nor a descendant. False once it is gone."""
    if not pid or not leader:  # a process that our PID namespace does not show has pid 0
        return True
    try:
        if os.getsid(pid) == leader:
            return False
        return leader not in (parent.pid for parent in psutil.Process(pid).parents())
    except (ProcessLookupError, psutil.NoSuchProcess):
        return False


def open_pipes(count: int) -> list[tuple[int, int]]:
    """All of them, or none."""
    with ExitStack() as undo:
        pipes = []
        for _ in range(count):
            pipes.append(os.pipe())
            undo.callback(close_all, pipes[-1])
        undo.pop_all()
    return pipes


def peek_exit_status(pid: int) -> int | None:
    """Negative for a signal. Known from when the process begins to die until it is reaped."""
    try:
        fields = _stat_fields(Path(f"/proc/{pid}"))
    except OSError:
        return None
    if fields[_STATE_FIELD] in b"Tt":  # the field then holds the signal that stopped it
        return None
    code = int(fields[_EXIT_CODE_FIELD])
    if not code and not int(fields[_FLAGS_FIELD]) & _PF_EXITING:
        return None
    return os.WEXITSTATUS(code) if os.WIFEXITED(code) else -os.WTERMSIG(code)


def has_halted(pid: int) -> bool:
    """Whether each of its threads has begun to exit, and so runs none of the program any more."""
    threads = Path(f"/proc/{pid}/task")
    try:
        return all(map(_is_exiting, threads.iterdir()))
    except (FileNotFoundError, ProcessLookupError):
        return True
    except OSError:  # for a lack of descriptors
        return _has_left_its_memory(pid)


def _is_exiting(thread: Path) -> bool:
    try:
        return bool(int(_stat_fields(thread)[_FLAGS_FIELD]) & _PF_EXITING)
    except (FileNotFoundError, ProcessLookupError):
        return True


def _has_left_its_memory(pid: int) -> bool:
    """It opens nothing, but is true only once the first thread is the last."""
    try:
        if Path(f"/proc/{pid}/task").stat().st_nlink <= _LINKS_WITH_ONE_THREAD:
            Path(f"/proc/{pid}/exe").readlink()
    except OSError as error:
        return isinstance(error, FileNotFoundError | ProcessLookupError)
    return False


def _stat_fields(folder: Path) -> list[bytes]:
    return (folder / "stat").read_bytes().rpartition(b")")[2].split()


def _status_field(pid: int, field: str) -> list[str]:
    for line in Path(f"/proc/{pid}/status").read_text(errors="replace").splitlines():
        if line.startswith(f"{field}:"):
            return line.split()[1:]
    return ["0"]  # a zombie has no fields for its memory


def inner_pid(pid: int) -> int:
    """What the process calls itself, in its own PID namespace."""
    return int(_status_field(pid, "NSpid")[-1])


def anonymous_bytes(pid: int) -> int:
    return int(_status_field(pid, "RssAnon")[0]) * KIB


def step_aside(leader: int) -> None:
    """Give its session the lowest priority. Without privilege that cannot be raised again."""
    with suppress(OSError):
        os.setpriority(os.PRIO_PGRP, leader, _LOWEST_PRIORITY)
    with suppress(OSError):  # where the kernel shares the CPU between sessions first
        Path(f"/proc/{leader}/autogroup").write_text(str(_LOWEST_PRIORITY))


def tether(reading_end: int, pid: int) -> None:
    """Have the kernel kill `pid`, which must keep this end of a pipe, once the other end closes.

    That needs no help from the process, so it also works on one that is stopped or deadlocked.
    """
    with suppress(ProcessLookupError):
        fcntl.fcntl(reading_end, fcntl.F_SETOWN, pid)
        fcntl.fcntl(reading_end, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(reading_end, fcntl.F_SETFL, os.O_ASYNC)


class Child:
    """A helper program, and the last lines that it printed. End it with `close`.

    `stdout` and `stderr` send one of its streams elsewhere. If it is `tethered`, the kernel kills
    it when this process ends.
    """

    def __init__(
        self,
        command: Sequence[str],
        pass_fds: Sequence[int] = (),
        *,
        tethered: bool = True,
        stdout: int | None = None,
        stderr: int | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        (stdin, self._tether), (self._output, their_output) = open_pipes(2)
        try:
            self._process = subprocess.Popen(
                command,
                stdin=stdin,
                stdout=their_output if stdout is None else stdout,
                stderr=their_output if stderr is None else stderr,
                pass_fds=pass_fds,
                env=environment,
                start_new_session=True,  # Ctrl-C is for us alone
                restore_signals=False,  # a broken pipe is then an error that it can clean up after
            )
            self.pid = self._process.pid
            if tethered:
                tether(stdin, self.pid)
        except OSError as error:
            close_all([self._tether, self._output])
            raise UsageError(f"cannot run {command[0]!r}: {error.strerror}") from error
        finally:
            close_all([stdin, their_output])
        self._is_closed = False
        self._lines = deque([b""], maxlen=_KEPT_LINES)  # the last is unfinished
        self._printed = asyncio.Event()
        os.set_blocking(self._output, False)
        asyncio.get_running_loop().add_reader(self._output, self._read)

    @property
    def lines(self) -> list[str]:
        return [line.decode(errors="replace") for line in list(self._lines)[:-1]]

    @property
    def status(self) -> int | None:
        return self._process.poll()

    async def wait(self) -> int:
        while self.status is None:
            await self._wait_or_continue_it(wait_for_exit(self.pid))
        if not self._is_closed:
            self._read()
        return self._process.wait()

    async def prints(self, line: str, timeout: float) -> bool:
        """Wait until it has printed `line`. False if it ends first, or takes too long."""
        with suppress(TimeoutError):
            async with running_timeout(timeout):
                while line not in self.lines and self.status is None:
                    self._printed.clear()
                    await self._wait_or_continue_it(self._printed.wait())
        return line in self.lines

    async def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            asyncio.get_running_loop().remove_reader(self._output)
            self._process.kill()
            close_all([self._tether, self._output])
        await self.wait()

    async def _wait_or_continue_it(self, event: Awaitable[object]) -> None:
        """Wait a second at most, and then send SIGCONT if somebody has stopped the program.

        A stopped helper would hold a recovery up until its deadline.
        """
        try:
            async with asyncio.timeout(1):
                await event
        except TimeoutError:
            if is_stopped(self.pid):
                self._process.send_signal(signal.SIGCONT)

    def _read(self) -> None:
        with suppress(BlockingIOError):
            data = os.read(self._output, 64 * KIB)
            unfinished = self._lines.pop()
            self._lines.extend((unfinished + data).split(b"\n"))
            self._printed.set()
            if not data:
                asyncio.get_running_loop().remove_reader(self._output)


def heap_share_bytes(pids: Sequence[int]) -> int:
    """Their anonymous memory, with each shared page divided among its users."""
    total = 0
    for pid in pids:
        with suppress(OSError):  # it has ended
            fields = Path(f"/proc/{pid}/smaps_rollup").read_text().partition("Pss_Anon:")[2].split()
            total += int(fields[0]) * KIB if fields else 0
    return total
