"""Tells the supervisor what the engine calls a request that an engine has failed under.

If this engine fails too, its error may name the request.
"""

from contextvars import ContextVar

from llm_recover.contract.control import NamesRequest
from llm_recover.contract.roles import Role
from llm_recover.engine import lifeline
from llm_recover.resume.asgi import AsgiMessage, take_header
from llm_recover.resume.frames import TICKET_HEADER

_ticket: ContextVar[int | None] = ContextVar("ticket", default=None)


def take_from(scope: AsgiMessage) -> None:
    header = take_header(scope, TICKET_HEADER)
    _ticket.set(None if header is None else int(header))


def name_request(name: str) -> None:
    """For each id that the current request gets, before the scheduler has it."""
    if (ticket := _ticket.get()) is not None:
        lifeline.join(Role.SERVER).send(NamesRequest(ticket, name))
