"""What a client knows a request by still holds after a failover."""

import json

import pytest

from harness.engines import NAME, SGLANG
from tests.engines.stream_cases import CHAT, COUNTING, user
from tests.support.live_files import files_with

pytestmark = pytest.mark.engine

RESPONSES = "/v1/responses"
QUESTION = {"model": NAME, "input": COUNTING + "one", "temperature": 0, "max_output_tokens": 6}


def events(response):
    for line in response.raise_for_status().iter_lines():
        if line.startswith("data: {"):
            yield json.loads(line.removeprefix("data: "))


def fail_over(replica):
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    replica.kill_primary()
    replica.wait_for_recovery(earlier + 1)


def create(replica, **fields):
    response = replica.http.post(RESPONSES, json=QUESTION | fields)
    assert response.status_code == 200, response.text
    return response.json()


def retrieve(replica, response):
    return replica.http.get(f"{RESPONSES}/{response['id']}").raise_for_status().json()


def once_over(replica, response):
    def poll():
        found = retrieve(replica, response)
        return found if found["status"] not in ("queued", "in_progress") else None

    return replica.wait_until(poll, replica.timeout, 0.2)


def gist(response):
    """The tokens of its input show whether it had the history."""
    parts = [part for item in response["output"] for part in item.get("content") or []]
    return [part["text"] for part in parts], response["usage"]["input_tokens"]


def follow_up(replica, response):
    return gist(create(replica, input=" and then", previous_response_id=response["id"]))


def test_a_stream_is_aborted_by_the_id_that_its_first_engine_gave_it(kind, replica):
    body = {"model": NAME, "messages": user(COUNTING), "stream": True, "ignore_eos": True}
    replica.wait_for("parked")
    with replica.http.stream("POST", CHAT, json=body | {"max_tokens": 300}) as response:
        stream = events(response)
        name = next(stream)["id"]
        fail_over(replica)
        if kind is SGLANG:
            aborted = replica.http.post("/abort_request", json={"rid": name})
        else:
            aborted = replica.http.post(
                "/inference/v1/abort_requests", json={"request_ids": [name]}
            )
        aborted.raise_for_status()
        *_, last = stream
    assert (last["id"], last["choices"][0]["finish_reason"]) == (name, "abort")


def test_stored_responses_outlast_their_engine(replica):
    longer = {"max_output_tokens": 24}
    to_stream = QUESTION | longer | {"stream": True}
    unbroken = create(replica, **longer)
    after_unbroken = follow_up(replica, unbroken)
    assert after_unbroken[1] > gist(unbroken)[1]
    *_, unbroken_end = events(replica.http.post(RESPONSES, json=to_stream))
    after_unbroken_stream = follow_up(replica, unbroken_end["response"])

    replica.wait_for("parked")
    with replica.http.stream("POST", RESPONSES, json=to_stream) as response:
        stream = events(response)
        streamed = next(stream)["response"]
        next(event for event in stream if event["type"].endswith(".delta"))
        polled, cancelled = (create(replica, **longer, background=True) for _ in range(2))
        fail_over(replica)
        *_, end = stream

    assert retrieve(replica, unbroken) == unbroken
    assert follow_up(replica, unbroken) == after_unbroken
    assert end["response"]["id"] == streamed["id"]
    assert gist(retrieve(replica, streamed)) == gist(unbroken_end["response"])
    assert follow_up(replica, streamed) == after_unbroken_stream
    finished = once_over(replica, polled)
    assert (gist(finished), finished["created_at"]) == (gist(unbroken), polled["created_at"])
    replica.http.post(f"{RESPONSES}/{cancelled['id']}/cancel").raise_for_status()
    assert retrieve(replica, cancelled)["status"] == "cancelled"


def test_a_stored_response_needs_the_key_and_reaches_no_file(replica):
    secret = "Tom Tit Tot"
    history = [
        {"role": "user", "content": [{"type": "input_text", "text": secret}]},
        *create(replica)["output"],
        {"role": "user", "content": COUNTING},
    ]
    tools = [{"type": "function", "name": "sky", "parameters": {"type": "object"}}]
    stored = create(replica, input=history, tools=tools)
    assert retrieve(replica, stored) == stored
    wrong_key = {"Authorization": "Bearer wrong"}
    assert replica.http.get(f"{RESPONSES}/{stored['id']}", headers=wrong_key).status_code == 401
    assert replica.http.get(f"{RESPONSES}/resp_unknown").status_code == 404
    assert "will end with this engine" not in replica.log
    assert files_with(secret, replica.directory) == []
