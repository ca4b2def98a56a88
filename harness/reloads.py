"""Clients that stream without a break while a replica changes its engine."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from harness.engines import API_KEY, NAME
from llm_recover.servers.client import CompletionClient

STREAMS = 16
_MOST_ANSWERS = 1000


def ask(replica, number, tokens, key=API_KEY, name=NAME, stagger=0, **listener):
    """Each client's prompt has `stagger` tokens more than the one before."""
    prompt = f"Story number {number} begins:" + " and" * (number * stagger)
    request = replica.request(prompt, tokens, model=name)
    return CompletionClient(replica.port, key).stream(request, **listener)


def texts_of(answers):
    broken = [answer for answer in answers if answer.finish_reason != "length"]
    assert not broken, broken[0]
    return ["".join(answer.pieces) for answer in answers]


def unbroken_texts(replica, tokens, **identity):
    with ThreadPoolExecutor(STREAMS) as pool:
        return texts_of(
            list(pool.map(lambda n: ask(replica, n, tokens, **identity), range(STREAMS)))
        )


def under_streams(replica, tokens, change, **identity):
    """Calls `change`. Returns its result, and each client's answers up to its first refusal."""
    ended_at = []

    def keep_asking(number):
        answers = []
        while not ended_at and len(answers) < _MOST_ANSWERS:
            answers.append(ask(replica, number, tokens, **identity))
            if answers[-1].error:
                break
        return answers

    with ThreadPoolExecutor(STREAMS) as pool:
        by_client = pool.map(keep_asking, range(STREAMS))
        try:
            time.sleep(1)
            result = change()
        finally:
            ended_at.append(time.perf_counter())
        return result, list(by_client)


def without_refusals(by_client):
    """Those of requests that came with the old key after the change."""
    return [[a for a in answers if a.pieces or "401" not in a.error] for answers in by_client]


def weight_pages(replica):
    """The bytes of all distinct files that any of its processes maps as weights."""
    sizes = {}
    for process in replica.processes():
        with suppress(OSError, psutil.Error):
            for line in Path(f"/proc/{process.pid}/maps").read_text().splitlines():
                span, mode, _, _, inode, *name = line.split()
                if mode == "r--s" and name[:1] == ["/memfd:llm-recover"]:
                    first, end = (int(address, 16) for address in span.split("-"))
                    sizes[inode] = end - first
    return sum(sizes.values())
