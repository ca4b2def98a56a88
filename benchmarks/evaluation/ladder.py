"""From SIGKILL to a first token, for each way of recovering in turn."""

from benchmarks.evaluation.results import (
    COLD_GMS,
    GMS_ALONE,
    RESTART,
    SHADOW,
    SNAPSHOT_ALONE,
    WARM_GMS,
    Ladder,
)
from benchmarks.measures import memory, recovery, whole_snapshot
from benchmarks.measures.setup import Setup
from benchmarks.measures.timing import say, total


def measure(setup: Setup, slow_count: int, count: int) -> Ladder:
    """The methods that take a full start run `slow_count` times."""
    samples = {RESTART: recovery.stock_restarts(setup, slow_count)}
    with setup.protected(shadows=0, snapshots=False) as replica:
        samples[GMS_ALONE] = [recovery.after_kill(replica, "gms").phases for _ in range(slow_count)]
    with setup.protected(shadows=1, snapshots=setup.can_snapshot) as replica:
        replica.wait_for("serving")
        without_shadow = memory.used_by_gpu(setup)
        has_snapshot = replica.status().snapshot is not None  # they are off on several GPUs
        if has_snapshot:
            replica.wait_for_snapshot()
            replica.wait_for_unpacking()
        memory_parts = memory.by_part(setup, replica, without_shadow)
        samples[SHADOW] = [recovery.after_kill(replica, "shadow").phases for _ in range(count)]
        replica.wait_for("parked")
        weight_bytes = replica.status().gms.committed_bytes
        stopwatch = recovery.kill_server(replica)
    if has_snapshot:
        samples[COLD_GMS], samples[WARM_GMS] = recovery.from_snapshots(setup, count, stopwatch)
        samples[SNAPSHOT_ALONE] = whole_snapshot.measure(setup, count)
    for method, runs in samples.items():
        say(f"{setup.kind.name}, {method}: {[round(total(run), 2) for run in runs]} s")
    return Ladder(weight_bytes, samples, memory_parts)
