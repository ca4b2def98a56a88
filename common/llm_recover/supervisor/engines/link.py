"""The supervisor's end of one engine process's lifeline."""

import asyncio
import itertools
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from llm_recover.contract import control
from llm_recover.errors import ProtocolError, RecoverError
from llm_recover.system import unix
from llm_recover.system.death_notice import wait_for_death
from llm_recover.system.processes import tether
from llm_recover.system.wire import AsyncChannel

ControlChannel = AsyncChannel[control.ToSupervisor]


class CommandError(RecoverError):
    """A process failed a command, or will never answer it."""


class Link:
    def __init__(self, process: str, channel: ControlChannel) -> None:
        self.process, self.pid = process, unix.peer_of(channel.socket).pid
        self._channel = channel
        self._ids = itertools.count()
        self._pending: dict[int, asyncio.Future[control.Result]] = {}
        self._tether: int | None = None
        self._is_open = True
        self.assigned, self.ended = asyncio.Event(), asyncio.Event()

    def __str__(self) -> str:
        return f"the {self.process} (pid {self.pid})"

    async def serve(
        self,
        assignment: control.Assignment,
        on_message: Callable[[control.ToSupervisor], None],
        on_death: Callable[[], None],
    ) -> None:
        """Returns when the process hangs up, which it does only by dying or when suspended."""
        for notice in self._channel.take_descriptors():
            arguments = asyncio.get_running_loop(), notice, on_death
            threading.Thread(target=_watch_notice, args=arguments, daemon=True).start()
        theirs, self._tether = os.pipe()
        try:
            try:
                tether(theirs, self.pid)
                await self._channel.send(assignment, [theirs])
            finally:
                os.close(theirs)
            self.assigned.set()
            while True:
                message = await self._channel.receive()
                if not isinstance(message, control.Result):
                    on_message(message)
                elif outcome := self._pending.get(message.id):
                    _settle(outcome, message)
        except (OSError, ProtocolError):
            return
        finally:
            self.close()
            self.ended.set()

    async def call(self, operation: control.Operation, **arguments: object) -> control.Values:
        await self.assigned.wait()
        if not self._is_open:
            raise CommandError(f"{self} is gone")
        command = control.Command(next(self._ids), operation, arguments)
        outcome = self._pending[command.id] = asyncio.get_running_loop().create_future()
        try:
            # Shielded: a caller that is cancelled must not leave half a frame behind.
            await asyncio.shield(self._send(command))
            result: control.Result = await outcome
        finally:
            del self._pending[command.id]
        if result.error:
            raise CommandError(result.error)
        return result.values

    def close(self) -> None:
        """Kills the process, wherever it is, unless it has suspended itself."""
        self._is_open = False
        self.assigned.set()
        if self._tether is not None:
            os.close(self._tether)
            self._tether = None
        for command_id, outcome in self._pending.items():
            _settle(outcome, control.Result(command_id, {}, f"{self} died"))

    async def _send(self, command: control.Command) -> None:
        with suppress(OSError):  # `serve` notices too
            await self._channel.send(command)


def _settle(outcome: asyncio.Future[control.Result], result: control.Result) -> None:
    if not outcome.done():
        outcome.set_result(result)


def _watch_notice(
    loop: asyncio.AbstractEventLoop, notice: int, on_death: Callable[[], None]
) -> None:
    if wait_for_death(notice):
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(on_death)
