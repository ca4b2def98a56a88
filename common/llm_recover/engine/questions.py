"""Asks the supervisor one thing, on a connection of its own."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TypeVar

from llm_recover.contract import control
from llm_recover.engine.supervision import control_socket
from llm_recover.errors import OutOfMemoryError, ProtocolError, RecoverError
from llm_recover.system import unix
from llm_recover.system.wire import Channel, Message, close_all

_Reply = TypeVar("_Reply", bound=Message)
_CONNECT_SECONDS = 60


def ask_supervisor(question: Message, reply_type: type[_Reply]) -> _Reply:
    """It blocks."""
    with _asking(question) as channel:
        return _receive(channel, reply_type)


def borrow(
    question: control.BorrowKvPages | control.BorrowKvTable,
) -> tuple[str, list[int]] | None:
    """The memory's id and descriptors, which the caller closes. None if GMS cannot be reached."""
    descriptors: list[int] = []
    with _asking(question) as channel:
        loan = _receive(channel, control.KvLoan)
        if loan.shortage:
            raise OutOfMemoryError(loan.shortage)
        try:
            while len(descriptors) < loan.allocations:
                _receive(channel, control.Descriptors)
                descriptors += channel.take_descriptors()
        except BaseException:
            close_all(descriptors)
            raise
    return (loan.id, descriptors) if descriptors else None


@contextmanager
def _asking(question: Message) -> Iterator[Channel[control.FromSupervisor]]:
    sock = unix.connect(control_socket(), _CONNECT_SECONDS)
    sock.settimeout(None)  # the supervisor has the deadline
    with closing(Channel(sock, control.CLIENT)) as channel:
        channel.send(question)
        yield channel


def _receive(channel: Channel[control.FromSupervisor], reply_type: type[_Reply]) -> _Reply:
    reply = channel.receive()
    if isinstance(reply, control.Refused):
        raise RecoverError(reply.reason)
    if not isinstance(reply, reply_type):
        raise ProtocolError(f"expected {reply_type.__name__}, not {type(reply).__name__}")
    return reply
