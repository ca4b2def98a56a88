"""Ties each process that an engine needs to the supervisor: each learns of the other's death."""

import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from llm_recover import unix
from llm_recover.engine import control
from llm_recover.engine.death_notice import DeathNotice
from llm_recover.errors import ProtocolError, RecoverError
from llm_recover.wire import Channel, Message

_JOIN_TIMEOUT_SECONDS = 60


def is_supervised() -> bool:
    return control.ENGINE_VARIABLE in os.environ


def control_socket() -> Path:
    return Path(os.environ[control.SOCKET_VARIABLE])


def hand_over_to_supervisor() -> NoReturn:
    """Become the supervisor of the command that started this process."""
    sys.stdout.flush()
    sys.stderr.flush()
    # -P: a directory that happens to be the current one must not shadow our imports.
    supervisor = [sys.executable, "-P", "-m", "llm_recover", "serve", "--"]
    os.execv(sys.executable, [*supervisor, sys.executable, *sys.orig_argv[1:]])


class Lifeline:
    def __init__(self, process: str) -> None:
        self._process = process
        self._sending = threading.Lock()
        self._channel = Channel(
            unix.connect(control_socket(), _JOIN_TIMEOUT_SECONDS), control.CLIENT
        )
        joined: Future[control.Assignment] = Future()
        threading.Thread(target=self._hold, args=[joined], name="lifeline", daemon=True).start()
        self.assignment = joined.result()

    def report_fatal(self, reason: str) -> None:
        self._send(control.Fatal(f"the {self._process} {reason}"))

    def report_leftover(self, path: str) -> None:
        self._send(control.Leftover(path))

    @contextmanager
    def failures_reported(self) -> Iterator[None]:
        """Report an exception before the engine's own slow crash handling sees it."""
        try:
            yield
        except BaseException as error:
            self.report_fatal(f"raised {type(error).__name__}\n{traceback.format_exc()}")
            raise

    def _send(self, message: Message) -> None:
        with self._sending, suppress(OSError):  # without a supervisor, `_hold` ends the process
            self._channel.send(message)

    def _hold(self, joined: Future[control.Assignment]) -> None:
        try:
            notice = DeathNotice()
            join = control.Join(os.environ[control.ENGINE_VARIABLE], self._process)
            self._channel.send(join, [notice.descriptor])
            assignment = self._channel.receive()
            if not isinstance(assignment, control.Assignment):
                raise ProtocolError(f"expected an assignment, not {assignment}")
        except (OSError, ProtocolError) as error:
            joined.set_exception(RecoverError(f"cannot join the supervisor: {error}"))
            return
        self._channel.socket.settimeout(None)
        joined.set_result(assignment)
        with suppress(OSError):
            self._channel.socket.recv(1)  # returns when the supervisor is gone
        os.kill(os.getpid(), signal.SIGKILL)


_lifelines: dict[int, Lifeline] = {}  # by pid, because a forked child needs its own


def join(process: str) -> Lifeline:
    """This process's lifeline. From the first call on, its death fails the engine over."""
    if os.getpid() not in _lifelines:
        _lifelines[os.getpid()] = Lifeline(process)
    return _lifelines[os.getpid()]


def die_on_signals() -> None:
    """An engine's graceful exit is slow and aborts its requests. A failover does neither."""
    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, signal.SIG_DFL)
