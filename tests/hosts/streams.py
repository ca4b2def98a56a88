"""A stream that stands still in its middle while something happens."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness.scriptable_engine.stream import is_one_answer
from tests.gateway.test_resumed_streams import read


@contextmanager
def under_streams(*hosts):
    """One from each of these hosts. All must be whole afterwards."""
    hosts[0].script("all.wait-at-3")
    earlier = [host.http.get("/counts").json()["events"] for host in hosts]
    with ThreadPoolExecutor() as pool:
        streams = [pool.submit(read, host, tokens=8, wait_at=[3]) for host in hosts]
        try:
            for host, count in zip(hosts, earlier, strict=True):
                host.wait_for_count("events", count + 3)
            yield
        finally:
            hosts[0].unscript("all.wait-at-3")
    for stream in streams:
        assert len(stream.result()) == 8
        assert is_one_answer(stream.result())
