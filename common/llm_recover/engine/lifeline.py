"""Ties each process that an engine needs to the supervisor.

Each learns of the other's death. A thread of its own takes the supervisor's commands, so that they
reach a process whose main thread is busy.
"""

import faulthandler
import functools
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from llm_recover.contract import control
from llm_recover.contract.control import Operation, Values
from llm_recover.contract.signals import PRINT_STACKS
from llm_recover.engine import blame, cloning, progress
from llm_recover.errors import ProtocolError, RecoverError
from llm_recover.system import unix
from llm_recover.system.death_notice import DeathNotice
from llm_recover.system.wire import Channel, Message, close_all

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
    command = [*supervisor, sys.executable, *sys.orig_argv[1:]]
    os.execve(sys.executable, command, _environment_at_start())


def _environment_at_start() -> Mapping[bytes, bytes]:
    """Without what importing the engine has added, which would make snapshots differ."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")[:-1]
    if not all(entry.find(b"=") > 0 for entry in entries):  # a new process title overwrites it
        return os.environb
    return {name: value for name, _, value in (entry.partition(b"=") for entry in entries)}


class Lifeline:
    assignment: control.Assignment  # a clone gets a new one

    def __init__(self, process: str) -> None:
        self._process = process
        self._sending = threading.Lock()
        self._offers: dict[Operation, Callable[..., Future[Values]]] = {}
        self._tether: list[int] = []
        self.before_suspend: list[Callable[[], None]] = []
        self.after_resume: list[Callable[[], None]] = []
        faulthandler.register(PRINT_STACKS, file=2)
        self.offer_in_thread("stacks", _stacks)
        joined: Future[None] = Future()
        threading.Thread(target=self._hold, args=[joined], name="lifeline", daemon=True).start()
        joined.result()
        os.register_at_fork(after_in_child=self._disconnect)

    def offer(self, operation: Operation, start: Callable[..., Future[Values]]) -> None:
        """`start` takes the command's arguments, and must return at once."""
        self._offers[operation] = start

    def offer_in_thread(self, operation: Operation, work: Callable[..., Values]) -> None:
        self.offer(operation, functools.partial(_in_thread, work))

    def send(self, message: Message) -> None:
        with self._sending, suppress(OSError):  # without a supervisor, this process is ending
            self._channel.send(message)

    def report_fatal(self, reason: str, fits_rebuild: bool = False) -> None:
        self.send(control.Fatal(f"the {self._process} {reason}", fits_rebuild))

    def report_leftover(self, path: str) -> None:
        self.send(control.Leftover(path))

    @contextmanager
    def failures_reported(self) -> Iterator[None]:
        """Report an exception before the engine's own slow crash handling sees it."""
        try:
            yield
        except BaseException as error:
            details = traceback.format_exc()
            # The engine is killed before it can print this, and our log may omit the message.
            print(details, file=sys.stderr, end="", flush=True)
            reason = f"raised {type(error).__name__}\n{details}"
            self.report_fatal(reason, blame.fits_rebuild(error))
            raise

    def _hold(self, joined: Future[None]) -> None:
        try:
            self._connect()
        except (OSError, ProtocolError) as error:
            joined.set_exception(RecoverError(f"cannot join the supervisor: {error}"))
            return
        joined.set_result(None)
        try:
            with suppress(ConnectionError), self.failures_reported():
                while isinstance(command := self._channel.receive(), control.Command):
                    self._obey(command)
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    def _connect(self) -> None:
        self._notice = DeathNotice()
        channel = Channel(unix.connect(control_socket(), _JOIN_TIMEOUT_SECONDS), control.CLIENT)
        join = control.Join(os.environ[control.ENGINE_VARIABLE], self._process)
        channel.send(join, [self._notice.descriptor])
        assignment = channel.receive()
        if not isinstance(assignment, control.Assignment):
            raise ProtocolError(f"expected an assignment, not {assignment}")
        channel.socket.settimeout(None)
        self._channel, self.assignment = channel, assignment
        self._tether = channel.take_descriptors()

    def _disconnect(self) -> None:
        close_all(self._tether)  # first, or hanging up would get this process killed
        self._tether = []
        self._channel.close()

    def _obey(self, command: control.Command) -> None:
        if command.operation == "suspend":
            self._suspend(command)
        elif command.operation == "pulse":
            self.send(control.Result(command.id, progress.pulse()))
        elif start := self._offers.get(command.operation):
            start(**command.arguments).add_done_callback(functools.partial(self._reply, command))
        else:
            self.send(control.Result(command.id, {}))

    def _reply(self, command: control.Command, outcome: Future[Values]) -> None:
        if error := outcome.exception():
            details = "".join(traceback.format_exception(error))
            failure = f"{command.operation} failed: {error}\n{details}"
            self.send(control.Result(command.id, {}, failure))
        else:
            self.send(control.Result(command.id, outcome.result()))

    def _suspend(self, command: control.Command) -> None:
        """Returns in the original after its capture, and in each clone."""
        for detach in self.before_suspend:
            detach()
        cloning.prune()
        with cloning.wake_socket(Path(self.assignment.http_socket).parent) as listener:
            self._notice.withdraw()
            self.send(control.Result(command.id, {"files": cloning.imported_files()}))
            with self._sending:
                self._disconnect()
            supervisor = Channel(listener.accept()[0], control.CLIENT)
        with closing(supervisor):
            resume = supervisor.receive()
            if not isinstance(resume, control.Resume):
                raise ProtocolError(f"expected to be resumed, not {resume}")
            os.environ[control.ENGINE_VARIABLE] = resume.engine
            os.environ[control.SOCKET_VARIABLE] = resume.control_socket
            self._connect()
            cloning.reseed(self.assignment.seed)
            for attach in self.after_resume:
                attach()
            supervisor.send(control.Result(command.id, {}))


def _stacks() -> Values:
    """Not printed here: all processes share one pipe, where their stacks would be shuffled."""
    with os.fdopen(os.memfd_create("stacks"), "w+") as file:
        faulthandler.dump_traceback(file)
        file.seek(0)
        return {"text": file.read()}


def _in_thread(work: Callable[..., Values], **arguments: Any) -> Future[Values]:
    outcome: Future[Values] = Future()

    def run() -> None:
        try:
            outcome.set_result(work(**arguments))
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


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
