"""The replica's Prometheus metrics. Every label value is one of a fixed few, or a version."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from llm_recover.contract.plans import RUNGS
from llm_recover.contract.status import ShadowCost
from llm_recover.gateway.server import Gateway
from llm_recover.policy import Phase
from llm_recover.policy.events import Cause
from llm_recover.supervisor.replica import Replica
from llm_recover.supervisor.state.recoveries import BUCKET_SECONDS
from llm_recover.supervisor.status import status_of
from llm_recover.system import outlet

_PREFIX = "llm_recover_"
# Series start at zero, or `increase` would miss their first event.
_STATUS_CODES = (400, 403, 408, 413, 422, 502, 503)


def _labelled(
    family: CounterMetricFamily | GaugeMetricFamily, values: Mapping[tuple[str, ...], float]
) -> Metric:
    for labels, value in values.items():
        family.add_metric(labels, value)
    return family


def _gauge(name: str, about: str, value: float) -> Metric:
    return GaugeMetricFamily(_PREFIX + name, about, float(value))


def _counter(name: str, about: str, value: float) -> Metric:
    return CounterMetricFamily(_PREFIX + name, about, value)


class GatewayMetrics(Collector):
    """Reads the state at each scrape. The library's own counters would write files whenever an
    engine's `PROMETHEUS_MULTIPROC_DIR` is set."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[Metric]:
        yield from _requests(self._gateway)
        about = "Lines of output that were dropped, because their reader had stalled or gone."
        yield _counter("log_lines_dropped", about, outlet.dropped_lines())


class Metrics(GatewayMetrics):
    """With those of the whole replica, which only its leader has."""

    def __init__(self, replica: Replica) -> None:
        super().__init__(replica.gateway)
        self._replica = replica

    def collect(self) -> Iterator[Metric]:
        yield from self._state()
        yield from self._recoveries()
        yield from super().collect()

    def _state(self) -> Iterator[Metric]:
        status = status_of(self._replica)
        parked = self._replica.roster.in_phase(Phase.PARKED)
        wanted = self._replica.policy.state.shadows_wanted
        yield _gauge("serving", "1 while an engine serves.", status.state == "serving")
        yield _gauge("recovering", "1 during a recovery.", status.state == "recovering")
        yield _gauge("shadows_ready", "Parked engines.", len(parked))
        yield _gauge("shadows_wanted", "Parked engines to keep.", wanted)
        yield _gauge("gms_bytes", "The weights that GMS holds.", status.gms.committed_bytes)
        yield _gauge("alerts", "Alerts that `llm-recover status` shows.", len(status.alerts))
        cost = status.shadow_cost or ShadowCost(0, 0, 0, 0)
        yield _gauge("shadow_host_bytes", "The heaps of a parked shadow.", cost.host_bytes)
        yield _gauge("shadow_gpu_bytes", "A shadow's budget on each GPU.", cost.gpu_bytes)
        yield _gauge("kv_bytes", "The KV cache on each GPU.", cost.kv_bytes)
        about = "What the KV cache on each GPU has given up for shadows."
        yield _gauge("kv_given_up_bytes", about, cost.kv_given_up_bytes)
        if versions := status.versions:
            name = _PREFIX + "build_info"
            info = GaugeMetricFamily(name, "1, with the versions.", labels=["version", "engine"])
            yield _labelled(info, {(versions.llm_recover, versions.engine or ""): 1})
        if status.hosts:
            is_missing = any(host.state in ("silent", "absent") for host in status.hosts)
            yield _gauge("host_missing", "1 while a host is silent or absent.", is_missing)
        if status.snapshot:
            is_ready = status.snapshot.state == "ready"
            yield _gauge("snapshot_ready", "1 while a usable snapshot exists.", is_ready)

    def _recoveries(self) -> Iterator[Metric]:
        recoveries = self._replica.recoveries
        yield _counter(
            "unprotected_seconds",
            "Time with no parked shadow, since an engine first served.",
            recoveries.unprotected_seconds,
        )
        yield _labelled(
            CounterMetricFamily(_PREFIX + "recoveries", "Recoveries.", labels=["cause", "path"]),
            {pair: recoveries.counts[pair] for pair in product(get_args(Cause), RUNGS)},
        )
        about = "Tokens in the KV cache that recoveries have kept."
        yield _counter("kv_kept_tokens", about, recoveries.kept_tokens)
        durations = HistogramMetricFamily(
            _PREFIX + "recovery_seconds", "From a failure's detection to serving.", labels=["path"]
        )
        for path in RUNGS:
            bounds = {"+Inf" if b == BUCKET_SECONDS[-1] else str(b): b for b in BUCKET_SECONDS}
            buckets = [(name, recoveries.within[path, bound]) for name, bound in bounds.items()]
            durations.add_metric([path], buckets, recoveries.seconds[path])
        yield durations
        last = recoveries.finished[-1].phases if recoveries.finished else {}
        name = _PREFIX + "last_recovery_phase_seconds"
        about = "The latest recovery, by phase."
        yield _labelled(
            GaugeMetricFamily(name, about, labels=["phase"]),
            {(phase,): seconds for phase, seconds in last.items()},
        )


def _requests(gateway: Gateway) -> Iterator[Metric]:
    switch = gateway.switch
    counts = gateway.counts
    yield _gauge("requests_waiting", "Requests that wait for an engine now.", switch.waiting)
    yield _counter("requests_held", "Waits for an engine.", switch.ever_held)
    yield _counter("requests_resent", "Requests sent again from their start.", counts.resent)
    yield _counter("requests_resumed", "Requests that went on in mid-answer.", counts.resumed)
    name = _PREFIX + "requests_failed"
    about = "Requests that the gateway ended with an error."
    yield _labelled(
        CounterMetricFamily(name, about, labels=["code"]),
        {(str(code),): counts.failed[code] for code in {*_STATUS_CODES, *counts.failed}},
    )
