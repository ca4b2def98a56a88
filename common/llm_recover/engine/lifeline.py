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
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from llm_recover.contract import control, operations
from llm_recover.contract.control import PRINT_STACKS
from llm_recover.contract.roles import Place, Role, title_of
from llm_recover.engine import blame, cloning, loans, progress
from llm_recover.engine.offers import HeldWeights, Offers
from llm_recover.engine.supervision import control_socket
from llm_recover.errors import ProtocolError, RecoverError
from llm_recover.system import loaded_files, unix
from llm_recover.system.death_notice import DeathNotice
from llm_recover.system.wire import Channel, Message, close_all


class Lifeline:
    assignment: control.Assignment  # a clone gets a new one

    def __init__(self, role: Role, place: Place) -> None:
        self.place = place
        self.before_suspend: list[Callable[[], None]] = []
        self.after_resume: list[Callable[[], None]] = []
        self.role = role
        self._sending = threading.Lock()
        self._tether: list[int] = []
        self._offers = Offers()
        self._loans = loans.Loans()
        self.offer_on_loop = self._offers.add_on_loop
        faulthandler.register(PRINT_STACKS, file=2)
        joined: Future[None] = Future()
        threading.Thread(target=self._run, args=[joined], name="lifeline", daemon=True).start()
        joined.result()
        os.register_at_fork(after_in_child=self._disconnect)

    def hold_rank(self, place: Place, weights: HeldWeights) -> None:
        """From now on the supervisor asks this process for that rank's weights."""
        self._offers.ranks[place] = weights
        self.send(control.HoldsRank(place))

    @property
    def rank_device(self) -> str:
        """That of the rank at its own place. In a clone it may be another than before."""
        return self._offers.ranks[self.place].plan.key.device

    def send(self, message: Message) -> None:
        with self._sending, suppress(OSError):  # without a supervisor, this process is ending
            self._channel.send(message)

    def borrow(self, request: control.BorrowKv) -> loans.Loan | None:
        """It blocks. The caller closes the descriptors."""
        self.send(request)
        return self._loans.wait()

    def report_fatal(self, reason: str, fits_rebuild: bool = False) -> None:
        title = title_of(self.role, self.place)
        self.send(control.Fatal(f"the {title} {reason}", fits_rebuild))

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

    def _run(self, joined: Future[None]) -> None:
        try:
            self._connect()
        except (OSError, ProtocolError) as error:
            advice = "; if llm-recover has been upgraded since its start, restart the replica"
            reason = f"{error}{advice if isinstance(error, ProtocolError) else ''}"
            joined.set_exception(RecoverError(f"cannot join the supervisor: {reason}"))
            return
        joined.set_result(None)
        try:
            with suppress(ConnectionError), self.failures_reported():
                self._listen()
        finally:
            os.kill(os.getpid(), signal.SIGKILL)

    def _listen(self) -> None:
        while True:
            message = self._channel.receive()
            if isinstance(message, control.Command):
                self._obey(message)
            elif isinstance(message, loans.Part):
                self._loans.deliver(message, self._channel.take_descriptors())
            else:
                return

    def _connect(self) -> None:
        self._notice = DeathNotice()
        # The supervisor has the deadline.
        channel = Channel(unix.connect(control_socket(), timeout=None), control.CLIENT)
        engine = os.environ[control.ENGINE_VARIABLE]
        ranks = list(self._offers.ranks)
        join = control.Join(engine, self.role, self.place, ranks, control.VERSION)
        channel.send(join, [self._notice.descriptor])
        assignment = channel.receive()
        if not isinstance(assignment, control.Assignment):
            raise ProtocolError(f"expected an assignment, not {assignment}")
        self._channel = channel
        self._tether = channel.take_descriptors()
        self.assignment = assignment

    def _disconnect(self) -> None:
        close_all(self._tether)  # first, or hanging up would get this process killed
        self._tether = []
        self._channel.close()

    def _obey(self, command: control.Command) -> None:
        match command.operation:
            case operations.Suspend():
                self._suspend(command)
            case operations.Pulse():
                self.send(control.Result(command.id, progress.so_far()))
            case operation:
                outcome = self._offers.start(operation)
                outcome.add_done_callback(functools.partial(self._reply, command))

    def _reply(self, command: control.Command, outcome: Future[object]) -> None:
        error = outcome.exception()
        if error is None:
            self.send(control.Result(command.id, outcome.result()))
            return
        name = type(command.operation).__name__
        details = "".join(traceback.format_exception(error))
        report = f"{name} failed with {type(error).__name__}: {error}\n{details}"
        self.send(control.Result(command.id, error=report))

    def _suspend(self, command: control.Command) -> None:
        """Returns in the original after its capture, and in each clone."""
        for detach in self.before_suspend:
            detach()
        cloning.prune()
        with cloning.wake_socket(Path(self.assignment.http_socket).parent) as listener:
            self._notice.withdraw()
            self.send(control.Result(command.id, loaded_files.imported()))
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
            supervisor.send(control.Result(command.id))


_lifelines: dict[int, Lifeline] = {}  # by pid, because a forked child needs its own


def join(role: Role, place: Place | None = None) -> Lifeline:
    """This process's lifeline. From the first call on, its death fails the engine over.

    A process with several roles is known by the one of its first call.
    """
    if not has_joined():
        _lifelines[os.getpid()] = Lifeline(role, place or Place())
    return _lifelines[os.getpid()]


def has_joined() -> bool:
    return os.getpid() in _lifelines


def borrow(request: control.BorrowKv) -> loans.Loan | None:
    """Over this process's lifeline."""
    return _lifelines[os.getpid()].borrow(request)


def die_on_signals() -> None:
    """An engine's graceful exit is slow and aborts its requests. A failover does neither."""
    for signum in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signum, signal.SIG_DFL)
