"""The supervisor's end of one engine process's lifeline."""

import asyncio
import itertools
import os
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import cast

import msgspec

from llm_recover.contract import control
from llm_recover.contract.operations import AnswerT, AnyOperation, Operation
from llm_recover.contract.roles import title_of
from llm_recover.errors import ProtocolError, RecoverError
from llm_recover.system import scarcity, unix
from llm_recover.system.death_notice import wait_for_death
from llm_recover.system.processes import peek_exit_status, tether
from llm_recover.system.wire import AsyncChannel, Message


class CommandError(RecoverError):
    """A process failed a command, or will never answer it."""


class Link:
    def __init__(self, join: control.Join, channel: AsyncChannel[control.ToSupervisor]) -> None:
        self.role = join.role
        self.place = join.place
        self.version = join.version
        self.ranks = list(join.ranks)  # those whose weights it holds
        self.pid = unix.peer_of(channel.socket).pid
        self.ended = asyncio.Event()
        self._title = title_of(join.role, join.place)
        self._channel = channel
        self._ids = itertools.count()
        self._pending: dict[int, asyncio.Future[control.Result]] = {}
        self._tether: int | None = None
        self._is_open = True
        self._assigned = asyncio.Event()

    def __str__(self) -> str:
        return f"the {self._title} (pid {self.pid})"

    async def serve(
        self,
        assignment: control.Assignment,
        on_message: Callable[[control.ToSupervisor], None],
        on_death: Callable[[int | None], None],
    ) -> None:
        """Returns when the process hangs up, which it does only by dying or when suspended.

        `on_death` gets its exit status. What it said before it died is passed on before the return.
        """
        for notice in self._channel.take_descriptors():
            arguments = (asyncio.get_running_loop(), notice, on_death)
            threading.Thread(target=self._watch_notice, args=arguments, daemon=True).start()
        try:
            await self._assign(assignment)
            while True:
                match message := await self._channel.receive():
                    case control.Result():
                        self._settle(message)
                    case control.HoldsRank(place):
                        self.ranks.append(place)
                    case _:
                        on_message(message)
        except (OSError, ProtocolError):
            return
        finally:
            self.close()
            self.ended.set()

    async def ask(self, operation: Operation[AnswerT]) -> AnswerT:
        await self._assigned.wait()
        if not self._is_open:
            raise CommandError(f"{self} is gone")
        command = control.Command(next(self._ids), cast(AnyOperation, operation))
        self._pending[command.id] = asyncio.get_running_loop().create_future()
        try:
            # Shielded: a caller that is cancelled must not leave half a frame behind.
            await asyncio.shield(self.send(command))
            result = await self._pending[command.id]
        finally:
            del self._pending[command.id]
        if result.error:
            raise CommandError(result.error)
        try:
            answer: AnswerT = msgspec.convert(result.answer, operation.answer_type())
        except msgspec.ValidationError as error:
            name = type(operation).__name__
            raise CommandError(f"{self} gave a malformed answer to {name}: {error}") from error
        return answer

    async def send(self, message: Message, descriptors: Sequence[int] = ()) -> None:
        with suppress(OSError):  # `serve` notices too
            await self._channel.send(message, descriptors)

    def close(self) -> None:
        """Kills the process, wherever it is, unless it has suspended itself."""
        self._is_open = False
        self._assigned.set()
        if self._tether is not None:
            os.close(self._tether)
            self._tether = None
        for command_id in self._pending:
            self._settle(control.Result(command_id, error=f"{self} died"))

    async def _assign(self, assignment: control.Assignment) -> None:
        theirs, self._tether = await scarcity.retry_call(os.pipe)
        if not self._is_open:  # it was closed while we waited
            os.close(theirs)
            raise ConnectionAbortedError
        try:
            tether(theirs, self.pid)
            await self._channel.send(assignment, [theirs])
        finally:
            os.close(theirs)
        self._assigned.set()

    def _settle(self, result: control.Result) -> None:
        outcome = self._pending.get(result.id)
        if outcome and not outcome.done():
            outcome.set_result(result)

    def _watch_notice(
        self, loop: asyncio.AbstractEventLoop, notice: int, on_death: Callable[[int | None], None]
    ) -> None:
        if wait_for_death(notice):
            status = peek_exit_status(self.pid)  # now, since its parent may reap it soon
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(on_death, status)
                loop.call_soon_threadsafe(self._stop_listening)

    def _stop_listening(self) -> None:
        """Ends `serve` after the messages that have arrived, one of which may name an error."""
        with suppress(OSError):  # it has ended already
            self._channel.socket.shutdown(socket.SHUT_RD)
