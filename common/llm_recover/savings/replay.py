"""Replays failures as if each replica had had a shadow."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct

from llm_recover.savings.trace import Failure

SECONDS_AN_HOUR = 3600


@dataclass(frozen=True)
class Assumptions:
    pause_seconds: float
    shadow_seconds: float | None  # until the next shadow is ready; None for a failure's recovery
    kv_share: float  # of the KV cache, given up for shadows
    fleet_gpus: float | None
    days: float | None  # that the trace covers; None for those from its first time to its last


class OfKind(Struct):
    failures: int
    lost_gpu_hours: float
    reclaimed_gpu_hours: float


class Savings(Struct):
    """A figure is None where the trace and the assumptions do not give it."""

    failures: int
    pause_seconds: float
    lost_gpu_hours: float
    reclaimed_gpu_hours: float  # if a shadow was ready each time
    early_failures: int | None  # those that came before the next shadow was ready
    reclaimed_gpu_hours_with_early_failures: float | None
    days: float | None
    kv_share: float
    kv_cost_gpu_hours: float | None  # if throughput falls as the KV cache does, which is the worst
    net_gpu_hours: float | None
    break_even_fleet_gpus: float | None  # in a larger fleet these failures do not pay for shadows
    by_kind: dict[str, OfKind]


def replay(failures: Sequence[Failure], assumed: Assumptions) -> Savings:
    whole = _total(failures, assumed.pause_seconds)
    times = [failure.time for failure in failures if failure.time is not None]
    early, with_early = _allow_for_early_failures(failures, assumed) if times else (None, None)
    reclaimed = whole.reclaimed_gpu_hours if with_early is None else with_early
    days = assumed.days or ((max(times) - min(times)) / (24 * SECONDS_AN_HOUR) if times else None)
    cost_by_gpu = days * 24 * assumed.kv_share if days else None
    cost = None
    if cost_by_gpu is not None and assumed.fleet_gpus:
        cost = cost_by_gpu * assumed.fleet_gpus
    kinds = defaultdict(list)
    for failure in failures:
        kinds[failure.kind].append(failure)
    return Savings(
        failures=whole.failures,
        pause_seconds=assumed.pause_seconds,
        lost_gpu_hours=whole.lost_gpu_hours,
        reclaimed_gpu_hours=whole.reclaimed_gpu_hours,
        early_failures=early,
        reclaimed_gpu_hours_with_early_failures=with_early,
        days=days,
        kv_share=assumed.kv_share,
        kv_cost_gpu_hours=cost,
        net_gpu_hours=None if cost is None else reclaimed - cost,
        break_even_fleet_gpus=reclaimed / cost_by_gpu if cost_by_gpu else None,
        by_kind={
            kind: _total(kinds[kind], assumed.pause_seconds) for kind in sorted(kinds) if kind
        },
    )


def reclaimed_hours(failure: Failure, pause_seconds: float) -> float:
    return failure.gpus * max(0, failure.recovery_seconds - pause_seconds) / SECONDS_AN_HOUR


def _total(failures: Sequence[Failure], pause_seconds: float) -> OfKind:
    lost = math.fsum(failure.gpus * failure.recovery_seconds for failure in failures)
    reclaimed = math.fsum(reclaimed_hours(failure, pause_seconds) for failure in failures)
    return OfKind(len(failures), lost / SECONDS_AN_HOUR, reclaimed)


def _allow_for_early_failures(
    failures: Sequence[Failure], assumed: Assumptions
) -> tuple[int, float]:
    """Such a one waits for the shadow that is on its way. Rows without a replica are all of one."""
    shadow_ready_at: dict[str, float] = {}
    early = 0
    reclaimed = []
    for failure in sorted(failures, key=lambda failure: failure.time or 0):
        assert failure.time is not None
        wait = max(shadow_ready_at.get(failure.replica, -math.inf) - failure.time, 0)
        early += wait > 0
        pause = min(wait + assumed.pause_seconds, failure.recovery_seconds)
        reclaimed.append(reclaimed_hours(failure, pause))
        replacing = assumed.shadow_seconds
        if replacing is None:
            replacing = failure.recovery_seconds
        shadow_ready_at[failure.replica] = failure.time + pause + replacing
    return early, math.fsum(reclaimed)
