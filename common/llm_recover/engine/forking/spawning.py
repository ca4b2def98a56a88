"""Has `multiprocessing` fork the processes that it would spawn.

By the time that a process starts another it has threads, and often the CUDA driver. So it leaves a
copy of itself behind before it runs anything, and its children are forked from that.
"""

import multiprocessing.util
import os
import resource
import socket
import threading
from collections.abc import Sequence
from contextlib import closing, suppress

from llm_recover.engine.forking import messages, python_command
from llm_recover.engine.forking.server import Newborn, Server
from llm_recover.system import libc
from llm_recover.system.wire import Channel

_SPAWNED = "--multiprocessing-fork"  # ends the command of each; the resource tracker's lacks it
_STANDARD_STREAMS = (0, 1, 2)
_LIMITS = (resource.RLIMIT_NOFILE, resource.RLIMIT_STACK, resource.RLIMIT_MEMLOCK)


def leave_copy(server: Server, newborn: Newborn) -> Newborn:
    """Returns in this process, and in each of its descendants that is forked."""
    while True:
        ours, theirs = socket.socketpair()
        if copy := os.fork():
            break
        ours.close()
        newborn = server.serve(theirs, newborn.start_is_over)
    theirs.close()
    os.close(newborn.start_is_over)
    spawner = _Spawner(ours, newborn.command.interpreter[0])
    multiprocessing.util.spawnv_passfds = spawner.spawn  # type: ignore[assignment]
    threading.Thread(target=_reap, args=[copy], name="copy-reaper", daemon=True).start()
    return newborn


def _reap(copy: int) -> None:
    with suppress(ChildProcessError):
        os.waitpid(copy, 0)


class _Spawner:
    def __init__(self, sock: socket.socket, interpreter: str) -> None:
        self._channel = Channel(sock, messages.REQUESTER)
        self._interpreter = interpreter
        self._owner = os.getpid()
        self._turn = threading.Lock()
        self._execute = multiprocessing.util.spawnv_passfds

    def spawn(self, path: bytes, args: Sequence[str | bytes], passfds: Sequence[int]) -> int:
        """Whatever cannot be forked is started as usual."""
        words = [os.fsdecode(word) for word in args]
        # An engine binds workers to a NUMA node by naming a script of its own as the interpreter.
        is_python = python_command.parse(words) is not None and words[0] == self._interpreter
        if is_python and words[-1] == _SPAWNED and os.getpid() == self._owner:
            with self._turn, libc.adopting_orphans(), suppress(ConnectionError):
                if pid := self._fork(words, [*_STANDARD_STREAMS, *map(int, passfds)]):
                    return pid
        return self._execute(path, args, passfds)

    def _fork(self, command: list[str], descriptors: list[int]) -> int | None:
        request = messages.fork(command, os.environ, descriptors, is_first=False)
        ours, theirs = socket.socketpair()
        with closing(Channel(ours, messages.REQUESTER)) as reply:
            with theirs:
                self._channel.send(request, [theirs.fileno(), *descriptors])
            answer = reply.receive()
            if isinstance(answer, messages.Declined):
                print(f"a process imports the engine anew: {answer.reason}", flush=True)
                return None
            # A child inherits these from the thread that starts it.
            os.sched_setaffinity(answer.pid, os.sched_getaffinity(0))
            for limit in _LIMITS:
                resource.prlimit(answer.pid, limit, resource.getrlimit(limit))
            reply.send(messages.Begin())
            return answer.pid
