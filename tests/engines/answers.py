"""A fixed set of questions, and what it means to answer them as the stock engine does."""

import pytest

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "It was a dark and stormy night. " * 24,  # several KV blocks
]


def answers(server):
    """Tokens and their log-probabilities. One request at a time, so that batches are equal."""
    choices = [server.complete(prompt, 12, logprobs=1)["logprobs"] for prompt in PROMPTS]
    return [(choice["tokens"], choice["token_logprobs"]) for choice in choices]


def assert_answers_like(server, reference):
    for (tokens, logprobs), expected in zip(answers(server), reference, strict=True):
        assert tokens == expected[0]
        assert logprobs == pytest.approx(expected[1], abs=1e-4)
