"""Makes the events of several engines one stream.

A new engine replays the recorded output, and so repeats the events that the client has. They differ
only in ids, times and the order among choices. So each choice's repeats are checked against the
journal and dropped. They also show which old id each new id stands for, and later events are given
the old ids. The model's name counts as an id, since a reload may change it.
"""

import re
import zlib
from collections import defaultdict, deque

from llm_recover.errors import RecoverError
from llm_recover.resume.journal import Journal, SentEvent

# Quotes inside a JSON string are escaped, so that these never match a model's or a user's text.
_CHOICE = re.compile(rb'"index": ?(\d+)')
_ID = re.compile(
    rb'("(?:id|item_id|call_id|signature|model|system_fingerprint)": ?")([^"\\]+)(?=")'
)
_CREATED = re.compile(rb'("created(?:_at)?": ?)(\d{10})')
_NO_CHOICE = -1
_KEEP_ALIVES = (b":", b"event: ping")
_NUMERALS = b"0123456789."  # of times and durations, which no replay repeats


class DivergedError(RecoverError):
    """The replay did not give the events that the client has."""


class Splicer:
    """Takes one engine's event stream, and gives what the client is to see of it."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._unfinished = b""  # the beginning of the next event
        self._held: list[bytes] = []  # new events wait here until all old ids are known
        self._to_repeat: defaultdict[int, deque[SentEvent]] = defaultdict(deque)  # by choice
        self._repeats_left = len(journal.sent)
        self._last_ids: dict[int, list[bytes]] = {}  # by choice, as the client saw them
        self._old_id_of: dict[bytes, bytes] = {}
        self._created: bytes | None = None  # the time that the client saw first
        for sent in journal.sent:
            self._to_repeat[sent.choice].append(sent)
            if self._created is None:
                self._created = sent.created
        journal.sent.clear()

    @property
    def has_caught_up(self) -> bool:
        return self._repeats_left == 0

    def feed(self, data: bytes, is_last: bool) -> bytes:
        """The whole events that the client does not have yet. They are now in the journal."""
        *bodies, self._unfinished = (self._unfinished + data).split(b"\n\n")
        events = [body + b"\n\n" for body in bodies]
        if is_last and self._unfinished:
            events.append(self._unfinished)
        for event in events:
            if self.has_caught_up or not self._drop_if_repeated(event):
                self._held.append(event)
        if not self.has_caught_up:
            if is_last:
                raise DivergedError("the replay ended before the client's last event")
            return b""
        new_events = self._held
        self._held = []
        return b"".join(map(self._pass_on, new_events))

    def _drop_if_repeated(self, event: bytes) -> bool:
        """Whether the client has no use for this event of a replay. Raises if it is wrong."""
        if event.startswith(_KEEP_ALIVES):
            return True
        choice = _choice_of(event)
        if not self._to_repeat[choice]:
            return False
        sent = self._to_repeat[choice].popleft()
        if sent.ids is not None:
            self._last_ids[choice] = sent.ids
        checksum, new_ids = _checksum_and_ids(event)
        old_ids = self._last_ids[choice]
        if checksum != sent.checksum or len(new_ids) != len(old_ids):
            raise DivergedError("the replay gave another event than the client has")
        for new, old in zip(new_ids, old_ids, strict=True):
            # The first pairing holds: SGLang's closing events have the id of whichever choice
            # ended last, and that may be another one in the replay.
            self._old_id_of.setdefault(new, old)
        self._repeats_left -= 1
        return True

    def _pass_on(self, event: bytes) -> bytes:
        """Give a new event the ids and the time that the client knows, and record it."""
        if event.startswith(_KEEP_ALIVES):
            return event
        if self._journal.is_resumed:
            event = _ID.sub(self._with_old_id, event)
            event = _CREATED.sub(self._with_old_time, event)
        checksum, ids = _checksum_and_ids(event)
        sent = SentEvent(_choice_of(event), checksum, None, None)
        if ids != self._last_ids.get(sent.choice):
            sent.ids = ids
            self._last_ids[sent.choice] = ids
        if self._created is None and (match := _CREATED.search(event)):
            sent.created = match[2]
            self._created = sent.created
        self._journal.add(sent)
        return event

    def _with_old_id(self, match: re.Match[bytes]) -> bytes:
        field, new_id = match.groups()
        return field + self._old_id_of.get(new_id, new_id)

    def _with_old_time(self, match: re.Match[bytes]) -> bytes:
        field, new_time = match.groups()
        return field + (self._created or new_time)


def _choice_of(event: bytes) -> int:
    match = _CHOICE.search(event)
    return int(match[1]) if match else _NO_CHOICE


def _checksum_and_ids(event: bytes) -> tuple[int, list[bytes]]:
    """The checksum leaves out ids and numbers, in which a correct replay may differ."""
    parts = _ID.split(event)  # in threes: other text, a field's name, its id
    other_text = b"".join(parts[::3])
    ids = parts[2::3]
    return zlib.crc32(other_text.translate(None, _NUMERALS)), ids
