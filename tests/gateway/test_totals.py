"""Counters and histograms add up over engines, and nothing else does."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from llm_recover.gateway.totals import Totals

AWKWARD = 'a "model" {with} 1 2\n# TYPE'


def metrics_of(names, with_histogram=True):
    registry = CollectorRegistry()
    Gauge("running", "", registry=registry).set(5)
    counter = Counter("tokens", "About them.", ["name"], registry=registry)
    for name in names:
        counter.labels(name).inc(2)
    if with_histogram:
        Histogram("seconds", "", buckets=[1], registry=registry).observe(0.5)
    return generate_latest(registry)


def test_three_engines():
    totals = Totals()
    for text in (metrics_of([AWKWARD, "gone"]), metrics_of([AWKWARD]), metrics_of(["new"], False)):
        totals.begin_next_engine()
        totals.update(text)
        totals.update(text)  # a second scrape adds nothing
    families = list(text_string_to_metric_families(totals.text.decode()))
    assert len({family.name for family in families}) == len(families)
    samples = [sample for family in families for sample in family.samples]
    found = {(s.name, *s.labels.values()): s.value for s in samples if "created" not in s.name}
    assert found == {
        ("running",): 5,
        ("tokens_total", AWKWARD): 4,
        ("tokens_total", "gone"): 2,
        ("tokens_total", "new"): 2,
        ("seconds_bucket", "1.0"): 2,
        ("seconds_bucket", "+Inf"): 2,
        ("seconds_count",): 2,
        ("seconds_sum",): 1,
    }
