"""The messages between GMS and its clients; docs/gms.md describes the protocol."""

from enum import StrEnum
from typing import Annotated, Literal

from msgspec import Meta, Struct

from llm_recover.system.wire import MAX_DESCRIPTORS, Codec, Message

VERSION = 1
MAX_WAIT_SECONDS = 7 * 24 * 3600
MAX_LABEL_LENGTH = 1024

_Name = Annotated[str, Meta(min_length=1, max_length=128)]
_Label = Annotated[str, Meta(max_length=MAX_LABEL_LENGTH)]


class SetKey(Struct, frozen=True):
    device: _Name  # a GPU's UUID, or "host"
    fingerprint: _Name


class Want(StrEnum):
    READ = "read"  # waits for a commit
    WRITE = "write"  # waits until nobody holds the set, then empties it
    EITHER = "either"  # reads a committed set, writes an empty one


class SetInfo(Struct, frozen=True):
    key: SetKey
    label: str
    state: Literal["writing", "committed", "condemned"]
    size: int
    allocations: int
    readers: int


class Acquire(Message):
    key: SetKey
    want: Want
    timeout: Annotated[float, Meta(ge=0, le=MAX_WAIT_SECONDS)]
    label: _Label = ""
    unlisted: bool = False  # a set that this lease writes is of no concern to other clients


class Allocate(Message):
    """With a descriptor, that memory joins the set instead of new memory."""

    size: Annotated[int, Meta(gt=0, le=1 << 48)]
    id: Annotated[int, Meta(ge=0, le=1 << 48)] | None = None  # to rebuild a set as it was


class Free(Message):
    id: int


class Commit(Message):
    manifest: bytes


class Export(Message):
    ids: Annotated[list[int], Meta(max_length=MAX_DESCRIPTORS)]


class Condemn(Message):
    """The leased set is corrupt: its name is free at once, its pages when its readers have left."""


class ListSets(Message):
    with_unlisted: bool = False


class Evict(Message):
    """Drop the sets that nobody leases: those with this fingerprint prefix, by default all."""

    fingerprint: str = ""
    device: str | None = None


class Granted(Message):
    writable: bool
    sizes: dict[int, int]
    manifest: bytes


class Allocated(Message):
    """Carries the allocation's descriptor."""

    id: int


class Done(Message):
    """In reply to `Export`, carries one descriptor for each id."""


class Sets(Message):
    sets: list[SetInfo]
    only_device: str | None = None


class Refused(Message):
    code: Literal["protocol", "denied", "timeout", "lease", "out_of_memory", "device"]
    reason: str


Request = Acquire | Allocate | Free | Commit | Export | Condemn | ListSets | Evict
Reply = Granted | Allocated | Done | Sets | Refused

SERVER: Codec[Request] = Codec(VERSION, Request)
CLIENT: Codec[Reply] = Codec(VERSION, Reply)
