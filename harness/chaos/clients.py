"""The kinds of harmless client. Each asks one question, and says how that ended."""

import itertools
import time

from harness.chaos.workloads import events_in

RIGHT = "right"
TIMEOUT_SECONDS = 400


def _stream(replica, workload, question, read, is_slow=False):
    body = workload.request(replica, question, is_stream=True, is_large=is_slow)
    # A slow reader cannot tell for how long its connection has been idle. As with a stock server,
    # it might use it again just when that is closed.
    headers = {"Connection": "close"} if is_slow else {}
    with replica.http.stream(
        "POST", "/v1/completions", json=body, headers=headers, timeout=TIMEOUT_SECONDS
    ) as got:
        if got.status_code != 200:
            return f"failed: {got.status_code} {got.read()[:200]}"
        return read(events_in(got.iter_lines()))


def _judge(workload, question, events):
    if not events or "error" in events[-1]:
        return f"failed: {events[-1:]}"
    return RIGHT if workload.is_right(question, events) else f"wrong: {str(events)[:200]}"


def stream(replica, workload, question):
    return _stream(replica, workload, question, lambda got: _judge(workload, question, list(got)))


def slow_stream(replica, workload, question):
    def read(events):
        got = []
        for event in events:
            got.append(event)
            time.sleep(workload.longest_pause / 8)
        return _judge(workload, question, got)

    return _stream(replica, workload, question, read, is_slow=True)


def aborted_stream(replica, workload, question):
    def read(events):
        got = list(itertools.islice(events, 1 + question % 8))
        return RIGHT if got and "error" not in got[-1] else f"failed: {got[-1:]}"

    return _stream(replica, workload, question, read)


def unstreamed(replica, workload, question):
    body = workload.request(replica, question, is_stream=False)
    response = replica.http.post("/v1/completions", json=body, timeout=TIMEOUT_SECONDS)
    if response.status_code != 200:
        return f"failed: {response.status_code} {response.text[:200]}"
    return _judge(workload, question, [response.json()])


def weights_check(replica, workload, question):
    return RIGHT if workload.has_right_weights(replica) else "wrong: the weights"


KINDS = stream, slow_stream, aborted_stream, unstreamed, weights_check
