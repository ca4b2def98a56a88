from prometheus_client.parser import text_string_to_metric_families


def scrape(replica):
    """Values by name; for a series with labels, by a tuple of the name and the labels' values."""
    text = replica.http.get("/metrics").raise_for_status().text
    samples = [s for family in text_string_to_metric_families(text) for s in family.samples]
    return {(s.name, *s.labels.values()) if s.labels else s.name: s.value for s in samples}
