"""Runs the chosen parts of the failover benchmark."""

import argparse
from dataclasses import dataclass, field

from benchmarks.measures import recovery, restores, snapshot_size, steady_state, without_root
from benchmarks.measures.recovery import Failover
from benchmarks.measures.restores import RestoreSeconds
from benchmarks.measures.setup import Setup
from benchmarks.measures.snapshot_size import ImageSizes
from benchmarks.measures.steady_state import SteadyState
from benchmarks.measures.timing import END, say, total
from benchmarks.measures.without_root import WithoutRoot
from harness.engines import Protected
from llm_recover.supervisor.state.recoveries import format_phases

PARTS = "restart", "without-root", "steady", "shadow", "exceptions", "hangs", "snapshots"
HANG_TIMEOUT_SECONDS = 3


@dataclass
class Samples:
    """Times are in seconds. What a part that did not run would have measured stays empty."""

    restarts: list[float] = field(default_factory=list)
    stock_starts: list[float] = field(default_factory=list)  # the same, less the old one's end
    without_root: WithoutRoot | None = None
    steady: SteadyState | None = None
    kills: list[Failover] = field(default_factory=list)
    exceptions: list[Failover] = field(default_factory=list)
    hangs: list[float] = field(default_factory=list)
    unprotected: list[float] = field(default_factory=list)
    snapshot_with_cold_gms: list[float] = field(default_factory=list)
    snapshot_with_warm_gms: list[float] = field(default_factory=list)
    restores: RestoreSeconds | None = None
    image_sizes: ImageSizes | None = None


def take_samples(stock_setup: Setup, arguments: argparse.Namespace) -> Samples:
    samples = Samples()
    if "restart" in arguments.parts:
        restarts = recovery.stock_restarts(stock_setup, arguments.restarts)
        samples.restarts = [total(phases) for phases in restarts]
        samples.stock_starts = [total(phases) - phases[END] for phases in restarts]
        say(f"stock restarts: {[round(seconds, 1) for seconds in samples.restarts]} s")
    if "without-root" in arguments.parts:
        samples.without_root = without_root.measure(stock_setup, arguments.restarts)
    if set(arguments.parts) <= {"restart", "without-root"}:
        return samples

    hang_flags = "--recover-hang-timeout", str(HANG_TIMEOUT_SECONDS)
    setup = stock_setup.with_flags(*stock_setup.kind.fault_flags, *hang_flags)
    with setup.protected(shadows=1, snapshots=setup.can_snapshot, by_flag=True) as replica:
        snapshot = replica.wait_for_snapshot() if setup.can_snapshot else None
        if snapshot:
            replica.wait_for_unpacking()
        if "steady" in arguments.parts:
            samples.steady = steady_state.measure(stock_setup, replica, arguments.rounds)
        _fail_over(setup, replica, arguments, samples)
        if snapshot is None or "snapshots" not in arguments.parts:
            return samples
        replica.wait_for("parked")
        stopwatch = recovery.kill_server(replica)

    cold, warm = recovery.from_snapshots(setup, arguments.restores, stopwatch)
    samples.snapshot_with_cold_gms = [total(phases) for phases in cold]
    samples.snapshot_with_warm_gms = [total(phases) for phases in warm]
    directory = setup.new_directory("restores")
    samples.restores = restores.measure(snapshot, directory, arguments.restores)
    samples.image_sizes = snapshot_size.measure(setup, snapshot)
    return samples


def _fail_over(
    setup: Setup, replica: Protected, arguments: argparse.Namespace, samples: Samples
) -> None:
    if "shadow" in arguments.parts:
        for _ in range(arguments.kills):
            kill = recovery.after_kill(replica, "shadow")
            samples.kills.append(kill)
            _report("SIGKILL", kill)
            if setup.can_snapshot:
                seconds = recovery.unprotected_seconds(replica, kill.failed_at, interval=0.05)
                samples.unprotected.append(seconds)
    if "exceptions" in arguments.parts:
        for _ in range(arguments.exceptions):
            exception = recovery.after_exception(replica, setup.kind)
            samples.exceptions.append(exception)
            _report("exception", exception)
    if "hangs" in arguments.parts:
        samples.hangs = recovery.after_hangs(replica, setup.kind)


def _report(cause: str, failover: Failover) -> None:
    seen = f"{failover.seconds * 1000:.0f} ms, warm {failover.warm_seconds * 1000:.0f} ms"
    say(f"{cause}: {seen}; {format_phases(failover.reported.phases)}")
