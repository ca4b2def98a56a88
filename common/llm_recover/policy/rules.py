"""What to do about each event in a replica's life. Pure: no I/O and no clock.

An engine goes STARTING -> PARKED -> PROMOTING -> PROMOTED -> SERVING, and from any of these to
DYING. A first engine that loads the model is never parked: it settles the KV size and the canary
for all the others. While none serves, the first available rung is taken:

    shadow    promote a parked engine, or wait for one that is on its way
    snapshot  restore one, and refill GMS if the weights are gone
    gms       start one on the resident weights
    cold      start one that loads the weights anew

If the last fails too, the replica gives up. Shadows are replaced one at a time, and only while an
engine serves and no dead one still holds memory. One of them leaves PARKED for CAPTURING when a
snapshot is wanted.

While the weights are in doubt, no engine is given traffic until one has verified them. Weights that
are invalid take every engine with them.
"""

from dataclasses import dataclass
from enum import Enum, auto

from llm_recover.contract.plans import Rung, Source
from llm_recover.policy.actions import (
    Action,
    BackOff,
    Capture,
    Discard,
    GiveUp,
    Hold,
    Kill,
    Promote,
    Route,
    Start,
    Verify,
)
from llm_recover.policy.attaching import Attaching

MAX_BACKOFF_SECONDS = 300
# Of engines that fail in a row without an answer to their credit, this many are replaced at once.
FREE_CRASHES = 2
MAX_CRASHES = 8


class Phase(Enum):
    STARTING = auto()
    REJECTED = auto()  # it failed the canary, and lives on only to verify the weights
    PARKED = auto()
    CAPTURING = auto()
    PROMOTING = auto()
    PROMOTED = auto()
    SERVING = auto()
    DYING = auto()


@dataclass
class _Outage:
    shadows: list[str]
    untried: list[Source]
    invalidated: bool = False


class Policy:
    """Each event returns the actions to take, in order. Late events about the dead are ignored."""

    def __init__(self, shadows: int, has_snapshot: bool = False) -> None:
        self.phases: dict[str, Phase] = {}
        self.sources: dict[str, Source] = {}
        self.has_served = False
        self.has_snapshot = has_snapshot
        self.attaching = Attaching()
        self._shadows = shadows
        self._started = 0
        self._outage: _Outage | None = _Outage([], ["snapshot", "cold"])
        self._crashes = self._shadow_failures = 0
        self._backing_off = self._wants_snapshot = self._must_discard = False
        self._donor: str | None = None
        self._doubted = False  # by evidence that no verification has begun after
        self._verifier: str | None = None
        self._ending: GiveUp | None = None
        self._stopped = False

    def in_phase(self, *phases: Phase) -> list[str]:
        return [engine for engine, phase in self.phases.items() if phase in phases]

    def begin(self) -> list[Action]:
        return self._advance()

    def ready(self, engine: str) -> list[Action]:
        if self.phases.get(engine) not in (Phase.STARTING, Phase.CAPTURING):
            return []
        if self._is_attaching(engine):
            self.attaching.worked()
        is_first = not self.has_served and self.sources[engine] == "cold"
        self.phases[engine] = Phase.PROMOTED if is_first else Phase.PARKED
        return self._advance()

    def promoted(self, engine: str) -> list[Action]:
        if self.phases.get(engine) is not Phase.PROMOTING:
            return []
        self.phases[engine] = Phase.PROMOTED
        return self._advance()

    def failed(
        self, engine: str, by_rebuild: bool = False, unwatched: bool = False
    ) -> list[Action]:
        """With `by_rebuild`, it had rebuilt its model, and that can explain the failure.

        With `unwatched`, a device error could explain it, and nobody would have heard of that.
        """
        if unwatched and self.phases.get(engine) not in (None, Phase.STARTING, Phase.DYING):
            self._doubted = True
        if self._is_attaching(engine):
            self.attaching.failed(by_rebuild)
        return self._fail(engine) + self._advance()

    def gone(self, engine: str) -> list[Action]:
        del self.phases[engine], self.sources[engine]
        return self._advance()

    def retry(self) -> list[Action]:
        self._backing_off = False
        return self._advance()

    def answered(self) -> None:
        """The serving engine has done real work, so the replica is not in a crash loop."""
        self._crashes = 0

    def calm(self) -> None:
        """An engine serves, and nothing has failed for a good while."""
        self._crashes = 0
        if self.in_phase(Phase.PARKED):
            self._shadow_failures = 0

    def want_snapshot(self) -> list[Action]:
        self.has_snapshot, self._wants_snapshot = False, self._donor is None
        return self._advance()

    def captured(self, succeeded: bool) -> list[Action]:
        """The end of a `Capture`, however it went."""
        self.has_snapshot, self._donor = succeeded, None
        return self._advance()

    def doubt(self, rejected: str | None = None, by_rebuild: bool = False) -> list[Action]:
        if rejected and self.phases.get(rejected) in (Phase.STARTING, Phase.CAPTURING):
            if self._is_attaching(rejected):
                self.attaching.failed(by_rebuild)
            self.phases[rejected] = Phase.REJECTED
        self._doubted = True
        return self._advance()

    def degraded(self) -> list[Action]:
        """A GPU has had a memory error, and works on. Weights that are loaded since are sound."""
        has_served_them = self.has_served and not (self._outage and self._outage.invalidated)
        return self.doubt() if has_served_them else []

    def verifying(self, engine: str) -> None:
        """It begins only now, and so answers all the evidence that has come since `Verify`."""
        if engine == self._verifier:
            self._doubted = False

    def verified(self, engine: str, intact: bool) -> list[Action]:
        if engine != self._verifier:
            return []
        self._verifier = None
        if not intact:
            return self.invalidate()
        rejected = self.in_phase(Phase.REJECTED)
        return [action for other in rejected for action in self._fail(other)] + self._advance()

    def invalidate(self, needs_reset: bool = False) -> list[Action]:
        actions = self._fail_all()
        self._must_discard, self._doubted = True, False
        self.attaching = Attaching()  # bad weights may have failed the canary, and not the rebuild
        if needs_reset:
            self._ending = GiveUp("reset")
        assert self._outage is not None
        if not self._outage.invalidated:  # once, or a device that keeps failing would never end
            self._outage = _Outage([], ["snapshot", "cold"], invalidated=True)
        return actions + self._advance()

    def stop(self) -> list[Action]:
        self._stopped = True
        return [action for action in self._fail_all() if isinstance(action, Kill)]

    def _is_attaching(self, engine: str) -> bool:
        return self.phases.get(engine) is Phase.STARTING and self.sources[engine] == "gms"

    def _fail(self, engine: str) -> list[Action]:
        phase = self.phases.get(engine, Phase.DYING)
        if phase is Phase.DYING:
            return []
        self.phases[engine] = Phase.DYING
        if engine == self._verifier:
            self._verifier, self._doubted = None, True
        if phase is Phase.SERVING:
            return [Hold(), Kill(engine), *self._begin_outage()]
        if not self.in_phase(Phase.SERVING):
            return [Kill(engine)]
        self._shadow_failures += 1
        if phase is Phase.PARKED and self._shadow_failures == 1:
            return [Kill(engine)]
        self._backing_off = True
        seconds = min(2 ** (self._shadow_failures - 1), MAX_BACKOFF_SECONDS)
        return [Kill(engine), BackOff(seconds, "shadow")]

    def _fail_all(self) -> list[Action]:
        engines = [*self.in_phase(Phase.SERVING), *self.phases]
        return [action for engine in engines for action in self._fail(engine)]

    def _begin_outage(self) -> list[Action]:
        shadows = self.in_phase(Phase.PARKED, Phase.CAPTURING)
        self._outage = _Outage(shadows, ["snapshot", "gms", "cold"])
        self._crashes += 1
        self._backing_off = FREE_CRASHES < self._crashes < MAX_CRASHES
        if self._crashes >= MAX_CRASHES:
            self._ending = GiveUp("crashes")
            return self._fail_all()
        return [BackOff(2 ** (self._crashes - FREE_CRASHES - 1), "crashes")] * self._backing_off

    def _advance(self) -> list[Action]:
        if self._stopped:
            return []
        actions = self._verify()
        if self._outage:
            actions += self._recover(self._outage)
        return actions if self._outage else actions + self._replenish()

    @property
    def _in_doubt(self) -> bool:
        return self._doubted or self._verifier is not None

    def _verify(self) -> list[Action]:
        idle_first = (Phase.REJECTED, Phase.PARKED, Phase.PROMOTED, Phase.SERVING)
        able = [engine for phase in idle_first for engine in self.in_phase(phase)]
        if not self._doubted or self._verifier or not able:
            return []
        self._doubted, self._verifier = False, able[0]
        return [Verify(able[0])]

    def _recover(self, outage: _Outage) -> list[Action]:
        if promoted := self.in_phase(Phase.PROMOTED):
            return [] if self._in_doubt else [self._route(promoted[0], outage)]
        if self.in_phase(Phase.PROMOTING):
            return []
        if parked := self.in_phase(Phase.PARKED):
            self.phases[parked[0]] = Phase.PROMOTING
            return [Promote(parked[0])]
        if self.in_phase(Phase.STARTING, Phase.CAPTURING, Phase.REJECTED):
            return []
        if self._must_discard:
            if self.phases:
                return []  # the old weights can make way only when nothing maps them
            self._must_discard = self._doubted = False
            return [Discard(), *self._next_rung(outage)]
        return self._next_rung(outage)

    def _next_rung(self, outage: _Outage) -> list[Action]:
        rungs = [rung for rung in outage.untried if rung != "snapshot" or self.has_snapshot]
        if self._ending or not rungs:
            self._stopped = True
            return [self._ending or GiveUp("rungs")]
        if self._backing_off or (rungs[0] == "cold" and self.phases):
            return []
        outage.untried = rungs[1:]
        self._doubted &= rungs[0] != "cold"
        return [self._start(rungs[0], beside_primary=False)]

    def _route(self, engine: str, outage: _Outage) -> Route:
        rung: Rung = "shadow" if engine in outage.shadows else self.sources[engine]
        route = Route(engine, rung if self.has_served else None)
        self.phases[engine] = Phase.SERVING
        self.has_served, self._outage, self._shadow_failures = True, None, 0
        return route

    def _replenish(self) -> list[Action]:
        parked = self.in_phase(Phase.PARKED)
        if self._in_doubt or (self._donor and parked) or len(self.phases) > len(parked) + 1:
            return []
        if self._wants_snapshot and parked:
            self._wants_snapshot, self._donor = False, parked[0]
            self.phases[parked[0]] = Phase.CAPTURING
            return [Capture(parked[0])]
        wanted = max(self._shadows, self._wants_snapshot)
        if len(parked) > wanted:  # it was needed only for a capture
            self.phases[parked[-1]] = Phase.DYING
            return [Kill(parked[-1])]
        if len(parked) == wanted or self._backing_off:
            return []
        return [self._start("snapshot" if self.has_snapshot else "gms", beside_primary=True)]

    def _start(self, source: Source, beside_primary: bool) -> Start:
        self._started += 1
        engine = f"e{self._started}"
        self.phases[engine], self.sources[engine] = Phase.STARTING, source
        return Start(engine, source, beside_primary, self.attaching.run_loader)
