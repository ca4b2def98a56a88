"""From a failure to a new request's first token, for each way of recovering."""

import os
import re
import signal
import time
from dataclasses import dataclass

from benchmarks.measures.setup import Setup
from benchmarks.measures.timing import (
    ANSWER,
    END,
    LOAD,
    PROMOTE,
    RESTORE,
    RESUME,
    START,
    Phases,
    Stopwatch,
    first_token_seconds,
    settle,
    total,
)
from harness.engines import EngineKind, Protected, Stock
from llm_recover.contract.status import EngineStatus, Recovery
from llm_recover.servers.background import kill_all, kill_engine

# How vLLM and SGLang log the seconds that loading took.
_LOADED = r"(?:Model loading took \S+ GiB memory and |Load weight end\. elapsed=)([\d.]+)"
# What `harness.faults` makes a worker's next step do.
_RAISE = signal.SIGUSR1
_DEADLOCK = signal.SIGRTMIN


@dataclass(frozen=True)
class Failover:
    """One failure of a primary, as a client saw it and as the supervisor reports it."""

    failed_at: float  # by `time.perf_counter`
    phases: Phases
    warm_seconds: float  # of a first token just before the failure
    reported: Recovery

    @property
    def seconds(self) -> float:
        return total(self.phases)


def kill_server(server: Stock | Protected) -> Stopwatch:
    """All of its processes, with a replica's GMS. The stopwatch runs from the kill."""
    settle()
    processes = server.processes()
    stopwatch = Stopwatch()
    kill_all(processes)
    stopwatch.mark(END)
    return stopwatch


def stock_restarts(setup: Setup, count: int) -> list[Phases]:
    with setup.stock() as stock:  # this start only warms the caches
        stock.wait_until_up()
        stopwatch = kill_server(stock)
    samples = []
    for _ in range(count):
        with setup.stock() as stock:
            stock.wait_until_up()
            stopwatch.mark(START)
            stopwatch.mark_first_token(stock)
            loading = map(float, re.findall(_LOADED, stock.log))
            stopwatch.split(START, LOAD, max(loading, default=0))
            samples.append(stopwatch.phases)
            stopwatch = kill_server(stock)
    return samples


def after_kill(replica: Protected, path: str) -> Failover:
    """SIGKILL for the primary's processes. The replica must recover by `path`."""
    primary, warm_seconds = _warm_primary(replica, path)
    earlier = len(replica.status().recoveries)
    stopwatch = Stopwatch()
    kill_engine(primary)
    stopwatch.mark_first_token(replica)
    reported = replica.wait_for_recovery(earlier + 1)
    _book_reported_phases(stopwatch, replica, reported, path)
    return Failover(stopwatch.began, stopwatch.phases, warm_seconds, reported)


def after_exception(replica: Protected, kind: EngineKind) -> Failover:
    """The worker raises in the step that the measured request causes. It needs `fault_flags`."""
    primary, warm_seconds = _warm_primary(replica, "shadow")
    earlier = len(replica.status().recoveries)
    os.kill(kind.workers(primary.pids)[0], _RAISE)
    settle()
    stopwatch = Stopwatch()
    stopwatch.mark_first_token(replica)
    reported = replica.wait_for_recovery(earlier + 1)
    _book_reported_phases(stopwatch, replica, reported, "shadow")
    return Failover(stopwatch.began, stopwatch.phases, warm_seconds, reported)


def after_hangs(replica: Protected, kind: EngineKind) -> list[float]:
    """Seconds with each of the primary's processes stopped, and with its worker deadlocked."""
    seconds = []
    for index in range(len(replica.wait_for("serving").pids)):
        primary, _ = _warm_primary(replica, "shadow")
        seconds.append(_after_hang(replica, primary.pids[index], signal.SIGSTOP))
    primary, _ = _warm_primary(replica, "shadow")
    seconds.append(_after_hang(replica, kind.workers(primary.pids)[0], _DEADLOCK))
    return seconds


def from_snapshots(
    setup: Setup, count: int, stopwatch: Stopwatch
) -> tuple[list[Phases], list[Phases]]:
    """With a cold GMS and with a warm one, and no shadow.

    `stopwatch` comes from `kill_server`, for the replica that took the snapshot.
    """
    cold = []
    warm = []
    for _ in range(count):
        with setup.protected(shadows=0, snapshots=True) as replica:
            engine = replica.wait_for("serving", interval=0.03)
            assert engine.started_from == "snapshot", replica.log[-4000:]
            stopwatch.mark(START)
            stopwatch.mark_first_token(replica)
            stopwatch.split(START, RESUME, engine.start_seconds)
            stopwatch.split(RESUME, RESTORE, _restore_seconds(replica, engine))
            cold.append(stopwatch.phases)
            replica.wait_for_unpacking()
            warm.append(after_kill(replica, "snapshot").phases)
            stopwatch = kill_server(replica)
    return cold, warm


def unprotected_seconds(replica: Protected, failed_at: float, interval: float) -> float:
    """Until a new shadow is parked. Call it once the old one has been promoted."""
    replica.wait_for("parked", interval=interval)
    return time.perf_counter() - failed_at


def _warm_primary(replica: Protected, path: str) -> tuple[EngineStatus, float]:
    """The idle primary, once the replica can recover by `path`, and its first token's time."""
    if path == "shadow":
        replica.wait_for("parked")
    primary = replica.wait_for("serving")
    settle()
    warm_seconds = first_token_seconds(replica)
    settle()
    return primary, warm_seconds


def _after_hang(replica: Protected, pid: int, signal_number: int) -> float:
    earlier = len(replica.status().recoveries)
    os.kill(pid, signal_number)
    seconds = first_token_seconds(replica)
    reported = replica.wait_for_recovery(earlier + 1)
    assert reported.cause == "hang", reported
    return seconds


def _book_reported_phases(
    stopwatch: Stopwatch, replica: Protected, reported: Recovery, path: str
) -> None:
    """A client sees one wait. The supervisor knows what it consisted of."""
    assert reported.path == path, reported
    waited = 0 if path == "shadow" else reported.phases["wait_for_engine"]
    stopwatch.split(ANSWER, PROMOTE, reported.seconds - waited)
    if path == "gms":
        stopwatch.split(ANSWER, START, waited)
    elif path == "snapshot":
        stopwatch.split(ANSWER, RESUME, waited)
        stopwatch.split(RESUME, RESTORE, _restore_seconds(replica, replica.wait_for("serving")))


def _restore_seconds(replica: Protected, engine: EngineStatus) -> float:
    logged = re.search(rf"restored {engine.id} \(pid \d+\) in (\S+) s", replica.log)
    assert logged, replica.log[-4000:]
    return float(logged[1])
