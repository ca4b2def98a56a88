"""Several streams at once, and a kill while all of them decode."""

import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from harness.engines import API_KEY, Protected
from llm_recover.contract.status import Recovery
from llm_recover.servers.background import kill_engine
from llm_recover.servers.client import Answer, CompletionClient

Request = Mapping[str, object]

# Of the slowest stream.
_TOKENS_UNTIL_STEADY = 4
TOKENS_UNTIL_KILL = 24
_TOKENS_AFTER_KILL = 16


@dataclass(frozen=True)
class KilledStreams:
    answers: Sequence[Answer]
    decode_step: float  # before the kill
    pause: float
    recovery: Recovery


class _Enough(Exception):  # noqa: N818
    """Ends a stream, as a client does that hangs up."""


def client_of(replica: Protected) -> CompletionClient:
    return CompletionClient(replica.port, API_KEY, timeout=replica.timeout)


def seconds_to_first_tokens(replica: Protected, prompts: Sequence[list[int]]) -> float:
    """Until the last of them has one."""
    requests = [replica.request(prompt, 1, logprobs=1) for prompt in prompts]
    began = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        answers = list(pool.map(client_of(replica).stream, requests))
    for answer in answers:
        assert answer.error is None, answer.error
    return max(answer.times[0] for answer in answers) - began


def kill_under(replica: Protected, requests: Sequence[Request]) -> KilledStreams:
    """The requests ask for log-probabilities, by which tokens are counted, and for many tokens."""
    earlier = len(replica.status().recoveries)
    watch = _Watch(replica, len(requests))
    with ThreadPoolExecutor(len(requests)) as pool:
        list(pool.map(watch.follow, range(len(requests)), requests))
    recovery = replica.wait_for_recovery(earlier + 1)
    assert recovery.path == "shadow", recovery
    pause = max(answer.longest_pause(after=watch.killed_at) for answer in watch.answers)
    assert pause > recovery.seconds, "the client was too slow to see the pause"
    return KilledStreams(watch.answers, watch.decode_step, pause, recovery)


class _Watch:
    """Sees each piece of every stream."""

    def __init__(self, replica: Protected, streams: int) -> None:
        self.answers = [Answer() for _ in range(streams)]
        self.killed_at = 0.0
        self.decode_step = 0.0
        self._client = client_of(replica)
        self._primary = replica.wait_for("serving")
        self._steady: tuple[float, int] | None = None  # since when, and at which token
        self._at_kill: list[int] = []
        self._turn = threading.Lock()

    def follow(self, index: int, request: Request) -> None:
        def on_piece(answer: Answer) -> None:
            with self._turn:
                self.answers[index] = answer
                self._advance([len(each.tokens) for each in self.answers])

        try:
            answer = self._client.stream(request, on_piece)
        except _Enough:
            return
        raise AssertionError(answer.error or "a stream ended before all had been resumed")

    def _advance(self, counts: list[int]) -> None:
        now = time.perf_counter()
        slowest = min(counts)
        if self._at_kill:
            gains = [count - before for count, before in zip(counts, self._at_kill, strict=True)]
            if min(gains) >= _TOKENS_AFTER_KILL:
                raise _Enough
        elif self._steady is None:
            if slowest >= _TOKENS_UNTIL_STEADY:
                self._steady = now, slowest
        elif slowest >= TOKENS_UNTIL_KILL and slowest > self._steady[1]:
            since, token = self._steady
            self.decode_step = (now - since) / (slowest - token)
            self._at_kill = counts
            self.killed_at = now
            kill_engine(self._primary)
