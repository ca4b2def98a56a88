"""Cuts a stream at an engine's private socket, as the gateway would after a failure."""

import json
import re
from collections import defaultdict
from pathlib import Path

import httpx
import pytest

from llm_recover.resume.frames import JOURNAL_HEADER, REFUSED, STREAM, FrameReader
from llm_recover.snapshot.process.sandbox import SCRATCH

_PIECES = {"text", "content", "reasoning", "reasoning_content", "arguments", "delta"}
_PIECES |= {"partial_json", "thinking"}
IDS = {"id", "item_id", "call_id", "signature"}
_LISTED = {"role", "finish_reason", "stop_reason", "matched_stop", "name", "done"}
VOLATILE = re.compile(
    r"(_at|_ts|_time|_wait|queue|prefill|latency|throughput)$|^(created|cached|sequence_number)"
)


def serving_engine(replica):
    serving = replica.wait_for("serving")
    socket = Path(f"/proc/{serving.pids[0]}/root{SCRATCH}/http.sock")
    if not socket.exists():  # it has no sandbox
        socket = replica.run_dir / f"{serving.id}.run" / "http.sock"
    return httpx.Client(
        transport=httpx.HTTPTransport(uds=str(socket)),
        base_url="http://engine",
        headers=replica.http.headers,
        timeout=300,
    )


def unbroken_and_cut(replica):
    """One short greedy stream, and the same after a cut behind its first event."""
    path, body = "/v1/completions", replica.request("Go on:", 12, stream=True)
    body |= {"return_token_ids": True, "stream_options": {"include_usage": True}}
    with serving_engine(replica) as engine:
        unbroken = frames(engine, path, body)
        return unbroken, resumed(engine, path, body, unbroken[:1])


def post(client, path, body, journal):
    headers = {JOURNAL_HEADER: str(len(journal)), "Content-Type": "application/json"}
    return client.post(path, content=journal + json.dumps(body).encode(), headers=headers)


def frames(client, path, body, journal=b""):
    """The stream as pairs of what it adds to the journal and its events."""
    response = post(client, path, body, journal)
    assert response.status_code == 200, response.text
    assert response.headers.get(JOURNAL_HEADER) == STREAM, response.text
    reader, data = FrameReader(), response.content
    found = [pair for at in range(len(data)) if (pair := reader.feed(data[at : at + 1]))[1]]
    assert reader.resumable
    return found


def resumed(client, path, body, delivered):
    journal = b"".join(news for news, _ in delivered)
    return delivered + frames(client, path, body, journal)


def refusal(client, path, body, delivered):
    """Why the engine does not go on."""
    response = post(client, path, body, b"".join(news for news, _ in delivered))
    assert (response.status_code, response.headers.get(JOURNAL_HEADER)) == (409, REFUSED)
    return response.text


def events_of(stream):
    lines = b"".join(events for _, events in stream).split(b"\n")
    data = [line.removeprefix(b"data: ") for line in lines if line.startswith(b"data: ")]
    return [{"done": True} if item == b"[DONE]" else json.loads(item) for item in data]


def _leaves(value, path=()):
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(item, (*path, key))
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(item, path)
    elif value is not None:
        yield path, value


def meaning(stream):
    """All that a client can tell from a stream, however its tokens were grouped into events."""
    found, ids = defaultdict(list), set()
    for event in events_of(stream):
        choice = (event.get("choices") or [event])[0].get("index")
        if "meta_info" in event:  # each of these repeats the one before, and goes on
            assert event["text"].startswith("".join(found[choice, "text"]))
            for key in [key for key in found if key[0] == choice]:
                del found[key]
        for path, value in _leaves(event):
            name, key = path[-1], (choice, *path)
            if "top_logprobs" in path:
                found[choice, "top_logprobs", type(value).__name__].append(value)
            elif name in IDS:
                ids.add(value)
            elif name in _PIECES:
                found[key] = ["".join([*found[key], value])]
            elif not VOLATILE.search(name):
                is_listed = name in _LISTED or re.search("logprob|_ids", " ".join(path))
                if is_listed or found[key][-1:] != [value]:
                    found[key].append(value)
    return {"ids": [len(ids)], **found}


def assert_same_meaning(stream, expected):
    found, wanted = meaning(stream), meaning(expected)
    assert found.keys() == wanted.keys()
    for key, values in wanted.items():
        assert found[key] == pytest.approx(values, abs=2e-3), key


def said(stream, name, choice=0):
    """The values of every field whose name matches, for one choice."""
    return [
        value
        for key, values in meaning(stream).items()
        if key[0] == choice and re.fullmatch(name, str(key[-1]))
        for value in values
    ]
