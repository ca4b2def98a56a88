"""What the parent saves where there are no snapshots: time in a start, and a shadow's memory."""

from dataclasses import dataclass, field

import psutil

from benchmarks.measures import memory, recovery
from benchmarks.measures.setup import Setup
from benchmarks.measures.timing import START, Stopwatch, say, settle, total
from harness.engines import Protected


@dataclass
class WithoutRoot:
    """Times are in seconds. The sizes are proportional shares (PSS), without weights and cache."""

    first_starts: list[float] = field(default_factory=list)  # to the first token
    gms_rung: list[float] = field(default_factory=list)
    unprotected: list[float] = field(default_factory=list)
    shadow_bytes: int = 0
    replica_bytes: int = 0  # of all its processes, with the parent
    unforked_shadow_bytes: int = 0
    unforked_replica_bytes: int = 0


def measure(setup: Setup, count: int) -> WithoutRoot:
    found = WithoutRoot()
    for shadows in (0, 1):
        stopwatch = Stopwatch()
        with setup.protected(shadows=shadows, snapshots=False, by_flag=True) as replica:
            replica.wait_until_up()
            stopwatch.mark(START)
            stopwatch.mark_first_token(replica)
            found.first_starts.append(total(stopwatch.phases))
            if shadows:
                found.shadow_bytes, found.replica_bytes = _sizes(replica)
                found.unprotected = [_unprotected_seconds(replica) for _ in range(count)]
            else:
                found.gms_rung = [recovery.after_kill(replica, "gms").seconds for _ in range(count)]
    unforked = setup.with_flags("--no-recover-fork")
    with unforked.protected(shadows=1, snapshots=False) as replica:
        found.unforked_shadow_bytes, found.unforked_replica_bytes = _sizes(replica)
    say(f"{found}")
    return found


def _unprotected_seconds(replica: Protected) -> float:
    failover = recovery.after_kill(replica, "shadow")
    return recovery.unprotected_seconds(replica, failover.failed_at, interval=0.1)


def _sizes(replica: Protected) -> tuple[int, int]:
    leader = psutil.Process(replica.wait_for("parked").pids[0])
    settle()
    shadow = [leader, *leader.children(recursive=True)]
    return _share_of(shadow), _share_of(replica.processes())


def _share_of(processes: list[psutil.Process]) -> int:
    return sum(memory.share_bytes(process.pid) for process in processes)
