"""The real gateway carries streams from one scriptable engine to the next."""

import json
from contextlib import contextmanager

import pytest

from harness.scriptable_engine.stream import is_one_answer
from llm_recover.resume.frames import JOURNAL_HEADER, REPEAT_HEADER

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


def test_an_engine_can_have_a_request_sent_again_and_learns_how_often(scripted):
    replica = scripted()
    replica.wait_for("serving")
    got = read(replica, tokens=8, repeat_at=[0, 3, 3, 6])
    assert (len(got), is_one_answer(got)) == (8, True)
    seen = replica.http.post("/", headers={REPEAT_HEADER: "3"}).json()
    assert REPEAT_HEADER not in {name.lower() for name, _ in seen["headers"]}
    assert not replica.status().recoveries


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


def test_a_waiting_stream_gets_comments_between_whole_events(scripted):
    replica = scripted(script=["e1.wait-at-1", "e2.slow-promotion"])
    replica.wait_for("parked")
    body = {"tokens": 2, "wait_at": [1]}
    with replica.http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        got = [next(lines), next(lines)]
        replica.kill_primary()
        assert [next(lines) for _ in range(4)] == [": keep-alive", ""] * 2
        replica.unscript("e2.slow-promotion")
        got += lines
    assert is_one_answer([json.loads(line[6:]) for line in got if line.startswith("data: ")])
    assert sum(line.startswith("data: ") for line in got) == 2


@pytest.mark.parametrize(
    ("body", "script", "replayed"),
    [
        ({}, [], 5),
        ({"unresumable": True}, [], 0),
        ({}, ["e2.resume-409"], 0),
    ],
)
def test_an_unstreamed_answer_goes_on_from_its_last_token_or_else_begins_anew(
    scripted, background, body, script, replayed
):
    replica = scripted(script=["e1.wait-at-5", *script])
    replica.wait_for("parked")
    body = body | {"tokens": 8, "wait_at": [5], "stream": False}
    asking = background(replica.http.post, "/v1/completions", json=body)
    replica.wait_for_count("events", 5)
    replica.kill_primary()
    response = asking.result()
    assert response.headers["content-type"] == "application/json"
    assert JOURNAL_HEADER not in response.headers
    assert (len(response.json()["events"]), response.json()["replayed"]) == (8, replayed)
    assert is_one_answer(response.json()["events"])


def test_an_abort_in_a_recovery_finds_the_request_in_the_next_engine(scripted, background):
    replica = scripted(script=["e2.slow-promotion", "e2.resume-429"])
    replica.wait_for("parked")
    with stream(replica, tokens=1000, seconds=0.02, rid="mine") as events:
        replica.kill_primary()
        replica.wait_until(lambda: replica.status().state == "recovering")
        abort = background(replica.http.post, "/abort?rid=mine")
        replica.wait_until(lambda: "requests_waiting 2" in replica.http.get("/metrics").text)
        replica.unscript("e2.slow-promotion")
        replica.wait_for_count("started")  # the engine has turned the stream away once
        replica.unscript("e2.resume-429")
        assert abort.result().json() is True
        assert len(list(events)) < 1000


def test_a_request_that_may_have_had_its_effect_is_not_sent_again(scripted, background):
    replica = scripted(script=["e1.slow-answer"])
    replica.wait_for("parked")
    once = background(replica.http.post, "/once")
    idempotent = background(replica.http.put, "/once")
    replica.wait_for_count("started", 2)
    assert "1 request(s) were still open" in replica.hand_over("--timeout", "0.2").stderr
    replica.kill_primary()
    assert once.result().status_code == 502
    assert "may have had its effect" in once.result().text
    assert idempotent.result().json()["engine"] == "e2"
    assert replica.http.get("/counts").json()["started"] == 1
