"""What an engine is told about the KV cache that it takes over, and what it found there."""

from collections.abc import Sequence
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
    must_connect: bool = False  # before it serves

    @property
    def seconds(self) -> float:
        return sum(self.phases.values())


def all_together(promotions: Sequence[Promotion]) -> Promotion:
    """Of data-parallel ranks, which have a cache each and took them over at the same time."""
    slowest = max(promotions, key=lambda promotion: promotion.seconds)
    kept_tokens = sum(promotion.kept_tokens for promotion in promotions)
    reasons = [promotion.why_none_kept for promotion in promotions if promotion.why_none_kept]
    must_connect = any(promotion.must_connect for promotion in promotions)
    return Promotion(slowest.phases, kept_tokens, reasons[0] if reasons else None, must_connect)
