"""The supervisor's handle on one engine: its processes, their lifelines and its commands."""

import asyncio
import itertools
import shutil
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from llm_recover import unix
from llm_recover.engine import control
from llm_recover.engine.death_notice import wait_for_death
from llm_recover.errors import ProtocolError
from llm_recover.supervisor.process_tree import ProcessTree, wait_for_exit
from llm_recover.wire import AsyncChannel

Cause = Literal["exit", "hang"]
ControlChannel = AsyncChannel[control.ToSupervisor]

_PING_INTERVAL_SECONDS = 0.5


class Engine:
    """Reports its first failure, of whatever kind, to `on_failure`, and nothing after that."""

    def __init__(
        self,
        assignment: control.Assignment,
        tree: ProcessTree,
        hang_timeout: float,
        on_failure: Callable[["Engine", Cause, str], None],
    ) -> None:
        self.id = assignment.engine
        self.assignment = assignment
        self.tree = tree
        self.pids = [tree.pid]
        self.started_from: Literal["cold", "gms"] = (
            "gms" if assignment.is_shadow and not assignment.reload_weights else "cold"
        )
        self.start_seconds: float | None = None
        self._started_at = time.monotonic()
        self._hang_timeout = hang_timeout
        self._on_failure = on_failure
        self.failure: str | None = None
        self._dead = False
        self._lifelines: list[ControlChannel] = []
        self._leftovers: list[Path] = []
        self._commands: ControlChannel | None = None
        self._command_ids = itertools.count()
        self._pending: dict[int, asyncio.Future[control.Result | None]] = {}
        self._ready = asyncio.Event()
        self._watchers = [
            asyncio.ensure_future(watcher) for watcher in (self._watch_exit(), self._watch_hangs())
        ]

    def fail(self, cause: Cause, reason: str) -> None:
        if not self._dead:
            self._dead, self.failure = True, reason
            self._on_failure(self, cause, reason)

    async def serve_lifeline(self, join: control.Join, channel: ControlChannel) -> None:
        pid = unix.peer_of(channel.socket).pid
        if pid not in self.pids:
            self.pids.append(pid)
        if self._dead:
            return
        self._lifelines.append(channel)
        died = f"the {join.process} (pid {pid}) died"
        for notice in channel.take_descriptors():
            arguments = asyncio.get_running_loop(), notice, died
            threading.Thread(target=self._watch_notice, args=arguments, daemon=True).start()
        try:
            await channel.send(self.assignment)
            while True:
                match await channel.receive():
                    case control.Fatal(reason):
                        self.fail("exit", reason)
                    case control.Leftover(path):
                        self._leftovers.append(Path(path))
        except (OSError, ProtocolError):
            self.fail("exit", died)

    def accept_commands(self, ready: control.Ready, channel: ControlChannel) -> None:
        self.start_seconds = time.monotonic() - self._started_at
        loaded = any(plan.weights.read_from_disk for plan in ready.plans)
        self.started_from = "cold" if loaded else "gms"
        self._commands = channel
        self._ready.set()

    async def collect_results(self, channel: ControlChannel) -> None:
        try:
            while True:
                result = await channel.receive()
                if isinstance(result, control.Result) and result.id in self._pending:
                    self._settle(result.id, result)
        except (OSError, ProtocolError) as error:
            self.fail("exit", f"its command channel broke: {error}")

    async def command(
        self, operation: control.Operation, timeout: float
    ) -> dict[str, float] | None:
        """The phases that the engine timed. None means that it has failed, now or before."""
        if self._dead or self._commands is None:
            return None
        command = control.Command(next(self._command_ids), operation, timeout)
        outcome = self._pending[command.id] = asyncio.get_running_loop().create_future()
        try:
            # Shielded: a caller that is cancelled must not leave half a frame behind.
            await asyncio.shield(self._commands.send(command))
            result = await asyncio.wait_for(outcome, timeout)
        except TimeoutError:
            self.fail("hang", f"it did not answer a {operation} within {timeout:g} s")
            return None
        except OSError as error:
            self.fail("exit", f"its command channel broke: {error}")
            return None
        finally:
            del self._pending[command.id]
        if result is not None and result.error:
            self.fail("exit", result.error)
        return None if result is None or self._dead else result.phases

    async def is_healthy(self) -> bool:
        return await self.command("check", self._hang_timeout) is not None

    def kill(self) -> None:
        """Stop every process that could still answer a request. `destroy` does the rest."""
        self._dead = True
        self.tree.kill(self.pids)
        for lifeline in self._lifelines:  # this also ends a process that has left the session
            with suppress(OSError):
                lifeline.socket.shutdown(socket.SHUT_WR)
        for watcher in self._watchers:
            watcher.cancel()
        for command_id in self._pending:
            self._settle(command_id, None)

    async def destroy(self) -> int | None:
        status = await self.tree.destroy()
        shutil.rmtree(Path(self.assignment.http_socket).parent, ignore_errors=True)
        for path in self._leftovers:
            path.unlink(missing_ok=True)
        return status

    def _settle(self, command_id: int, result: control.Result | None) -> None:
        if not self._pending[command_id].done():
            self._pending[command_id].set_result(result)

    def _watch_notice(self, loop: asyncio.AbstractEventLoop, notice: int, died: str) -> None:
        wait_for_death(notice)
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(self.fail, "exit", died)

    async def _watch_exit(self) -> None:
        await wait_for_exit(self.tree.pid)
        self.fail("exit", "it exited")

    async def _watch_hangs(self) -> None:
        try:
            await asyncio.wait_for(self._ready.wait(), self.assignment.timeout)
        except TimeoutError:
            self.fail("hang", f"it did not start within {self.assignment.timeout:g} s")
        while not self._dead:  # one ping in flight at most, so that they cannot pile up
            await asyncio.sleep(_PING_INTERVAL_SECONDS)
            await self.command("ping", self._hang_timeout)
