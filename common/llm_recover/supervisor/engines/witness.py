"""Gathers what an engine's end shows, before the supervisor's own kill covers it."""

import asyncio
import re
import signal
from collections import deque
from collections.abc import Iterable

from llm_recover.policy.symptoms import Symptoms
from llm_recover.system import out_of_memory
from llm_recover.system.processes import is_stopped, peek_exit_status

# A kill for memory is recent for one or two of these.
_INTERVAL_SECONDS = 5
# The first line of a report, as the engine's lifeline words it.
_HEADLINE = re.compile(r"[^:\n]* (?:raised|failed with) (?P<exception>\w+)")


class Witness:
    def __init__(self) -> None:
        self._exception: str | None = None
        self._message = ""
        self._exit_status: int | None = None
        self._memory_kills = deque([out_of_memory.count_kills()], maxlen=2)

    async def count_memory_kills(self) -> None:
        while True:
            await asyncio.sleep(_INTERVAL_SECONDS)
            self._memory_kills.append(out_of_memory.count_kills())

    def note_report(self, report: str) -> None:
        if headline := _HEADLINE.match(report):
            self._exception = headline["exception"]
            self._message = report

    def note_exit(self, status: int | None) -> None:
        if self._exit_status is None:
            self._exit_status = status

    def symptoms(self, pids: Iterable[int], has_hung: bool) -> Symptoms:
        was_stopped = False
        for pid in pids:
            # Another process may have complained of a death before we have heard of it.
            if self._exit_status is None:
                self._exit_status = peek_exit_status(pid)
            was_stopped |= has_hung and is_stopped(pid)
        is_out_of_memory = self._exit_status == -signal.SIGKILL and self._has_killed_for_memory()
        return Symptoms(
            self._exception, self._message, self._exit_status, is_out_of_memory, was_stopped
        )

    def _has_killed_for_memory(self) -> bool:
        now = out_of_memory.count_kills()
        earlier = [count for count in self._memory_kills if count is not None]
        return now is not None and any(count < now for count in earlier)


def describe_end(symptoms: Symptoms) -> str:
    """To follow "it died"."""
    if symptoms.is_out_of_memory:
        return ", killed for lack of memory"
    assert symptoms.exit_status is not None
    if symptoms.exit_status < 0:
        return f" of {signal_name(-symptoms.exit_status)}"
    return f" with status {symptoms.exit_status}"


def signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
