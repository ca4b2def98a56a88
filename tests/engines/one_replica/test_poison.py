"""A request that crashes a real engine, among others that do not."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.chaos.workloads import events_in
from harness.poison import poisoned

pytestmark = [pytest.mark.engine, pytest.mark.long]

TOKENS = 32
NEIGHBOURS = 16


def test_a_poison_costs_three_engines_and_then_none_and_harms_no_other_request(replica):
    prompts = [f"Chapter {number}. It was" for number in range(NEIGHBOURS)]
    running = []

    def streamed(prompt):
        request = replica.request(prompt, TOKENS, stream=True)
        with replica.http.stream("POST", "/v1/completions", json=request) as response:
            events = events_in(response.raise_for_status().iter_lines())
            first = next(events)
            running.append(prompt)
            return "".join(event["choices"][0]["text"] for event in [first, *events])

    def whole(prompt):
        return replica.complete(prompt, TOKENS)["text"]

    def send_poison():
        return replica.http.post("/v1/completions", json=replica.request(poisoned(), 4)).status_code

    with ThreadPoolExecutor(NEIGHBOURS) as pool:
        unbroken = list(pool.map(whole, prompts))
        replica.wait_for("parked")
        earlier = len(replica.status().recoveries)
        asks = [streamed, whole] * (NEIGHBOURS // 2)
        neighbours = list(map(pool.submit, asks, prompts))
        replica.wait_until(lambda: running, replica.timeout, 0.01)
        assert send_poison() == 422
        assert [neighbour.result() for neighbour in neighbours] == unbroken
    assert [send_poison(), send_poison()] == [422, 422]
    assert len(replica.status().recoveries) - earlier == 3
