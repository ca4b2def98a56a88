"""How often an engine may have begun the current request before, with or without output."""

from contextvars import ContextVar

from llm_recover.resume.asgi import AsgiMessage, take_header
from llm_recover.resume.frames import REPEAT_HEADER

_count: ContextVar[int] = ContextVar("repeats", default=0)


def take_from(scope: AsgiMessage) -> None:
    _count.set(int(take_header(scope, REPEAT_HEADER) or 0))


def count() -> int:
    return _count.get()
