"""The journal of one request, as the engine's API server reads and extends it.

A journal is a series of entries, each a 4-byte size and that much msgpack. A request may start
several generations, as with `n` or several prompts, and each of those has a `Track` in it.
"""

import asyncio
import functools
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, Generic, NoReturn, TypeVar

import msgspec
from msgspec import Raw, Struct

from llm_recover.resume.prompt import Prompt

logger = logging.getLogger(__name__)

_T = TypeVar("_T")
_SIZE_BYTES = 4
_STEPS_IN_A_TURN = 64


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


class _Fact(Struct, array_like=True, tag=3):
    """Something that the first engine chose or found, and that the next must not choose anew."""

    subject: str
    value: str


_Entry = _Output | SentEvent | _TrackBegan | _Fact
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
        self.cannot_go_on: str | None = None  # why a resumed request is refused
        self.wants_repeat = False
        self.fetched_media: list[str] = []  # their digests, for a plugin that sees the fetches
        self.sent: list[SentEvent] = []  # by earlier engines
        self.generations: dict[str, Any] = {}  # for a plugin, between two of its hooks
        self.has_unstreamed_track = False
        self.on_unstreamed_progress: Callable[[], None] = lambda: None  # no event will carry it
        self._facts: dict[str, str] = {}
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
            elif isinstance(entry, _Fact):
                self._facts[entry.subject] = entry.value
            else:
                self._steps[entry.track].append(entry.output)
        self._tracks_to_resume = {*self._prompts, *self._steps}

    def fact(self, subject: str) -> str | None:
        return self._facts.get(subject)

    def settle(self, subject: str, value: str) -> str:
        """The value that the first engine gave for this subject, which may be this one."""
        if subject not in self._facts:
            self._facts[subject] = value
            self.add(_Fact(subject, value))
        return self._facts[subject]

    def open_track(self, step_type: type[_T], is_streamed: bool = True) -> "Track[_T]":
        """For the request's next generation. They must be opened in the same order every time."""
        if self._has_finished_track:
            self.give_up("its generations depend on each other, as with tools run by the server")
        if not is_streamed:
            self.has_unstreamed_track = True
        number = self._opened_tracks
        self._opened_tracks += 1
        decode = msgspec.msgpack.Decoder(step_type).decode
        past = [decode(step) for step in self._steps.pop(number, [])]
        return Track(self, number, past)

    def give_up(self, reason: str) -> None:
        """The answer goes on, but it will not survive this engine."""
        if self.resumable:
            logger.debug("an answer cannot be resumed: %s", reason)
        self.resumable = False
        self._untaken.clear()
        self._note_progress()

    def begin(self, track: int, prompt: Prompt) -> Prompt:
        if track not in self._prompts:
            self._prompts[track] = prompt
            self.add(_TrackBegan(track, prompt))
        if obstacle := self._prompts[track].obstacle(prompt):
            self.end(obstacle)
        if track in self._tracks_to_resume:
            self._tracks_to_resume.remove(track)
            self._note_progress()
        return self._prompts[track]

    def end(self, reason: str) -> NoReturn:
        """A resumed request is refused, whatever the engine makes of the exception."""
        self.cannot_go_on = reason
        raise ValueError(f"this request cannot go on: {reason}")

    def ask_for_repeat(self) -> NoReturn:
        """The gateway sends the request again, with all of the journal that it has by now."""
        self.wants_repeat = True
        raise ValueError("this request is to be sent again")

    def add_step(self, track: int, output: object) -> None:
        try:
            self.add(_Output(track, Raw(_encode(output))))
        except (TypeError, ValueError, OverflowError) as error:
            self.give_up(f"its output cannot be written down ({type(error).__name__})")
        self._tracks_to_resume.discard(track)
        self._note_progress()

    def finish_track(self) -> None:
        self._has_finished_track = True

    def add(self, entry: _Entry) -> None:
        if self.resumable:
            encoded = _encode(entry)
            self._untaken += len(encoded).to_bytes(_SIZE_BYTES) + encoded

    def take_news(self) -> bytes:
        """The entries that were added since the last call."""
        entries = bytes(self._untaken)
        self._untaken.clear()
        return entries

    def _note_progress(self) -> None:
        # Not while a track may still be refused: after the first frame it is too late for that.
        if self.has_unstreamed_track and not self._tracks_to_resume:
            self.on_unstreamed_progress()


class Track(Generic[_T]):
    """The outputs of one generation. A plugin adds each before the server's routes see it."""

    def __init__(self, journal: Journal, number: int, past: list[_T]) -> None:
        self.journal = journal
        self._number = number
        self.past = past  # the outputs of earlier engines, which the plugin replays first

    def begin(self, prompt: Prompt) -> Prompt:
        """The prompt to generate from: the first engine's. Raises if that is lost."""
        return self.journal.begin(self._number, prompt)

    def first_name(self, name: str) -> str:
        """What the first engine called the generation, and so what the client calls it."""
        return self.journal.settle(f"the name of track {self._number}", name)

    def add(self, step: _T, is_last: bool = False) -> None:
        self.journal.add_step(self._number, step)
        if is_last:
            self.finish()

    def finish(self) -> None:
        """Without a last step. The next engine would generate the end again."""
        self.journal.finish_track()


async def paced(steps: Sequence[_T]) -> AsyncIterator[_T]:
    """The steps, in short turns that all replays share, so that the event loop stays quick.

    A server accepts one connection in each round of its loop. If every replay ran in every round,
    the last resumed requests would reach the scheduler only after the first had been replayed.
    """
    turn = _replay_turn(asyncio.get_running_loop())
    for count, step in enumerate(steps):
        if count % _STEPS_IN_A_TURN == 0:
            async with turn:
                await asyncio.sleep(0)
        yield step


@functools.lru_cache(maxsize=1)
def _replay_turn(_loop: asyncio.AbstractEventLoop) -> asyncio.Lock:
    return asyncio.Lock()


current_journal: ContextVar[Journal | None] = ContextVar("current_journal", default=None)
