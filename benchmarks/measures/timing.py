"""Times a first token, and the phases that lead to it."""

import secrets
import sys
import time

from harness.engines import Client

PROMPT = "The three longest rivers in Europe are the"

END = "end the old processes"
START = "start"
LOAD = "load the weights"
RESTORE = "restore"
RESUME = "resume and canary"
PROMOTE = "promote"
ANSWER = "first token"
PHASES = END, START, LOAD, RESTORE, RESUME, PROMOTE, ANSWER

Phases = dict[str, float]  # seconds by phase; they add up to the time to the first token


def total(phases: Phases) -> float:
    return sum(phases.values())


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def settle() -> None:
    """Engines spin for a moment after their last step, which would take CPU from the measure."""
    time.sleep(2)


def first_token_seconds(server: Client) -> float:
    stopwatch = Stopwatch()
    stopwatch.mark_first_token(server)
    return total(stopwatch.phases)


class Stopwatch:
    """Runs from its creation. Each mark books the time since the last one to a phase."""

    def __init__(self) -> None:
        self.began = time.perf_counter()
        self.phases: Phases = {}
        self._marked_at = self.began

    def mark(self, phase: str) -> None:
        self._mark_at(phase, time.perf_counter())

    def mark_first_token(self, server: Client) -> None:
        """Sends a streamed request. The mark is at its first token, not at its end."""
        uncached = {"cache_salt": secrets.token_hex(8)}  # an earlier one's blocks outlive a kill
        self._mark_at(ANSWER, server.first_token_time(PROMPT, **uncached))

    def split(self, whole: str, part: str, seconds: float) -> None:
        """Moves time that a log or the supervisor has measured from one phase to a new one."""
        self.phases[whole] -= seconds
        self.phases[part] = seconds

    def _mark_at(self, phase: str, now: float) -> None:
        self.phases[phase] = now - self._marked_at
        self._marked_at = now
