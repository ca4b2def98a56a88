"""What to do about each event in a replica's life. Pure: no I/O and no clock.

An engine goes STARTING -> PARKED -> PROMOTING -> SERVING, and from any of these to DYING.
Only the first engine goes straight to SERVING: it settles the KV size and the canary for all
the others. While none serves, the first available rung is taken:

    shadow   promote a parked engine
    gms      wait for a shadow that is starting, or else start one on the resident weights
    cold     start one that loads the weights anew

If the cold engine fails too, the replica gives up. Shadows are replaced one at a time, and only
while an engine serves and no dead one still holds memory.
"""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

Rung = Literal["shadow", "gms", "cold"]

MAX_BACKOFF_SECONDS = 300


class Phase(Enum):
    STARTING = auto()
    PARKED = auto()
    PROMOTING = auto()
    SERVING = auto()
    DYING = auto()


@dataclass(frozen=True)
class Start:
    engine: str
    reload_weights: bool = False
    beside_primary: bool = False


@dataclass(frozen=True)
class Promote:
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
    """Kill the engine, and report `gone` once its processes are."""

    engine: str


@dataclass(frozen=True)
class BackOff:
    """No shadow could be prepared: raise an alert, and report `retry` after this long."""

    seconds: float


@dataclass(frozen=True)
class GiveUp:
    pass


Action = Start | Promote | Route | Hold | Kill | BackOff | GiveUp


@dataclass
class _Outage:
    were_parked: list[str]
    untried: list[Rung] = field(default_factory=lambda: ["gms", "cold"])


class Policy:
    """Each event returns the actions to take, in order. Late events about the dead are ignored."""

    def __init__(self, shadows: int) -> None:
        self.phases: dict[str, Phase] = {}
        self.has_served = False
        self._shadows = shadows
        self._started = 0
        self._outage: _Outage | None = None
        self._shadow_failures = 0
        self._backing_off = False
        self._stopped = False

    def in_phase(self, *phases: Phase) -> list[str]:
        return [engine for engine, phase in self.phases.items() if phase in phases]

    def begin(self) -> list[Action]:
        return [Start(self._new_engine())]

    def ready(self, engine: str) -> list[Action]:
        if self.phases.get(engine) is not Phase.STARTING:
            return []
        if not self.has_served:
            return self._serve(engine, None)
        self.phases[engine] = Phase.PARKED
        self._shadow_failures = 0
        return self._advance()

    def promoted(self, engine: str) -> list[Action]:
        if self.phases.get(engine) is not Phase.PROMOTING:
            return []
        outage, self._outage = self._outage, None
        assert outage is not None
        if engine in outage.were_parked:
            return self._serve(engine, "shadow")
        return self._serve(engine, "gms" if outage.untried else "cold")

    def failed(self, engine: str) -> list[Action]:
        phase = self.phases.get(engine, Phase.DYING)
        if phase is Phase.DYING:
            return []
        self.phases[engine] = Phase.DYING
        actions: list[Action] = [Kill(engine)]
        if phase is Phase.SERVING:
            self._outage = _Outage(self.in_phase(Phase.PARKED))
            self._backing_off = False
            actions.insert(0, Hold())
        elif phase is Phase.STARTING and self.in_phase(Phase.SERVING):
            actions.append(BackOff(min(2**self._shadow_failures, MAX_BACKOFF_SECONDS)))
            self._shadow_failures += 1
            self._backing_off = True
        return actions + self._advance()

    def gone(self, engine: str) -> list[Action]:
        del self.phases[engine]
        return self._advance()

    def retry(self) -> list[Action]:
        self._backing_off = False
        return self._advance()

    def stop(self) -> list[Action]:
        self._stopped = True
        alive = [engine for engine, phase in self.phases.items() if phase is not Phase.DYING]
        self.phases = dict.fromkeys(self.phases, Phase.DYING)
        return [Kill(engine) for engine in alive]

    def _serve(self, engine: str, rung: Rung | None) -> list[Action]:
        self.phases[engine] = Phase.SERVING
        self.has_served = True
        return [Route(engine, rung), *self._advance()]

    def _advance(self) -> list[Action]:
        if self._stopped or self.in_phase(Phase.PROMOTING):
            return []
        return self._replenish() if self.in_phase(Phase.SERVING) else self._recover()

    def _replenish(self) -> list[Action]:
        busy = self._backing_off or self.in_phase(Phase.STARTING, Phase.DYING)
        if busy or len(self.in_phase(Phase.PARKED)) >= self._shadows:
            return []
        return [Start(self._new_engine(), beside_primary=True)]

    def _recover(self) -> list[Action]:
        if parked := self.in_phase(Phase.PARKED):
            self.phases[parked[0]] = Phase.PROMOTING
            return [Promote(parked[0])]
        if self.in_phase(Phase.STARTING):
            return []
        if self._outage is None or not self._outage.untried:
            self._stopped = True
            return [GiveUp()]
        if self._outage.untried[0] == "cold" and self.in_phase(Phase.DYING):
            return []  # the old weights can make way only when nothing maps them
        return [Start(self._new_engine(), reload_weights=self._outage.untried.pop(0) == "cold")]

    def _new_engine(self) -> str:
        self._started += 1
        engine = f"e{self._started}"
        self.phases[engine] = Phase.STARTING
        return engine
