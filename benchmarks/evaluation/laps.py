"""Times one recovery, by phase."""

import time

from benchmarks.timing import PROMPT

END, START, LOAD, RESTORE, RESUME, PROMOTE, ANSWER = PHASES = (
    "end the old processes",
    "start",
    "load the weights",
    "restore",
    "resume and canary",
    "promote",
    "first token",
)


class Laps:
    def __init__(self):
        self._marked_at, self.phases = time.perf_counter(), {}

    def lap(self, phase, now=None):
        now = now or time.perf_counter()
        self.phases[phase], self._marked_at = now - self._marked_at, now

    def answer(self, server):
        self.lap(ANSWER, server.first_token_time(PROMPT))

    def split(self, whole, part, seconds):
        """For what a log or the supervisor has timed within a lap."""
        self.phases[whole] -= seconds
        self.phases[part] = seconds
