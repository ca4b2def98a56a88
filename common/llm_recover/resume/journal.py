"""The journal of one request, as the engine's API server reads and extends it."""

import asyncio
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, TypeVar

import msgspec
from msgspec import Raw, Struct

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


_decode = msgspec.msgpack.Decoder(_Step | Sent).decode
_encode = msgspec.msgpack.Encoder().encode


def _records(data: bytes) -> Iterator[_Step | Sent]:
    view, end = memoryview(data), 0
    while end < len(view):
        start = end + _SIZE_BYTES
        end = start + int.from_bytes(view[end:start])
        yield _decode(view[start:end])


class Journal:
    def __init__(self, past: bytes) -> None:
        self.is_resumed = bool(past)
        self.resumable = True
        self.sent: list[Sent] = []
        self.named_tracks: dict[str, Track[Any]] = {}  # for a plugin, between two of its hooks
        self._steps: defaultdict[int, list[Raw]] = defaultdict(list)
        self._tracks = 0
        self._has_finished_track = False
        self._news = bytearray()
        for record in _records(past):
            if isinstance(record, Sent):
                self.sent.append(record)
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

    def add_step(self, track: int, output: object, is_last: bool) -> None:
        self._has_finished_track |= is_last
        try:
            self.add(_Step(track, Raw(_encode(output))))
        except (TypeError, ValueError, OverflowError) as error:
            self.give_up(f"its output cannot be written down ({type(error).__name__})")

    def add(self, record: _Step | Sent) -> None:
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

    def add(self, step: _T, is_last: bool) -> None:
        self.journal.add_step(self._number, step, is_last)


async def paced(steps: Sequence[_T]) -> AsyncIterator[_T]:
    """A long replay never waits for anything, and must not keep the server from other work."""
    for count, step in enumerate(steps):
        if not count % _STEPS_BETWEEN_PAUSES:
            await asyncio.sleep(0)
        yield step


current_journal: ContextVar[Journal | None] = ContextVar("current_journal", default=None)
