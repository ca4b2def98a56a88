"""Kills a process under four streams, and compares them with stock's."""

import json
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.engines.kept_kv import BLOCK, new_salt, prompt_of

PROMPTS = [prompt_of(2 * BLOCK + 8, seed) for seed in range(4)]
TOKENS, TOKENS_BEFORE_THE_FAULT = 160, 8


def cases(layouts, short=()):
    return [
        pytest.param(layout, id=str(layout), marks=() if str(layout) in short else pytest.mark.long)
        for layout in layouts
    ]


def streamed_texts(server, extra, fault=None):
    """The fault strikes once every stream has begun."""
    all_begun = threading.Barrier(len(PROMPTS), fault, timeout=server.timeout)

    def follow(prompt):
        body = server.request(prompt, TOKENS, stream=True, **extra)
        pieces = []
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    pieces.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
                    if len(pieces) == TOKENS_BEFORE_THE_FAULT:
                        all_begun.wait()
        return "".join(pieces)

    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(follow, PROMPTS))


def ask_rank(replica, layout, rank, prompt, tokens, **extra):
    headers, fields = layout.on_rank(rank)
    body = replica.request(prompt, tokens, **fields, **extra)
    return replica.http.post("/v1/completions", json=body, headers=headers).raise_for_status()


def ranks_that_hold(replica, layout, prompt, salt):
    def cached_tokens(rank):
        usage = ask_rank(replica, layout, rank, prompt, 1, **salt).json()["usage"]
        return (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0

    return [rank for rank in range(layout.caches) if cached_tokens(rank) >= 2 * BLOCK]


def kill_under_streams(replica, layout, title, texts, host=None):
    """The victim is on the `host` of the replica that is given, if it has several."""
    replica.wait_for("parked")
    earlier = len(replica.status().recoveries)
    victim = layout.kind.titled(title, (host or replica).wait_for("serving").pids)[-1]
    salt = new_salt()
    replica.complete("It shifts the turns of the ranks, which the shadow's do not follow", 1)
    assert streamed_texts(replica, salt, lambda: os.kill(victim, signal.SIGKILL)) == texts
    recovery = replica.wait_for_recovery(earlier + 1)
    assert (recovery.path, recovery.why_none_kept) == ("shadow", None)
    assert recovery.kept_tokens >= len(PROMPTS) * 2 * BLOCK
    # A stream that had gone on at another rank would have left its prompt in two caches.
    assert [len(ranks_that_hold(replica, layout, each, salt)) for each in PROMPTS] == [1] * 4
    return recovery
