"""Streams of a real engine go on after a cut at any event, and after real failures."""

import asyncio
import json
import os
import random
import signal
import threading

import openai
import pytest

from harness.engines import API_KEY, NAME
from tests.engines import stream_cases
from tests.engines.stream_cases import CASES, CHAT, COMPLETIONS, COUNTING, GREEDY
from tests.support import streams
from tests.support.live_files import files_with, paths_in

# The client calls /v1/completions deprecated.
pytestmark = [pytest.mark.engine, pytest.mark.filterwarnings("ignore:deprecated")]

MOST_CUTS = int(os.environ.get("MOST_CUTS", 8))  # by default, what the engine runs at once
SECRET = "Rumpelstiltskin"
TEXT_FIELDS = "text", "content", "reasoning", "reasoning_content"


def cut_in_many_places(engine, background, path, body):
    """The unbroken stream, and pairs of a cut's position and the stream that went on from it."""
    unbroken = streams.frames(engine, path, body)
    cuts = range(1, len(unbroken) + 1)
    cuts = random.Random(0).sample(cuts, min(MOST_CUTS, len(cuts)))
    futures = [background(streams.resumed, engine, path, body, unbroken[:cut]) for cut in cuts]
    return unbroken, [(cut, future.result()) for cut, future in zip(cuts, futures, strict=True)]


@pytest.mark.parametrize("name", CASES)
def test_a_cut_changes_nothing(kind, engine, background, name):
    case = CASES[name]
    if case.only not in (None, kind.name):
        pytest.skip(f"only {case.only} has {case.path}")
    unbroken, others = cut_in_many_places(engine, background, case.path, case.body)
    for field, part in case.shows.items():
        assert part in "".join(streams.said(unbroken, field)), streams.meaning(unbroken)
    for _, stream in others:
        streams.assert_same_meaning(stream, unbroken)
    cut, stream = min(others)
    twice = streams.resumed(engine, case.path, case.body, stream[: (cut + len(stream) + 1) // 2])
    streams.assert_same_meaning(twice, unbroken)


def test_sampled_choices_go_on_from_their_own_tokens_and_still_parse(engine, background):
    """An engine that began anew would sample another start, and the pieces would not fit."""
    body = GREEDY | {"prompt": stream_cases.JSON_PROMPT, "n": 2, "temperature": 1.0}
    body |= {"response_format": stream_cases.JSON_FORMAT, "max_tokens": 100}
    answers = [
        f'{{"city":"{city}","warm":{warm}}}'
        for city in ("Oslo", "RiodeJaneiro")
        for warm in ("true", "false")
    ]
    for _, stream in cut_in_many_places(engine, background, COMPLETIONS, body)[1]:
        for choice in range(2):
            text = "".join(streams.said(stream, "text", choice)[0].split())
            if streams.said(stream, "finish_reason", choice) == ["stop"]:
                assert text in answers
            else:  # it may sample white space until its tokens run out
                assert any(answer.startswith(text) for answer in answers)


def test_a_sampled_stream_is_scored_as_the_text_that_the_client_has(engine, replica):
    body = GREEDY | {"prompt": [1000, 2000], "temperature": 1.0, "logprobs": 1, "max_tokens": 8}
    body |= {"ignore_eos": True, "return_token_ids": True}
    stream = streams.resumed(
        engine, COMPLETIONS, body, streams.frames(engine, COMPLETIONS, body)[:3]
    )
    tokens = streams.said(stream, "token_ids")
    scored = replica.complete(body["prompt"] + tokens, 1, echo=True, logprobs=1)["logprobs"]
    expected = pytest.approx(scored["token_logprobs"][2:10], abs=2e-3)
    assert (len(tokens), streams.said(stream, "token_logprobs")) == (8, expected)


def test_usage_does_not_tell_of_the_second_prefill(engine):
    body = CASES["echo"].body | {"prompt": list(range(5000, 5140)), "max_tokens": 3, "echo": False}
    unbroken = streams.frames(engine, COMPLETIONS, body)
    cut = streams.resumed(engine, COMPLETIONS, body, unbroken[:1])
    cached = streams.frames(engine, COMPLETIONS, body)
    first, resumed, again = (streams.events_of(s)[-2]["usage"] for s in (unbroken, cut, cached))
    assert resumed == first != again


def test_a_prompt_that_renders_differently_goes_on_from_its_recorded_tokens(engine):
    """Another text in the request stands for a template that holds the date."""
    body = GREEDY | {"max_tokens": 8, "n": 2, "stream_options": {"include_usage": True}}
    body |= {"temperature": 1.0, "top_k": 1, "logprobs": True}
    monday, later = (
        body | {"messages": stream_cases.user(f"Today is {day}. {COUNTING}")}
        for day in ("Monday", "the first Tuesday of the year")
    )
    unbroken = streams.frames(engine, CHAT, monday)
    streams.assert_same_meaning(streams.resumed(engine, CHAT, later, unbroken[:4]), unbroken)
    assert streams.meaning(streams.frames(engine, CHAT, later)) != streams.meaning(unbroken)


def test_several_chat_choices_keep_one_role_and_one_ending_each(engine, background):
    body = GREEDY | {"messages": stream_cases.user(COUNTING), "n": 3, "temperature": 1.0}
    body |= {"max_tokens": 5, "ignore_eos": True, "stream_options": {"include_usage": True}}
    unbroken, others = cut_in_many_places(engine, background, CHAT, body)
    for _, stream in others:
        for choice in range(3):
            assert streams.said(stream, "role", choice) == ["assistant"]
            assert streams.said(stream, "finish_reason", choice) == ["length"]
        assert streams.said(stream, "completion_tokens", None) == [15]
        assert streams.meaning(stream)["ids"] == streams.meaning(unbroken)["ids"]


async def ask(client, number, on_event, tokens):
    """Text, finish reason and usage. Of four requests, two are chats and one is not streamed."""
    text = f"{SECRET} counts to {number}: {COUNTING[: 20 + number]}"
    options = {"model": NAME, "temperature": 0, "max_tokens": tokens}
    options["extra_body"] = {"ignore_eos": True}
    if number % 4 == 3:
        answer = await client.completions.create(prompt=text, **options)
        return answer.choices[0].text, [answer.choices[0].finish_reason], answer.usage.total_tokens
    options |= {"stream": True, "stream_options": {"include_usage": True}}
    if number % 2 == 0:
        stream = await client.chat.completions.create(messages=stream_cases.user(text), **options)
    else:
        stream = await client.completions.create(prompt=text, **options)
    pieces, reasons, ids = [], [], set()
    async for chunk in stream:
        ids.add(chunk.id)
        for choice in chunk.to_dict()["choices"]:
            parts = choice.get("delta", choice)
            pieces += [parts.get(key) or "" for key in TEXT_FIELDS]
            reasons += filter(None, [choice.get("finish_reason")])
            on_event()
    assert len(ids) == 1
    assert any(pieces)
    return "".join(pieces), reasons, (chunk.usage.prompt_tokens, chunk.usage.completion_tokens)


def ask_all(replica, count, tokens, faults=None):
    """`faults` says what to do at which event, counted over all streams."""
    events = iter(range(1_000_000))

    def on_event():
        (faults or {}).pop(next(events), lambda: None)()

    async def together():
        async with openai.AsyncOpenAI(
            base_url=f"{replica.url}/v1",
            api_key=API_KEY,
            max_retries=0,
            timeout=replica.timeout,  # also for connecting, which a busy machine can delay
            http_client=openai.DefaultAsyncHttpxClient(trust_env=False),
        ) as client:
            return await asyncio.gather(*(ask(client, n, on_event, tokens) for n in range(count)))

    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    answers = asyncio.run(together())
    return answers, [recovery.path for recovery in replica.status().recoveries[earlier:]]


def test_32_requests_across_a_kill_and_an_exception(kind, replica):
    def make_raise():
        os.kill(kind.workers(replica.wait_for("serving").pids)[0], signal.SIGUSR1)

    unbroken, _ = ask_all(replica, 32, 8)
    chance = random.Random(7)
    for fault in (replica.kill_primary, make_raise):
        assert ask_all(replica, 32, 8, {chance.randrange(10, 100): fault}) == (
            unbroken,
            ["shadow"],
        )


def test_equal_and_overlapping_streams_across_a_kill(replica, background):
    """Each finds blocks of the others' output in the new engine's prefix cache."""
    prompt, tokens = stream_cases.NEARLY_A_BLOCK[::-1], 24
    whole = replica.complete(prompt, tokens + 5, return_token_ids=True)["token_ids"]
    options = {"stream": True, "return_token_ids": True, "temperature": 1.0, "top_k": 1}
    heads_and_choices = [(0, 1), (0, 1), (0, 2), (2, 1), (5, 2)]
    past_the_first_block = threading.Barrier(len(heads_and_choices), replica.kill_primary, 600)

    def stream(head, choices):
        body = replica.request(prompt + whole[:head], tokens, n=choices, **options)
        said, waited = [[] for _ in range(choices)], False
        with replica.http.stream("POST", COMPLETIONS, json=body) as response:
            for line in response.iter_lines():
                if line.startswith("data: {"):
                    (choice,) = json.loads(line.removeprefix("data: "))["choices"]
                    said[choice["index"]] += choice["token_ids"]
                if not waited and min(map(len, said)) > 5:
                    waited = True
                    past_the_first_block.wait()
        return said

    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    futures = [background(stream, *request) for request in heads_and_choices]
    for (head, choices), future in zip(heads_and_choices, futures, strict=True):
        assert future.result() == [whole[head : head + tokens]] * choices
    replica.wait_for_recovery(earlier + 1)
    assert [recovery.path for recovery in replica.status().recoveries[earlier:]] == ["shadow"]


def test_one_answer_across_two_failovers_and_the_snapshot_rung(replica):
    unbroken, _ = ask_all(replica, 2, 30)
    answers, paths = ask_all(
        replica, 2, 30, {8: replica.kill_all_engines, 30: replica.kill_primary}
    )
    assert (answers, paths[0], len(paths)) == (unbroken, "snapshot", 2)


def test_no_prompt_reached_a_log_or_a_file(replica):
    ask_all(replica, 2, 10, {4: replica.kill_primary})
    assert replica.log_path in paths_in(replica.directory)
    assert files_with(SECRET, replica.directory) == []
