"""Makes the events of several engines one stream.

Replayed output gives the same events again, apart from ids, times and the order among choices. So
events are counted for each choice, and the ids of a repeated event say what the new ids stand for.
"""

import re
import zlib
from collections import defaultdict, deque

from llm_recover.errors import RecoverError
from llm_recover.resume.journal import Journal, Sent

# Quotes inside a JSON string are escaped, so that these never match a model's or a user's text.
_CHOICE = re.compile(rb'"index": ?(\d+)')
_ID = re.compile(rb'("(?:id|item_id|call_id|signature)": ?")([^"\\]+)(?=")')
_CREATED = re.compile(rb'("created(?:_at)?": ?)(\d{10})')
_NO_CHOICE = -1
_KEEP_ALIVES = (b":", b"event: ping")
_NUMERALS = b"0123456789."  # of times and durations, which no replay repeats


class DivergedError(RecoverError):
    """The replay did not give the events that the client has."""


class Splicer:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._unfinished = b""
        self._held: list[bytes] = []  # new events, until all old ids are known
        self._to_repeat: defaultdict[int, deque[Sent]] = defaultdict(deque)
        self._repeats_left = len(journal.sent)
        self._last_ids: dict[int, list[bytes]] = {}  # by choice, as the client saw them
        self._old_ids: dict[bytes, bytes] = {}
        self._created: bytes | None = None
        for sent in journal.sent:
            self._to_repeat[sent.choice].append(sent)
            self._created = self._created or sent.created
        journal.sent.clear()

    @property
    def has_caught_up(self) -> bool:
        return not self._repeats_left

    def feed(self, data: bytes, is_last: bool) -> bytes:
        """The whole events that the client does not have yet. They are now in the journal."""
        *bodies, self._unfinished = (self._unfinished + data).split(b"\n\n")
        events = [body + b"\n\n" for body in bodies]
        if is_last and self._unfinished:
            events.append(self._unfinished)
        self._held += [event for event in events if self.has_caught_up or not self._skip(event)]
        if not self.has_caught_up:
            if is_last:
                raise DivergedError("the replay ended before the client's last event")
            return b""
        events, self._held = self._held, []
        return b"".join(map(self._pass_on, events))

    def _skip(self, event: bytes) -> bool:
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
        if (checksum, len(new_ids)) != (sent.checksum, len(old_ids)):
            raise DivergedError("the replay gave another event than the client has")
        for new, old in zip(new_ids, old_ids, strict=True):
            # SGLang gives its closing events the id of whichever choice ended last.
            self._old_ids.setdefault(new, old)
        self._repeats_left -= 1
        return True

    def _pass_on(self, event: bytes) -> bytes:
        if event.startswith(_KEEP_ALIVES):
            return event
        if self._journal.is_resumed:
            event = _ID.sub(lambda match: match[1] + self._old_ids.get(match[2], match[2]), event)
            event = _CREATED.sub(lambda match: match[1] + (self._created or match[2]), event)
        checksum, ids = _checksum_and_ids(event)
        sent = Sent(_choice_of(event), checksum, None, None)
        if ids != self._last_ids.get(sent.choice):
            self._last_ids[sent.choice] = sent.ids = ids
        if self._created is None and (match := _CREATED.search(event)):
            self._created = sent.created = match[2]
        self._journal.add(sent)
        return event


def _choice_of(event: bytes) -> int:
    match = _CHOICE.search(event)
    return int(match[1]) if match else _NO_CHOICE


def _checksum_and_ids(event: bytes) -> tuple[int, list[bytes]]:
    parts = _ID.split(event)  # in threes: other text, a field's name, its id
    return zlib.crc32(b"".join(parts[::3]).translate(None, _NUMERALS)), parts[2::3]
