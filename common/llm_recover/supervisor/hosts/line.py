"""Carries one session's requests in order and exactly once, however often its connection breaks."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Generic, cast

import msgspec

from llm_recover.contract.operations import AnswerT, Operation
from llm_recover.errors import ProtocolError, RecoverError
from llm_recover.supervisor.engines.link import CommandError
from llm_recover.supervisor.hosts.connection import Connection
from llm_recover.supervisor.hosts.messages import Answer, Call, Request
from llm_recover.system import tasks

# It acts at once, so that requests take effect in order. It may return the rest of the work.
Handler = Callable[[Request], Awaitable[object] | None]


class LineClosedError(CommandError):
    """The session has ended, so no answer will come."""


class Reply(Generic[AnswerT]):
    """To a request that is on its way already. Nobody has to await it."""

    def __init__(self, request: Operation[AnswerT], peer: str) -> None:
        self._answer_type = request.answer_type()
        self._peer = peer
        self._answer: Answer | None = None
        self._is_settled = asyncio.Event()

    def settle(self, answer: Answer | None) -> None:
        self._answer = answer
        self._is_settled.set()

    def __await__(self) -> Generator[Any, None, AnswerT]:
        return self._value().__await__()

    async def _value(self) -> AnswerT:
        await self._is_settled.wait()
        if self._answer is None:
            raise LineClosedError(f"{self._peer} is gone")
        if self._answer.error:
            raise CommandError(f"on {self._peer}, {self._answer.error}")
        try:
            value: AnswerT = msgspec.convert(self._answer.value, self._answer_type)
        except msgspec.ValidationError as error:
            raise CommandError(f"{self._peer} gave a malformed answer: {error}") from error
        return value


class Line:
    def __init__(self, peer: str, handle: Handler) -> None:
        self.received = 0
        self.connection: Connection | None = None
        self._peer = peer
        self._handle = handle
        self._sent = 0
        self._unconfirmed: deque[Call | Answer] = deque()
        self._replies: dict[int, Reply[Any]] = {}
        self._work: set[asyncio.Task[None]] = set()
        self._is_closed = False

    @property
    def unconfirmed(self) -> list[Request]:
        """Our requests that the peer may not have."""
        return [frame.request for frame in self._unconfirmed if isinstance(frame, Call)]

    def tell(self, request: Operation[Any]) -> None:
        self._send(Call(self._sent + 1, cast(Request, request), wants_answer=False))

    def ask(self, request: Operation[AnswerT]) -> Reply[AnswerT]:
        reply = Reply(request, self._peer)
        if self._is_closed:
            reply.settle(None)
        else:
            self._replies[self._sent + 1] = reply
            self._send(Call(self._sent + 1, cast(Request, request), wants_answer=True))
        return reply

    def attach(self, connection: Connection) -> None:
        """In place of any earlier one."""
        if self.connection:
            self.connection.abort()
        self.connection = connection
        for frame in self._unconfirmed:
            connection.send(frame)

    def confirm(self, received: int) -> None:
        while self._unconfirmed and self._unconfirmed[0].number <= received:
            self._unconfirmed.popleft()

    def take(self, frame: Call | Answer) -> None:
        if self._is_closed or frame.number <= self.received:
            return
        if frame.number != self.received + 1:
            raise ProtocolError(f"message {frame.number} came after {self.received}")
        self.received = frame.number
        if isinstance(frame, Call):
            self._obey(frame)
        elif reply := self._replies.pop(frame.call, None):
            reply.settle(frame)

    def close(self) -> None:
        """It leaves the connection open, for a last word."""
        self._is_closed = True
        for reply in self._replies.values():
            reply.settle(None)
        self._replies = {}
        for task in self._work:
            task.cancel()

    def _obey(self, call: Call) -> None:
        with tasks.must_not_fail():
            rest = self._handle(call.request)
            if rest is not None:
                task = tasks.spawn(self._finish(call, rest))
                self._work.add(task)
                task.add_done_callback(self._work.remove)
            elif call.wants_answer:
                self._send(Answer(self._sent + 1, call.number))

    async def _finish(self, call: Call, rest: Awaitable[object]) -> None:
        value = None
        failure = None
        try:
            value = await rest
        except (RecoverError, OSError) as error:
            failure = str(error) or type(error).__name__
        if call.wants_answer:
            self._send(Answer(self._sent + 1, call.number, value, failure))

    def _send(self, frame: Call | Answer) -> None:
        if self._is_closed:
            return
        self._sent = frame.number
        self._unconfirmed.append(frame)
        if self.connection:
            self.connection.send(frame)
