"""To each engine's own router a failover is a slow answer."""

import threading

import pytest

from harness.engines import Protected, cpu_environment
from harness.neighbours import Router
from tests.engines import kept_kv
from tests.support import metrics

pytestmark = [pytest.mark.engine, pytest.mark.long]

PROMPT = "The Rhine flows into"
TOKENS = 160
STREAMS = 4


def start(kind, directory, model, *flags):
    options = {"model": model, "env": cpu_environment(**kind.forking), "via": kind.supervisor}
    return Protected(kind, directory, *kind.cpu_flags, *flags, **options)


def successes(replica):
    return metrics.total(replica, "vllm:request_success_total", "sglang:num_requests_total")


def test_no_request_fails_and_neither_replica_is_ejected(kind, model, tmp_path, background):
    with (
        start(kind, tmp_path / "first", model) as first,
        start(kind, tmp_path / "second", model, "--recover-shadows", "0") as second,
    ):
        first.wait_for("parked")
        second.wait_for("serving")
        expected = kept_kv.stream(second, PROMPT, TOKENS)[0]
        with Router(kind, tmp_path / "router", "--worker-urls", first.url, second.url) as router:
            router.wait_for_servers(first, second)
            all_begun = threading.Barrier(STREAMS, first.kill_primary, timeout=60)
            follow = [router, PROMPT, TOKENS, {8: all_begun.wait}]
            streams = [background(kept_kv.stream, *follow) for _ in range(STREAMS)]
            while not all(stream.done() for stream in streams):
                assert len(router.healthy_servers()) == 2
            assert [stream.result()[0] for stream in streams] == [expected] * STREAMS
            assert first.wait_for_recovery().path == "shadow"

            before = [successes(replica) for replica in (first, second)]
            for _ in range(STREAMS):
                router.complete(PROMPT, 2)
            after = [successes(replica) for replica in (first, second)]
            assert after == [count + STREAMS / 2 for count in before]
