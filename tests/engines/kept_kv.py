"""Shows from outside whether a real engine's KV cache has outlived it."""

import json
import random
import secrets
from contextlib import contextmanager

from tests.engines.answers import assert_same_answers

# With these, usage tells of cached tokens.
FLAGS = {"vllm": ("--enable-prompt-tokens-details",), "sglang": ("--enable-cache-report",)}
BLOCK = 128  # tokens, in vLLM on a CPU; no other engine keeps less of a prompt


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(1000, 40000), k=length)


def new_salt():
    """Under it, no earlier request has left anything in the cache."""
    return {"cache_salt": secrets.token_hex(8)}


def cached_tokens(server, prompt, **extra):
    """It takes a few steps, by which the prompt's blocks are sealed."""
    response = server.http.post("/v1/completions", json=server.request(prompt, 3, **extra))
    details = response.raise_for_status().json()["usage"].get("prompt_tokens_details")
    return (details or {}).get("cached_tokens") or 0


@contextmanager
def an_idle_prompt_is_kept(replica, **extra):
    """Across the one recovery that happens inside."""
    prompt, salt = prompt_of(BLOCK + 8), new_salt()
    assert cached_tokens(replica, prompt, **salt, **extra) == 0
    earlier = len(replica.status().recoveries)
    yield
    recovery = replica.wait_for_recovery(earlier + 1)
    assert (recovery.kept_tokens >= BLOCK, recovery.why_none_kept) == (True, None)
    assert cached_tokens(replica, prompt, **salt, **extra) >= BLOCK


def stream(server, prompt, tokens, faults=None, **extra):
    """Tokens, log-probabilities and usage. `faults` says what to do after how many tokens."""
    body = server.request(prompt, tokens, stream=True, logprobs=1, **extra)
    body["stream_options"] = {"include_usage": True}
    faults, said, scores = dict(faults or {}), [], []
    with server.http.stream("POST", "/v1/completions", json=body) as response:
        for line in response.raise_for_status().iter_lines():
            if not line.startswith("data: {"):
                continue
            event = json.loads(line.removeprefix("data: "))
            for choice in event["choices"]:
                said += choice["logprobs"]["tokens"]
                scores += choice["logprobs"]["token_logprobs"]
            for count in [count for count in faults if count <= len(said)]:
                faults.pop(count)()
    return said, scores, event["usage"]


def assert_same_stream(found, unbroken):
    assert_same_answers([found[:2]], [unbroken[:2]])
    assert found[2] == unbroken[2]
