"""A replica's engines, as the policy knows them: by name, phase and source."""

from enum import Enum, auto

from llm_recover.contract.plans import Source


class Phase(Enum):
    LOADING = auto()  # the first engine, which settles the KV size and the canary for the others
    STARTING = auto()  # any later one
    TRYING = auto()  # one of another command, for a reload
    CHOSEN = auto()  # the same, once it is parked
    REJECTED = auto()  # it has failed the canary, and lives on only to verify the weights
    PARKED = auto()
    CAPTURING = auto()
    PROMOTING = auto()
    PROMOTED = auto()  # able to serve, but not yet given traffic
    SERVING = auto()
    DYING = auto()
    GONE = auto()


class Roster:
    def __init__(self) -> None:
        self.phases: dict[str, Phase] = {}  # the oldest first, and none that is gone
        self.sources: dict[str, Source] = {}
        self._started = 0

    def add(self, source: Source, phase: Phase) -> str:
        self._started += 1
        engine = f"e{self._started}"
        self.phases[engine] = phase
        self.sources[engine] = source
        return engine

    def move(self, engine: str, phase: Phase) -> None:
        self.phases[engine] = phase
        if phase is Phase.GONE:
            del self.phases[engine]
            del self.sources[engine]

    def phase_of(self, engine: str) -> Phase:
        return self.phases.get(engine, Phase.GONE)

    def in_phase(self, *phases: Phase) -> list[str]:
        """In the order of `phases`, and within each the oldest first."""
        return [engine for phase in phases for engine, its in self.phases.items() if its is phase]

    def describe(self, engine: str) -> str:
        """What the engine is busy with, for a sentence about a wait."""
        phase = self.phases[engine]
        if phase is Phase.STARTING:
            return f"{engine} {_STARTING_FROM[self.sources[engine]]}"
        return f"{engine} {_BUSY_WITH[phase]}"


_STARTING_FROM = {
    "snapshot": "is being restored from the snapshot",
    "gms": "is starting on the weights in GMS",
    "cold": "is loading the weights anew",
}
_BUSY_WITH = {
    Phase.LOADING: "is loading the model",
    Phase.TRYING: "is starting with the new command",
    Phase.CHOSEN: "is ready to take over with the new command",
    Phase.REJECTED: "has failed the canary, and the weights are being verified",
    Phase.CAPTURING: "is being captured",
    Phase.PROMOTING: "is being promoted",
    Phase.DYING: "has not yet exited and released its memory",
}
