"""The engines' KV events, which tell routers what a cache holds. The supervisor publishes them."""

from msgspec import Struct

from llm_recover.system.wire import Message

# As events have them: its medium, its KV cache group and its hash.
Block = tuple[str | None, int | None, int | bytes]


class EventPort(Struct, frozen=True):
    """Where one data-parallel rank of the stock engine would publish, in ZeroMQ's terms."""

    endpoint: str
    binds: bool  # or else it connects
    replay_endpoint: str | None
    topic: str
    buffer_steps: int  # the batches that are kept for a replay
    hwm: int


class Change(Struct, array_like=True):
    """What an event does to a subscriber's view."""

    blocks: list[Block] | None  # None clears the view
    is_stored: bool = False  # or else removed


class KvEvents(Message):
    """One batch, in the engine's own encoding.

    An engine that cannot announce its adopted blocks anew gives the `changes`, so that its
    successor can withdraw the others.
    """

    port: EventPort
    batch: bytes
    changes: list[Change]


class ListAnnounced(Message):
    port: EventPort


class Announced(Message):
    """What the `changes` add up to. A block stands once for each time that it is stored."""

    blocks: list[Block]
