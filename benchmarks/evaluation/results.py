"""What results.json holds. Times are in seconds and sizes in bytes."""

from msgspec import Struct

from benchmarks.evaluation.load import Request, Workload
from benchmarks.measures.timing import Phases, total

RESTART = "Warm restart"
GMS_ALONE = "GMS alone"
SNAPSHOT_ALONE = "Snapshot alone"
COLD_GMS = "Snapshot, cold GMS"
WARM_GMS = "Snapshot, warm GMS"
SHADOW = "Shadow"
METHODS = RESTART, GMS_ALONE, SNAPSHOT_ALONE, COLD_GMS, WARM_GMS, SHADOW


class Ladder(Struct):
    """Each way of recovering, for one engine and one model."""

    weight_bytes: int
    methods: dict[str, list[Phases]]
    memory: dict[str, dict[str, int]]  # by holder and part

    def typical(self) -> dict[str, Phases]:
        """For each method that ran, the sample with the median total."""
        typical = {}
        for method in METHODS:
            if samples := self.methods.get(method):
                typical[method] = sorted(samples, key=total)[len(samples) // 2]
        return typical

    def totals(self) -> dict[str, float]:
        return {method: total(phases) for method, phases in self.typical().items()}


class LoadedRun(Struct):
    """One kill under load."""

    seconds: float  # until what was lost is back
    requests: list[Request]


class UnderLoad(Struct):
    engine: str
    capacity: float  # of one replica, in requests a second
    workload: Workload
    rate: float  # of the load, in requests a second
    runs: dict[str, LoadedRun]


class Results(Struct, omit_defaults=True):
    hardware: str = ""
    model: str = ""
    ladder: dict[str, Ladder] = {}  # by engine
    growth: dict[str, Ladder] = {}  # the same with a larger model
    replenish: UnderLoad | None = None
    fleet: UnderLoad | None = None
