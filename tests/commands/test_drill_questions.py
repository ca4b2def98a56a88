"""A drill's questions fit the server's context, and their answers leave time for a kill."""

import json
from dataclasses import dataclass

import pytest

from llm_recover.drill.questions import ask_together, write_questions
from llm_recover.errors import RecoverError
from llm_recover.servers.client import Answer


@dataclass
class Server:
    """Stands in for a `Client`. It gives no log-probabilities."""

    context: int | None = 1 << 20
    seconds_per_token: float = 0.02
    stream_interval: int = 1

    def get(self, path):
        return json.dumps({"data": [{"id": "model", "max_model_len": self.context}]})

    def stream(self, request, on_piece=lambda _: None):
        answer = Answer()
        for token in range(0, request["max_tokens"], self.stream_interval):
            answer.pieces.append("x")
            answer.times.append(token * self.seconds_per_token)
            on_piece(answer)
        return answer


class NotingServer:
    """Repeats each prompt, in one piece."""

    def __init__(self, longest=1 << 20):
        self.longest = longest
        self.prompts = []

    def stream(self, request, on_piece):
        if len(request["prompt"]) > self.longest:
            return Answer(error="too long")
        self.prompts.append(request["prompt"])
        on_piece(answer := Answer([request["prompt"]]))
        return answer


@pytest.mark.parametrize(
    ("server", "tokens"),
    [
        (Server(), 48),
        (Server(context=None), 48),
        (Server(context=24), 12),
        (Server(seconds_per_token=0.002), 192),
        (Server(seconds_per_token=0.0001), 768),
        (Server(seconds_per_token=0.0001, context=256), 128),
        (Server(stream_interval=10), 192),
        (Server(stream_interval=50), 768),
    ],
    ids=str,
)
def test_answers_are_long_enough_to_be_interrupted(server, tokens):
    questions, kills = write_questions(server), []
    for question in questions:
        assert question["max_tokens"] == tokens
        assert 0 < len(question["prompt"]) < (server.context or 128) - tokens
    ask_together(server, questions, midway=lambda: kills.append(1))
    assert kills == [1]


def test_the_long_prompt_fits_a_cache_that_is_smaller_than_the_context():
    assert len(write_questions(Server())[-1]["prompt"]) > 8000
    assert 3900 < len(write_questions(Server(), kv_tokens=4000)[-1]["prompt"]) < 4000 - 48


def test_the_long_prompt_has_its_first_token_before_the_others_are_sent():
    questions = write_questions(Server())
    answers = ask_together(server := NotingServer(), questions)
    assert server.prompts[0] == questions[-1]["prompt"]
    assert [answer.pieces[0] for answer in answers] == [each["prompt"] for each in questions]


def test_a_long_prompt_that_is_refused_holds_up_no_other():
    answers = ask_together(NotingServer(longest=1000), write_questions(Server()))
    assert [bool(answer.error) for answer in answers] == [False] * 5 + [True]


def test_a_context_too_small_for_a_drill_is_named():
    with pytest.raises(RecoverError, match="a context of 24 tokens, not 16"):
        write_questions(Server(context=16))
