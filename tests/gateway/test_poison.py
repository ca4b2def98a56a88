"""Requests that crash scriptable engines, through the real supervisor and gateway."""

import pytest

from harness.scriptable_engine.stream import is_one_answer
from tests.gateway.test_resumed_streams import read

pytestmark = pytest.mark.slow


def whole(replica, **body):
    response = replica.http.post("/v1/completions", json=body | {"stream": False}, timeout=60)
    return response.raise_for_status().json()["events"]


@pytest.mark.parametrize(
    ("harm", "engines"),
    [
        ({"exit_at": 0}, 3),
        ({"raise_at": 6}, 3),
        ({"raise_at": 6, "stream": False}, 3),
        ({"raise_at": 0, "named": True}, 2),
        ({"hang_at": 0}, 3),
    ],
    ids=str,
)
def test_a_poison_is_refused_and_remembered_and_its_neighbours_finish(
    scripted, background, harm, engines
):
    replica = scripted("--shadows", "3", "--hang-timeout", "2", script=["all.wait-at-1"])
    replica.wait_for("parked", count=3)
    body = {"tokens": 12, "wait_at": [1], "seconds": 0.1}
    neighbours = [background(ask, replica, **body) for ask in (read, whole) * 3]
    unjournalled = background(replica.http.post, "/generate?seconds=1")
    replica.wait_for_count("started", 7)
    replica.unscript("all.wait-at-1")

    def send(key):
        body = {"tokens": 9} | harm
        return replica.http.post("/v1/completions", json=body, headers={"X-Api-Key": key})

    answer = send("one")
    has_begun = harm.get("raise_at") and "stream" not in harm
    assert answer.status_code == (200 if has_begun else 422)
    assert answer.text.count('"token"') == (6 if has_begun else 0)
    assert "it is taken for the cause" in answer.text
    assert [send("one").status_code for _ in range(3)] == [422] * 3
    for neighbour in neighbours:
        assert len(neighbour.result()) == 12
        assert is_one_answer(neighbour.result())
    assert unjournalled.result().status_code == 200
    assert len(replica.status().recoveries) == engines
    replica.wait_for_log("refused '/v1/completions' from 127.0.0.1: it crashes engines")


def test_a_large_poison_is_recognised_before_the_engine_has_all_of_it(scripted):
    replica = scripted("--shadows", "3")
    replica.wait_for("parked", count=3)
    body = {"tokens": 1, "exit_at": 0, "filling": "x" * 900_000}
    assert [replica.http.post("/v1/x", json=body).status_code for _ in range(2)] == [422, 422]
    assert len(replica.status().recoveries) == 3


def test_kills_from_outside_count_against_no_request(scripted, background):
    replica = scripted("--shadows", "3", script=["all.slow-answer"])
    replica.wait_for("parked", count=3)
    asks = [background(replica.http.post, "/work", timeout=60) for _ in range(4)]
    for kills in range(1, 5):
        replica.wait_for_count("started", 4)  # all at once: they get no turns
        replica.kill_primary()
        replica.wait_for_recovery(kills)
    replica.unscript("all.slow-answer")
    assert [ask.result().status_code for ask in asks] == [200] * 4


def test_a_request_that_harms_only_engines_that_resume_it_gets_a_status_to_retry(
    scripted, background
):
    replica = scripted("--shadows", "4", script=["e1.wait-at-2"])
    replica.wait_for("parked", count=4)
    body = {"tokens": 4, "wait_at": [2], "exit_at": 2, "if_resumed": True, "stream": False}
    asking = background(replica.http.post, "/v1/completions", json=body)
    replica.wait_for_count("events", 2)
    replica.kill_primary()
    assert asking.result().status_code == 503
    assert replica.http.post("/v1/completions", json=body).status_code == 200
