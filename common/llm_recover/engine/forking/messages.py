"""How a process is asked for.

`Fork` carries one end of a socket of its own, on which the new process sends `Born` and waits for
`Begin`. So a process whose requester has gone, or has lost interest, ends before it does anything.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from llm_recover.system.wire import Codec, Message

VERSION = 1


class Fork(Message):
    """Carries the socket for the reply, and then a descriptor for each of `descriptors`."""

    command: list[bytes]
    environment: dict[bytes, bytes]
    directory: bytes
    descriptors: list[int]  # the numbers that they get
    # An engine's first process leads a session. It also gets the two last descriptors of all: one
    # that it only keeps open, and one that reads as ended once the engine has started.
    is_first: bool


class Born(Message):
    pid: int


class Declined(Message):
    reason: str


class Begin(Message):
    pass


def fork(
    command: Sequence[str | bytes],
    environment: Mapping[str, str],
    descriptors: Iterable[int],
    is_first: bool,
) -> Fork:
    """In bytes, since a command or a variable need not be valid text."""
    return Fork(
        [os.fsencode(word) for word in command],
        {os.fsencode(name): os.fsencode(value) for name, value in environment.items()},
        os.fsencode(Path.cwd()),
        list(descriptors),
        is_first,
    )


REQUESTER: Codec[Born | Declined] = Codec(VERSION, Born | Declined)
SERVER: Codec[Fork | Begin] = Codec(VERSION, Fork | Begin)
