"""An answer of a real engine that is not streamed goes on from its last token."""

import os
import random

import pytest

from harness.engines import NAME, SGLANG
from tests.engines.stream_cases import CASES, COMPLETIONS, COUNTING
from tests.support import unstreamed
from tests.support.unstreamed import assert_same_answer

pytestmark = pytest.mark.engine

MOST_CUTS = int(os.environ.get("MOST_CUTS", 4))
QUICK_CASES = "echo", "a stop string", "chat with log-probabilities"
SAMPLED = {"model": NAME, "prompt": [1000, 2000], "temperature": 1.0, "ignore_eos": True}


def whole(body):
    return {key: value for key, value in body.items() if key not in ("stream", "stream_options")}


@pytest.mark.parametrize(
    "name",
    [name if name in QUICK_CASES else pytest.param(name, marks=pytest.mark.long) for name in CASES],
)
def test_a_cut_changes_nothing(kind, engine, background, name):
    case = CASES[name]
    if case.only not in (None, kind.name):
        pytest.skip(f"only {case.only} has {case.path}")
    body = whole(case.body)
    unbroken = unstreamed.ask(engine, case.path, body)
    assert unbroken.is_resumable
    without_journal = engine.post(case.path, json=body).json()
    assert_same_answer(unbroken.json, without_journal)
    last = len(unbroken.entries)
    cuts = [last, *random.Random(0).sample(range(1, last), min(MOST_CUTS, last) - 1)]
    futures = [
        background(unstreamed.ask, engine, case.path, body, unbroken.entries[:cut])
        for cut in sorted(cuts)
    ]
    for future in futures:
        assert_same_answer(future.result().json, unbroken.json)
    twice = unstreamed.ask(engine, case.path, body, futures[0].result().entries)
    assert_same_answer(twice.json, unbroken.json)


def test_sampled_choices_go_on_from_their_own_tokens_and_keep_their_scores(engine, replica):
    """An engine that began anew would sample another start."""
    body = SAMPLED | {"n": 2, "max_tokens": 20, "logprobs": 1, "return_token_ids": True}
    first = unstreamed.ask(engine, COMPLETIONS, body)
    resumed = unstreamed.ask(engine, COMPLETIONS, body, first.entries[:-2])
    assert resumed.json["usage"]["completion_tokens"] == 40
    for old, new in zip(first.json["choices"], resumed.json["choices"], strict=True):
        assert new["token_ids"][:8] == old["token_ids"][:8]
        scored = replica.complete(body["prompt"] + new["token_ids"], 1, echo=True, logprobs=1)
        expected = pytest.approx(scored["logprobs"]["token_logprobs"][2:-1], abs=2e-3)
        assert new["logprobs"]["token_logprobs"] == expected


def test_usage_does_not_tell_of_the_second_prefill(engine):
    body = SAMPLED | {"prompt": list(range(6000, 6140)), "max_tokens": 10}
    unbroken = unstreamed.ask(engine, COMPLETIONS, body)
    resumed = unstreamed.ask(engine, COMPLETIONS, body, unbroken.entries)
    again = unstreamed.ask(engine, COMPLETIONS, body)
    assert resumed.json["usage"] == unbroken.json["usage"] != again.json["usage"]


def test_no_part_of_a_stop_string_stays_in_the_text(engine):
    """It takes five tokens, so that it spans a report of SGLang's scheduler."""
    body = SAMPLED | {"prompt": COUNTING + "one", "temperature": 0, "max_tokens": 12}
    answer = unstreamed.ask(engine, COMPLETIONS, body | {"stop": "four five six seven eight"})
    assert answer.json["choices"][0]["text"] == " two three "


def test_what_cannot_be_restored_leaves_no_journal(kind, engine):
    if kind is SGLANG:
        path, body = "/generate", {"text": COUNTING, "sampling_params": {"max_new_tokens": 10}}
        body |= {"return_logprob": True, "top_logprobs_num": 2}
        body |= {"return_flat_raw_output_top_logprobs": True}
    else:
        path, body = COMPLETIONS, SAMPLED | {"use_beam_search": True, "n": 2, "max_tokens": 4}
    answer = unstreamed.ask(engine, path, body)
    assert (answer.entries, answer.is_resumable) == ([], False)
