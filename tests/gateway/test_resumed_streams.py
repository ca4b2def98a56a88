"""The real gateway carries streams from one scriptable engine to the next."""

import json
from contextlib import contextmanager

import pytest

from harness.scriptable_engine.stream import is_one_answer
from llm_recover.resume.frames import JOURNAL_HEADER

pytestmark = pytest.mark.slow


@contextmanager
def stream(replica, path="/v1/completions", **body):
    with replica.http.stream("POST", path, json=body) as response:
        assert response.status_code == 200
        assert JOURNAL_HEADER not in response.headers
        yield (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))


def read(replica, **body):
    with stream(replica, **body) as events:
        return list(events)


def test_a_stream_goes_on_after_a_kill_a_dying_engines_error_and_a_handover(scripted):
    script = ["e1.wait-at-2", "e2.wait-at-4", "e3.wait-at-6"]
    replica = scripted(script=script)
    replica.wait_for("parked")
    with stream(replica, tokens=8, wait_at=[2, 4, 6]) as events:
        got = [next(events), next(events)]
        replica.kill_primary()
        got += [next(events), next(events)]
        replica.script("e2.die-with-errors")
        replica.unscript("e2.wait-at-4")
        got += [next(events), next(events)]
        replica.wait_for("parked")
        assert replica.hand_over().returncode == 0
        got += events
    assert len(got) == 8
    assert is_one_answer(got)
    assert replica.answering_engine() == "e4"


def test_a_client_cannot_bring_a_journal_and_a_slow_one_slows_only_itself(scripted):
    replica = scripted()
    replica.wait_for("parked")
    seen = replica.http.post("/", headers={JOURNAL_HEADER: "3"}).json()
    assert JOURNAL_HEADER not in {name.lower() for name, _ in seen["headers"]}
    forged = replica.http.post("/v1/completions", json={"tokens": 2}, headers={JOURNAL_HEADER: "3"})
    assert forged.text.count("data: ") == 2

    with stream(replica, tokens=1000, padding=100_000) as slow:
        got = [next(slow)]
        assert is_one_answer(read(replica, tokens=50))
        assert replica.http.get("/counts").json()["events"] < 500  # it is not buffered for it
        replica.kill_primary()
        assert is_one_answer(read(replica, tokens=50))
        got += slow
    assert len(got) == 1000
    assert is_one_answer(got)


def test_a_stream_that_cannot_go_on_ends_with_its_apis_own_error(scripted):
    replica = scripted(script=["e1.wait-at-1", "e2.resume-400"])
    replica.wait_for("parked")
    body = {"tokens": 2, "wait_at": [1]}
    with (
        stream(replica, **body) as refused,
        stream(replica, "/v1/messages", unresumable=True, **body) as messages,
        stream(replica, "/v1/responses", unresumable=True, **body) as responses,
    ):
        replica.kill_primary()
        (_, refused), (_, messages), (_, responses) = refused, messages, responses
    assert "the next could not go on: 400 scripted" in refused["error"]["message"]
    assert (messages["type"], messages["error"]["type"]) == ("error", "api_error")
    assert (responses["type"], responses["sequence_number"]) == ("error", 1)
    assert "cannot be resumed" in responses["message"]


def test_a_stream_waits_for_room_in_the_next_engine(scripted):
    replica = scripted(script=["e1.wait-at-1", "e2.resume-429"])
    replica.wait_for("parked")
    with stream(replica, tokens=3, wait_at=[1]) as events:
        replica.kill_primary()
        replica.wait_for_count("started", 2)
        replica.unscript("e2.resume-429")
        got = list(events)
    assert len(got) == 3
    assert is_one_answer(got)


@pytest.mark.parametrize("exit_at", [0, 3])
def test_a_request_that_kills_engines_is_refused_and_its_neighbours_finish(
    scripted, background, exit_at
):
    replica = scripted("--shadows", "3", script=["all.wait-at-0"])
    replica.wait_for("parked", count=3)
    body = {"tokens": 5, "wait_at": [0]}
    neighbours = [background(read, replica, **body, seconds=0.2) for _ in range(3)]
    replica.wait_for_count("started", 3)
    poison = background(replica.http.post, "/v1/completions", json=body | {"exit_at": exit_at})
    replica.wait_for_count("started", 4)
    neighbours += [background(read, replica, **body, seconds=0.2) for _ in range(2)]
    unstreamed = background(replica.http.post, "/generate?seconds=0.5")
    replica.wait_for_count("started", 7)
    replica.unscript("all.wait-at-0")
    answer = poison.result()
    assert answer.status_code == (200 if exit_at else 422)
    assert answer.text.count('"token"') == exit_at
    assert "it is taken for the cause" in answer.text
    assert [len(neighbour.result()) for neighbour in neighbours] == [5] * 5
    for neighbour in neighbours:
        assert is_one_answer(neighbour.result())
    assert unstreamed.result().status_code == 200
    assert len(replica.status().recoveries) == 3
