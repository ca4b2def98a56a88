"""What an engine is told about the KV cache that it takes over, and what it found there."""

from enum import IntEnum

from msgspec import Struct


class KvVerdict(IntEnum):
    """Ordered by distrust, so that the worst of several is their `max`."""

    KEEP = 0  # every sealed block
    VERIFY = 1  # only those that match their checksums; anything else may hold any bytes
    EMPTY = 2


class Promotion(Struct, frozen=True):
    phases: dict[str, float]  # the seconds that each took
    kept_tokens: int = 0  # in the engine's prefix cache now
    why_none_kept: str | None = None  # if the engine knows more than the verdict says
