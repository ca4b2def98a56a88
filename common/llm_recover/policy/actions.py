"""What the policy can ask of the supervisor, and the event that answers each request."""

from dataclasses import dataclass
from typing import Literal

from llm_recover.contract.plans import Rung, Source


@dataclass(frozen=True)
class Start:
    """Report `ready`."""

    engine: str
    source: Source
    beside_primary: bool = False
    run_loader: bool = False  # instead of rebuilding the model


@dataclass(frozen=True)
class Promote:
    """Report `promoted`."""

    engine: str


@dataclass(frozen=True)
class Route:
    """Send traffic to the engine. `rung` is how it recovered the replica; the first has none."""

    engine: str
    rung: Rung | None


@dataclass(frozen=True)
class Hold:
    """Cut the serving engine off, and hold requests."""


@dataclass(frozen=True)
class Kill:
    """Report `gone` once the engine's processes are."""

    engine: str


@dataclass(frozen=True)
class Capture:
    """Report `ready` when the engine is parked again, and `captured` in any case."""

    engine: str


@dataclass(frozen=True)
class Verify:
    """Have the engine compare the weights with their checksums. Report `verifying`, `verified`."""

    engine: str


@dataclass(frozen=True)
class Discard:
    """Remove from GMS the weights, and whatever else lay on their devices."""


@dataclass(frozen=True)
class BackOff:
    """Raise an alert, and report `retry` after this long. It replaces any earlier back-off."""

    seconds: float
    because: Literal["shadow", "crashes"]


@dataclass(frozen=True)
class GiveUp:
    because: Literal["rungs", "crashes", "reset"]


Action = Start | Promote | Route | Hold | Kill | Capture | Verify | Discard | BackOff | GiveUp
