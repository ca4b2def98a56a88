"""The journal and its middleware, around a server whose choices interleave at random."""

import asyncio
import json
import random

import httpx
import pytest
from aiohttp.test_utils import make_mocked_request
from hypothesis import given, settings
from hypothesis import strategies as st

from llm_recover.gateway import body as bodies
from llm_recover.gateway import exchange
from llm_recover.gateway.replies import RefusalError
from llm_recover.resume.frames import JOURNAL_HEADER, FrameReader
from llm_recover.resume.journal import Journal, current_journal, paced
from llm_recover.resume.middleware import call_with_journal

# A model may say anything, and none of it may be taken for a field.
WORDS = ['"id":"mine"', '"index":7', '"created":1700000000', "\n\n", "é", "plain"]


def make_app(chance, wording="said"):
    async def app(scope, receive, send):
        body = (await receive())["body"]
        assert int(dict(scope["headers"])[b"content-length"]) == len(body)
        lengths, journal = json.loads(body), current_journal.get()
        tracks = [journal.open_track(str) for _ in lengths]
        head = {"id": chance.randbytes(8).hex(), "created": chance.randrange(10**9, 2 * 10**9)}
        calls = [chance.randbytes(8).hex() for _ in lengths]
        order = [index for index, length in enumerate(lengths) for _ in range(length)]
        chance.shuffle(order)
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        said = [[] for _ in lengths]
        for index in order:
            track, words = tracks[index], said[index]
            if len(words) < len(track.past):
                words.append(track.past[len(words)])
            else:
                words.append(chance.choice(WORDS))
                track.add(words[-1], is_last=len(words) == lengths[index])
            event = head | {"index": index, wording: words, "call_id": calls[index]}
            data = f"data: {json.dumps(event)}\n\n".encode() + b": ping\n\n" * chance.randrange(2)
            cut = chance.randrange(len(data))
            for part in (data[:cut], data[cut:]):
                await send({"type": "http.response.body", "body": part, "more_body": True})
        await send({"type": "http.response.body", "body": b"data: [DONE]\n\n"})

    return lambda *call: call_with_journal(app, *call)


def post(app, journal, lengths):
    async def call():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            content, headers = journal + json.dumps(lengths).encode(), {}
            headers[JOURNAL_HEADER] = str(len(journal))
            return await client.post("http://engine/", content=content, headers=headers)

    return asyncio.run(call())


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.integers(), st.integers(0, 4))
def test_a_stream_cut_at_any_bytes_is_one_stream(lengths, seed, failures):
    chance, journal, delivered = random.Random(seed), b"", b""
    for left in range(failures, -1, -1):
        data = post(make_app(chance), journal, lengths).raise_for_status().content
        news, events = FrameReader().feed(data[: chance.randint(0, len(data))] if left else data)
        journal, delivered = journal + news, delivered + events
    *lines, done = [line[6:] for line in delivered.split(b"\n\n") if line.startswith(b"data: ")]
    events = list(map(json.loads, lines))
    assert (done, len({(event["id"], event["created"]) for event in events})) == (b"[DONE]", 1)
    for index, length in enumerate(lengths):
        own = [event for event in events if event["index"] == index]
        assert [e["said"] for e in own] == [own[-1]["said"][: n + 1] for n in range(length)]
        assert len({event["call_id"] for event in own}) == 1


@pytest.mark.parametrize(("wording", "lengths"), [("other", [3]), ("said", [])])
def test_a_replay_that_differs_or_ends_early_is_refused_before_any_event(wording, lengths):
    journal, _ = FrameReader().feed(post(make_app(random.Random(0)), b"", [3]).content)
    response = post(make_app(random.Random(1), wording), journal, lengths)
    assert response.status_code == 409
    assert response.text.startswith("the replay")


def test_what_cannot_be_replayed_is_given_up():
    in_turn, unwritable = Journal(b""), Journal(b"")
    in_turn.open_track(int).add(1, is_last=True)
    assert in_turn.resumable
    in_turn.open_track(int)
    unwritable.open_track(int).add(object(), is_last=False)
    assert [(j.resumable, j.take_news()) for j in (in_turn, unwritable)] == [(False, b"")] * 2


async def test_the_gateway_keeps_no_more_than_its_limits(monkeypatch, caplog):
    monkeypatch.setattr(exchange, "MAX_JOURNAL_BYTES", 10)
    monkeypatch.setattr(bodies, "MAX_TOTAL_BYTES", 15)
    kept = bodies.KeptBytes()
    request = make_mocked_request("POST", "/v1/completions", {"Content-Length": "6"})
    exchanges = [exchange.Exchange(request, request.path, kept, lambda _: None) for _ in range(4)]
    first, long, late, new = exchanges
    for each in exchanges:
        each.ensure_journal()
    long.keep(bytes(11))
    first.keep(bytes(10))
    late.keep(bytes(6))
    assert (first.journal, long.journal, late.journal) == (bytes(10), None, None)
    assert caplog.text.count("goes on unprotected") == 2
    with pytest.raises(RefusalError, match="of requests are open"):
        await new.body.read_if_small()
    first.forget()
    assert kept.total == 0


def test_a_round_of_the_loop_replays_little_however_many_streams_resume():
    steps, replayed, by_round = range(500), [], []

    async def replay():
        own = []
        async for step in paced(steps):
            own.append(step)
            replayed.append(step)
        return own

    async def count_rounds():
        replays = asyncio.gather(*(replay() for _ in range(20)))
        while not replays.done():
            before = len(replayed)
            await asyncio.sleep(0)
            by_round.append(len(replayed) - before)
        return replays.result()

    assert asyncio.run(count_rounds()) == [list(steps)] * 20
    assert max(by_round) == 64
