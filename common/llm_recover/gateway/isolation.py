"""Finds the request that crashes engine after engine, so that only that one is refused.

A request becomes a suspect when two engines have failed while they held it. The next engine gets
the suspects in turns, one group after another, while other requests go on as usual. If that engine
fails too, the group whose turn it was stays suspected, and the other suspects are cleared. A
request that is the only suspect in an engine when it fails is taken for the cause.
"""

import asyncio
import math
import time
from dataclasses import dataclass, field

FAILURES_OF_A_SUSPECT = 2
# A request is refused at this many failures, whatever the turns have shown. It is fewer than the
# crashes in a row that end a replica, so that no single request can end one.
MAX_FAILURES = 7
# New output clears a stream only up to this many failures. Otherwise one that gives a token before
# each crash would never be found.
MAX_FAILURES_CLEARED_BY_OUTPUT = 3
# A stream that gives output after this long on one engine has all its failures forgotten.
FORGET_AFTER_SECONDS = 60
# A turn may last longer than the last engine lived, so the suspects share these few.
MAX_TURNS = 8
# A turn leaves its requests time to reach the point at which the last engine failed.
_TURN_FACTOR = 1.5
_TURN_SLACK_SECONDS = 1


@dataclass(eq=False)
class FailureHistory:
    """The engine failures that one request has been through. It stands for the request here."""

    arrived_at: float = field(default_factory=time.monotonic)
    sent_at: float = 0  # to its latest engine
    last_run_seconds: float = 0  # how long the last engine that failed had held it
    failures: int = 0
    failures_since_cleared: int = 0

    @property
    def is_suspect(self) -> bool:
        return self.failures_since_cleared >= FAILURES_OF_A_SUSPECT

    def clear_suspicion(self) -> None:
        self.failures_since_cleared = 0


class Suspects:
    """Lets the suspects into one engine in turns, and remembers who was in it when it failed."""

    def __init__(self) -> None:
        self._waiting: dict[FailureHistory, asyncio.Event] = {}
        self._in_turn: set[FailureHistory] = set()
        self._past_their_turn: set[FailureHistory] = set()  # and still running
        self._turns_left = MAX_TURNS
        self._next_turn: asyncio.TimerHandle | None = None
        self._engine_has_failed = False

    async def wait_for_turn(self, request: FailureHistory) -> None:
        """Only a suspect waits. Call `leave` afterwards, whatever happens."""
        if request.is_suspect and not self._engine_has_failed:
            turn = asyncio.Event()
            self._waiting[request] = turn
            if self._next_turn is None:
                # Not at once: the other held requests arrive in this same round of the event loop.
                self._begin_turn_after(0)
            await turn.wait()
        request.sent_at = time.monotonic()

    def saw_output(self, request: FailureHistory) -> None:
        """The engine has given new output for this stream, so it can probably bear it."""
        if not request.failures:
            return
        if time.monotonic() - request.sent_at > FORGET_AFTER_SECONDS:
            request.failures = 0
        if request.failures <= MAX_FAILURES_CLEARED_BY_OUTPUT:
            request.clear_suspicion()
            self.leave(request)

    def leave(self, request: FailureHistory) -> None:
        if self._engine_has_failed:  # `must_refuse` needs the groups as they were at the failure
            return
        self._waiting.pop(request, None)
        self._past_their_turn.discard(request)
        if request in self._in_turn:
            self._in_turn.remove(request)
            if not self._in_turn:
                self._begin_turn_after(0)

    def engine_failed(self) -> None:
        """Release those that still wait, so that they go on to the next engine."""
        self._engine_has_failed = True
        if self._next_turn:
            self._next_turn.cancel()
        for request, turn in self._waiting.items():
            if self._in_turn:  # the engine failed without this request, under other suspects
                request.clear_suspicion()
            turn.set()

    def count_failure(self, request: FailureHistory) -> None:
        """For each request that was in the engine when it failed."""
        request.failures += 1
        request.last_run_seconds = time.monotonic() - request.sent_at
        if request in self._past_their_turn and self._in_turn:
            # The engine bore this request's turn, and failed in a later one.
            request.clear_suspicion()
        else:
            request.failures_since_cleared += 1

    def must_refuse(self, request: FailureHistory) -> bool:
        """After `count_failure`: whether the request is taken for the cause."""
        suspects_in_engine = self._in_turn | self._past_their_turn
        return suspects_in_engine == {request} or request.failures >= MAX_FAILURES

    def _begin_turn_after(self, seconds: float) -> None:
        if self._next_turn:
            self._next_turn.cancel()
        self._next_turn = asyncio.get_running_loop().call_later(seconds, self._begin_turn)

    def _begin_turn(self) -> None:
        self._next_turn = None
        self._past_their_turn.update(self._in_turn)
        group = self._next_group()
        self._in_turn = set(group)
        self._turns_left = max(self._turns_left - 1, 1)
        for request in group:
            turn = self._waiting.pop(request)
            turn.set()
        if group:
            longest_run = max(request.last_run_seconds for request in group)
            self._begin_turn_after(_TURN_FACTOR * longest_run + _TURN_SLACK_SECONDS)

    def _next_group(self) -> list[FailureHistory]:
        """The likeliest cause goes first and alone. The others share the remaining turns."""
        likeliest_first = sorted(self._waiting, key=_likelihood, reverse=True)
        if self._turns_left == MAX_TURNS:
            return likeliest_first[:1]
        size = math.ceil(len(likeliest_first) / self._turns_left)
        return likeliest_first[:size]


def _likelihood(request: FailureHistory) -> tuple[int, float]:
    """Among equals the newest is the likeliest cause: the engine bore the others until it came."""
    return request.failures_since_cleared, request.arrived_at
