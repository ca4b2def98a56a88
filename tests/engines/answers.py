"""A fixed set of questions, and what it means to answer them as the stock engine does."""

import pytest
import torch
import transformers

PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):",
    "It was a dark and stormy night. " * 24,  # several KV blocks
]


def answers(server, count=None, **extra):
    """Tokens and their log-probabilities. One request at a time, so that batches are equal."""
    choices = [server.complete(p, 12, logprobs=1, **extra)["logprobs"] for p in PROMPTS[:count]]
    return [(choice["tokens"], choice["token_logprobs"]) for choice in choices]


def assert_answers_like(server, reference, **extra):
    assert_same_answers(answers(server, len(reference), **extra), reference)


def assert_same_answers(found, reference):
    for (tokens, logprobs), expected in zip(found, reference, strict=True):
        assert tokens == expected[0]
        assert logprobs == pytest.approx(expected[1], abs=1e-4)


def assert_transformers_agrees(model_path, found):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(model_path, dtype=torch.float32)
    for prompt, (tokens, logprobs) in zip(PROMPTS, found, strict=True):
        output = model.generate(
            **tokenizer(prompt, return_tensors="pt"),
            max_new_tokens=len(tokens),
            do_sample=False,
            eos_token_id=None,
            output_logits=True,
            return_dict_in_generate=True,
        )
        best = torch.cat(output.logits).log_softmax(-1).max(-1)
        assert logprobs == pytest.approx(best.values.tolist(), abs=1e-3)
