from prometheus_client.parser import text_string_to_metric_families


def scrape(replica):
    """Values by name; for a series with labels, by a tuple of the name and the labels' values."""
    samples = _samples(replica)
    return {(s.name, *s.labels.values()) if s.labels else s.name: s.value for s in samples}


def total(replica, *names):
    """Over all the series with these names, whatever their labels."""
    return sum(sample.value for sample in _samples(replica) if sample.name in names)


def _samples(replica):
    text = replica.http.get("/metrics").raise_for_status().text
    return [s for family in text_string_to_metric_families(text) for s in family.samples]
