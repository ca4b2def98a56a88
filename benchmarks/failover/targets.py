"""The targets. One whose baseline was not measured in this run is not judged."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean, median, stdev

from benchmarks.failover.samples import HANG_TIMEOUT_SECONDS, Samples
from benchmarks.measures.recovery import Failover
from benchmarks.measures.restores import RestoreSeconds
from benchmarks.measures.snapshot_size import ImageSizes
from benchmarks.measures.steady_state import SteadyState
from benchmarks.measures.without_root import WithoutRoot
from llm_recover.system.units import MIB, format_bytes


@dataclass(frozen=True)
class Verdict:
    measure: str
    measured: str
    target: str = ""
    is_met: bool = True


def judge(samples: Samples) -> Iterator[Verdict]:
    restart = median(samples.restarts) if samples.restarts else None
    if restart:
        yield Verdict("Stock warm restart to first token", f"{restart:.1f} s")
    if samples.without_root:
        yield from _without_root(samples.without_root, samples.stock_starts, restart)
    if samples.kills:
        yield from _kills(samples.kills, restart)
    if samples.exceptions:
        yield _over_a_warm_first_token("exception", samples.exceptions)
    if samples.hangs:
        late = max(samples.hangs) - HANG_TIMEOUT_SECONDS
        measured = f"the timeout + {late:.2f} s"
        yield Verdict("Hang to first token, worst", measured, "<= + 1 s", late <= 1)
    if samples.steady:
        yield from _steady_state(samples.steady)
    if samples.unprotected:
        unprotected = median(samples.unprotected)
        yield _faster("Time without a shadow", unprotected, restart, 15)
    if samples.snapshot_with_cold_gms:
        warm = median(samples.snapshot_with_warm_gms)
        cold = median(samples.snapshot_with_cold_gms)
        yield _faster("Snapshot, warm GMS", warm, restart, 20)
        yield _faster("Snapshot, cold GMS", cold, restart, 10)
    if samples.restores:
        yield from _restores(samples.restores)
    if samples.image_sizes:
        yield from _image_sizes(samples.image_sizes)


def _faster(measure: str, seconds: float, baseline: float | None, factor: float) -> Verdict:
    if baseline is None:
        return Verdict(measure, f"{seconds:.3f} s")
    ratio = baseline / seconds
    measured = f"{seconds:.3f} s, {ratio:.3g}x as fast as {baseline:.2f} s"
    return Verdict(measure, measured, f">= {factor:.3g}x", ratio >= factor)


def _without_root(
    found: WithoutRoot, stock_starts: list[float], restart: float | None
) -> Iterator[Verdict]:
    if stock_starts:
        share = median(found.first_starts) / median(stock_starts)
        measured = f"{median(found.first_starts):.1f} s, {share:.2f} of stock"
        yield Verdict("First start with the flag", measured, "<= 1.05", share <= 1.05)
    yield _faster("Without root: the gms rung", median(found.gms_rung), restart, 3)
    yield _faster("Without root: time without a shadow", median(found.unprotected), restart, 3)
    share = found.shadow_bytes / found.unforked_shadow_bytes
    measured = f"{format_bytes(found.shadow_bytes)}, {share:.0%} of an unforked one's"
    yield Verdict("A shadow's host memory", measured, "<= 60%", share <= 0.6)
    share = found.replica_bytes / found.unforked_replica_bytes
    measured = f"{format_bytes(found.replica_bytes)}, {share:.0%} of an unforked one's"
    yield Verdict("A replica's, with the parent", measured)


def _kills(kills: list[Failover], restart: float | None) -> Iterator[Verdict]:
    seconds = [kill.seconds for kill in kills]
    yield _faster("SIGKILL to first token, median", median(seconds), restart, 100)
    yield _faster("SIGKILL to first token, worst", max(seconds), restart, 50)
    reported = median(kill.reported.seconds for kill in kills)
    yield Verdict("The supervisor's recovery, median", f"{reported * 1000:.1f} ms")
    yield _over_a_warm_first_token("SIGKILL", kills)


def _over_a_warm_first_token(cause: str, failovers: list[Failover]) -> Verdict:
    warm = median(failover.warm_seconds for failover in failovers)
    extra = median(failover.seconds for failover in failovers) - warm
    measured = f"{extra * 1000:.0f} ms (warm: {warm * 1000:.0f} ms)"
    return Verdict(f"Over a warm first token, {cause}", measured, "<= 200 ms", extra <= 0.2)


def _steady_state(steady: SteadyState) -> Iterator[Verdict]:
    yield _throughput(steady)
    copies = steady.weight_copies
    yield Verdict("Copies of the weights", f"{copies:.2f}", "1", round(copies) == 1)
    kv_bytes = steady.parked_kv_bytes
    yield Verdict("Parked shadow: KV pages", f"{kv_bytes} bytes", "0", kv_bytes == 0)
    share = steady.parked_core_share
    yield Verdict("Parked shadow: CPU", f"{share:.2%} of a core", "< 2%", share < 0.02)
    mib = steady.our_private_bytes / MIB
    yield Verdict("Supervisor, gateway and GMS, private", f"{mib:.0f} MiB", "< 200 MiB", mib < 200)


def _throughput(steady: SteadyState) -> Verdict:
    """The geometric mean of the rounds' ratios, with two standard errors."""
    pairs = zip(steady.protected_rates, steady.stock_rates, strict=True)
    logarithms = [math.log(protected / stock) for protected, stock in pairs]
    share = math.exp(fmean(logarithms))
    margin = 2 * stdev(logarithms) / math.sqrt(len(logarithms))
    measured = f"{share:.1%} +- {margin:.1%} of {median(steady.stock_rates):.0f} tokens/s"
    return Verdict("Throughput with a parked shadow", measured, ">= 97%", share >= 0.97)


def _restores(seconds: RestoreSeconds) -> Iterator[Verdict]:
    slow = median(seconds.slow_compressed)
    yield _faster("Restore at 200 MB/s", slow, median(seconds.slow_uncompressed), 2)
    plain = median(seconds.plain_images)
    yield _faster("Restore from plain images", plain, median(seconds.compressed), 1.5)


def _image_sizes(sizes: ImageSizes) -> Iterator[Verdict]:
    share = sizes.stored / sizes.plain
    measured = f"{format_bytes(sizes.stored)}, {share:.1%} of {format_bytes(sizes.plain)}"
    yield Verdict("Stored size", measured, "<= 35%", share <= 0.35)
    growth = sizes.stored / sizes.stored_with_small_model - 1
    yield Verdict("With tenfold weights and KV", f"{growth:+.1%}", "within 5%", abs(growth) <= 0.05)
