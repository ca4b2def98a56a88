"""How a journal travels between an engine and the gateway. It is never stored."""

import struct

from msgspec import Struct

# On a request: how many bytes of journal precede the body. On a response: one of the words below.
# The gateway removes it in both directions, so that a client can neither see nor set it.
JOURNAL_HEADER = "x-llm-recover-journal"
STREAM = "stream"  # frames, with the client's events
WHOLE = "whole"  # frames without events, and then one whose events are a `WholeAnswer` in msgpack
REFUSED = "refused"  # no frames: the engine cannot go on from this journal, and the body says why

# On a request that an engine has failed under: a number, for `control.NamesRequest`.
TICKET_HEADER = "x-llm-recover-ticket"

# On a request that has been sent to an engine before: how often.
REPEAT_HEADER = "x-llm-recover-repeat"

# The answers that follow from the request and the model's output alone.
RESUMABLE_ROUTES = (
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/messages",
    "/v1/responses",
    "/generate",
)

# A frame is this head, new entries for the journal, and the events that they describe. The head has
# the sizes of those two, and whether the stream can be resumed (0 or 1) or must be sent again.
_HEAD = struct.Struct(">IIB")
_REPEAT = 2
REPEAT_FRAME = _HEAD.pack(0, 0, _REPEAT)  # the last of an answer that is to be asked for again


class WholeAnswer(Struct, array_like=True):
    """An answer that is not streamed. Its journal has gone ahead of it, under a head of ours."""

    status: int
    headers: list[tuple[bytes, bytes]]
    body: bytes


def frame(journal: bytes, events: bytes, resumable: bool) -> bytes:
    return _HEAD.pack(len(journal), len(events), resumable) + journal + events


class FrameReader:
    """Gives out whole frames only, so that a journal never differs from the events beside it."""

    def __init__(self) -> None:
        self._buffer = bytearray()
        self.resumable = True
        self.wants_repeat = False

    def feed(self, chunk: bytes) -> tuple[bytes, bytes]:
        """The journal and the events of the frames that `chunk` completes."""
        buffer = self._buffer
        if not buffer and len(chunk) >= _HEAD.size:  # nearly always, it is exactly one frame
            journal_size, events_size, state = _HEAD.unpack_from(chunk)
            events_start = _HEAD.size + journal_size
            if events_start + events_size == len(chunk):
                self._note(state)
                return chunk[_HEAD.size : events_start], chunk[events_start:]
        buffer += chunk
        journal = []
        events = []
        start = 0
        while start + _HEAD.size <= len(buffer):
            journal_size, events_size, state = _HEAD.unpack_from(buffer, start)
            events_start = start + _HEAD.size + journal_size
            end = events_start + events_size
            if end > len(buffer):
                break
            journal.append(buffer[start + _HEAD.size : events_start])
            events.append(buffer[events_start:end])
            self._note(state)
            start = end
        del buffer[:start]
        return b"".join(journal), b"".join(events)

    def _note(self, state: int) -> None:
        if state == _REPEAT:
            self.wants_repeat = True
        else:
            self.resumable = bool(state)
