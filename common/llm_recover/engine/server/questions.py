"""Asks the supervisor one thing, on a connection of its own."""

from contextlib import closing
from typing import TypeVar

from llm_recover.contract import control
from llm_recover.engine.supervision import control_socket
from llm_recover.errors import ProtocolError, RecoverError
from llm_recover.system import unix
from llm_recover.system.wire import Channel, Message

_Reply = TypeVar("_Reply", bound=Message)
_CONNECT_SECONDS = 60


def ask_supervisor(question: Message, reply_type: type[_Reply]) -> _Reply:
    """It blocks."""
    sock = unix.connect(control_socket(), _CONNECT_SECONDS)
    sock.settimeout(None)  # the supervisor has the deadline
    with closing(Channel(sock, control.CLIENT)) as channel:
        channel.send(question)
        reply = channel.receive()
    if isinstance(reply, control.Refused):
        raise RecoverError(reply.reason)
    if not isinstance(reply, reply_type):
        raise ProtocolError(f"expected {reply_type.__name__}, not {type(reply).__name__}")
    return reply
