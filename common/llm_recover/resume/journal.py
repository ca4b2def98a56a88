"""The journal of one request, as the engine's API server reads and extends it."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NoReturn, TypeVar

import msgspec
from msgspec import Raw, Struct

from llm_recover.resume.prompt import Prompt

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_SIZE_BYTES = 4
_STEPS_BETWEEN_PAUSES = 64


class _Step(Struct, array_like=True, tag=0):
    """One output of the engine, in a form that its plugin chooses."""

    track: int
    output: Raw


class Sent(Struct, array_like=True, tag=1):
    """One event that went to the client."""

    choice: int
    checksum: int
    ids: list[bytes] | None  # None if they are those of the choice's last event
    created: bytes | None  # in the first event that has it


class _Began(Struct, array_like=True, tag=2):
    track: int
    prompt: Prompt


_Record = _Step | Sent | _Began
_decode = msgspec.msgpack.Decoder(_Record).decode
_encode = msgspec.msgpack.Encoder().encode


def _records(data: bytes) -> Iterator[_Record]:
    view, end = memoryview(data), 0
    while end < len(view):
        start = end + _SIZE_BYTES
        end = start + int.from_bytes(view[end:start])
        yield _decode(view[start:end])


class Journal:
    def __init__(self, past: bytes) -> None:
        self.is_resumed = bool(past)
        self.resumable = True
        self.cannot_go_on: str | None = None  # why a resumed stream must end with an error
        self.fetched_media: list[str] = []  # their digests, for a plugin that sees the fetches
        self.sent: list[Sent] = []
        self.named_tracks: dict[str, Track[Any]] = {}  # for a plugin, between two of its hooks
        self._steps: defaultdict[int, list[Raw]] = defaultdict(list)
        self._prompts: dict[int, Prompt] = {}
        self._tracks = 0
        self._has_finished_track = False
        self._news = bytearray()
        for record in _records(past):
            if isinstance(record, Sent):
                self.sent.append(record)
            elif isinstance(record, _Began):
                self._prompts[record.track] = record.prompt
            else:
                self._steps[record.track].append(record.output)

    def open_track(self, step_type: type[_T]) -> "Track[_T]":
        """For the request's next generation. They must be opened in the same order every time."""
        if self._has_finished_track:
            self.give_up("its generations depend on each other, as with tools run by the server")
        number, self._tracks = self._tracks, self._tracks + 1
        decode = msgspec.msgpack.Decoder(step_type).decode
        return Track(self, number, [decode(step) for step in self._steps.pop(number, [])])

    def give_up(self, reason: str) -> None:
        """The stream goes on, but it will not survive this engine."""
        if self.resumable:
            logger.debug("a stream cannot be resumed: %s", reason)
        self.resumable = False
        self._news.clear()

    def begin(self, track: int, prompt: Prompt) -> Prompt:
        if track not in self._prompts:
            self._prompts[track] = prompt
            self.add(_Began(track, prompt))
        if obstacle := self._prompts[track].obstacle(prompt):
            self.end(obstacle)
        return self._prompts[track]

    def end(self, reason: str) -> NoReturn:
        """A resumed stream ends with an error, whatever the engine makes of the exception."""
        self.cannot_go_on = reason
        raise ValueError(f"this stream cannot go on: {reason}")

    def add_step(self, track: int, output: object, is_last: bool) -> None:
        self._has_finished_track |= is_last
        try:
            self.add(_Step(track, Raw(_encode(output))))
        except (TypeError, ValueError, OverflowError) as error:
            self.give_up(f"its output cannot be written down ({type(error).__name__})")

    def add(self, record: _Record) -> None:
        if self.resumable:
            encoded = _encode(record)
            self._news += len(encoded).to_bytes(_SIZE_BYTES) + encoded

    def take_news(self) -> bytes:
        news = bytes(self._news)
        self._news.clear()
        return news


class Track(Generic[_T]):
    """The outputs of one generation. A plugin adds each before the server's routes see it."""

    def __init__(self, journal: Journal, number: int, past: list[_T]) -> None:
        self.journal, self._number, self.past = journal, number, past

    def begin(self, prompt: Prompt) -> Prompt:
        """The prompt to generate from: the first engine's. Raises if that is lost."""
        return self.journal.begin(self._number, prompt)

    def add(self, step: _T, is_last: bool) -> None:
        self.journal.add_step(self._number, step, is_last)


async def paced(steps: Sequence[_T]) -> AsyncIterator[_T]:
    """A long replay never waits for anything, and must not keep the server from other work."""
    for count, step in enumerate(steps):
        if not count % _STEPS_BETWEEN_PAUSES:
            await asyncio.sleep(0)
        yield step


current_journal: ContextVar[Journal | None] = ContextVar("current_journal", default=None)
