"""The journal of one request, as the engine's API server reads and extends it.

A journal is a series of entries, each a 4-byte size and that much msgpack. A request may start
several generations, as with `n` or several prompts, and each of those has a `Track` in it.
"""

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


class _Output(Struct, array_like=True, tag=0):
    """One output of the engine, in a form that its plugin chooses."""

    track: int
    output: Raw


class SentEvent(Struct, array_like=True, tag=1):
    """One event that went to the client."""

    choice: int
    checksum: int
    ids: list[bytes] | None  # None if they are those of the choice's last event
    created: bytes | None  # in the first event that has it


class _TrackBegan(Struct, array_like=True, tag=2):
    """The prompt that a generation began with."""

    track: int
    prompt: Prompt


_Entry = _Output | SentEvent | _TrackBegan
_decode = msgspec.msgpack.Decoder(_Entry).decode
_encode = msgspec.msgpack.Encoder().encode


def _entries_in(data: bytes) -> Iterator[_Entry]:
    view = memoryview(data)
    end = 0
    while end < len(view):
        start = end + _SIZE_BYTES
        size = int.from_bytes(view[end:start])
        end = start + size
        yield _decode(view[start:end])


class Journal:
    """`past` is what earlier engines wrote for this request. It is empty for a new one."""

    def __init__(self, past: bytes) -> None:
        self.is_resumed = bool(past)
        self.resumable = True
        self.cannot_go_on: str | None = None  # why a resumed stream must end with an error
        self.fetched_media: list[str] = []  # their digests, for a plugin that sees the fetches
        self.sent: list[SentEvent] = []  # by earlier engines
        self.named_tracks: dict[str, Track[Any]] = {}  # for a plugin, between two of its hooks
        self._steps: defaultdict[int, list[Raw]] = defaultdict(list)
        self._prompts: dict[int, Prompt] = {}
        self._opened_tracks = 0
        self._has_finished_track = False
        self._untaken = bytearray()  # the entries that the gateway does not have yet
        for entry in _entries_in(past):
            if isinstance(entry, SentEvent):
                self.sent.append(entry)
            elif isinstance(entry, _TrackBegan):
                self._prompts[entry.track] = entry.prompt
            else:
                self._steps[entry.track].append(entry.output)

    def open_track(self, step_type: type[_T]) -> "Track[_T]":
        """For the request's next generation. They must be opened in the same order every time."""
        if self._has_finished_track:
            self.give_up("its generations depend on each other, as with tools run by the server")
        number = self._opened_tracks
        self._opened_tracks += 1
        decode = msgspec.msgpack.Decoder(step_type).decode
        past = [decode(step) for step in self._steps.pop(number, [])]
        return Track(self, number, past)

    def give_up(self, reason: str) -> None:
        """The stream goes on, but it will not survive this engine."""
        if self.resumable:
            logger.debug("a stream cannot be resumed: %s", reason)
        self.resumable = False
        self._untaken.clear()

    def begin(self, track: int, prompt: Prompt) -> Prompt:
        if track not in self._prompts:
            self._prompts[track] = prompt
            self.add(_TrackBegan(track, prompt))
        if obstacle := self._prompts[track].obstacle(prompt):
            self.end(obstacle)
        return self._prompts[track]

    def end(self, reason: str) -> NoReturn:
        """A resumed stream ends with an error, whatever the engine makes of the exception."""
        self.cannot_go_on = reason
        raise ValueError(f"this stream cannot go on: {reason}")

    def add_step(self, track: int, output: object, is_last: bool) -> None:
        if is_last:
            self._has_finished_track = True
        try:
            self.add(_Output(track, Raw(_encode(output))))
        except (TypeError, ValueError, OverflowError) as error:
            self.give_up(f"its output cannot be written down ({type(error).__name__})")

    def add(self, entry: _Entry) -> None:
        if self.resumable:
            encoded = _encode(entry)
            self._untaken += len(encoded).to_bytes(_SIZE_BYTES) + encoded

    def take_news(self) -> bytes:
        """The entries that were added since the last call."""
        entries = bytes(self._untaken)
        self._untaken.clear()
        return entries


class Track(Generic[_T]):
    """The outputs of one generation. A plugin adds each before the server's routes see it."""

    def __init__(self, journal: Journal, number: int, past: list[_T]) -> None:
        self.journal = journal
        self._number = number
        self.past = past  # the outputs of earlier engines, which the plugin replays first

    def begin(self, prompt: Prompt) -> Prompt:
        """The prompt to generate from: the first engine's. Raises if that is lost."""
        return self.journal.begin(self._number, prompt)

    def add(self, step: _T, is_last: bool) -> None:
        self.journal.add_step(self._number, step, is_last)


async def paced(steps: Sequence[_T]) -> AsyncIterator[_T]:
    """The steps, with pauses. A long replay would otherwise keep the event loop to itself."""
    for count, step in enumerate(steps):
        if count % _STEPS_BETWEEN_PAUSES == 0:
            await asyncio.sleep(0)
        yield step


current_journal: ContextVar[Journal | None] = ContextVar("current_journal", default=None)
