"""Answers requests for processes. Each is a copy of this one, which must have only one thread."""

import fcntl
import os
import select
import socket
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from llm_recover.engine.forking import messages, python_command
from llm_recover.engine.forking.python_command import PythonCommand
from llm_recover.engine.forking.variables import Variables
from llm_recover.system.wire import Channel, close_all


@dataclass(frozen=True)
class Newborn:
    command: PythonCommand
    start_is_over: int  # a descriptor that reads as ended once its engine has started


@dataclass(frozen=True)
class Server:
    variables: Variables
    why_outdated: Callable[[], str | None]

    def serve(self, sock: socket.socket, start_is_over: int | None = None) -> Newborn:
        """Returns in each new process. This one exits with its requester, or the start's end."""
        channel = Channel(sock, messages.SERVER)
        watched = [sock.fileno()] if start_is_over is None else [sock.fileno(), start_is_over]
        with closing(channel), suppress(ConnectionError):
            while _readable(watched) == [sock.fileno()]:
                request = channel.receive()
                assert isinstance(request, messages.Fork)
                reply_end, *descriptors = channel.take_descriptors()
                reply = Channel(socket.socket(fileno=reply_end), messages.SERVER)
                if self._fork_unless_declined(request, reply):
                    channel.close()
                    return self._become(request, descriptors, reply, start_is_over)
                reply.close()
                close_all(descriptors)
        os._exit(0)

    def _fork_unless_declined(
        self, request: messages.Fork, reply: Channel[messages.Fork | messages.Begin]
    ) -> bool:
        """True in the new process."""
        conflicts = self.variables.conflicts(_environment_of(request))
        reason = f"its imports depend on {', '.join(conflicts)}" if conflicts else None
        if request.is_first:  # the other processes of an engine must be like its first
            reason = reason or self.why_outdated()
        if not reason:
            return _fork_an_orphan()
        with suppress(OSError):
            reply.send(messages.Declined(reason))
        return False

    def _become(
        self,
        request: messages.Fork,
        descriptors: list[int],
        reply: Channel[messages.Fork | messages.Begin],
        start_is_over: int | None,
    ) -> Newborn:
        if request.is_first:
            os.setsid()
            start_is_over = descriptors[-1]
        assert start_is_over is not None
        with closing(reply):
            reply.send(messages.Born(os.getpid()))
            reply.receive()
        os.chdir(request.directory)
        start_is_over = _move_above(start_is_over, max(request.descriptors))
        _renumber(descriptors, request.descriptors)
        self.variables.become(_environment_of(request))
        command = python_command.parse([os.fsdecode(word) for word in request.command])
        assert command is not None
        return Newborn(command, start_is_over)


def _environment_of(request: messages.Fork) -> dict[str, str]:
    return {os.fsdecode(name): os.fsdecode(value) for name, value in request.environment.items()}


def _readable(descriptors: list[int]) -> list[int]:
    poll = select.poll()
    for descriptor in descriptors:
        poll.register(descriptor, select.POLLIN)
    return [descriptor for descriptor, _ in poll.poll()]


def _fork_an_orphan() -> bool:
    """True in the orphan, once the nearest process above us that reaps orphans has adopted it."""
    if go_between := os.fork():
        os.waitpid(go_between, 0)
        return False
    its_exit = os.pidfd_open(os.getpid())
    if os.fork():
        os._exit(0)
    _readable([its_exit])
    os.close(its_exit)
    return True


def _move_above(descriptor: int, number: int) -> int:
    moved = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, number + 1)
    os.close(descriptor)
    return moved


def _renumber(descriptors: list[int], numbers: list[int]) -> None:
    """One may have the number that another is to get."""
    moved = [_move_above(descriptor, max(numbers)) for descriptor in descriptors[: len(numbers)]]
    for descriptor, number in zip(moved, numbers, strict=True):
        os.dup2(descriptor, number)
    close_all(moved)
